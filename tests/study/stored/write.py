"""Writes the samples beside this file that are missing: two unfinished runs, and a study with one run unfinished.

Later releases must open them, so never write one again. These were written by version 0.1.0, with its `dwindle`
on the path: python <this file>
"""

import os
import shutil
import signal
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from dwindle.cli import main

TINY = "--network=convnet --width=2 --train-size=40 --eval-size=20 --batch-size=20 --epochs=7 --precision=float32"
RUNS = {"run": f"{TINY} --lr=0.01 --decay=0.01", "run-default-decay": f"{TINY} --optimizer=AdamWR --lr=0.0005"}


def interrupted(command, steps):
    counts = iter(range(1, 10**6))
    with register_optimizer_step_post_hook(lambda *_: next(counts) == steps and signal.raise_signal(signal.SIGINT)):
        assert main(command.split()) == 130


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.chdir(Path(__file__).parent)
    for name, flags in RUNS.items():
        if not Path(name).exists():
            interrupted(f"train {flags} --out={name}", 5)
            main(f"train {flags} --out={name}-whole".split())
            Path(f"{name}-whole/result.json").rename(f"{name}-whole.json")
            shutil.rmtree(f"{name}-whole")
    if not Path("study").exists():
        interrupted("study study.toml --workers=1 --save-every=0 --out=study", 4 * 6 + 3)
    for lock in Path().glob("*/.lock"):
        lock.unlink()
