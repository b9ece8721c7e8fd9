"""Tells, at every step, whether each tensor still lies in memory as it did when the step was planned."""

import numpy as np
import torch
from torch import Tensor

from dwindle.ops import Value

PLAIN = (Tensor, torch.nn.Parameter)


class Reader:
    """Reads `count` tensors at a time, into `addresses` and `prints`. `spare` addresses are left to the caller.

    A print is a hash of a tensor's dtype, device, shape and strides, of whether it is a lazy view, and of whether its
    storage holds it. Whatever is not a plain, dense tensor has the address 0, and its type for a print.
    """

    def __init__(self, count: int, spare: int = 0) -> None:
        self.memory = bytearray(8 * (2 * count + spare))  # The prints and then the addresses, to compare at once.
        words = np.frombuffer(self.memory, np.int64)
        self.count, self.prints, self.addresses = count, words[:count], words[count:]

    def read(self, tensors: list[Value]) -> None:
        if count := self.count:
            self.addresses[:count], self.prints[:] = zip(*map(_fingerprint, tensors[:count]), strict=True)


def _fingerprint(t: Value) -> tuple[int, int]:
    if type(t) not in PLAIN or t.layout is not torch.strided:
        return 0, id(type(t))
    if t.is_cpu and t.is_contiguous():  # The usual case, in half the time.
        address, size = t.data_ptr(), t.nbytes
        backed = not size or (address and size + t.storage_offset() * t.itemsize <= t.untyped_storage().nbytes())
        return address, hash((t.dtype, t.shape, t.is_neg(), t.is_conj(), backed))
    return address_of(t), hash((t.dtype, t.device, t.shape, t.stride(), t.is_neg(), t.is_conj(), is_backed(t)))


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
    return bool(needed <= tensor.untyped_storage().nbytes()) and tensor.data_ptr() != 0


def address_of(tensor: Tensor) -> int:
    """0 where it has no memory of its own."""
    return tensor.data_ptr() if type(tensor) in PLAIN and (tensor.is_cpu or tensor.device.type != "xla") else 0


def extent(tensor: Tensor) -> int:
    """The bytes that it spans from its address, if it has one."""
    return tensor.nbytes if tensor.is_contiguous() else span(tensor) * tensor.itemsize


def overlapping(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The positions of those runs of memory that overlap another."""
    order = starts.argsort()
    order = order[(sizes[order] > 0) & (starts[order] != 0)]
    begins = starts[order]
    ends = begins + sizes[order]
    late = begins[1:] < np.maximum.accumulate(ends)[:-1]
    return np.union1d(order[1:][late], order[:-1][ends[:-1] > begins[1:]]) if late.any() else order[:0]
