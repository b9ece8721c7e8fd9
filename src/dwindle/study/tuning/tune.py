"""The public function."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from dwindle.study.runs import check_workers
from dwindle.study.tuning.request import Request, Values


@dataclass(frozen=True)
class Best:
    """`loss` is the mean over the seeds that this setting got."""

    lr: float
    weight_decay: float
    loss: float
    summary: dict[str, object] = field(repr=False, compare=False)  # All that `dwindle tune --json` prints.


def tune(
    train: Callable[..., object],
    lr: Values = 1e-3,
    weight_decay: Values = 0.1,
    runs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    steps: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    reuse: bool = False,
) -> Best:
    """Finds the rate and decay at which `train(lr=, weight_decay=, seed=)` returns the lowest validation loss.

    `lr` and `weight_decay` are a guess, in torch's unit, that may be 30 times off. The search takes `runs` runs
    (16), and spends the last fifth on more seeds. Lists give a plain grid instead.

    Each finished run is kept under `out` with a report, and the same call goes on after a stop. Runs of a function
    that has changed since count only with `reuse`. `steps`, the length of a run, lets the report give the paper's
    normalized decay. Runs happen in this process, unless `workers` or the address of a `ray` cluster is given.

    It prints its verdict, and returns the best `lr` and `weight_decay`, their mean `loss`, and a `summary`.

    Examples:
        >>> def train(lr, weight_decay, seed):
        ...     return abs(lr - 0.01) + abs(weight_decay - 0.1)
        >>> best = dwindle.tune(train, lr=[0.001, 0.01], weight_decay=[0, 0.1], out="runs/mine")  # doctest: +ELLIPSIS
        1/4 ...
        Choice:  lr=0.01, weight_decay=0.1, ...
        >>> best.lr, best.weight_decay
        (0.01, 0.1)
    """
    request = Request.checked(lr, weight_decay, runs, steps)
    check_workers(workers, ray)
    from dwindle.study.tuning.session import run_search  # It needs the extra that was just checked.

    summary, text = run_search(train, request, None if out is None else Path(out), workers, ray, reuse)
    print(f"\n{text}")
    return Best(summary["lr"], summary["weight_decay"], summary["loss"], summary)
