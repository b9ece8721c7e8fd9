"""The kernels for one set of parameters, and the check at every step that their tensors have not changed.

A batch keeps no gradient or state alive. It knows tensors by their position in a list that each step collects anew:
the parameters, their state, their gradients, and last the counts that are in no state.
"""

import warnings
from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from dwindle.kernels import fingerprints
from dwindle.kernels.fingerprints import PLAIN, Reader
from dwindle.kernels.table import Kernel, Number, Operands, Settings
from dwindle.kernels.tensor.kernel import SerialKernel
from dwindle.optim import distributed
from dwindle.optim.distributed import Spread
from dwindle.optim.planned import Planned
from dwindle.optim.state import (
    CPU,
    State,
    StateSpec,
    same_order,
)
from dwindle.optim.tensor_checks import check_grad

ARRAYS = Operands._fields.index("arrays")


class Batch:
    def __init__(
        self, planned: list[Planned], params: list[Tensor], everyone: list[Tensor], settings: Settings
    ) -> None:
        self.planned, self.wrapped = planned, any(each.wrapped for each in planned)
        self.counts = [count for each in planned for count in each.counts]
        prints, written = [each.prints[0] for each in planned], [each.addresses[0] for each in planned]
        for each in planned:
            prints += each.prints[2:]
            written += each.addresses[2:]
        self.grads_at = len(written)
        prints += [each.prints[1] for each in planned]

        self.reader = (planned[0].reader if planned else Reader)(len(prints), len(self.counts))
        self.reader.prints[:] = prints
        addresses = self.reader.addresses
        addresses[:] = written + [0] * len(planned) + [count.data_ptr() for count in self.counts]
        self.expected = self.reader.prints.copy()
        self.unchanged = bytes(self.reader.memory[: 8 * (len(prints) + self.grads_at)])  # Only the gradients may move.

        # Every rank must join the same sums in the same order, whichever gradients it has.
        spreads = map(distributed.spread_of, everyone) if distributed.process_count() else [()]
        self.spreads: dict[Spread, list[Kernel]] = {spread: [] for spread in spreads}
        self.kernels: list[Kernel] = []
        for (spec, spread, shared), sort in _sorted(planned, params, self._rows(), addresses).items():
            table, split = np.array(sort, np.int64), ARRAYS + 1 + len(spec.arrays)
            operands = Operands._make([*table.T[:ARRAYS], table[:, ARRAYS:split], table[:, split:]])
            owners = [params[at] for at in table[:, ARRAYS].tolist()]
            kernel = spec.variant.method.rule.around(spec.kernel if shared is None else SerialKernel, owners)
            self.kernels.append(kernel(spec.variant, spec.device, operands, addresses, settings))
            self.spreads.setdefault(spread, []).append(self.kernels[-1])
        self.queued = bool(self.kernels) and all(kernel.queued for kernel in self.kernels)
        self.native = all(kernel.native for kernel in self.kernels)
        self.device = planned[0].spec.device if planned else everyone[0].device if everyone else CPU
        self.on_cuda = self.device.type == "cuda"

    def _rows(self) -> list[list[int]]:
        """The `Operands` of each parameter."""
        rows, grads_at = [], self.grads_at
        state_at, counts_at = len(self.planned), grads_at + len(self.planned)
        for i, each in enumerate(self.planned):
            places = [state_at + place if place >= 0 else counts_at + ~place for place in each.places]
            rows.append([grads_at + i, each.member.group_index, each.member.param_index, each.size, i, *places])
            state_at, counts_at = state_at + len(each.prints) - 2, counts_at + len(each.counts)
        return rows

    def bind(self, params: list[Tensor], states: list[State], grads: list[Tensor]) -> list[Tensor] | None:
        """The tensors for the kernels, or None if they are no longer those that were planned for."""
        tensors = params.copy()
        for state in states:
            tensors += state.values()
        if len(tensors) != self.grads_at:
            return None
        if self.wrapped:
            tensors = [*map(distributed.local, tensors), *map(distributed.local_like, params, grads)]
        else:
            tensors += grads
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
        if any(i < 0 or grads[i].dtype != self.planned[i].grad_dtype for i in odd):
            return False
        for i in odd:
            check_grad(params[i], grads[i], self.planned[i].member.name)
            tensors[at + i] = _conformed(tensors[at + i], tensors[i])
        reader.read(tensors)
        for i in odd:
            if type(tensors[i]) in PLAIN and reader.prints[at + i] != self.expected[at + i]:
                raise RuntimeError(f"the gradient of {self.planned[i].member.name} has no plain copy")
        return True

    def squares(self, tensors: list[Tensor]) -> Number:
        """The sum of the squared gradients, over all shards."""
        total: Number = 0.0
        for spread, kernels in self.spreads.items():
            part: Number = 0.0
            for kernel in kernels:
                part = _add(part, kernel.squares(tensors), self.device)
            total = _add(total, distributed.total(part, spread, self.device) if spread else part, self.device)
        return total


def _sorted(
    planned: list[Planned], params: list[Tensor], rows: list[list[int]], addresses: np.ndarray
) -> dict[tuple[StateSpec, Spread, int | None], list[list[int]]]:
    """The rows of each kernel. Threads would race over shared memory, so each row that has any gets its own."""
    written = [at for row in rows for at in row[ARRAYS:]]
    sizes = np.array([size for each in planned for size in each.extents], np.int64)
    shared = {written[i] for i in fingerprints.overlapping(addresses[written], sizes)}
    _warn_of_broken_ties([(planned[at], params[at]) for at in sorted(shared) if at < len(params) and planned[at].dense])
    sorts = defaultdict(list)
    for i, (each, row) in enumerate(zip(planned, rows, strict=True)):
        alone = shared and not shared.isdisjoint(row[ARRAYS:])
        sorts[each.spec, each.spread, i if alone else None].append(row)
    return sorts


def _warn_of_broken_ties(suspects: list[tuple[Planned, Tensor]]) -> None:
    for (first, a), (second, b) in pairwise(sorted(suspects, key=lambda pair: pair[0].addresses[0])):
        if a is not b and second.addresses[0] < first.addresses[0] + first.extents[0]:
            warnings.warn(
                f"{first.member.name} and {second.member.name} share their memory, so it is stepped and decayed twice. "
                "To tie them, give both modules one Parameter.",
                stacklevel=2,
            )


def _add(total: Number, value: Number, device: torch.device) -> Number:
    if isinstance(value, float):
        return total + value
    return value.to(device) if isinstance(total, float) and not total else total + value.to(device)  # One launch fewer.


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
