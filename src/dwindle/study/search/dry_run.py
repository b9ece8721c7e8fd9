"""How long the rest of a study will take, from a few real steps."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from dwindle.study.runs.pool import Pool
from dwindle.study.search.grid import Grid
from dwindle.study.training.tasks import Pace, abreast, measure

DRAWING = 2.0, 0.4  # Seconds for a report, and more for each panel. Only a small study notices them.


class Estimate(NamedTuple):
    runs: int
    finished: int
    workers: int
    seconds: float


def dry_run(grid: Grid, open_pool: Callable[[int], Pool], began: float) -> Estimate:
    """The real command will also pay for all since `began`: imports, reading the images and starting the workers."""
    runs = grid.runs()
    if not (missing := grid.missing(runs)):
        return Estimate(len(runs), len(runs), 0, 0.0)
    paces: dict[tuple[object, ...], Pace] = {}
    seconds = []
    with contextlib.closing(open_pool(len(missing))) as pool:
        workers = pool.size()
        for key, run in missing.items():
            data = grid.data(run)
            shape = (data.fingerprint, run.depth, run.width, run.batch_size, run.precision, run.augment)
            if shape not in paces:  # All workers at once, since they slow each other down.
                futures = [pool.submit(measure, data, run, abreast(pool, run, len(missing))) for _ in range(workers)]
                samples = [future.result() for future in futures]
                paces[shape] = Pace(*(sum(values) / workers for values in zip(*samples, strict=True)))
            pace, steps = paces[shape], grid.steps_left(key, run)
            trained = steps / data.epoch_steps(run) * len(data.train.labels)
            evaluated = math.ceil(steps / data.eval_steps(run)) * (len(data.validation.labels) + len(data.test.labels))
            seconds.append(pace.start + pace.training * trained + pace.evaluation * evaluated)
    starting = time.monotonic() - began - sum(pace.timing for pace in paces.values())
    training, drawing = max(sum(seconds) / workers, *seconds), DRAWING[0] + DRAWING[1] * len(grid.study.panels)
    return Estimate(len(runs), len(runs) - len(missing), workers, starting + training + drawing)
