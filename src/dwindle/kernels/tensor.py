"""The rule through torch's tensor operations, for every device and layout that the fused kernels do not cover.

It works on a bounded number of elements at a time: large tensors in pieces, and small ones joined together.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dwindle import formats
from dwindle.kernels import tensor_program
from dwindle.kernels.element import Variant
from dwindle.kernels.table import ABSENT, Entry, Settings
from dwindle.ops import NumberOps, Value

CPU_PIECE = 1 << 18  # The temporaries stay in the cache.
DEVICE_PIECE = 1 << 22  # Each launch has enough to do.
JOINED = 2  # Joining copies each element twice more, so a batch is this much smaller than a piece.
COMMON = 16  # So many tensors of one form pay for a batch of their own.
INTEGERS = {1: torch.int8, 2: torch.int16}


class TorchOps(NumberOps):
    """The operations of `dwindle.ops` on tensors, and on the Python numbers that a schedule mixes with them."""

    def cos(self, x: Value) -> Value:
        return x.cos()

    def maximum(self, a: Value, b: Value) -> Value:
        return b.clamp(min=a) if isinstance(b, Tensor) else super().maximum(a, b)

    def minimum(self, a: Value, b: Value) -> Value:
        return b.clamp(max=a) if isinstance(b, Tensor) else super().minimum(a, b)

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        if not isinstance(condition, Tensor):
            return super().where(condition, a, b)
        chosen = torch.where(condition, a, b)
        return chosen.int() if chosen.dtype == torch.int64 else chosen

    def cast(self, x: Value, dtype: str) -> Value:
        return x.to(getattr(torch, dtype))

    def bits(self, x: Tensor) -> Tensor:
        return x.view(torch.int32)

    def from_bits(self, x: Tensor) -> Tensor:
        return x.view(torch.float32)

    def around(self, table: tuple[int, ...], x: Value) -> tuple[Value, Value]:
        array = _on_device(table, x.device)
        after = torch.searchsorted(array, x, right=True)
        return array.take(after - 1), array.take(after)


TORCH = TorchOps()


@lru_cache(maxsize=256)
def _on_device(table: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(table, dtype=torch.float64, device=device)


def load(stored: Tensor) -> Tensor:
    """A stored tensor as its format expects it: narrow codes at the top of an int32."""
    size = stored.itemsize
    return stored if size >= 4 else stored.view(INTEGERS[size]).int() << (32 - 8 * size)


def unload(code: Tensor, dtype: torch.dtype) -> Tensor:
    size = dtype.itemsize
    return code if size >= 4 else (code >> (32 - 8 * size)).to(INTEGERS[size]).view(dtype)


def piece_size(device: torch.device) -> int:
    return CPU_PIECE if device.type == "cpu" else DEVICE_PIECE


def memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def pieces(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    """Matching real views of tensors of one shape, of bounded size, in the order of the first one's memory."""
    first = tensors[0]
    if not first.is_contiguous():
        tensors = [t.permute(memory_order(first)) for t in tensors]
    if first.is_complex():
        tensors = [torch.view_as_real(t) for t in tensors]
    if all(map(Tensor.is_contiguous, tensors)):
        tensors = [t.view(-1) for t in tensors] if tensors[0].dim() != 1 else tensors
    return _split(tensors, piece_size(first.device))


def _split(tensors: Sequence[Tensor], limit: int) -> Iterator[Sequence[Tensor]]:
    size = tensors[0].numel()
    if size <= limit:
        yield tensors
        return
    rows = limit // (size // len(tensors[0]))
    for parts in zip(*(t.split(rows) if rows else t.unbind() for t in tensors), strict=True):
        yield from _split(parts, limit)


@torch.no_grad()
def squares(grads: Sequence[Tensor]) -> float:
    """The sum of the squares of tensors on one device."""
    if not grads:
        return 0.0
    dtype = torch.float32 if grads[0].is_mps else torch.float64  # Apple's GPUs have no float64.
    norms = [torch.linalg.vector_norm(part, dtype=dtype) for grad in grads for (part,) in pieces([grad])]
    return torch.stack(norms).cpu().double().square().sum().item()


class Piece(NamedTuple):
    views: Sequence[Tensor]  # The arrays, and then the gradient.
    place: int
    start: int
    size: int


