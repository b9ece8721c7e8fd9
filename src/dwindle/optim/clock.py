"""The position in the schedule. It is the key "clock" of each group, so that checkpoint tools keep it."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import setitem

import torch
from torch import Tensor

from dwindle import checks
from dwindle.kernels import atomic
from dwindle.kernels.cuda.queued import is_capturing, keep_for_replay
from dwindle.kernels.table import CYCLE_STEPS, ETA, Action, Number, Settings
from dwindle.kernels.tensor.arrays import TORCH
from dwindle.ops import Value
from dwindle.optim.options import Config
from dwindle.optim.spec import Group
from dwindle.optim.state import State
from dwindle.schedules import Schedule
from dwindle.units import WELL_ABOVE_ONE


def now(config: Config, groups: list[Group]) -> int:
    clock = groups[0].get("clock", 0) if groups and config.schedule is not None else 0
    return clock if type(clock) is int and clock >= 0 else checks.whole("the clock", clock)


def pace(config: Config, clock: int) -> tuple[float, int]:
    """η, and the length of the cycle."""
    if config.schedule is None:
        return 1.0, 1
    eta = config.schedule(clock)
    if not (type(eta) is float and 0 <= eta <= 1):
        eta = checks.number(f"schedule({clock})", eta)
    return eta, config.cycle_steps(clock) or 1


def catch_up(config: Config, groups: list[Group], states: Iterable[State]) -> None:
    """ZeroRedundancyOptimizer loads state without telling us, and a checkpoint of torch's has no clock."""
    if config.schedule is not None and not now(config, groups):
        atomic.run(_set(groups, max((int(state.get("step", 0)) for state in states), default=0)))


class Clock:
    """Counts on the host or, where only the device knows whether a step was taken, in a tensor there."""

    def __init__(self, config: Config, warn: Callable[[str, str], None]) -> None:
        self.config, self.warn = config, warn
        self.count = 0  # On the device, this is an upper bound.
        self.tensor: Tensor | None = None
        self.ended = False

    def read(self, groups: list[Group], settings: Settings, device: torch.device | None, counted: bool = False) -> None:
        """Put this step's η into the settings. `counted` says that the clock has already ticked for it."""
        eta: Number
        if device is None:
            self.tensor, self.count = None, now(self.config, groups)
            eta, length = pace(self.config, self.count - counted)
            if eta > WELL_ABOVE_ONE and "base_lr" in groups[0]:
                self.warn("above", f"the schedule gives η = {eta:.3g}, and the decay grows with it. Peak at 1.")
        else:
            tensor = groups[0].get("clock")
            if not isinstance(tensor, Tensor) or tensor is not self.tensor:
                self.count = now(self.config, groups)
                with torch.inference_mode(False):
                    tensor = torch.full((), self.count, dtype=torch.float64, device=device)
                self.tensor = tensor
            eta, length = _device_pace(self.config.schedule, tensor - 1 if counted else tensor)
            if is_capturing():
                keep_for_replay(tensor)
        settings.put(0, ETA, eta)
        settings.put(0, CYCLE_STEPS, length)
        if not (self.ended or counted) and self._is_past_the_end() and not (device and is_capturing()):
            self.count = now(self.config, groups)
            if ended := self._is_past_the_end():
                self.ended = ended
                self.warn(
                    "end", f"step {self.count} is past the end of {self.config.schedule}, so it stays at its floor."
                )

    def tick(self, groups: list[Group], taken: bool | Tensor = True) -> list[Action]:
        """The actions that count a step."""
        self.count += 1
        if self.tensor is None:
            return _set(groups, self.count)
        return [partial(self.tensor.add_, taken), *_set(groups, self.tensor)]

    def _is_past_the_end(self) -> bool:
        cycle = self.config.cycle(self.count)
        return cycle is not None and self.count >= cycle[1]


def _set(groups: list[Group], clock: int | Tensor) -> list[Action]:
    return [partial(setitem, group, "clock", clock) for group in groups]


def _device_pace(schedule: Value, clock: Tensor) -> tuple[Value, Value]:
    if isinstance(schedule, Schedule):
        start, end = schedule.cycle(TORCH, clock) or (0, 1)
        return schedule.at(TORCH, clock), end - start
    try:
        return schedule(clock), 1
    except Exception as error:
        error.add_note("With capturable=True a schedule gets its step as a tensor: use torch operations on it.")
        raise
