"""From settings to an optimizer. One call is both made and printed, so the report's line is what ran."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

import dwindle
from dwindle.optim.optimizer import Optimizer
from dwindle.study.settings import OPTIMIZERS, Settings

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


# For a run of so many steps, each schedule but restarts.
SCHEDULES: dict[str, Callable[[int], Call]] = {
    "constant": lambda steps: Call("step_drop", {"milestones": []}),
    "drops": lambda steps: Call("step_drop", {"milestones": sorted({max(1, round(steps * part)) for part in DROPS})}),
    "cosine": lambda steps: Call("cosine", {"steps": steps}),
    "linear": lambda steps: Call("linear", {"steps": steps}),
    "wsd": lambda steps: Call("wsd", {"steps": steps, "cooldown": max(1, steps // 5)}),
}


def recipe(settings: Settings, epoch_steps: int) -> Call:
    steps, own = settings.epochs * epoch_steps, OPTIMIZERS[settings.optimizer]
    keywords: dict[str, object] = {"lr": settings.lr}
    if settings.betas != own.betas:
        keywords["betas"] = settings.betas
    if settings.momentum != own.momentum or settings.optimizer == "SGD":  # Whose own default is 0.
        keywords["momentum"] = settings.momentum
    if settings.unit:
        keywords[settings.unit] = settings.amount
    elif settings.optimizer.endswith("WR"):
        keywords["normalized_decay"] = 0.025  # The paper's, at every rate. Stored runs were trained so.
    if settings.max_grad_norm:
        keywords["max_grad_norm"] = settings.max_grad_norm

    schedule = _schedule(settings, epoch_steps)
    if settings.optimizer.endswith("WR"):
        keywords |= schedule.keywords
    elif settings.schedule != "constant" or settings.warmup:
        keywords["schedule"] = schedule
    if settings.unit == "normalized_decay" and schedule.name == "step_drop":  # It does not know the run's length.
        keywords["total_steps"] = steps
    return Call(settings.optimizer, keywords)


def optimizer_for(model: nn.Module, settings: Settings, epoch_steps: int, capturable: bool) -> Optimizer:
    call = recipe(settings, epoch_steps)
    if settings.optimizer == "Muon":
        return call.make(dwindle.muon_groups(model))
    return call.make(model.parameters(), capturable=capturable)


def line_of_code(settings: Settings, epoch_steps: int) -> str:
    params = "dwindle.muon_groups(model)" if settings.optimizer == "Muon" else "model.parameters()"
    return recipe(settings, epoch_steps).code(params)


def _schedule(settings: Settings, epoch_steps: int) -> Call:
    steps = settings.epochs * epoch_steps
    if mult := settings.cycle_mult:
        first = settings.first_cycle * epoch_steps if settings.first_cycle else steps // (1 + mult + mult**2)
        peaks = {} if settings.peak_mult is None else {"peak_mult": settings.peak_mult}
        call = Call("restarts", {"first_cycle": max(1, round(first)), "cycle_mult": mult, **peaks})
    else:
        call = SCHEDULES[settings.schedule](steps)
    warmup = {"warmup": max(1, round(settings.warmup * epoch_steps))} if settings.warmup else {}
    return Call(call.name, {**call.keywords, **warmup})
