"""The fused CUDA kernel: one Triton launch steps every tensor of a variant, and one more finds the norm."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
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

    def launch(self, *pointers: Tensor) -> None:
        if self.compiled is None:
            built = self.kernel.warmup(*pointers, grid=self.grid, **self.constants, **OPTIONS)
            # The interpreter builds nothing.
            self.compiled = built[self.grid] if built else partial(self.kernel[self.grid], **OPTIONS)
        self.compiled(*pointers, *self.constants.values())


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
        self.stream: Any = None
        self.skipped = queued.skip_flag(settings, device) if variant.method.clipped else self.done  # Then unused.

    def squares(self, tensors: Sequence[Tensor]) -> Tensor:
        total = torch.empty((), dtype=torch.float64, device=self.device)
        with self._current():
            self.changing.refresh()
            self.summing.launch(self.rows, self.pieces, self.grads, self.sums, self.done, total)
        return total

    def step(self, tensors: Sequence[Tensor]) -> None:
        with self._current():
            self.changing.refresh(again=self.variant.method.clipped)
            shared = list(self.shared)
            for (row, column), value in self.settings.live.items():
                if row == 0:
                    shared[column] = value.to(self.device, torch.float64)
                else:
                    self.table[row, column].copy_(value.detach().reshape(()), non_blocking=True)
            self.stepping.launch(self.rows, self.pieces, self.grads, self.table, *shared, self.skipped)
            if queued.is_capturing():
                queued.keep_for_replay(self.memory, [tensors[i] for entry in self.entries for i in entry.tallies])

    def relocate(self) -> None:
        self.on_host.relocate()
        # A new table, since a CUDA graph may go on reading the old one.
        self.rows, self.stream = queued.upload(self.on_host.rows, self.device), None

    @property
    def memory(self) -> tuple[Tensor, ...]:
        return self.rows, self.pieces, self.changing.words, self.sums, self.done

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Triton launches on the current stream of the current device."""
        if self.device.type != "cuda":
            with np.errstate(all="ignore"):  # Triton's interpreter computes with NumPy, where a NaN is a warning.
                yield
            return
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream(self.device)
            if stream != self.stream and not queued.is_capturing():
                self.stream = stream
                for table in self.memory:
                    table.record_stream(stream)  # Or a new plan could take this memory while a step still reads it.
            yield
