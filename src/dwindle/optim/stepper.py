"""One step, from the groups to the kernels. It holds an optimizer's caches, and none of its state."""

import gc
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.autograd.graph import increment_version

from dwindle.kernels.queued import has_skipped, is_capturing
from dwindle.kernels.table import CYCLE_STEPS, ETA, GRAD_SQUARES, MAX_GRAD_NORM
from dwindle.optim.clock import Clock
from dwindle.optim.groups import Group, GroupReader
from dwindle.optim.kinds import Member, members_of
from dwindle.optim.norm_scope import NormScope
from dwindle.optim.plan import Plan
from dwindle.schedules import Schedule

if TYPE_CHECKING:
    from dwindle.optim.base import Optimizer

SKIPPED = "a step was skipped, because the norm of its gradients is NaN or infinite: see optimizer.grad_norm"


class Stepper:
    def __init__(self, optimizer: "Optimizer") -> None:
        self.config = optimizer._config
        self.reader = GroupReader(optimizer)
        self.clock = Clock(self.config, self.reader)
        self.lock = threading.RLock()  # The kernels' tables serve one step at a time.
        self.fresh = False  # The optimizer has neither stepped nor loaded.
        self.layout: object = None
        self.members: list[Member] = []
        self.plans: dict[int | None, Plan] = {}  # Of all the parameters, and of single ones by their place.
        self.squares: float | Tensor | None = None
        self.scope = NormScope(self.config.norm_group)

    def step(self, optimizer: "Optimizer") -> None:
        with self.lock:
            if self.fresh:
                self.fresh = False
                self.clock.catch_up(optimizer.param_groups, optimizer.state)
            plan, tensors, moving = self.bind(None, self.read_groups(optimizer), optimizer.state)
            if plan.on_cuda and is_capturing():
                self._check_capture(plan)
            squares = None
            if self.config.max_grad_norm:
                squares = self.squares = self._norm(plan, tensors, optimizer.param_groups)
                if not isinstance(squares, Tensor) and not math.isfinite(squares):
                    warnings.warn(SKIPPED, stacklevel=2)
                    return
                self.reader.settings.put(0, GRAD_SQUARES, squares)
            if self.config.schedule is None:
                self.move(plan, tensors, moving)
            else:
                self._move_on_schedule(optimizer.param_groups, plan, tensors, moving, squares)
            if squares is not None:
                self.report_late_skip()

    def is_wide(self) -> bool:
        """Whether the last step is known to have left no state tensor of under 4 bytes an element."""
        return len(self.plans) == 1 and None in self.plans and self.plans[None].wide

    def report_late_skip(self) -> None:
        if has_skipped(self.reader.settings):
            warnings.warn(SKIPPED, stacklevel=2)

    def _move_on_schedule(
        self, groups: list[Group], plan: Plan, tensors: list[Any], moving: list[Tensor], squares: Any
    ) -> None:
        on_device = plan.queued and (isinstance(squares, Tensor) or self.config.capturable)
        self.clock.read(groups, plan.device if on_device else None)
        # Distributed Checkpoint takes such a step to make the state appear.
        idle = self.reader.all_rates_are_zero() and not is_capturing()
        idle = idle and not (plan.squares(tensors) if squares is None else squares)
        if not idle:
            self.clock.advance(groups, squares < math.inf if isinstance(squares, Tensor) else True)
        self.move(plan, tensors, moving)

    def _check_capture(self, plan: Plan) -> None:
        if not plan.queued:
            raise RuntimeError("a CUDA graph can capture only the Triton kernel, which needs dense CUDA parameters")
        if self.config.schedule is not None and self.clock.tensor is None:
            raise RuntimeError("to capture a schedule in a CUDA graph, pass capturable=True and take a step first")

    def read_groups(self, optimizer: "Optimizer") -> list[Tensor]:
        reader = self.reader
        params = reader.read(optimizer)
        if reader.layout is not self.layout:
            self.members = members_of(optimizer.param_groups, reader.methods)
            self.layout, self.plans = reader.layout, {}
            for column, value in ((ETA, 1.0), (CYCLE_STEPS, 1.0), (MAX_GRAD_NORM, self.config.max_grad_norm or 0.0)):
                reader.settings.put(0, column, value)
        return params

    def bind(self, place: int | None, params: list[Tensor], state: Any) -> tuple[Plan, list[Any], list[Tensor]]:
        plan = self.plans.get(place)
        bound = plan and plan.bind(params, state)
        if not bound:
            if is_capturing():  # Every replay would set the state to zero again.
                raise RuntimeError("take one step with these parameters before capturing step() in a CUDA graph")
            members = self.members if place is None else self.members[place : place + 1]
            with _collector_paused():
                plan = self.plans[place] = Plan(params, members, state, self.reader.settings)
            bound = plan.bind(params, state)
        assert plan and bound  # noqa: PT018
        return plan, *bound

    def move(self, plan: Plan, tensors: list[Any], moving: list[Tensor]) -> None:
        increment_version(moving)  # Autograd cannot see a write through a pointer.
        waiting = iter(plan.kernels)
        try:
            for kernel in waiting:
                kernel.step(tensors)
        except KeyboardInterrupt:
            # It arrives as a fused kernel returns. A checkpoint saved now must be of a whole step.
            for kernel in waiting:
                kernel.step(tensors)
            raise

    def _norm(self, plan: Plan, tensors: list[Any], groups: list[Group]) -> Any:
        """The squared norm: a tensor if the kernels can act on it without the host."""
        config = self.config
        squares = self.scope.total(plan.squares(tensors), groups, plan.device)
        # Any other schedule is a Python function, which needs to know on the host whether the step counts.
        hands_off = config.schedule is None or isinstance(config.schedule, Schedule) or config.capturable
        return squares if plan.queued and hands_off else float(squares)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Loading Numba makes enough objects to set off a full collection, which is a third of the first step."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
