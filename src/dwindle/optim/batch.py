"""The kernels for one set of parameters, and the check at every step that their tensors have not changed.

A batch keeps no gradient or state alive. It knows tensors by their position in a list that each step collects anew:
the parameters, their state, their gradients, and last the counts that are in no state.
"""

import warnings
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dwindle.kernels import choice, fingerprints
from dwindle.kernels.element import NOISE_COUNT
from dwindle.kernels.fingerprints import PLAIN
from dwindle.kernels.table import Kernel, Number, Operands, Settings
from dwindle.kernels.tensor.kernel import SerialKernel
from dwindle.optim import distributed, rounding
from dwindle.optim.distributed import Spread
from dwindle.optim.groups import Member
from dwindle.optim.state import (
    CPU,
    State,
    StateSpec,
    is_dense,
    same_order,
    stored_moments,
)
from dwindle.optim.tensor_checks import check_grad

ARRAYS = Operands._fields.index("arrays")


class Entry(NamedTuple):
    """A checked parameter, the state that it has, and the state that its step will have."""

    param: Tensor
    member: Member
    spec: StateSpec
    old: State
    state: State


class Batch:
    """The kernels for one set of parameters."""

    def __init__(
        self, entries: list[Entry], grads: list[Tensor], everyone: list[Tensor], settings: Settings, first_count: int
    ) -> None:
        params, states = [e.param for e in entries], [e.state for e in entries]
        self.members = [e.member for e in entries]
        self.wrapped = any(type(p) not in PLAIN for p in params)
        tensors = self._written(params, states)
        self.grads_at = len(tensors)
        self.grad_dtypes = [grad.dtype for grad in grads]
        tensors += map(_model_grad, tensors[: len(params)], self.grad_dtypes)
        self.counts: list[Tensor] = []
        rows = self._rows(entries, tensors, first_count)

        self.reader = choice.reader_for(tensors[: len(params)])(len(tensors), len(self.counts))
        self.reader.read(tensors)
        addresses = self.reader.addresses
        addresses[len(tensors) :] = [count.data_ptr() for count in self.counts]
        self.expected = self.reader.prints.copy()
        self.unchanged = bytes(self.reader.memory[: 8 * (len(tensors) + self.grads_at)])  # Only the gradients may move.

        # Every rank must join the same sums in the same order, whichever gradients it has.
        spreads = map(distributed.spread_of, everyone) if distributed.process_count() else [()]
        self.spreads: dict[Spread, list[Kernel]] = {spread: [] for spread in spreads}
        self.kernels: list[Kernel] = []
        for (spec, spread, shared), sort in _sorted(entries, rows, tensors + self.counts, addresses).items():
            table, split = np.array(sort, np.int64), ARRAYS + 1 + len(spec.arrays)
            operands = Operands._make([*table.T[:ARRAYS], table[:, ARRAYS:split], table[:, split:]])
            owners = [params[at] for at in operands.arrays[:, 0]]
            kernel = spec.variant.method.rule.around(spec.kernel if shared is None else SerialKernel, owners)
            self.kernels.append(kernel(spec.variant, spec.device, operands, addresses, settings))
            self.spreads.setdefault(spread, []).append(self.kernels[-1])
        self.queued = bool(self.kernels) and all(kernel.queued for kernel in self.kernels)
        self.native = all(kernel.native for kernel in self.kernels)
        self.device = entries[0].spec.device if entries else everyone[0].device if everyone else CPU
        self.on_cuda = self.device.type == "cuda"

    def _written(self, params: list[Tensor], states: list[State]) -> list[Tensor]:
        tensors = params.copy()
        for state in states:
            tensors += state.values()
        return list(map(distributed.local, tensors)) if self.wrapped else tensors

    def _rows(self, entries: list[Entry], tensors: list[Tensor], first_count: int) -> list[list[int]]:
        """The `Operands` of each parameter."""
        rows, starts = [], accumulate((len(e.state) for e in entries), initial=len(entries))
        for i, ((param, member, spec, old, state), start) in enumerate(zip(entries, starts, strict=False)):
            at = dict(zip(state, range(start, start + len(state)), strict=True))
            if "step" not in at:  # torch's SGD has none, and only needs to know whether it has begun.
                at["step"] = len(tensors) + len(self.counts)
                self.counts.append(spec.scalar(float(bool(stored_moments(old, spec.variant.method.rule.slots)))))
            if spec.variant.stochastic:
                at[NOISE_COUNT] = len(tensors) + len(self.counts)
                self.counts.append(rounding.counter(param, state, spec, first_count))
            size = tensors[i].numel() * (2 if tensors[i].is_complex() else 1)
            places = map(at.__getitem__, (*spec.arrays, *spec.variant.scalars))
            rows.append([self.grads_at + i, member.group_index, member.param_index, size, i, *places])
        return rows

    def bind(self, params: list[Tensor], states: list[State], grads: list[Tensor]) -> list[Tensor] | None:
        """The tensors for the kernels, or None if they are no longer those that were planned for."""
        tensors = self._written(params, states)
        if len(tensors) != self.grads_at:
            return None
        tensors += map(distributed.local_like, params, grads) if self.wrapped else grads
        self.reader.read(tensors)
        if not (self.reader.memory.startswith(self.unchanged) or self._conform(tensors, params, grads)):
            return None
        tensors += self.counts
        return tensors

    def _conform(self, tensors: list[Tensor], params: list[Tensor], grads: list[Tensor]) -> bool:
        """If only the layouts of some gradients are unexpected, put copies in their place."""
        reader, at = self.reader, self.grads_at
        odd = (np.flatnonzero(reader.prints != self.expected) - at).tolist()
        if not self.unchanged.endswith(reader.addresses[:at].tobytes()):
            return False
        if any(i < 0 or grads[i].dtype != self.grad_dtypes[i] for i in odd):
            return False
        for i in odd:
            check_grad(params[i], grads[i], self.members[i].name)
            tensors[at + i] = _conformed(tensors[at + i], tensors[i])
        reader.read(tensors)
        for i in odd:
            if type(tensors[i]) in PLAIN and reader.prints[at + i] != self.expected[at + i]:
                raise RuntimeError(f"the gradient of {self.members[i].name} cannot be copied to a plain tensor")
        return True

    def squares(self, tensors: list[Tensor]) -> Number:
        """The sum of the squared gradients, over all shards."""
        parts = [
            distributed.total(_sum([kernel.squares(tensors) for kernel in kernels], self.device), spread, self.device)
            for spread, kernels in self.spreads.items()
        ]
        return _sum(parts, self.device)


