"""Steps through tensor operations: large tensors in pieces, and small ones joined together."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dwindle import formats, torch_compat
from dwindle.kernels.element import Variant
from dwindle.kernels.table import Action, Operands, Settings
from dwindle.kernels.tensor import program
from dwindle.kernels.tensor.arrays import load, piece_size, pieces, sum_of_squares, unload

JOINED = 2  # Joining copies each element twice more, so a batch is this much smaller than a piece.
COMMON = 16  # So many tensors of one form pay for a batch of their own.


class Entry(NamedTuple):
    """One row of `Operands`."""

    grad: int
    group: int
    param_index: int
    size: int
    arrays: list[int]
    scalars: list[int]


class Piece(NamedTuple):
    places: list[int]  # Of the arrays, and then the gradient.
    number: int | None  # Among the `pieces` of these tensors, or None if they join as they are.
    param_index: int
    start: int
    size: int


class TensorKernel:
    queued = native = False
    joins = True

    def __init__(
        self, variant: Variant, device: torch.device, operands: Operands, addresses: np.ndarray, settings: Settings
    ) -> None:
        self.variant, self.device, self.settings = variant, device, settings
        self.entries = list(map(Entry, *(column.tolist() for column in operands)))
        self.program = program.of_step(variant)
        self.joinings: tuple[list[Entry], list[list[Piece]]] | None = None  # The last, since shapes never change.

    def squares(self, tensors: Sequence[Tensor]) -> float:
        return sum_of_squares([tensors[entry.grad] for entry in self.entries])

    def prepare(self, tensors: Sequence[Tensor]) -> Action:
        self.settings.wait()
        return partial(self._step, tensors)

    @torch.no_grad()
    def _step(self, tensors: Sequence[Tensor]) -> None:
        rows = [tuple(row) for row in self.settings.table.tolist()]
        alike: dict[object, list[Entry]] = {}
        for i, entry in enumerate(self.entries):
            key = (rows[entry.group + 1], *[tensors[at].item() for at in entry.scalars]) if self.joins else i
            alike.setdefault(key, []).append(entry)
        for entries in alike.values():
            self._step_alike(entries, tensors, rows[entries[0].group + 1], rows[0])

    def _step_alike(
        self, entries: list[Entry], tensors: Sequence[Tensor], settings: Sequence[float], shared: Sequence[float]
    ) -> None:
        """Step entries that have the same settings and scalars."""
        scalars = [tensors[at].item() for at in entries[0].scalars]
        prepared = self.program.prepare(scalars, settings, shared)
        for batch, columns in self._batches(entries, tensors):
            joined = len(batch) > 1
            *codes, grad = [load(torch.cat(column) if joined else column[0]) for column in columns]
            noise = self._noise(batch, int(scalars[-1]), grad) if self.variant.stochastic else ()
            lengths = [view.shape[0] for view in columns[0]] if joined else None
            for column, code in zip(columns, self.program.run(prepared, codes, grad, noise), strict=False):
                if lengths:
                    torch.split_with_sizes_copy(unload(code, column[0].dtype), lengths, out=column)
                elif code is not column[0]:
                    column[0].copy_(unload(code, column[0].dtype))
        for i, at in enumerate(self.program.scalars):
            counts = [tensors[entry.scalars[i]] for entry in entries]
            torch_compat.for_each("copy_", counts, counts[0].fill_(prepared[at]))

    def _batches(
        self, entries: list[Entry], tensors: Sequence[Tensor]
    ) -> Iterator[tuple[list[Piece], list[list[Tensor]]]]:
        """Pieces to step together, and for each array and the gradient, their views."""
        known = self.joinings
        if known is None or known[0] != entries or not self.joins:
            known = self.joinings = entries, list(_joined(entries, tensors, piece_size(self.device) // JOINED))
        cut: dict[int, list[Sequence[Tensor]]] = {}
        for batch in known[1]:
            for piece in batch:
                if piece.number is not None and piece.places[0] not in cut:
                    cut[piece.places[0]] = list(pieces([tensors[at] for at in piece.places]))
            rows = [[tensors[at] for at in p.places] if p.number is None else cut[p.places[0]][p.number] for p in batch]
            yield batch, list(map(list, zip(*rows, strict=True)))

    def _noise(self, batch: list[Piece], count: int, like: Tensor) -> tuple[Tensor, Tensor]:
        indices, starts, sizes = torch.tensor([piece[2:] for piece in batch], device="cpu").T
        keys = formats.noise_key(torch.full_like(indices, count).int(), indices.int())
        columns = torch.stack([keys, (starts - sizes.cumsum(0) + sizes).int()]).to(self.device)
        if len(batch) > 1:
            columns = columns.repeat_interleave(sizes.to(self.device), dim=1, output_size=like.numel())
        index = torch.arange(like.numel(), dtype=torch.int32, device=self.device) + columns[1]
        high, low = formats.noise(columns[0], index)
        return high.view(like.shape), low.view(like.shape)


def _joined(entries: list[Entry], tensors: Sequence[Tensor], limit: int) -> Iterator[list[Piece]]:
    batches: dict[object, list[Piece]] = defaultdict(list)  # Tensors join if all but their first sizes are equal.
    filled: Counter[object] = Counter()
    entries = [entry for entry in entries if entry.size]  # Not every device can split a batch of nothing.
    forms = [tensors[entry.grad].shape[1:] for entry in entries]
    counts = Counter(forms)
    for entry, own in zip(entries, forms, strict=True):
        start, places = 0, [*entry.arrays, entry.grad]
        whole = [tensors[at] for at in places]
        # Making flat views of a small tensor takes longer than its arithmetic, so a common form joins as it is.
        small = 1 < entry.size <= limit // 4 and (counts[own] >= COMMON or not own)
        small = small and whole[0].is_contiguous() and not whole[0].is_complex()
        for number, views in enumerate([whole] if small else pieces(whole)):
            shape = views[0].shape
            piece, form = Piece(places, None if small else number, entry.param_index, start, shape.numel()), shape[1:]
            start += piece.size
            if not small and (len(shape) != 1 or piece.size > limit // 4):
                yield [piece]
                continue
            batches[form].append(piece)
            filled[form] += piece.size
            if filled[form] >= limit:
                del filled[form]
                yield batches.pop(form)
    yield from batches.values()


class SerialKernel(TensorKernel):
    """For tensors that share memory, and for subclasses that cannot be joined: one after another, as in torch."""

    joins = False