class TensorKernel:
    fused, queued = False, False
    joins = True

    def __init__(
        self, variant: Variant, device: torch.device, entries: list[Entry], addresses: np.ndarray, settings: Settings
    ) -> None:
        self.variant, self.device, self.entries = variant, device, entries
        self.addresses, self.settings = addresses, settings

    def squares(self, tensors: Sequence[Tensor]) -> float:
        return squares([tensors[entry.grad] for entry in self._active()])

    @torch.no_grad()
    def step(self, tensors: Sequence[Tensor]) -> None:
        self.settings.wait()
        rows = [tuple(row) for row in self.settings.table.tolist()]
        alike: dict[object, list[Entry]] = {}
        for i, entry in enumerate(self._active()):
            key = (rows[entry.group + 1], *[tensors[at].item() for at in entry.tallies]) if self.joins else i
            alike.setdefault(key, []).append(entry)
        for entries in alike.values():
            self._step_alike(entries, tensors, rows[entries[0].group + 1], rows[0])

    def relocate(self) -> None:
        """It keeps no addresses."""

    def _active(self) -> list[Entry]:
        present = (self.addresses != ABSENT).tolist()
        return [entry for entry in self.entries if present[entry.grad]]

    def _step_alike(
        self, entries: list[Entry], tensors: Sequence[Tensor], settings: Sequence[float], shared: Sequence[float]
    ) -> None:
        """Step entries that have the same settings and tallies."""
        program, tallies = tensor_program.of_step(self.variant), [tensors[at].item() for at in entries[0].tallies]
        prepared = program.prepare(tally=tallies, setting=settings, shared=shared)
        for batch in self._batches(entries, tensors):
            columns, joined = list(zip(*[piece.views for piece in batch], strict=True)), len(batch) > 1
            *codes, grad = [load(torch.cat(column) if joined else column[0]) for column in columns]
            noise = self._noise(batch, int(tallies[0]), grad) if self.variant.stochastic else ()
            lengths = [view.shape[0] for view in columns[0]] if joined else None
            for column, code in zip(columns, program.run(prepared, codes, grad, noise), strict=False):
                if lengths:
                    torch.split_with_sizes_copy(unload(code, column[0].dtype), lengths, out=column)
                elif code is not column[0]:
                    column[0].copy_(unload(code, column[0].dtype))
        for i, at in enumerate(program.tallies):
            counts = [tensors[entry.tallies[i]] for entry in entries]
            torch._foreach_copy_(counts, [counts[0].fill_(prepared[at])] * len(counts))

    def _batches(self, entries: list[Entry], tensors: Sequence[Tensor]) -> Iterator[list[Piece]]:
        limit = piece_size(self.device) // JOINED
        batches: dict[object, list[Piece]] = defaultdict(list)  # Tensors join if all but their first sizes are equal.
        filled: Counter[object] = Counter()
        entries = [entry for entry in entries if entry.size]  # Not every device can split a batch of nothing.
        forms = [tensors[entry.grad].shape[1:] for entry in entries]
        counts = Counter(forms)
        for entry, own in zip(entries, forms, strict=True):
            start, whole = 0, [tensors[i] for i in (*entry.arrays, entry.grad)]
            # Making flat views of a small tensor takes longer than its arithmetic, so a common form joins as it is.
            small = 1 < entry.size <= limit // 4 and (counts[own] >= COMMON or not own)
            small = small and whole[0].is_contiguous() and not whole[0].is_complex()
            for views in [whole] if small else pieces(whole):
                shape = views[0].shape
                piece, form = Piece(views, entry.place, start, shape.numel()), shape[1:]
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

    def _noise(self, batch: list[Piece], step: int, like: Tensor) -> tuple[Tensor, Tensor]:
        places, starts, counts = torch.tensor([piece[1:] for piece in batch], device="cpu").T
        keys = formats.noise_key(torch.full_like(places, step).int(), places.int())
        columns = torch.stack([keys, (starts - counts.cumsum(0) + counts).int()]).to(self.device)
        if len(batch) > 1:
            columns = columns.repeat_interleave(counts.to(self.device), dim=1, output_size=like.numel())
        index = torch.arange(like.numel(), dtype=torch.int32, device=self.device) + columns[1]
        high, low = formats.noise(columns[0], index)
        return high.view(like.shape), low.view(like.shape)


class SerialKernel(TensorKernel):
    """For tensors that share memory, and for subclasses that cannot be joined: one after another, as in torch."""

    joins = False
