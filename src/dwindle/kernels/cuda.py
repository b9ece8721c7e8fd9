"""The fused CUDA kernel: one Triton launch steps every tensor of a variant, and one more finds the norm."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from dwindle.kernels import queued, triton_device, triton_source
from dwindle.kernels.element import BITS, Shared, Variant
from dwindle.kernels.table import GRAD, Entry, Settings, Table

# Fusing a multiply with an add would round differently from the CPU.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


def step_constants(variant: Variant) -> dict[str, Any]:
    prepare, apply = triton_source.of_step(variant)
    sizes = {
        "BLOCK": _block(variant.grad.dtype, *variant.dtypes),
        "ARRAYS": len(variant.dtypes),
        "TALLIES": len(variant.tallies),
    }
    return {"PREPARE": prepare, "APPLY": apply, **sizes, "CLIPPED": variant.method.clipped}


def squares_constants(variant: Variant) -> dict[str, Any]:
    prepare, apply = triton_source.of_gradient(variant.grad)
    dtype = tl.float64 if variant.grad.dtype == "float64" else tl.float32
    return {"PREPARE": prepare, "APPLY": apply, "BLOCK": 4 * _block(variant.grad.dtype), "DTYPE": dtype}


def _block(*dtypes: str) -> int:
    """Elements that give each thread 16 bytes of the widest array. With more, threads would trade elements."""
    return 32 * OPTIONS["num_warps"] * 128 // max(BITS[dtype] for dtype in dtypes)


class Launcher:
    """Launches a Triton kernel without Triton's dispatch, which hashes every argument. `constants` are in order."""

    def __init__(self, kernel: Any, programs: int, constants: dict[str, Any]) -> None:
        self.kernel, self.grid, self.constants = kernel, (programs, 1, 1), constants
        self.compiled: Any = None

    def launch(self, stream: int | None, *pointers: Tensor) -> None:
        if not isinstance(self.kernel, triton.JITFunction):
            with np.errstate(all="ignore"):  # Triton's interpreter computes with NumPy, where a NaN is a warning.
                self.kernel[self.grid](*pointers, **self.constants, **OPTIONS)
            return
        if self.compiled is None:
            self.compiled = self.kernel.warmup(*pointers, grid=self.grid, **self.constants, **OPTIONS)[self.grid]
        self.compiled(*pointers, *self.constants.values(), stream=stream)


class CudaKernel:
    fused, queued = True, True

    @torch.inference_mode(False)
    def __init__(
        self, variant: Variant, device: torch.device, entries: list[Entry], addresses: np.ndarray, settings: Settings
    ) -> None:
        self.variant, self.device, self.entries, self.settings = variant, device, entries, settings
        self.on_host = Table(entries, addresses, settings, triton_device.PIECE.value)
        rows, pieces = self.on_host.rows, self.on_host.pieces
        first, last = entries[0].grad, entries[-1].grad
        rows[:, GRAD] -= first  # Only the gradients' addresses change, so only they are sent again.
        self.changing = queued.Mirror([settings.table, addresses[first : last + 1]], device)
        self.pieces, self.rows = queued.upload(pieces, device), queued.upload(rows, device)
        self.table = self.changing.parts[0].view(torch.float64).view(settings.table.shape)
        self.grads, self.shared = self.changing.parts[1], self.table[0, : len(Shared._fields)].unbind()
        self.sums = torch.empty(len(pieces), dtype=torch.float64, device=device)
        self.done = torch.zeros((), dtype=torch.int64, device=device)
        self.stepping = Launcher(triton_device.step, len(pieces), step_constants(variant))
        self.summing = Launcher(triton_device.squares, len(pieces), squares_constants(variant))
        self.index = self.rows.device.index if self.rows.is_cuda else None
        self.stream: int | None = None
        self.skipped = queued.skip_flag(settings, device) if variant.method.clipped else self.done  # Then unused.

    def squares(self, tensors: Sequence[Tensor]) -> Tensor:
        total = torch.empty((), dtype=torch.float64, device=self.device)
        with self._current():
            self.changing.refresh()
            self.summing.launch(self._stream(), self.rows, self.pieces, self.grads, self.sums, self.done, total)
        return total

    def step(self, tensors: Sequence[Tensor]) -> None:
        with self._current():
            stream = self._stream()
            self.changing.refresh(again=self.variant.method.clipped)
            shared = list(self.shared)
            for (row, column), value in self.settings.live.items():
                if row == 0:
                    shared[column] = value.to(self.device, torch.float64)
                else:
                    self.table[row, column].copy_(value.detach().reshape(()), non_blocking=True)
            self.stepping.launch(stream, self.rows, self.pieces, self.grads, self.table, *shared, self.skipped)
            if self.changing.replayed and queued.is_capturing():
                queued.keep_for_replay(self.memory, [tensors[i] for entry in self.entries for i in entry.tallies])

    def relocate(self) -> None:
        self.on_host.relocate()
        # A new table, since a CUDA graph may go on reading the old one.
        self.rows, self.stream = queued.upload(self.on_host.rows, self.device), None

    @property
    def memory(self) -> tuple[Tensor, ...]:
        return self.rows, self.pieces, self.changing.words, self.sums, self.done

    def _current(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device. Changing to it costs as much as the launch."""
        here = self.index is None or self.index == torch.cuda.current_device()
        return nullcontext() if here else torch.cuda.device(self.index)

    def _stream(self) -> int | None:
        """The handle of the device's current stream, or None on a CPU."""
        if self.index is None:
            return None
        stream = torch._C._cuda_getCurrentRawStream(self.index)  # A torch.cuda.Stream is slow to make.
        if stream != self.stream and not queued.is_capturing():
            self.stream = stream
            for table in self.memory:  # Or a new plan could take this memory while a step still reads it.
                table.record_stream(torch.cuda.current_stream(self.index))
        return stream
