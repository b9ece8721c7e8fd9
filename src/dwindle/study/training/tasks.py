"""What a worker does for a study. It never touches the study's folder, so a cluster needs no shared disk."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import NamedTuple

import torch

from dwindle.study.data.selection import Data
from dwindle.study.devices import devices, use
from dwindle.study.runs.pool import Pool
from dwindle.study.settings import Settings
from dwindle.study.training.batches import Batches
from dwindle.study.training.loop import Run
from dwindle.study.training.memory import least_bytes, require_room
from dwindle.study.training.records import Record, pack, unpack

MOST_LANES = 8


class Progress(NamedTuple):
    """Either the finished run's record, or a checkpoint to go on from."""

    record: Record | None
    checkpoint: bytes | None
    steps_left: int


class Pace(NamedTuple):
    """Seconds to set a run up, to train on one image and to evaluate one, and those that were spent on timing."""

    start: float
    training: float
    evaluation: float
    timing: float


_resident: dict[str, Batches] = {}


def step_cost(settings: Settings) -> int:
    """In proportion to a step's activations, and so roughly to its time."""
    return settings.batch_size * (settings.image_size or 0) ** 2 * settings.width * (settings.depth or 4)


def abreast(pool: Pool, settings: Settings, runs: int) -> int:
    """How many runs a worker takes at once, in an estimated 3 GB. One small network leaves a GPU mostly idle."""
    lanes = max(1, min(MOST_LANES, 2**29 // step_cost(settings)))
    return min(lanes, math.ceil(runs / pool.size())) if pool.cuda else 1  # Every GPU gets a share before any is full.


def check_room(data: Data, settings: Settings) -> None:
    require_room(least_bytes(settings, data.batch(settings)), _device())


def advance(data: Data, starts: list[tuple[Settings, bytes | None]], save_every: float | None) -> list[Progress]:
    """Trains runs side by side, each from its checkpoint if it has one, until they end or a checkpoint is due."""
    if data.fingerprint not in _resident:  # The images stay on the device from one run to the next.
        _resident.clear()
        _resident[data.fingerprint] = Batches(data, _device())
    batches = _resident[data.fingerprint]
    each = partial(_in_lanes, batches.device)
    runs = each(lambda start: Run(start[0], batches, unpack(start[1]) if start[1] else None), starts)
    due = time.monotonic() + (sum(run.save_every for run in runs) if save_every is None else save_every)
    steps = [run.steps() for run in runs]
    while not all(run.finished for run in runs):
        each(lambda stepper: next(stepper, None), steps)
        if time.monotonic() >= due:
            break
    return each(_progress, runs)


def _progress(run: Run) -> Progress:
    if run.finished:
        return Progress(run.record(), None, 0)
    return Progress(None, pack(run.checkpoint()), run.total_steps - run.step)


def measure(data: Data, settings: Settings, lanes: int) -> Pace:
    """Times a few real steps of `lanes` runs on one batch of the data."""
    count = data.batch(settings)
    batch = data.train.take(slice(count))
    batches = Batches(data._replace(train=batch, validation=batch, test=batch), _device())
    settings = dataclasses.replace(settings, epochs=10**6)  # The timing must not outlast the schedule.
    (plan,) = batches.epoch(settings, 0)
    each = partial(_in_lanes, batches.device)
    runs = each(lambda _: Run(settings, batches), range(lanes))

    def train() -> None:
        each(lambda run: run.train_on(plan), runs)
        each(lambda run: run.epoch_loss.tolist(), runs)  # Waits for the device.

    seconds, timing = [], 0.0
    for work, window in (
        (lambda: Run(settings, batches), 0.05),
        (train, 1.0),
        (lambda: runs[0].evaluate("test"), 0.2),
    ):
        for _ in range(2):  # The first call compiles and allocates, and on a GPU the second is captured.
            work()
        began, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < window:
            work()
            calls += 1
        seconds.append(elapsed / calls)
        timing += elapsed + 2 * elapsed / calls
    return Pace(seconds[0], seconds[1] / count / lanes, seconds[2] / count, timing)


def _in_lanes[T, R](device: torch.device, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """A `map` that on CUDA does the work of each item on a stream of its own, so that they overlap."""
    results = []
    for lane, item in enumerate(items):
        with torch.cuda.stream(_stream(device, lane)) if device.type == "cuda" else contextlib.nullcontext():
            results.append(function(item))
    return results


@cache
def _stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _device() -> torch.device:
    """Both pools show a worker only its own GPU."""
    return use(devices()[0])
