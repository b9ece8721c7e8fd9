"""New state tensors. Most of a large model's first step would go to faulting in their memory, 4 kB at a time."""

import ctypes
import mmap

import torch
from torch import Tensor

from dwindle.kernels.fingerprints import address_of

LARGE = 4 << 20  # Bytes that are sure to hold a whole huge page.


def empty_like(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """On Linux, it asks for huge pages, as NumPy does for its large arrays."""
    new = torch.empty_like(like, dtype=dtype)
    if new.nbytes >= LARGE and new.is_cpu and hasattr(mmap, "MADV_HUGEPAGE") and (start := address_of(new)):
        lead = start % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start - lead), ctypes.c_size_t(new.nbytes + lead), mmap.MADV_HUGEPAGE)
    return new


def zeros_like(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.zeros_like(like, dtype=dtype) if like.nbytes < LARGE else empty_like(like, dtype).zero_()
