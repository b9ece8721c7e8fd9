"""Sorts parameters into kernels once, and checks at every step that the result still holds.

A plan keeps no gradient or state alive. It knows tensors by their position in a list that each step
collects anew: the parameters, then their state, then their gradients.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain, compress, repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dwindle.kernels import fingerprints
from dwindle.kernels.fingerprints import PLAIN
from dwindle.kernels.queued import is_capturing
from dwindle.kernels.table import ABSENT, Entry, Kernel, Settings
from dwindle.kernels.tensor import SerialKernel
from dwindle.optim import shards, storage
from dwindle.optim.kinds import NO_STATE, Kind, Member, checked_kinds, make_ready, reader_for
from dwindle.optim.storage import Layout
from dwindle.optim.tensor_checks import check_grad

grad_of = attrgetter("grad")


class Plan:
    def __init__(self, params: list[Tensor], members: Sequence[Member], state: Any, settings: Settings) -> None:
        reader = reader_for(params)
        kinds = checked_kinds(params, members, state, reader)
        # Every check has passed. Only now does the state change.
        self.counts: list[Tensor] = []  # For torch's SGD, whose state has none.
        with storage.making_state():
            for kind in kinds:
                self._add_counts(kind, state.get(params[kind.indices[0]], NO_STATE))
                make_ready(kind, params, members, state)

        self.members = members
        self.wrapped = any(type(p) not in PLAIN for p in params)
        tensors = self._collect(params, state, [None] * len(params))
        self.grads_at = len(tensors) - len(params)
        self.wide = all(getattr(t, "itemsize", 4) >= 4 for t in tensors[len(params) : self.grads_at])
        self.layouts: dict[int, Layout] = {}
        self.grad_dtypes: dict[int, torch.dtype] = {}
        for layout, indices in kinds:
            model = _model_grad(tensors[indices[0]], layout)
            for i in indices:
                tensors[self.grads_at + i], self.layouts[i], self.grad_dtypes[i] = model, layout, model.dtype

        self.marks = np.zeros((2, len(tensors)), np.int64)
        self.read = reader(self.marks)
        self.read(tensors)
        self.expected = self.marks[1].copy()
        self.fixed, self.prints = self.marks[0, : self.grads_at], self.marks[1]
        self.fixed_bytes, self.print_bytes = self.fixed.tobytes(), self.prints.tobytes()
        self.moves = [grad is not None for grad in tensors[self.grads_at :]]

        self.keys = _keys(params, state)
        entries = self._entries(tensors, kinds)
        self._find_tangles(tensors, entries)
        self.spreads = self._kernels(tensors, params, kinds, entries, settings)
        self.kernels = list(chain.from_iterable(self.spreads.values()))
        self.queued = bool(self.kernels) and all(kernel.queued for kernel in self.kernels)
        self.device = tensors[min(self.layouts, default=0)].device if params else storage.CPU
        self.on_cuda = self.device.type == "cuda"

    def _add_counts(self, kind: Kind, old: dict[str, Any]) -> None:
        if "step" not in kind.layout.tallies and "step" not in old:
            begun = storage.stored_moments(old, kind.layout.variant.method.rule.slots)
            count = storage.make_tally(float(bool(begun)), kind.layout)
            self.counts += [count.clone() for _ in kind.indices]

    def _collect(self, params: list[Tensor], state: Any, grads: list[Any]) -> list[Any]:
        held = chain.from_iterable(map(dict.values, map(state.get, params, repeat(NO_STATE))))
        if self.wrapped:
            return [*map(shards.local, chain(params, held)), *self.counts, *map(shards.local_like, params, grads)]
        return [*params, *held, *self.counts, *grads]

    def _entries(self, tensors: list[Any], kinds: list[Kind]) -> list[list[Entry]]:
        """Those of each kind."""
        starts = list(accumulate(map(len, self.keys), initial=len(self.keys)))
        entries, counts = [], iter(range(starts[-1], self.grads_at))  # In the order in which `_add_counts` made them.
        for layout, indices in kinds:
            first, members = tensors[indices[0]], [self.members[i] for i in indices]
            at = {key: [starts[i] + offset for i in indices] for offset, key in enumerate(self.keys[indices[0]])}
            if "step" not in at:
                at["step"] = [next(counts) for _ in indices]
            size = first.numel() * (2 if first.is_complex() else 1)
            arrays = zip(indices, *(at[key] for key in layout.arrays), strict=True)
            tallies = zip(*(at[key] for key in layout.variant.tallies), strict=True)
            rows = zip(indices, members, arrays, tallies, strict=True)
            entries.append([Entry(self.grads_at + i, m.group_index, m.place, size, a, t) for i, m, a, t in rows])
        return entries

    def _find_tangles(self, tensors: list[Any], entries: list[list[Entry]]) -> None:
        """Threads would race over memory that two parameters share. A parameter is known by its gradient's position."""
        written, sizes, every = [], [], [*chain.from_iterable(entries)]
        for rows in entries:
            written += [at for entry in rows for at in entry.arrays + entry.tallies]
            sizes += [fingerprints.extent(tensors[at]) for at in rows[0].arrays + rows[0].tallies] * len(rows)
        self.written, self.sizes = np.array(written, np.int64), np.array(sizes, np.int64)
        shared = set(self._overlaps().tolist())
        self.tangled = {entry.grad for entry in every if shared and not shared.isdisjoint(entry.arrays + entry.tallies)}

    def _overlaps(self) -> np.ndarray:
        return self.written[fingerprints.overlapping(self.fixed[self.written], self.sizes)]

    def _kernels(
        self,
        tensors: list[Any],
        params: list[Tensor],
        kinds: list[Kind],
        entries: list[list[Entry]],
        settings: Settings,
    ) -> dict[shards.Spread, list[Kernel]]:
        sorts: dict[tuple[Any, ...], list[Entry]] = defaultdict(list)
        for (layout, (i, *_)), rows in zip(kinds, entries, strict=True):
            where = layout.variant, tensors[i].device, shards.spread_of(params[i])
            sorts[layout.kernel, *where, None] += [entry for entry in rows if entry.grad not in self.tangled]
            sorts |= {(SerialKernel, *where, entry.grad): [entry] for entry in rows if entry.grad in self.tangled}
        # Every rank must join the same sums in the same order, whichever gradients it has.
        every = map(shards.spread_of, params) if self.wrapped else [()]
        spreads: dict[shards.Spread, list[Kernel]] = {spread: [] for spread in every}
        for sort in sorted(filter(sorts.get, sorts), key=lambda sort: min(sorts[sort])):
            kernel, variant, device, spread, _ = sort
            spreads[spread].append(kernel(variant, device, sorted(sorts[sort]), self.marks[0], settings))
        return spreads

    def bind(self, params: list[Tensor], state: Any) -> tuple[list[Any], list[Tensor]] | None:
        """The tensors for the kernels and the parameters that will move, or None if a new plan is needed."""
        grads = list(map(grad_of, params))
        tensors = self._collect(params, state, grads)
        if len(tensors) != len(self.prints):
            return None
        self.read(tensors)
        odd: list[int] = []
        moving = self.moves
        if self.prints.tobytes() != self.print_bytes:
            present = self.prints != ABSENT
            changed = (self.prints != self.expected) & present
            odd, moving = (np.flatnonzero(changed) - self.grads_at).tolist(), present[self.grads_at :].tolist()
            if odd and odd[0] < 0:
                return None
        if self.fixed.tobytes() != self.fixed_bytes and not self._relocate(params, state):
            return None
        for i in odd:
            if grads[i].dtype != self.grad_dtypes.get(i):
                return None
            check_grad(params[i], grads[i], self.members[i].name)
            tensors[self.grads_at + i] = _conformed(tensors[self.grads_at + i], tensors[i])
        if odd:
            self.read(tensors)
            for i in odd:
                if self.layouts[i].kernel.fused and self.prints[self.grads_at + i] != self.expected[self.grads_at + i]:
                    raise RuntimeError(f"the gradient of {self.members[i].name} cannot be copied to a plain tensor")
        return tensors, list(compress(params, moving))

    def _relocate(self, params: list[Tensor], state: Any) -> bool:
        """Follow tensors that have moved in memory, if that is all that has changed."""
        same = np.array_equal(self.prints[: self.grads_at], self.expected[: self.grads_at])
        if not same or _keys(params, state) != self.keys or self.tangled or is_capturing():
            return False
        if self._overlaps().size:
            return False
        self.fixed_bytes = bytes(len(self.fixed_bytes))  # An interrupted move must not pass for none.
        for kernel in self.kernels:
            kernel.relocate()
        self.fixed_bytes = self.fixed.tobytes()
        return True

    def squares(self, tensors: list[Any]) -> Any:
        """The sum of the squared gradients, over all shards. It is a tensor if the host would have to wait for it."""
        parts = [
            shards.total(_sum([kernel.squares(tensors) for kernel in kernels], self.device), spread, self.device)
            for spread, kernels in self.spreads.items()
        ]
        return _sum(parts, self.device)


def _keys(params: list[Tensor], state: Any) -> list[tuple[str, ...]]:
    return list(map(tuple, map(state.get, params, repeat(NO_STATE))))


def _sum(values: list[Any], device: torch.device) -> Any:
    first, *rest = [value.to(device) if isinstance(value, Tensor) else value for value in values] or [0.0]
    return sum(rest, first)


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
