"""Copies of a live optimizer, to try steps on without touching the training."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from dwindle.optim import distributed
from dwindle.optim.optimizer import Optimizer as DwindleOptimizer
from dwindle.tools.audit.experiments import OFF
from dwindle.tools.audit.torch_subject import Settings, TorchSubject, sandbox, set_rate

SAMPLE = 2**15  # About this many elements stand for a layer.
_LEFT_OUT = ("step", "grad_scale", "found_inf")  # What a scheduler and GradScaler set on the real optimizer.
_CLIPPING = ("max_grad_norm", "norm_group")  # ZeroRedundancyOptimizer writes them into the groups.

State = dict[Tensor, dict[str, object]]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, outside autograd."""
    return distributed.local(tensor.detach())


def whole(tensor: Tensor) -> Tensor:
    """A copy."""
    if hasattr(tensor := local(tensor), "__tensor_flatten__"):  # torchao's state has no clone().
        names, context = tensor.__tensor_flatten__()
        parts = {name: whole(getattr(tensor, name)) for name in names}
        return tensor.__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())  # type: ignore[attr-defined]
    return tensor.to_dense().clone()


def sample(tensor: Tensor) -> Tensor:
    """A copy of some evenly spaced rows."""
    tensor = local(tensor).to_dense()
    return (tensor[:: math.ceil(tensor.numel() / SAMPLE)] if tensor.numel() > SAMPLE else tensor).clone()


def real(tensor: Tensor) -> Tensor:
    """The same numbers as reals of at least 32 bits."""
    tensor = torch.view_as_real(tensor).flatten(-2) if tensor.is_complex() else tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def settings_of(group: Settings) -> Settings:
    """A group's settings as they are now. A rate or a clock in a tensor changes in place."""
    return {
        key: value.detach().clone() if torch.is_tensor(value) and value.numel() == 1 else value
        for key, value in group.items()
        if key not in ("params", "param_names")
    }


class Layer(NamedTuple):
    p: Tensor
    group: int
    gradient: Tensor  # Sampled, since the whole may have been freed.


