"""The speed of `dwindle train` against a plain PyTorch loop, and of a grid on two cores against one.

    python benchmarks/training.py loop --data FOLDER     # a folder of images by class
    python benchmarks/training.py grid

Each writes CSV to standard output.
"""

import argparse
import csv
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from dwindle.study.data.selection import Data, Selection, load
from dwindle.study.settings import Settings, settle
from dwindle.study.training.batches import Batches
from dwindle.study.training.loop import Run, make_network

# Each network, and the steps in one timing of it.
NETWORKS = {
    "convnet": ({"network": "convnet", "image_size": 16}, 16),
    "8-2x16d": ({"depth": 8, "width": 16}, 4),
    "26-2x32d": ({"depth": 26, "width": 32}, 1),
}


class Augmented(Dataset):
    """What torchvision's CIFAR-10 and its transforms do, from memory and without their trip through Pillow."""

    def __init__(self, data: Data) -> None:
        self.images, self.labels = data.train
        self.mean, self.std = (torch.tensor(values)[:, None, None] for values in (data.mean, data.std))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = (torch.from_numpy(self.images[index]).permute(2, 0, 1) - self.mean) / self.std
        size = image.shape[-1]
        top, left = torch.randint(2 * (size // 8) + 1, (2,)).tolist()
        image = F.pad(image, [size // 8] * 4)[:, top : top + size, left : left + size]
        return image.flip(-1) if torch.rand(()) < 0.5 else image, int(self.labels[index])


def plain_steps(settings: Settings, data: Data, workers: int) -> Iterator[None]:
    model = make_network(settings, len(data.classes))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(
        Augmented(data), settings.batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    while True:
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            yield


def loop(args: argparse.Namespace) -> Iterator[dict[str, object]]:
    for name in args.networks:
        shape, steps = NETWORKS[name]
        given = shape | {"data": args.data, "train_size": 2048, "eval_size": 1, "epochs": 10**6, "eval_every": 10**6}
        settings = settle(given)
        data = load(Selection.of(settings))
        batches = Batches(data, torch.device("cpu"))
        loops = {
            "plain": plain_steps(settings, data, workers=0),
            "plain_with_workers": plain_steps(settings, data, workers=2),
            "dwindle_float32": Run(settle(given | {"precision": "float32"}), batches).steps(),
            "dwindle": Run(settings, batches).steps(),
        }
        speeds: dict[str, list[float]] = {key: [] for key in loops}
        for _ in range(1 + args.rounds):
            for key, stepper in loops.items():
                began = time.perf_counter()
                list(itertools.islice(stepper, steps))
                speeds[key].append(steps * settings.batch_size / (time.perf_counter() - began))
        medians = {key: statistics.median(values[1:]) for key, values in speeds.items()}  # The first warms up.
        faster = medians["dwindle"] / max(medians["plain"], medians["plain_with_workers"])
        yield {"network": name, **{key: round(value, 1) for key, value in medians.items()}, "faster": round(faster, 2)}


def grid(args: argparse.Namespace) -> Iterator[dict[str, object]]:
    """The whole command with its start and its report, and the pace from its first finished run to its last."""
    for _, workers in itertools.product(range(args.rounds), args.workers):
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "dwindle", "study", args.study, f"--workers={workers}"]
            began = time.perf_counter()
            subprocess.run([*command, f"--out={out}"], check=True, stdout=sys.stderr)
            seconds = time.perf_counter() - began
            ends = sorted(path.stat().st_mtime for path in Path(out).glob("runs/*/result.json"))
        pace = (ends[-1] - ends[workers - 1]) / (len(ends) - workers)
        yield {"workers": workers, "runs": len(ends), "seconds": round(seconds, 1), "seconds_a_run": round(pace, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("loop", help="images a second")
    command.add_argument("--data", default="cifar10")
    command.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    command.add_argument("--rounds", type=int, default=5)
    command.set_defaults(measure=loop)
    command = commands.add_parser("grid", help="seconds for a study")
    command.add_argument("study", nargs="?", default="digits")
    command.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    command.add_argument("--rounds", type=int, default=1)
    command.set_defaults(measure=grid)
    args = parser.parse_args()
    rows = list(args.measure(args))
    table = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    table.writeheader()
    table.writerows(rows)


if __name__ == "__main__":
    main()
