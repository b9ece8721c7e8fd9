"""One run in a folder of its own, on one process or under torchrun: the work of `dwindle train`."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import distributed as dist

from dwindle.study.data.selection import Selection, load
from dwindle.study.devices import devices, use
from dwindle.study.runs.files import exclusive, write
from dwindle.study.runs.progress import TimeLeft, progress_bar
from dwindle.study.settings import Settings, flag, written
from dwindle.study.training.batches import Batches
from dwindle.study.training.loop import Run
from dwindle.study.training.records import Record, RunFolder, identity, pack, run_key


def train(settings: Settings, out: Path | None = None, save_every: float | None = None) -> tuple[Record, Path] | None:
    """Starts, resumes or looks up the run. Under torchrun, only the first process writes and answers."""
    data = load(Selection.of(settings))
    folder = RunFolder(out or Path("runs", f"{settings.optimizer.lower()}-{run_key(settings, data.fingerprint)[:8]}"))
    with _processes() as (device, first), exclusive(folder.path) if first else contextlib.nullcontext():
        saved = [(folder.record(), folder.checkpoint()) if first else (None, None)]
        if dist.is_initialized():  # Other machines need not see the folder.
            dist.broadcast_object_list(saved)
        record, checkpoint = saved[0]
        if found := record or (checkpoint and Record.from_dict(checkpoint["record"])):
            _require_same(found, settings, data.fingerprint, folder.path)
        elif first and (folder.path / "weights.pt").exists() and not (folder.path / "inputs.json").exists():
            raise ValueError(f"{folder.path} holds a weights.pt from elsewhere: give another --out")
        if not record:
            run = Run(settings, Batches(data, device), checkpoint)
            if first:  # What someone who loads the weights needs to know.
                inputs = {"version": 1, "classes": data.classes, "mean": data.mean, "std": data.std}
                write(folder.path / "inputs.json", json.dumps(inputs).encode())
            _train(run, folder if first else None, run.save_every if save_every is None else save_every)
            record = run.record()
    return (record, folder.path) if first else None


def _train(run: Run, folder: RunFolder | None, save_every: float) -> None:
    if folder and run.step:
        print(f"Resuming {folder.path} at step {run.step} of {run.total_steps}", file=sys.stderr)
    saved_at, kept = time.monotonic(), None
    left, stepped_at, note = TimeLeft(skipped=2), time.monotonic(), ""
    with _stop_requests() as stop, progress_bar(run.total_steps, run.step, "step", shown=bool(folder)) as bar:
        for _ in run.steps():
            if run.history and (last := run.history[-1]).step == run.step:
                note = f"epoch {last.epoch:.4g}, test error {last.test_error:.2%}"
            before, stepped_at = stepped_at, time.monotonic()
            left.add(1, stepped_at - before)
            bar.set_postfix_str(", ".join(filter(None, [left.text(run.total_steps - run.step), note])), refresh=False)
            bar.update()
            stopping = _anywhere(stop.is_set(), run.device) and not run.finished
            if folder and (stopping or run.kept is not kept or time.monotonic() - saved_at >= save_every):
                write(folder.checkpoint_file, pack(run.checkpoint()))
                if run.kept and run.kept is not kept:
                    write(folder.path / "weights.pt", pack(run.kept))
                saved_at, kept = time.monotonic(), run.kept
            if stopping:
                break
        if folder and run.finished:
            if not run.record().result.diverged:
                write(folder.path / "weights.pt", pack(run.kept or run.weights()))
            folder.finish(run.record())
    if not run.finished:
        if folder:
            print(f"Saved at step {run.step} in {folder.path}. The same command goes on.", file=sys.stderr)
        raise KeyboardInterrupt


def _require_same(saved: Record, settings: Settings, fingerprint: str, path: Path) -> None:
    old, new = identity(saved.settings, saved.fingerprint), identity(settings, fingerprint)
    changes = [
        "other images"
        if name == "images"
        else f"no {flag(name)}"
        if value is None
        else f"{flag(name)} {written(value)}"
        for name, value in old.items()
        if value != new[name]
    ]
    if changes:
        raise ValueError(
            f"{path} holds a run with {', '.join(changes)}: go on with those settings, or give another --out"
        )


@contextlib.contextmanager
def _processes() -> Iterator[tuple[torch.device, bool]]:
    """This process's device, and whether it is the first."""
    available = devices()
    if not dist.is_torchelastic_launched():
        yield use(available[0]), True
        return
    device = use(available[int(os.environ["LOCAL_RANK"]) % len(available)])
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield device, dist.get_rank() == 0
        dist.barrier()
    finally:
        dist.destroy_process_group()


def _anywhere(condition: bool, device: torch.device) -> bool:
    """Processes hear of a signal at different times, and must stop after the same step."""
    if not dist.is_initialized():
        return condition
    votes = torch.tensor(int(condition), device=device)
    dist.all_reduce(votes)
    return bool(votes)


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Holds back Ctrl-C and SIGTERM until the step is whole."""
    stop = threading.Event()
    previous = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
