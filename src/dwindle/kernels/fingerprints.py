"""Tells, at every step, whether each tensor still lies in memory as it did when the step was planned.

A reader fills two rows: each tensor's address, and a hash of its type, dtype, device, shape and strides, of whether it
is a lazy view, and of whether its storage holds it. None gets `ABSENT` in both. A fused kernel sees no tensor that
fails this check.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dwindle.kernels.table import ABSENT

PLAIN = (Tensor, torch.nn.Parameter)
Reader = Callable[[list[Any]], None]


def span(tensor: Tensor) -> int:
    """How many elements of memory lie from its first to its last."""
    if tensor.is_contiguous():  # An empty tensor is.
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def is_backed(tensor: Tensor) -> bool:
    """Whether the storage holds every element. It may have been freed or shrunk."""
    if not (tensor.is_cpu or tensor.is_cuda) or not (count := span(tensor)):
        return True
    needed = (tensor.storage_offset() + count) * tensor.itemsize
    return needed <= tensor.untyped_storage().nbytes() and tensor.data_ptr() != 0


def address_of(tensor: Tensor) -> int:
    """0 where it has no memory of its own."""
    return tensor.data_ptr() if type(tensor) in PLAIN and (tensor.is_cpu or tensor.device.type != "xla") else 0


def extent(tensor: Tensor) -> int:
    """The bytes that it spans from its address."""
    return address_of(tensor) and span(tensor) * tensor.itemsize


def overlapping(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The positions of those runs of memory that overlap another."""
    order = starts.argsort()
    order = order[sizes[order] > 0]
    begins = starts[order]
    ends = begins + sizes[order]
    late = begins[1:] < np.maximum.accumulate(ends)[:-1]
    return np.union1d(order[1:][late], order[:-1][ends[:-1] > begins[1:]]) if late.any() else order[:0]


def python_reader(out: np.ndarray) -> Reader:
    def read(tensors: list[Any]) -> None:
        if tensors:
            out[0], out[1] = zip(*map(_fingerprint, tensors), strict=True)

    return read


def _fingerprint(t: Any) -> tuple[int, int]:
    if t is None:
        return ABSENT, ABSENT
    if type(t) not in PLAIN or t.layout != torch.strided:
        return 0, id(type(t))
    return address_of(t), hash((t.dtype, t.device, t.shape, t.stride(), t.is_neg(), t.is_conj(), is_backed(t)))
