"""One search from end to end: its runs, its table and its report."""

import contextlib
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from dwindle.study.report.tuning import write_report
from dwindle.study.runs import open_pool
from dwindle.study.runs.files import exclusive
from dwindle.study.runs.store import Json, Store
from dwindle.study.search.choice import Point
from dwindle.study.tuning.function import InFile, Parcel, Train, name_of, require_signature
from dwindle.study.tuning.losses import grid
from dwindle.study.tuning.request import Request
from dwindle.study.tuning.runner import Result, Runner
from dwindle.study.tuning.search import search

COLUMNS = ("lr", "weight_decay", "seed", "loss", "seconds", "function", "role", "chosen")


def run_search(
    given: Train | InFile, request: Request, out: Path | None, workers: int | None, ray: str | None, reuse: bool
) -> tuple[Json, str]:
    """Returns the report, as plain values and as text."""
    here = Path.cwd()  # The user's code may change directory.
    train = given.load() if isinstance(given, InFile) else given
    require_signature(train)
    name = given.name if isinstance(given, InFile) else name_of(train)
    out = here / (out or Path("runs", f"tune-{given.path.stem if isinstance(given, InFile) else name}")).expanduser()
    parcel = Parcel.of(given) if ray or (workers or 1) > 1 else None

    with exclusive(out), contextlib.ExitStack() as stack:
        store = Store(out, Result.from_dict)
        runner = Runner(train, store, request.runs, reuse)
        # Workers start only when a run is missing.
        pool_for = cache(lambda: stack.enter_context(contextlib.closing(open_pool(workers, ray, request.runs))))
        measure = partial(runner.in_workers, pool_for, parcel) if parcel else runner.in_this_process
        ranked: list[Point] = []
        try:
            if request.is_grid:
                losses = grid(request.rates, request.decays, request.runs, measure)
            else:
                losses = search(request.rates[0], request.decays[0], request.runs, measure)
            ranked = losses.ranked()
        except KeyboardInterrupt:
            print(f"Stopped. The same call goes on from the runs that are saved in {out}.", flush=True)
            raise
        finally:
            store.write_table(COLUMNS, _rows(store, runner.used, ranked[:1]))
        summary, text = write_report(name, request, losses.points(), ranked, out)
    if not ranked:
        lowest = min(point.lr for point in losses.points())
        raise ValueError(
            f"every setting gave NaN or infinity, down to lr={lowest:g}: give a lower lr, or look for a fault in "
            f"{name}. The runs are in {summary['table']}"
        )
    return summary | {"runs": len(runner.used), "trained": runner.trained}, text


def _rows(store: Store[Result], used: list[Result], best: list[Point]) -> Iterator[dict[str, object]]:
    keys = {result.key for result in used}
    for result in sorted(store.records.values(), key=lambda result: result.finished_at):
        is_used = result.key in keys
        yield result.trial._asdict() | {
            "run": result.key,
            "loss": result.loss,
            "seconds": round(result.seconds, 3),
            "function": result.function,
            "role": "used" if is_used else "earlier",
            "chosen": is_used and any(point[:2] == result.trial[:2] for point in best),
        }
