"""From settings to an optimizer. One call is both made and printed, so the report's line is what ran."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import dwindle
from dwindle.study.settings import Settings

DROPS = 0.3, 0.6, 0.8  # The paper's epochs 30, 60 and 80 of 100.


class Call(NamedTuple):
    """A call of one of dwindle's public names."""

    name: str
    keywords: Mapping[str, object]

    def make(self, *args: object, **more: object) -> Any:
        keywords = {key: value.make() if isinstance(value, Call) else value for key, value in self.keywords.items()}
        return getattr(dwindle, self.name)(*args, **keywords, **more)

    def code(self, *args: str) -> str:
        keywords = [
            f"{key}={value.code() if isinstance(value, Call) else value}" for key, value in self.keywords.items()
        ]
        return f"dwindle.{self.name}({', '.join([*args, *keywords])})"


def recipe(settings: Settings, epoch_steps: int) -> Call:
    steps = settings.epochs * epoch_steps
    keywords: dict[str, object] = {"lr": settings.lr}
    if settings.optimizer == "SGD":
        keywords["momentum"] = 0.9  # The paper's, which SGDW has by default.
    if settings.unit:
        keywords[settings.unit] = settings.amount
    elif settings.optimizer.endswith("WR"):
        keywords["normalized_decay"] = 0.025  # The paper's, at every rate. Stored runs were trained so.
    if mult := settings.cycle_mult:
        first = settings.first_cycle * epoch_steps if settings.first_cycle else steps // (1 + mult + mult**2)
        cycles = {"first_cycle": max(1, round(first)), "cycle_mult": mult}
        keywords |= cycles if settings.optimizer.endswith("WR") else {"schedule": Call("restarts", cycles)}
    elif settings.schedule == "cosine":
        keywords["schedule"] = Call("cosine", {"steps": steps})
    else:
        if settings.schedule == "drops":
            milestones = sorted({max(1, round(steps * part)) for part in DROPS})
            keywords["schedule"] = Call("step_drop", {"milestones": milestones})
        if settings.unit == "normalized_decay":
            keywords["total_steps"] = steps
    return Call(settings.optimizer, keywords)