class Replayer:
    """Takes steps on copies of `optimizer`, with `settings` for its groups."""

    def __init__(self, optimizer: Optimizer, settings: Sequence[Settings]) -> None:
        self.optimizer, self.settings = optimizer, settings
        # Where the optimizer refers to weights or state of its own accord, a copy gets this in their place.
        nothing = torch.empty(0)
        held = [p for group in optimizer.param_groups for p in group["params"]]
        held += [t for state in optimizer.state.values() for t in _values(state) if torch.is_tensor(t)]
        self._stand_ins: dict[int, object] = dict.fromkeys(map(id, held), nothing)
        self._clip = 1.0
        if isinstance(optimizer, DwindleOptimizer) and optimizer.grad_norm is not None:
            # A copy sees too few gradients to find the norm, and must not ask other ranks for theirs.
            config = optimizer.config
            self._clip = min(1.0, float((config.max_grad_norm or math.inf) / optimizer.grad_norm))
            unclipped = self._stand_ins[id(config)] = copy.copy(config)
            unclipped.max_grad_norm = unclipped.norm_group = None
            self.settings = [{k: v for k, v in s.items() if k not in _CLIPPING} for s in settings]

    def subject(self, index: int) -> TorchSubject:
        """The optimizer with the settings of one group and no state, for the experiments of an audit."""

        def make(params: list[Tensor], lr: float, weight_decay: float) -> Optimizer:
            group = {**self._own_settings(index), "params": params, "weight_decay": weight_decay}
            set_rate(group, lr)
            return self._copy({index: group}, {}, {})

        return TorchSubject(make)

    def shrinks(self, layers: Sequence[Layer], momenta: Sequence[float]) -> dict[Tensor, float]:
        """The fraction of each layer that one step's decay removes, rounding and scaling included.

        Under L2 most of it comes later, out of the momentum. `momenta` has each group's, and 0 if decoupled.
        """
        divisible = [layer for layer in layers if self._is_elementwise(layer.p)]
        found = self._shrinks(divisible, momenta, sample) if divisible else {}
        for layer in layers:
            if layer.p not in found and layer.p.grad is not None:  # One at a time, to spare memory.
                found |= self._shrinks([layer._replace(gradient=layer.p.grad)], momenta, whole)
        return found

    def _shrinks(
        self, layers: Sequence[Layer], momenta: Sequence[float], take: Callable[[Tensor], Tensor]
    ) -> dict[Tensor, float]:
        steps = 2 if any(momenta[layer.group] for layer in layers) else 1
        with_decay, without = (self._replay(layers, take, steps, decay) for decay in (True, False))
        found = {}
        for layer, ours, theirs in zip(layers, with_decay, without, strict=True):
            removed = theirs[0] - ours[0]
            if momentum := momenta[layer.group]:  # From the second step on it is a geometric series.
                removed += (theirs[1] - ours[1] - removed) / (1 - momentum)
            weights = real(take(layer.p))
            found[layer.p] = float((removed * weights).sum() / weights.square().sum())
        return found

    def _replay(
        self, layers: Sequence[Layer], take: Callable[[Tensor], Tensor], steps: int, decay: bool
    ) -> list[list[Tensor]]:
        """Each layer's weights after each step. At most the first step has decay."""
        groups = {i: {**self._own_settings(i), "params": []} for i in sorted({x.group for x in layers})}
        state: State = {}
        copies: dict[int, Tensor] = {}
        for p, index, _ in layers:
            twin: Tensor = torch.nn.Parameter(take(p))
            copies[id(p)] = twin
            groups[index]["params"].append(twin)
            state[twin] = {
                key: take(value) if torch.is_tensor(value) else copy.deepcopy(value)
                for key, value in self.optimizer.state.get(p, {}).items()
            }
        paths: list[list[Tensor]] = [[] for _ in layers]
        with sandbox(layer.p.device for layer in layers):
            optimizer = self._copy(groups, state, copies)
            for step in range(steps):
                if step or not decay:
                    for group in optimizer.param_groups:
                        group["weight_decay"] = OFF
                for layer, twin in zip(layers, state, strict=True):
                    twin.grad = (local(layer.gradient).to_dense() * self._clip).to(twin.dtype)
                optimizer.step()
                for path, twin in zip(paths, list(state), strict=True):
                    path.append(real(whole(twin)))
        return paths

    def _copy(self, groups: dict[int, Settings], state: State, params: dict[int, Tensor]) -> Optimizer:
        """The optimizer, without its hooks, on other parameters. It shares nothing with the original."""
        source, cls = self.optimizer, type(self.optimizer)
        # Optimizer.__getstate__ drops the attributes that most subclasses need for a step.
        attributes = vars(source) if cls.__getstate__ is Optimizer.__getstate__ else source.__getstate__()
        attributes = {k: v for k, v in attributes.items() if k not in _LEFT_OUT and not k.endswith("_hooks")}
        memo = self._stand_ins | params | {id(source.param_groups[i]): group for i, group in groups.items()}
        twin = memo[id(source)] = cls.__new__(cls)
        twin_state: State = defaultdict(dict, state)
        memo |= {id(source.param_groups): list(groups.values()), id(source.state): twin_state}
        twin.__setstate__(copy.deepcopy(attributes, memo))
        return twin

    def _own_settings(self, index: int) -> Settings:
        return copy.deepcopy(self.settings[index], dict(self._stand_ins))

    def _is_elementwise(self, p: Tensor) -> bool:
        """Whether some rows of `p`, with the same rows of its state, can step by themselves."""
        return all(
            value.ndim == 0 or (value.shape == p.shape and type(local(value)) is Tensor)
            if torch.is_tensor(value)
            else isinstance(value, int | float | None)
            for value in _values(self.optimizer.state.get(p, {}))
        )


def _values(state: object) -> list[object]:
    return list(state.values()) if isinstance(state, dict) else [state]
