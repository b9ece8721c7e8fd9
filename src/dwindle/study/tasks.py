"""What a worker does for a study. It never touches the study's folder, so a cluster needs no shared disk."""

import dataclasses
import time
from typing import NamedTuple

import torch

from dwindle.study.batches import Batches
from dwindle.study.data import Data
from dwindle.study.records import Record, pack, unpack
from dwindle.study.settings import Settings
from dwindle.study.training import Run, devices, use


class Progress(NamedTuple):
    """Either the finished run's record, or a checkpoint to go on from."""

    record: Record | None
    checkpoint: bytes | None
    fraction: float


class Pace(NamedTuple):
    """Seconds to set a run up, to train on one image, and to evaluate one."""

    start: float
    training: float
    evaluation: float


_resident: dict[str, Batches] = {}


def advance(data: Data, settings: Settings, checkpoint: bytes | None, save_every: float | None) -> Progress:
    """Trains until the run ends or a checkpoint is due."""
    if data.fingerprint not in _resident:  # The images stay on the device from one run to the next.
        _resident.clear()
        _resident[data.fingerprint] = Batches(data, _device())
    run = Run(settings, _resident[data.fingerprint], unpack(checkpoint) if checkpoint else None)
    due = time.monotonic() + (run.save_every if save_every is None else save_every)
    for _ in run.steps():
        if time.monotonic() >= due and not run.finished:
            return Progress(None, pack(run.checkpoint()), run.step / run.total_steps)
    return Progress(run.record(), None, 1.0)


def measure(data: Data, settings: Settings) -> Pace:
    """Times a few real steps on one batch of the data."""
    count = len(data.train.labels) // data.epoch_steps(settings)
    batch = data.train.take(slice(count))
    batches = Batches(data._replace(train=batch, validation=batch, test=batch), _device())
    settings = dataclasses.replace(settings, epochs=10**6)  # The timing must not outlast the schedule.
    run = Run(settings, batches)
    (plan,) = batches.epoch(settings, 0)

    def train() -> None:
        run.train_on(plan)
        run.epoch_loss.tolist()  # Waits for the device.

    seconds = []
    for work, window in (
        (lambda: Run(settings, batches), 0.05),
        (train, 1.0),
        (lambda: run.evaluate("test"), 0.2),
    ):
        work()  # The first call compiles and allocates.
        began, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < window:
            work()
            calls += 1
        seconds.append(elapsed / calls)
    return Pace(seconds[0], seconds[1] / count, seconds[2] / count)


def _device() -> torch.device:
    """Both pools show a worker only its own GPU."""
    return use(devices()[0])
