"""What every optimizer has. A subclass names torch's class, its arguments and its `Algorithm`."""

import math
import threading
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from dwindle import torch_compat
from dwindle.kernels import atomic
from dwindle.kernels.cuda.queued import has_skipped, is_capturing
from dwindle.kernels.table import GRAD_SQUARES, Action, Number
from dwindle.optim import backward, checkpoint, clock, decay, deepspeed, description, rounding, scaler
from dwindle.optim.groups import Groups, Reading
from dwindle.optim.norm import NormScope
from dwindle.optim.options import Config
from dwindle.optim.plan import Bound, Plan
from dwindle.optim.spec import Algorithm, Group, Spec
from dwindle.optim.state import REAL, made_ready, spec_of
from dwindle.schedules import Schedule

SKIPPED = "a step was skipped, because the norm of its gradients is NaN or infinite: see optimizer.grad_norm"


class Optimizer(torch.optim.Optimizer):
    """What every optimizer adds to `torch.optim.Optimizer`. A deep copy or a pickle takes the same steps.

    Examples:
        >>> isinstance(dwindle.AdamW(model.parameters()), torch.optim.AdamW)
        True
    """

    algorithm: ClassVar[Algorithm]

    def __init__(self, params: ParamsT, options: Mapping[str, object], **arguments: Any) -> None:
        config = Config(type(self).__name__, options, arguments)
        self._start(config, tuple(arguments), alphas=[], mirrored={}, first_count=0)
        self.spec.check_arguments(arguments)
        chosen = config.inherited_decay
        in_torch_unit = chosen and chosen.keyword == "weight_decay"
        arguments["weight_decay"] = decay.amount(self.spec, chosen, 0, 0, "") if chosen and in_torch_unit else 0.0
        self._built = False
        super().__init__(params, **arguments)
        if not self._groups.inherited:
            decay.refuse_unused(self.spec, self._groups.alpha(self.param_groups, 0), self.defaults)
        self._built, self._fresh = True, True
        given, reading = self._groups.restart(self.param_groups)
        self._first_count, self._shards = rounding.first_count(self, given), deepspeed.Shards(given)
        self._plan(reading).claim(given, reading.members)

    def _start(
        self, config: Config, keys: tuple[str, ...], alphas: list[float], mirrored: dict[int, Group], first_count: int
    ) -> None:
        self.config, self.spec = config, Spec(type(self).__name__, self.algorithm, config, keys)
        self._groups, self._first_count = Groups(self.spec, alphas, mirrored), first_count
        self._clock = clock.Clock(config, self._groups.warn)
        self._scope, self._shards = NormScope(config.norm_group), deepspeed.Shards([])
        self._plans: dict[int | None, Plan] = {}  # Of all the parameters, and of single ones by their index.
        self._lock = threading.RLock()  # The kernels' tables serve one step at a time.
        self._squares: Number | None = None
        self._built, self._fresh = True, False

    def add_param_group(self, param_group: Group) -> None:
        """As in torch. A group added after construction takes the first group's α and the current clock.

        Without a decay of its own it gets the constructor's, whatever `defaults` holds by then. If the other groups
        have names, as those of `param_groups` do, it needs them too.

        Examples:
            >>> optimizer = dwindle.AdamW([model.weight], lr=0.5, decay=0.125)
            >>> optimizer.add_param_group({"params": [model.bias], "lr": 0.25})
            >>> [row["shrink"] for row in optimizer.describe()]
            [0.125, 0.0625]
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        given = dict(param_group)
        keys, alpha = self._groups.check_new(self.param_groups, given, self.defaults, self._built)
        super().add_param_group(param_group)
        self._groups.add(given | {"params": param_group["params"]}, alpha, self._built)
        param_group |= keys

    @torch_compat.never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step every parameter that has a gradient, after `closure` if there is one, and return what that returns.

        Its finer differences from torch's:

        - Hooks get the closure by position. `make_fx` and `FakeTensorMode` are refused.
        - A gradient in another layout than its parameter is copied. Two parameters over one storage get a warning.
        - A sparse gradient costs only its rows under `Adagrad`, or `SGD` without momentum, if there is no decay.
        - A model that is cast or moved between steps takes its state along.
        - `foreach` and `fused` choose nothing, but with `fused=True` a `GradScaler` leaves unscaling to the step.
        - In float32, an `eps` under about 3e-18 acts as that floor. On x86, the kernel flushes denormals to zero.
        - On CUDA, the step counts stay on the GPU.
        - Under L2, an infinite weight counts as the largest finite number in the penalty.
        - Optimizers may step in several threads at once, and in a forked child.

        Examples:
            >>> optimizer = dwindle.AdamW(model.parameters())
            >>> model(inputs).sum().backward()
            >>> optimizer.step()
        """
        # torch has put its wrapper, which runs the hooks, around any step() of a subclass.
        if torch_compat.is_observed(self) and type(self).step.__code__ is not _observed_step.__code__:
            return _observed_step(self) if closure is None else _observed_step(self, closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # So torch does not wrap it.

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._lock:
            params, reading = self._read_groups()
            overflow = scaler.unscale(self, params) if "found_inf" in vars(self) else None
            bound = self._plan(reading).bind(params, self.state)
            if bound.batch.on_cuda and is_capturing():
                self._check_capture(bound)
            squares = self._norm(bound, params) if self.config.max_grad_norm else None
            # A step is taken if this is None, or else finite and not negative. On a GPU the kernels decide.
            gate = squares if overflow is None else scaler.gate(squares, overflow, self._stays_on_device(bound))
            if isinstance(gate, float) and not 0 <= gate < math.inf:
                atomic.run(bound.changes)
                if gate != scaler.OVERFLOW:
                    warnings.warn(SKIPPED, stacklevel=2)
                return loss
            if gate is not None or reading.settings.live:
                reading.settings.put(0, GRAD_SQUARES, 0.0 if gate is None else gate)
            bound.take(() if self.config.schedule is None else self._read_clock(reading, bound, gate))
            if squares is not None and has_skipped(reading.settings):
                warnings.warn(SKIPPED, stacklevel=2)
        return loss

    def _read_groups(self) -> tuple[list[Tensor], Reading]:
        if torch_compat.is_tracing():
            raise RuntimeError("make_fx and FakeTensorMode cannot trace dwindle's step: call it outside of them")
        if self._fresh:
            clock.catch_up(self.config, self.param_groups, self.state.values())
            rounding.begin(self)
            self._fresh = False
        return self._groups.read(self.param_groups)

    def _plan(self, reading: Reading, index: int | None = None) -> Plan:
        plan = self._plans.get(index)
        if plan is None or plan.settings is not reading.settings:
            members = reading.members if index is None else [reading.members[index]]
            plan = self._plans[index] = Plan(members, reading.settings, self._first_count)
        return plan

    def _check_capture(self, bound: Bound) -> None:
        if not bound.queued:
            raise RuntimeError("a CUDA graph can capture only the Triton kernel, which needs dense CUDA parameters")
        if self.config.schedule is not None and self._clock.tensor is None:
            raise RuntimeError("to capture a schedule in a CUDA graph, pass capturable=True and take a step first")

    def _norm(self, bound: Bound, params: list[Tensor]) -> Number:
        """The sum of the squared gradients: a tensor if the kernels can act on it without the host."""
        self._shards.refuse_clipping(params)
        under_zero = "norm_group" in self.param_groups[0]
        squares = self._squares = self._scope.total(bound.squares(), params, bound.batch.device, under_zero)
        return squares if self._stays_on_device(bound) else float(squares)

    def _stays_on_device(self, bound: Bound) -> bool:
        """A user's schedule is a Python function, which needs to know on the host whether the step counts."""
        schedule = self.config.schedule
        return bound.queued and bool(schedule is None or isinstance(schedule, Schedule) or self.config.capturable)

    def _read_clock(self, reading: Reading, bound: Bound, gate: Number | None) -> list[Action]:
        """Set this step's η, and return the actions that count the step."""
        on_device = bound.queued and (isinstance(gate, Tensor) or self.config.capturable)
        counted = self._shards.is_later_one(bound.params)
        self._clock.read(self.param_groups, reading.settings, bound.batch.device if on_device else None, counted)
        if counted:
            return []
        # Distributed Checkpoint takes such a step to make the state appear.
        if reading.settings.has_no_rate() and not is_capturing() and not (gate or bound.squares()):
            return []
        return self._clock.tick(
            self.param_groups, (gate >= 0) & (gate < math.inf) if isinstance(gate, Tensor) else True
        )

    @torch_compat.never_compiled
    def step_in_backward(self, loss: Tensor) -> None:
        """In place of `loss.backward(); optimizer.step()`: step each parameter as its gradient arrives, and free it.

        Refused before anything moves are `max_grad_norm`, an initialized `torch.distributed`, the capture of a CUDA
        graph, parameters that share memory, reentrant checkpointing, and a loss scaled by a `GradScaler`, which shows
        as a float32 tensor factor that is a power of two from 128 up.

        Gradients of an earlier `backward()` join the step. If the backward pass fails, the parameters that it had
        reached have moved. So has a weight that the forward pass used through `.detach()` or `.data` before it used the
        weight itself. With `.detach()` autograd raises an error. With `.data`, or `.detach()` inside checkpointing, the
        gradients are wrong.

        Examples:
            >>> dwindle.AdamW(model.parameters()).step_in_backward(model(inputs).sum())
            >>> model.weight.grad is None
            True
        """
        params, reading = self._read_groups()
        trained = {i: param for i, param in enumerate(params) if param.requires_grad or param.grad is not None}
        backward.refuse_misuse(self.config, loss, list(trained.values()))
        self._plan(reading).check(trained, self.state)
        torch_compat.tell_schedulers_of_a_step(self)
        self.profile_hook_step(lambda *_: self._step_during(loss, trained))(self)

    def _step_during(self, loss: Tensor, trained: dict[int, Tensor]) -> None:
        idle = False

        def step_one(index: int, param: Tensor) -> None:
            nonlocal idle
            bound = self._plan(reading, index).bind([param], self.state)
            idle = idle and not bound.squares()
            bound.take([partial(setattr, param, "grad", None)])

        with self._lock:
            _, reading = self._read_groups()  # A hook may have edited them.
            reading.settings.put(0, GRAD_SQUARES, 0.0)
            if self.config.schedule is not None:
                self._clock.read(self.param_groups, reading.settings, None)
            idle = reading.settings.has_no_rate()
            backward.run(loss, trained, step_one)
            if self.config.schedule is not None and not idle:
                atomic.run(self._clock.tick(self.param_groups))

    @property
    def schedule(self) -> Callable[[int], float] | None:
        """The function that gives η, or None.

        Examples:
            >>> dwindle.AdamWR(model.parameters(), first_cycle=10).schedule(10)
            1.0
        """
        return self.config.schedule

    @property
    def cycle_ended(self) -> bool:
        """True after the step that ends a cycle. These are the weights that the paper recommends keeping.

        Examples:
            >>> optimizer = dwindle.AdamWR(model.parameters(), first_cycle=2)
            >>> for _ in range(2):
            ...     optimizer.step_in_backward(model(inputs).sum())
            ...     print(optimizer.cycle_ended)
            False
            True
        """
        now = clock.now(self.config, self.param_groups)
        cycle = self.config.cycle(now - 1) if now else None
        return cycle is not None and cycle[1] == now

    @property
    def grad_norm(self) -> Tensor | None:
        """Under `max_grad_norm`, the norm of the last step's gradients before clipping. Otherwise None.

        Examples:
            >>> optimizer = dwindle.AdamW(model.parameters(), max_grad_norm=1.0)
            >>> model.bias.grad = torch.tensor([3.0, 4.0])
            >>> optimizer.step()
            >>> optimizer.grad_norm
            tensor(5.)
        """
        if self._groups.reading and has_skipped(self._groups.reading.settings):
            warnings.warn(SKIPPED, stacklevel=2)
        if (squares := self._squares) is None:
            return None
        double = any(REAL.get(p.dtype) == "float64" for g in self.param_groups for p in g["params"][:1])
        device = squares.device if isinstance(squares, Tensor) else "cpu"
        return torch.as_tensor(squares**0.5, dtype=torch.float64 if double else torch.float32, device=device)

    def describe(self) -> description.Description:
        """For each group: its size, the rate and shrink of the next step, and its decay in every unit.

        Examples:
            >>> print(dwindle.AdamW(model.parameters(), timescale=1000).describe())
            group  tensors  parameters  lr     shrink  kind       weight_decay  decay  normalized_decay  timescale  l2
            0      2        22          0.001  0.001   decoupled  1             0.001  -                 1000       -
        """
        with self._lock:
            return description.describe(self._groups, self.param_groups)

    def state_dict(self) -> StateDict:
        """torch's two keys, with the state as it is stored. It loads under `weights_only=True`.

        It has neither the schedule nor `max_grad_norm`. `step` is a float32, which stops at 2²⁴ as in torch, or a
        float64 where anything is rounded stochastically. `SGD` has one only under rounding or clipping. If the count
        that seeds the noise differs from it, as after `state.clear()`, `step` carries the difference, modulo 2²⁸, in
        units of 2⁻²⁹. A DTensor's int16 is widened to int32, since neither gloo nor NCCL carries int16.

        Examples:
            >>> list(dwindle.AdamW(model.parameters()).state_dict())
            ['state', 'param_groups']
        """
        finish = partial(checkpoint.finished, self.spec, self.param_groups)
        with self.register_state_dict_post_hook(lambda _, saved: finish(saved), prepend=True):
            return super().state_dict()

    @torch_compat.never_compiled
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a checkpoint of ours or of torch's, in any storage format. If it is refused, nothing has changed.

        - As in torch, its settings replace the constructor's. There is a warning if that changes the decay.
        - The constructor keeps its schedule, its clipping and, unless under `preserve_state_dtype_on_load()`, its
          format. It keeps its decay if the checkpoint's is of the other kind, L2 against decoupled.
        - A missing clock comes from the step counts, and `schedule=` goes on from a scheduler's `initial_lr`. torch's
          `SGD` stores no count, so there a schedule starts at 0, with a warning.
        - Parameters are matched by name if both sides have names, without the prefixes of `torch.compile` and DDP, and
          otherwise by order.
        - `SGD`, `SGDW` and `RMSprop` refuse each other's checkpoints, whose `momentum_buffer`s mean different things.

        Examples:
            >>> saved = torch.optim.AdamW(model.parameters(), lr=0.5).state_dict()
            >>> optimizer = dwindle.AdamW(model.parameters(), moments="compact")
            >>> optimizer.load_state_dict(saved)
            >>> optimizer.param_groups[0]["lr"]
            0.5
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"expected the dict that state_dict() returned, not {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        for hook in torch_compat.load_hooks(self, "pre"):
            result = hook(self, state_dict)
            state_dict = state_dict if result is None else result
        state, changes = checkpoint.loaded(self.spec, self.param_groups, state_dict)
        atomic.run([*changes, partial(vars(self).update, state=state, _plans={}, _squares=None, _fresh=False)])
        self._groups.restart(self.param_groups)
        rounding.begin(self)
        for hook in torch_compat.load_hooks(self, "post"):
            hook(self)

    def _make_state(self) -> None:
        """For a class whose state exists before its first step."""
        params, reading = self._groups.read(self.param_groups)
        for param, member in zip(params, reading.members, strict=True):
            if param.dtype in REAL:
                self.state[param] = made_ready(param, {}, spec_of(param, member.method, member.name), member.group)

    def __getstate__(self) -> dict[str, Any]:
        params = [param for group in self.param_groups for param in group["params"]]
        ours = {"_config": self.config, "_alphas": self._groups.alphas, "_mirrored": self._groups.mirrored}
        return super().__getstate__() | ours | {"_first_count": self._first_count, "_memos": rounding.memos(params)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_config" in state:  # Some hosts pass only `state` and `param_groups`.
            config, alphas, mirrored = map(state.pop, ("_config", "_alphas", "_mirrored"))
            self._start(config, tuple(state["defaults"]), alphas, mirrored, state.pop("_first_count", 0))
            rounding.restore(state.pop("_memos", ()))
        torch.optim.Optimizer.__setstate__(self, state)  # torch's AdamW would make every group decoupled.


class NotInTorch(torch.optim.Optimizer):
    """Stands where torch's class would, for an optimizer that torch lacks."""

    def __init__(self, params: ParamsT, **defaults: object) -> None:
        super().__init__(params, defaults)


_observed_step = torch.optim.Optimizer.profile_hook_step(Optimizer._step)
