"""Knows how far behind each row of a table is, and brings rows up to date."""

import threading
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np
from torch import Tensor

from dwindle import torch_compat
from dwindle.embedding import idle
from dwindle.embedding.log import Log
from dwindle.kernels import atomic, rows
from dwindle.kernels.element import Variant
from dwindle.kernels.table import Kernel, Rows
from dwindle.ops import Value

ROWS_TO_AN_ENTRY = 32  # So the log takes under 4 bytes a row, and settling when it is full costs 32 rows a step.
SHORTEST_LOG = 16


def seeds(param_index: int, indices: np.ndarray) -> np.ndarray:
    """Row 0 has the parameter's own."""
    return (param_index + indices * 0x9E3779B1) & 0xFFFF_FFFF


@dataclass
class Debt:
    """The steps that rows have missed. It keeps the tensors, which the optimizer may drop."""

    variant: Variant
    kernel: type[Kernel]  # For catching up.
    arrays: list[Tensor]
    param_index: int
    log: Log
    stamps: np.ndarray  # For each row, its entry in the log.
    noise_count: float = 0.0
    plan: Value = None  # How the optimizer stepped, which must not change while the debt lasts.

    @classmethod
    def of(cls, variant: Variant, kernel: type[Kernel], arrays: list[Tensor], param_index: int) -> "Debt":
        log = Log(variant.method.rule, max(SHORTEST_LOG, len(arrays[0]) // ROWS_TO_AN_ENTRY))
        return cls(variant, kernel, arrays, param_index, log, np.zeros(len(arrays[0]), np.int32))


@dataclass(eq=False)
class Alias:
    storage: int


class Ledger:
    def __init__(self) -> None:
        self.debt: Debt | None = None
        self.lock = threading.RLock()  # Reading writes, and threads may read at once.
        self.aliases: WeakSet[Alias] = WeakSet()  # Those that report to this ledger.
        self.looks_sparse = False  # The last lookup asked for a sparse gradient.
        self.exposed = 0  # Steps in a row that a plain view has made dense.

    def note_alias(self, tensor: Tensor) -> Alias:
        """The tensor must keep what this returns. With a weak reference of its own, torch could not swap it."""
        self.aliases.add(alias := Alias(tensor.untyped_storage().data_ptr()))
        return alias

    def sees_every_read(self, arrays: list[Tensor]) -> bool:
        """Whether no other process shares any of them, and no plain view, such as a NumPy array, has been kept."""
        if any(array.is_cpu and array.is_shared() for array in arrays):
            return False
        known = [alias.storage for alias in self.aliases]
        seen = all(torch_compat.count_aliases(t) == known.count(t.untyped_storage().data_ptr()) for t in arrays)
        self.exposed = 0 if seen else self.exposed + 1
        return seen

    def catch_up(self, indices: np.ndarray) -> None:
        """Make some rows current. They must be all different."""
        with self.lock:
            if not (debt := self.debt):
                return
            stamps = debt.stamps[indices]
            late = stamps != debt.log.now
            if not late.any():
                return
            indices, stamps = indices[late], stamps[late]
            low, variant = stamps.min(), idle.catch_up(debt.variant)
            few = debt.log.now - low < len(stamps)  # Then it is quicker for rows to share their entries' settings.
            entries, groups = (np.arange(low, debt.log.now), stamps - low) if few else (stamps, np.arange(len(stamps)))
            settings, scalars = debt.log.settings(entries), [debt.noise_count] * len(variant.scalars)
            chosen = Rows(indices, seeds(debt.param_index, ~indices), groups, None)
            with atomic.uninterrupted():
                rows.step(debt.kernel, variant, debt.arrays, chosen, scalars, settings)
                debt.stamps[indices] = debt.log.now

    def settle(self) -> None:
        """Make every row current."""
        with self.lock:
            if debt := self.debt:
                for start in range(0, len(debt.stamps), rows.MOST_ROWS):
                    self.catch_up(np.arange(start, min(start + rows.MOST_ROWS, len(debt.stamps))))
                self.debt = None
