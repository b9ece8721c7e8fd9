"""What every optimizer has. A subclass names torch's class, its arguments and its rule."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.autograd import profiler
from torch.optim.optimizer import ParamsT, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from dwindle import checks
from dwindle.optim import backward, checkpoints, clock, decay, description, groups, roster, shards
from dwindle.optim.groups import Group
from dwindle.optim.options import WHOLE_OPTIMIZER, Default, configure
from dwindle.optim.stepper import Stepper
from dwindle.rules import Rule

F = TypeVar("F", bound=Callable[..., Any])


def _never_compiled(method: F) -> F:
    """As `torch.compiler.disable`, which would import the compiler (over a second) and add a wrapper to each call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(method.__code__, eval_frame._FrameExecStrategy(skip, skip))
    method._torchdynamo_disable = True  # type: ignore[attr-defined]
    return method


class Optimizer(torch.optim.Optimizer):
    _numbers: ClassVar[tuple[str, ...]]  # The keys of a group that the rule reads.
    _decouples: ClassVar[bool] = False  # What `weight_decay` means where a group does not say.

    def _rule(self, group: Mapping[str, Any]) -> Rule:
        raise NotImplementedError

    def __init__(self, params: ParamsT, options: Mapping[str, Any], **arguments: Any) -> None:
        self._config = config = configure(type(self).__name__, dict(options), arguments)
        self._alphas: list[float] = []
        self._mirrored: dict[int, dict[str, float]] = {}
        self._stepper: Stepper | None = None
        self._built = self._decay_is_used = False
        self._taken: set[int] = set()  # The parameters so far. Not kept afterwards, when users may edit the groups.
        chosen = decay.given(vars(config))
        in_torch_unit = chosen is not None and chosen.keyword == "weight_decay"
        arguments["weight_decay"] = decay.amount(chosen, 0, None, "") if chosen and in_torch_unit else 0.0
        super().__init__(params, **arguments)
        vars(self).pop("_step_supports_amp_scaling", None)  # `fused=True` changes nothing.
        if chosen and not (in_torch_unit or self._decay_is_used or isinstance(chosen.value, Default)):
            self._refuse_unused(chosen)
        self._built = True
        self._stepper = Stepper(self)
        self._stepper.fresh = True
        del self._taken

    def _refuse_unused(self, chosen: decay.Decay) -> None:
        equal = decay.amount(chosen, self._alpha(0), self._config.cycle_steps(0), "")
        if equal:
            same_kind = (chosen.keyword != "l2") == self._is_decoupled(self.defaults)
            also = "" if same_kind else f" with decoupled_weight_decay={chosen.keyword != 'l2'}"
            raise ValueError(
                f"{chosen.keyword}={chosen.value} reaches no parameter, because every group has its own decay. "
                f"Take it out of the groups that should decay, or give them the equal weight_decay={equal:.6g}{also}."
            )

    @_never_compiled
    def add_param_group(self, param_group: Group) -> None:
        """As in torch. A group added after construction takes the first group's α and the current clock."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        config, where = self._config, f"group {len(self.param_groups)}: "
        groups.check_keys(param_group, self.defaults, where)
        self._check_whole_optimizer_keys(param_group, where)
        group = self.defaults | param_group
        alpha = next((a for a in (param_group.get("base_lr"), config.base_lr) if a is not None), None)
        if alpha is not None:
            alpha = checks.positive(where + "base_lr", alpha)
        else:
            alpha = self._alpha(0) if self._built else checks.number(where + "lr", group["lr"])
        own, now = decay.of_group(param_group, config, where), clock.now(self.param_groups)
        keys = decay.keys_for(param_group, own, config, alpha, now, where)
        if config.schedule is not None:
            keys["clock"] = now
        groups.interpret(self, group | keys, where)
        taken = {id(p) for other in self.param_groups for p in other["params"]} if self._built else self._taken
        if _is_torchs(super().add_param_group) and roster.enrol(param_group, self.param_groups, taken):
            param_group |= {key: value for key, value in self.defaults.items() if key not in param_group}
            self.param_groups.append(param_group)
        else:
            super().add_param_group(param_group)
        taken.update(map(id, param_group["params"]))
        # Under ZeroRedundancyOptimizer, the parameters that take the decay may all be on other ranks.
        mirrored = {key: v for key in decay.NEW_UNITS if (v := getattr(config, key)) and param_group.get(key) == v}
        self._decay_is_used |= own is None and bool(mirrored or param_group["params"])
        if self._built and own and mirrored:  # It will write the constructor's keyword into the group once more.
            self._mirrored[len(self._alphas)] = mirrored
        param_group |= keys | groups.without_mirrored(param_group)
        self._alphas.append(alpha)

    def _check_whole_optimizer_keys(self, group: Group, where: str) -> None:
        config = self._config
        for key in WHOLE_OPTIMIZER:
            if group.get(key) not in (None, getattr(config, key)):
                raise ValueError(f"{where}{key} applies to the whole optimizer: pass it to the constructor")
        if group.get("max_grad_norm") and config.norm_group is None and shards.process_count() > 1:
            raise ValueError(
                "under ZeroRedundancyOptimizer this rank sees only some parameters, so max_grad_norm needs the "
                "ranks to sum over: pass norm_group=torch.distributed.group.WORLD"
            )

    def _alpha(self, index: int) -> float:
        return self.param_groups[index].get("base_lr") or self._alphas[index if index < len(self._alphas) else 0]

    def _is_decoupled(self, group: Mapping[str, Any]) -> bool:
        return bool(group.get("decoupled_weight_decay", self._decouples))

    def _ready(self) -> Stepper:
        if self._stepper is None:
            self._stepper = Stepper(self)
        return self._stepper

    @_never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step every parameter that has a gradient, after `closure` if there is one, and return what that returns."""
        # torch's wrapper, which runs the hooks and labels the step for a profiler, costs as much as a small step.
        hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if not (hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks or profiler._is_profiler_enabled):
            return _step(self, closure)
        if type(self).step.__code__ is _profiled_step.__code__:  # A subclass's own step() has been through it.
            return _step(self, closure)
        args = (self,) if closure is None else (self, closure)
        return _profiled_step(*args) if profiler._is_profiler_enabled else _hooked_step(*args)

    step.hooked = True  # type: ignore[attr-defined]

    @_never_compiled
    def step_in_backward(self, loss: Tensor) -> None:
        """In place of `loss.backward(); optimizer.step()`: step each parameter as its gradient arrives, and free it."""
        backward.refuse_misuse(self, loss)
        self._opt_called = True  # Schedulers look for this.
        self.profile_hook_step(lambda optimizer, *_: backward.step_during(optimizer, loss))(self)

    @_never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            for group in self.param_groups:
                for param in group["params"]:
                    param.grad = None
            return
        grads = [grad for group in self.param_groups for param in group["params"] if (grad := param.grad) is not None]
        for grad in grads:
            if grad.requires_grad:
                grad.detach_() if grad.grad_fn else grad.requires_grad_(False)
        if grads:
            torch._foreach_zero_(grads)

    @property
    def schedule(self) -> Callable[[int], float] | None:
        return self._config.schedule

    @property
    def cycle_ended(self) -> bool:
        """True after the step that ends a cycle. These are the weights that the paper recommends keeping."""
        now = clock.now(self.param_groups)
        cycle = self._config.cycle(now - 1) if now else None
        return cycle is not None and cycle[1] == now

    @property
    def grad_norm(self) -> Tensor | None:
        """Under `max_grad_norm`, the norm of the last step's gradients before clipping."""
        stepper = self._ready()
        stepper.report_late_skip()
        squares = stepper.squares
        if squares is None:
            return None
        double = any(p.dtype in (torch.float64, torch.complex128) for g in self.param_groups for p in g["params"][:1])
        norm = squares.sqrt() if isinstance(squares, Tensor) else math.sqrt(squares)
        device = norm.device if isinstance(norm, Tensor) else "cpu"
        return torch.as_tensor(norm, dtype=torch.float64 if double else torch.float32, device=device)

    def describe(self) -> description.Description:
        """For each group: its size, the rate and shrink of the next step, and its decay in every unit."""
        return description.describe(self)

    @_never_compiled
    def state_dict(self) -> dict[str, Any]:
        hooks = self._optimizer_state_dict_pre_hooks or self._optimizer_state_dict_post_hooks
        if hooks or not _is_torchs(super().state_dict):
            return checkpoints.finish(super().state_dict(), wide=False)
        return checkpoints.finish(roster.numbered(self.param_groups, self.state), self._ready().is_wide())

    @_never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of ours or of torch's, in any storage format. If it is refused, nothing has changed."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"expected the dict that state_dict() returned, not {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            result = pre_hook(self, state_dict)
            state_dict = state_dict if result is None else result
        checkpoints.load(self, state_dict)
        warned, self._stepper = self._ready().reader.warned, Stepper(self)
        self._stepper.reader.warned = warned
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("_config", "_alphas", "_mirrored", "_built", "_decay_is_used")
        return super().__getstate__() | {key: vars(self)[key] for key in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.__setstate__(self, state)  # torch's AdamW would make every group decoupled.
        self._stepper = None


class NotInTorch(torch.optim.Optimizer):
    """Stands where torch's class would, for an optimizer that torch lacks."""

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        super().__init__(params, defaults)


def _is_torchs(method: Any) -> bool:
    """Whether no other base class of a user's stands between ours and torch's, which `roster` would pass over."""
    return method.__func__ is getattr(torch.optim.Optimizer, method.__name__, None)


def _step(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    optimizer._ready().step(optimizer)
    return loss


def _hooked_step(*args: Any) -> Any:
    optimizer, kwargs = args[0], dict[str, Any]()
    for hook in (*_global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()):
        args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
    loss = _step(*args, **kwargs)
    for hook in (*optimizer._optimizer_step_post_hooks.values(), *_global_optimizer_post_hooks.values()):
        hook(optimizer, args, kwargs)
    return loss


_profiled_step = torch.optim.Optimizer.profile_hook_step(_step)
