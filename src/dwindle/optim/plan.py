"""Sorts parameters into kernels once, and checks at every step that the result still holds.

A plan keeps no parameter, gradient or state alive. It knows them by their position in a list that each step
collects anew: the parameters, then their state, then their gradients.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dwindle.kernels import fingerprints
from dwindle.kernels.element import Method
from dwindle.kernels.fingerprints import PLAIN
from dwindle.kernels.table import ABSENT, Entry, Kernel, Settings
from dwindle.kernels.tensor import SerialKernel
from dwindle.optim import shards, storage
from dwindle.optim.storage import Layout
from dwindle.optim.tensor_checks import check_grad, check_param, check_state

NO_STATE: dict[str, Any] = {}

grad_of = attrgetter("grad")


class Member(NamedTuple):
    """What a plan needs to know of a parameter."""

    name: str
    place: int
    group_index: int
    group: dict[str, Any]
    method: Method


def checked_layout(param: Tensor, member: Member, state: Any) -> Layout:
    """Raises whatever would stop this parameter's step, and changes nothing."""
    layout = storage.layout_of(param, member.method, member.name)
    check_param(param, member.name)
    shards.check_gatherable(param, layout.arrays.values(), member.name)
    check_state(param, state.get(param, NO_STATE), layout, member.name)
    if param.grad is not None:
        check_grad(param, param.grad, member.name)
    return layout


class Plan:
    def __init__(self, params: list[Tensor], members: Sequence[Member], state: Any, settings: Settings) -> None:
        layouts = {i: checked_layout(p, members[i], state) for i, p in enumerate(params) if p.grad is not None}
        layouts = dict(sorted((layouts | _resting(params, members, state)).items()))
        # Every check has passed. Only now does the state change.
        self.counts: list[Tensor] = []  # For torch's SGD, whose state has none.
        with storage.making_state():
            for i, layout in layouts.items():
                self._make_ready(params[i], state, layout, members[i].group)

        self.names = [member.name for member in members]
        self.wrapped = any(type(p) not in PLAIN for p in params)
        self.complex = any(p.is_complex() for p in params)
        tensors = self._collect(params, state, [None] * len(params))
        self.grads_at = len(tensors) - len(params)
        entries = self._entries(tensors, params, members, state, layouts)

        self.fused = {i for i, layout in layouts.items() if layout.kernel.fused}
        self.marks = np.zeros((2, len(tensors)), np.int64)
        self.read = _reader(bool(self.fused) and all(p.is_cpu or p.is_cuda for p in params))(self.marks)
        for i, layout in layouts.items():
            tensors[self.grads_at + i] = _model_grad(tensors[i], layout)
        self.read(tensors)
        self.expected = self.marks[1].copy()
        self.grad_dtypes = {i: tensors[self.grads_at + i].dtype for i in layouts}
        self.fixed, self.prints = self.marks[0, : self.grads_at], self.marks[1]
        self.fixed_bytes, self.print_bytes = self.fixed.tobytes(), self.prints.tobytes()

        self.spreads = self._kernels(tensors, params, entries, layouts, settings)
        self.kernels = list(chain.from_iterable(self.spreads.values()))
        self.queued = bool(self.kernels) and all(kernel.queued for kernel in self.kernels)
        self.device = tensors[next(iter(layouts), 0)].device if params else storage.CPU
        self.on_cuda = self.device.type == "cuda"

    def _make_ready(self, param: Tensor, state: Any, layout: Layout, group: dict[str, Any]) -> None:
        old = state.get(param, NO_STATE)
        if "step" not in layout.tallies and "step" not in old:
            begun = storage.stored_moments(old, layout.variant.method.rule.slots)
            self.counts.append(storage.make_tally(float(bool(begun)), layout))
        if not storage.is_ready(param, old, layout):
            new, held = storage.made_ready(param, old, layout, group), state[param]
            if not storage.is_ready(param, new, layout):  # A kernel trusts the layout of whatever is planned.
                raise RuntimeError(f"cannot make state that lies beside a {type(param).__name__} on {param.device}")
            held.clear()
            held.update(new)

    def _kernels(
        self,
        tensors: list[Any],
        params: list[Tensor],
        entries: dict[int, Entry],
        layouts: dict[int, Layout],
        settings: Settings,
    ) -> dict[shards.Spread, list[Kernel]]:
        written = [(tensors[at], i) for i, entry in entries.items() for at in entry.arrays + entry.tallies]
        tangled = fingerprints.overlapping(written)  # Threads would race over memory that two parameters share.
        kinds = defaultdict(list)
        for i, entry in entries.items():
            kernel: Any = SerialKernel if i in tangled else layouts[i].kernel
            turn = i if i in tangled else None
            kinds[kernel, layouts[i].variant, tensors[i].device, shards.spread_of(params[i]), turn].append(entry)
        # Every rank must join the same sums in the same order, whichever gradients it has.
        spreads: dict[shards.Spread, list[Kernel]] = {shards.spread_of(p): [] for p in params}
        for (kernel, variant, device, spread, _), rows in kinds.items():
            spreads[spread].append(kernel(variant, device, rows, self.marks[0], settings))
        return spreads

    def _collect(self, params: list[Tensor], state: Any, grads: list[Any]) -> list[Any]:
        held = chain.from_iterable(map(dict.values, map(state.get, params, repeat(NO_STATE))))
        if self.wrapped:
            return [*map(shards.local, chain(params, held)), *self.counts, *map(shards.local_like, params, grads)]
        return [*params, *held, *self.counts, *grads]

    def _entries(
        self,
        tensors: list[Any],
        params: list[Tensor],
        members: Sequence[Member],
        state: Any,
        layouts: dict[int, Layout],
    ) -> dict[int, Entry]:
        entries, start, next_count = {}, len(params), self.grads_at - len(self.counts)
        for i, param in enumerate(params):
            at = {key: position for position, key in enumerate(state.get(param, NO_STATE), start)}
            start += len(at)
            if i in layouts:
                if "step" not in at:
                    at["step"], next_count = next_count, next_count + 1
                arrays = (i, *(at[key] for key in layouts[i].arrays))
                tallies = tuple(at[key] for key in layouts[i].variant.tallies)
                size = tensors[i].numel() * (2 if param.is_complex() else 1)
                entries[i] = Entry(self.grads_at + i, members[i].group_index, members[i].place, size, arrays, tallies)
        return entries

    def bind(self, params: list[Tensor], state: Any) -> tuple[list[Any], list[Tensor]] | None:
        """The tensors for the kernels and the parameters that will move, or None if a new plan is needed."""
        grads = list(map(grad_of, params))
        tensors = self._collect(params, state, grads)
        if len(tensors) != len(self.prints):
            return None
        self.read(tensors)
        if self.fixed.tobytes() != self.fixed_bytes:
            return None
        odd: list[int] = []
        if self.prints.tobytes() != self.print_bytes:
            changed = (self.prints != self.expected) & (self.prints != ABSENT)
            odd = (np.flatnonzero(changed) - self.grads_at).tolist()
            if odd and odd[0] < 0:
                return None
        moving = [p for p, g in zip(params, grads) if g is not None and not g.is_neg()]  # noqa: B905
        if len(moving) != len(params) or self.complex:
            lazy = [i for i, g in enumerate(grads) if g is not None and (g.is_neg() or (self.complex and g.is_conj()))]
            odd, moving = sorted({*odd, *lazy}), moving + [params[i] for i in lazy]
        for i in odd:
            if grads[i].dtype != self.grad_dtypes.get(i):
                return None
            check_grad(params[i], grads[i], self.names[i])
            tensors[self.grads_at + i] = _conformed(tensors[self.grads_at + i], tensors[i])
        if odd:
            self.read(tensors)
            for i in odd:
                if i in self.fused and self.prints[self.grads_at + i] != self.expected[self.grads_at + i]:
                    raise RuntimeError(f"the gradient of {self.names[i]} cannot be copied to a plain tensor")
        return tensors, moving

    def squares(self, tensors: list[Any]) -> Any:
        """The sum of the squared gradients, over all shards. It is a tensor if the host would have to wait for it."""
        parts = [
            shards.total(_sum([kernel.squares(tensors) for kernel in kernels], self.device), spread, self.device)
            for spread, kernels in self.spreads.items()
        ]
        return _sum(parts, self.device)


