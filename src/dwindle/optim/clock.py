"""The position in the schedule. It is the key "clock" of each group, so that checkpoint tools keep it."""

from typing import Any

import torch
from torch import Tensor

from dwindle import checks
from dwindle.kernels.queued import is_capturing, keep_for_replay
from dwindle.kernels.table import CYCLE_STEPS, ETA
from dwindle.kernels.tensor import TORCH
from dwindle.optim.groups import Group, GroupReader
from dwindle.optim.options import Config
from dwindle.schedules import Schedule
from dwindle.units import WELL_ABOVE_ONE


def now(groups: list[Group]) -> int:
    return checks.whole("the clock", groups[0].get("clock", 0)) if groups else 0


def pace(config: Config, clock: int) -> tuple[float, int]:
    """η, and the length of the cycle."""
    if config.schedule is None:
        return 1.0, 1
    eta = config.schedule(clock)
    if not (type(eta) is float and 0 <= eta <= 1):
        eta = checks.number(f"schedule({clock})", eta)
    return eta, config.cycle_steps(clock) or 1


class Clock:
    """Counts on the host or, where only the device knows whether a step was taken, in a tensor there."""

    def __init__(self, config: Config, reader: GroupReader) -> None:
        self.config, self.reader = config, reader
        self.count = 0  # On the device, this is an upper bound.
        self.tensor: Tensor | None = None

    def catch_up(self, groups: list[Group], state: Any) -> None:
        """ZeroRedundancyOptimizer loads state without telling us, and a checkpoint of torch's has no clock."""
        if self.config.schedule is not None and not now(groups):
            for group in groups:
                group["clock"] = max((int(s.get("step", 0)) for s in state.values()), default=0)

    def read(self, groups: list[Group], device: torch.device | None) -> None:
        """Put this step's η into the settings."""
        config, settings = self.config, self.reader.settings
        clock = groups[0].get("clock", 0)
        if device is None:
            self.tensor, self.count = None, clock if type(clock) is int and clock >= 0 else now(groups)
            eta, length = pace(config, self.count)
            if eta > WELL_ABOVE_ONE and "base_lr" in groups[0]:
                self.reader.warn("above", f"the schedule gives η = {eta:.3g}, and the decay grows with it. Peak at 1.")
        else:
            if self.tensor is None or clock is not self.tensor:
                self.count = now(groups)
                with torch.inference_mode(False):
                    self.tensor = torch.full((), self.count, dtype=torch.float64, device=device)
            eta, length = self._device_pace(self.tensor)
            if is_capturing():
                keep_for_replay(self.tensor)
        settings.put(0, ETA, eta)
        settings.put(0, CYCLE_STEPS, length)
        if self._past_end() and "end" not in self.reader.warned and not (device and is_capturing()):
            self.count = now(groups)
            if self._past_end():
                self.reader.warn(
                    "end", f"step {self.count} is past the end of {config.schedule}, so it stays at its floor."
                )

    def advance(self, groups: list[Group], taken: bool | Tensor = True) -> None:
        self.count += 1
        clock = self.count if self.tensor is None else self.tensor.add_(taken)
        for group, copy in zip(groups, self.reader.copies):  # noqa: B905
            group["clock"] = copy["clock"] = clock

    def _past_end(self) -> bool:
        cycle = self.config.cycle(self.count)
        return cycle is not None and self.count >= cycle[1]

    def _device_pace(self, clock: Tensor) -> tuple[Any, Any]:
        schedule: Any = self.config.schedule
        if not isinstance(schedule, Schedule):
            try:
                return schedule(clock), 1
            except Exception as error:
                error.add_note("With capturable=True a schedule gets its step as a tensor: use torch operations on it.")
                raise
        start, end = schedule.cycle(TORCH, clock) or (0, 1)
        return schedule.at(TORCH, clock), end - start
