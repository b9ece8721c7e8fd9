"""What a step hands to a kernel."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dwindle.kernels.element import Shared, Variant

ETA, CYCLE_STEPS, MAX_GRAD_NORM, GRAD_SQUARES = range(len(Shared._fields))

type Action = Callable[[], object]
type Number = float | Tensor  # A tensor is on an accelerator, and the host would have to wait for its value.


class Operands(NamedTuple):
    """A row for each parameter. `grad`, `arrays` and `scalars` are positions in the step's list of tensors."""

    grad: np.ndarray
    group: np.ndarray
    param_index: np.ndarray  # Among all the optimizer's parameters. It seeds the rounding.
    size: np.ndarray
    arrays: np.ndarray
    scalars: np.ndarray


class Rows(NamedTuple):
    """Some rows of one table, to be stepped on their own."""

    indices: np.ndarray  # All different.
    seeds: np.ndarray  # In place of the parameter's index, for the noise.
    groups: np.ndarray | int  # The row of `Settings`, less one.
    grad: Tensor | None  # Contiguous. A rule that reads no gradient needs none.

    def part(self, start: int, stop: int) -> "Rows":
        at, grad = slice(start, stop), self.grad
        groups = self.groups if isinstance(self.groups, int) else self.groups[at]
        return Rows(self.indices[at], self.seeds[at], groups, None if grad is None else grad[at])


class Settings:
    """The numbers of a step: `Shared` in row 0, and group i in row i + 1. `live` has the cells that are tensors."""

    def __init__(self, groups: int, columns: int) -> None:
        self.table = np.zeros((groups + 1, max(columns, len(Shared._fields))))
        self.table[0, [ETA, CYCLE_STEPS]] = 1
        self.cells: memoryview[float] = self.table.data  # type: ignore[assignment]  # Faster than NumPy for one cell.
        self.live: dict[tuple[int, int], Tensor] = {}
        self.skipped: Tensor | None = None  # See `queued.skip_flag`.

    def put(self, row: int, column: int, value: Number) -> None:
        if isinstance(value, Tensor):
            self.live[row, column], self.cells[row, column] = value, math.nan
        else:
            self.cells[row, column] = value
            if self.live:
                self.live.pop((row, column), None)

    def put_row(self, row: int, values: Sequence[Number]) -> None:
        for column, value in enumerate(values):
            self.put(row, column, value)

    def has_no_rate(self) -> bool:
        return not self.cells[1, 0] and not self.table[1:, 0].any()

    def wait(self) -> None:
        for cell, value in self.live.items():
            self.table[cell] = value.item()


class Kernel(Protocol):
    """Steps some parameters of one variant on one device.

    `settings` and the gradients' `addresses` are refilled in place before each step.
    """

    queued: bool  # It runs on the device alone, scalars included, and the host never waits for it.
    native: bool  # Its action runs no Python, so nothing can interrupt it.

    def __init__(
        self, variant: Variant, device: torch.device, operands: Operands, addresses: np.ndarray, settings: Settings
    ) -> None: ...

    def squares(self, tensors: Sequence[Tensor]) -> Number:
        """The sum of the squared gradients."""

    def prepare(self, tensors: Sequence[Tensor]) -> Action:
        """The call that takes the step. Nothing has moved before it."""


# A fused kernel has one row for each parameter: these columns, and then the addresses of its arrays and scalars.
GRAD, SETTINGS, PARAM_INDEX, SIZE, PIECES, DONE, ADDRESSES = range(7)


def tables(operands: Operands, addresses: np.ndarray, settings: Settings, piece: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows, and for each run of `piece` elements, the offset of its row and its first element."""
    grad, group, param_index, size, arrays, scalars = operands
    counts = np.maximum(1, -(-size // piece))  # An empty tensor counts steps too.
    written = addresses[np.concatenate([arrays, scalars], axis=1)]
    rows = np.zeros((len(size), ADDRESSES + written.shape[1]), np.int64)
    rows.T[:DONE] = grad, (group + 1) * settings.table.shape[1], param_index, size, counts
    rows[:, ADDRESSES:] = written
    owners = np.arange(len(size)).repeat(counts)
    pieces = np.empty((len(owners), 2), np.int64)
    pieces[:, 0] = owners * rows.shape[1]
    pieces[:, 1] = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * piece
    return rows, pieces
