"""What a step hands to a kernel."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from dwindle.kernels.element import Shared

ETA, CYCLE_STEPS, MAX_GRAD_NORM, GRAD_SQUARES = range(len(Shared._fields))
ABSENT = -1  # The address of a gradient that is None.


class Entry(NamedTuple):
    """One parameter. `grad`, `arrays` and `tallies` are positions in the step's list of tensors."""

    grad: int
    group: int
    place: int  # Among all the optimizer's parameters. It seeds the rounding.
    size: int
    arrays: tuple[int, ...]
    tallies: tuple[int, ...]


class Settings:
    """The numbers of a step: `Shared` in row 0, and group i in row i + 1.

    `live` has the cells whose values are tensors on an accelerator, which the host would have to wait for.
    """

    def __init__(self, groups: int, columns: int) -> None:
        self.table = np.zeros((groups + 1, max(columns, len(Shared._fields))))
        self.cells: Any = self.table.data  # Writes one cell faster than NumPy does.
        self.live: dict[tuple[int, int], Tensor] = {}
        self.skipped: Tensor | None = None  # See `queued.skip_flag`.

    def put(self, row: int, column: int, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            self.live[row, column], self.cells[row, column] = value, math.nan
        else:
            self.cells[row, column] = value
            if self.live:
                self.live.pop((row, column), None)

    def wait(self) -> None:
        for cell, value in self.live.items():
            self.table[cell] = value.item()


class Kernel(Protocol):
    """Steps some entries of one variant on one device.

    It is built as `Kernel(variant, device, entries, addresses, settings)`. The two last are refilled in place
    before each step, and `relocate` is called if any address but a gradient's has changed.
    """

    fused: ClassVar[bool]  # It works through the addresses.
    queued: ClassVar[bool]  # It runs on the device alone, tallies included, and the host never waits for it.

    def squares(self, tensors: Sequence[Tensor]) -> float | Tensor:
        """The sum of the squared gradients."""

    def step(self, tensors: Sequence[Tensor]) -> None: ...

    def relocate(self) -> None: ...


# A fused kernel has one row for each entry: these columns, and then the addresses of its arrays and tallies.
GRAD, SETTINGS, PLACE, SIZE, PIECES, DONE, ADDRESSES = range(7)


class Table:
    """The `rows`, and in `pieces`, for each run of `piece` elements, the offset of its row and its first element."""

    def __init__(self, entries: Sequence[Entry], addresses: np.ndarray, settings: Settings, piece: int) -> None:
        grads, groups, places, sizes, arrays, tallies = (np.array(x, np.int64) for x in zip(*entries, strict=True))
        counts = np.maximum(1, -(-sizes // piece))  # An empty tensor counts steps too.
        self.addresses, self.written = addresses, np.concatenate([arrays, tallies], axis=1)
        self.rows = np.zeros((len(entries), ADDRESSES + self.written.shape[1]), np.int64)
        self.rows.T[:DONE] = grads, (groups + 1) * settings.table.shape[1], places, sizes, counts
        self.relocate()
        owners = np.arange(len(entries)).repeat(counts)
        self.pieces = np.empty((len(owners), 2), np.int64)
        self.pieces[:, 0] = owners * self.rows.shape[1]
        self.pieces[:, 1] = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * piece

    def relocate(self) -> None:
        self.rows[:, ADDRESSES:] = self.addresses[self.written]