def _sorted(
    entries: list[Entry], rows: list[list[int]], tensors: list[Tensor], addresses: np.ndarray
) -> dict[tuple[StateSpec, Spread, int | None], list[list[int]]]:
    """The rows of each kernel. Threads would race over shared memory, so each row that has any gets its own."""
    written = [at for row in rows for at in row[ARRAYS:]]
    sizes = np.array([fingerprints.extent(tensors[at]) for at in written], np.int64)
    shared = {written[i] for i in fingerprints.overlapping(addresses[written], sizes)}
    _warn_of_broken_ties([(entries[at], tensors[at]) for at in sorted(shared) if at < len(entries)])
    sorts = defaultdict(list)
    for i, (entry, row) in enumerate(zip(entries, rows, strict=True)):
        alone = shared and not shared.isdisjoint(row[ARRAYS:])
        sorts[entry.spec, distributed.spread_of(entry.param), i if alone else None].append(row)
    return sorts


def _warn_of_broken_ties(suspects: list[tuple[Entry, Tensor]]) -> None:
    dense = sorted((pair for pair in suspects if is_dense(pair[1])), key=lambda pair: pair[1].data_ptr())
    for (first, a), (second, b) in pairwise(dense):
        if first.param is not second.param and b.data_ptr() < a.data_ptr() + a.nbytes:
            warnings.warn(
                f"{first.member.name} and {second.member.name} share their memory, so it is stepped and decayed twice. "
                "To tie them, give both modules one Parameter.",
                stacklevel=2,
            )


def _sum(values: list[Number], device: torch.device) -> Number:
    first, *rest = [value.to(device) if isinstance(value, Tensor) else value for value in values] or [0.0]
    return sum(rest, first)


def _model_grad(param: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor that lies in memory as the kernel needs the gradient to."""
    return param if dtype == param.dtype and is_dense(param) else torch.empty_like(param, dtype=dtype)


@torch.no_grad()
def _conformed(grad: Tensor, param: Tensor) -> Tensor:
    """A dense copy of a gradient, in the order of its parameter."""
    if grad.layout != torch.strided:
        grad = grad.to_dense()
        if type(grad) in PLAIN and same_order(grad, param):
            return grad
    copy = torch.empty_like(param, dtype=grad.dtype)
    copy.copy_(grad)  # What this returns may be wrapped in the gradient's class.
    return copy
