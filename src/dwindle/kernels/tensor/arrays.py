"""Stored tensors as the formats expect them, a bounded number of elements at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from dwindle.ops import NumberOps, Value

CPU_PIECE = 1 << 18  # The temporaries stay in the cache.
DEVICE_PIECE = 1 << 22  # Each launch has enough to do.
SHRINK = 2.0**-72
INTEGERS = {1: torch.int8, 2: torch.int16}


class TorchOps(NumberOps):
    """The operations of `dwindle.ops` on tensors, and on the Python numbers that a schedule mixes with them."""

    def sqrt(self, x: Value) -> Value:
        return x**0.5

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
        return x.to(getattr(torch, dtype)) if isinstance(x, Tensor) else np.dtype(dtype).type(x).item()

    def bits(self, x: Tensor) -> Tensor:
        return x.float().view(torch.int32)

    def from_bits(self, x: Tensor) -> Tensor:
        return x.view(torch.float32)

    def around(self, table: tuple[int, ...], x: Value) -> tuple[Value, Value, Value]:
        array = _on_device(table, x.device)
        after = torch.searchsorted(array, x, right=True)
        return array.take(after - 1), array.take(after), (after - 1).to(array.dtype)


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
def sum_of_squares(grads: Sequence[Tensor]) -> float:
    """The sum of the squares of tensors on one device."""
    parts = [part for grad in grads for (part,) in pieces([grad]) if part.numel()]
    total = _sum_of_squares(parts)
    if total == math.inf:  # Perhaps only the squares overflowed.
        return _sum_of_squares(part * SHRINK for part in parts) / SHRINK**2
    return total


def _sum_of_squares(parts: Iterable[Tensor]) -> float:
    """It needs no float64 on the device, which Apple's GPUs lack."""
    norms = [torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in parts]
    return sum(norm * norm for norm in torch.stack(norms).tolist()) if norms else 0.0
