"""A study's results.csv: a row for each evaluation of each run, with all that the report is made from."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from dwindle.study.settings import OPTIONS, later_defaults, written
from dwindle.study.training.records import Evaluation, Record


class Place(NamedTuple):
    """What a run is in today's study file."""

    arm: str = ""
    role: str = "earlier"
    chosen: bool = False
    validation_images: int | None = None
    test_images: int | None = None


LATER = tuple(later_defaults("AdamW"))  # They go last, so that the first columns stay where they were.
FIRST = tuple(name for name in OPTIONS if name not in LATER)
COLUMNS = (*FIRST, "images", "top", "ran_in", "result", *Evaluation._fields, *LATER, *Place._fields)


def rows(records: Mapping[str, Record], places: Iterable[tuple[str, Place]]) -> Iterator[dict[str, object]]:
    """A run that two arms share has rows in both. `result` marks the evaluation that stands for its run."""
    found: dict[str, list[Place]] = {}
    for key, place in places:
        found.setdefault(key, []).append(place)
    for key, record in sorted(records.items()):
        run = vars(record.settings) | {"run": key, "data": record.data_name, "images": record.fingerprint}
        run |= {"top": record.top, "ran_in": record.ran_in, "betas": run["betas"] and written(run["betas"])}
        result = record.history[-1] if record.diverged else record.result
        for place in found.get(key, [Place()]):
            yield from (run | place._asdict() | row._asdict() | {"result": row is result} for row in record.history)