def _sum(values: list[Any], device: torch.device) -> Any:
    first, *rest = [value.to(device) if isinstance(value, Tensor) else value for value in values] or [0.0]
    return sum(rest, first)


def _resting(params: list[Tensor], members: Sequence[Member], state: Any) -> dict[int, Layout]:
    """Parameters that have no gradient now, but could take one as they are, like the experts of a mixture."""
    layouts = {}
    for i, param in enumerate(params):
        if param.grad is None and param.requires_grad:
            try:
                layout = checked_layout(param, members[i], state)
            except (TypeError, ValueError, RuntimeError):
                continue  # It is an error only once the parameter has to move.
            if storage.is_ready(param, state.get(param, NO_STATE), layout):
                layouts[i] = layout
    return layouts


def _reader(fast: bool) -> Callable[[np.ndarray], fingerprints.Reader]:
    if not fast:
        return fingerprints.python_reader
    from dwindle.kernels import fast_fingerprints

    return fast_fingerprints.reader


def _model_grad(param: Tensor, layout: Layout) -> Tensor:
    """A tensor that lies in memory as the kernel needs the gradient to."""
    dtype = getattr(torch, layout.variant.grad.dtype)
    dtype = dtype.to_complex() if param.is_complex() else dtype
    return param if dtype == param.dtype and layout.kernel.fused else torch.empty_like(param, dtype=dtype)


@torch.no_grad()
def _conformed(grad: Tensor, param: Tensor) -> Tensor:
    """A dense copy of a gradient, in the order of its parameter."""
    if grad.layout != torch.strided:
        grad = grad.to_dense()
        if type(grad) in PLAIN and storage.same_order(grad, param):
            return grad
    copy = torch.empty_like(param, dtype=grad.dtype)
    copy.copy_(grad)  # What this returns may be wrapped in the gradient's class.
    return copy
