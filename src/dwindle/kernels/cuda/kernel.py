"""One Triton launch steps every tensor of a variant, and one more finds the norm."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from dwindle import torch_compat
from dwindle.kernels.cuda import device as programs
from dwindle.kernels.cuda import queued, source
from dwindle.kernels.element import BITS, Shared, Variant
from dwindle.kernels.table import GRAD, Action, Operands, Settings, tables

WARPS = 4
# Fusing a multiply with an add would round differently from the CPU. The hash of the noise overflows on purpose.
OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": False, "sanitize_overflow": False}


def step_constants(variant: Variant) -> dict[str, object]:
    prepare, apply = source.of_step(variant)
    sizes = {
        "BLOCK": _block(variant.grad.dtype, *variant.dtypes),
        "ARRAYS": len(variant.dtypes),
        "SCALARS": len(variant.scalars),
    }
    return {"PREPARE": prepare, "APPLY": apply, **sizes, "CLIPPED": variant.method.clipped}


def squares_constants(variant: Variant) -> dict[str, object]:
    prepare, apply = source.of_gradient(variant.grad)
    dtype = tl.float64 if variant.grad.dtype == "float64" else tl.float32
    return {"PREPARE": prepare, "APPLY": apply, "BLOCK": 4 * _block(variant.grad.dtype), "DTYPE": dtype}


def _block(*dtypes: str) -> int:
    """Elements that give each thread 16 bytes of the widest array. With more, threads would trade elements."""
    return 32 * WARPS * 128 // max(BITS[dtype] for dtype in dtypes)


class Launcher:
    """Launches a Triton kernel without Triton's dispatch, which hashes every argument. `constants` are in order."""

    def __init__(self, kernel: triton.JITFunction, constants: dict[str, object]) -> None:
        self.kernel, self.constants = kernel, constants
        self.compiled: triton.compiler.CompiledKernel = None

    def launch(self, count: int, stream: int | None, *pointers: Tensor) -> None:
        grid = count, 1, 1
        if not isinstance(self.kernel, triton.JITFunction):
            with np.errstate(all="ignore"):  # Triton's interpreter computes with NumPy, where a NaN is a warning.
                self.kernel[grid](*pointers, **self.constants, **OPTIONS)
            return
        if self.compiled is None:
            self.compiled = self.kernel.warmup(*pointers, grid=grid, **self.constants, **OPTIONS)
        self.compiled[grid](*pointers, *self.constants.values(), stream=stream)


@cache
def launchers(variant: Variant, device: torch.device) -> tuple[Launcher, Launcher]:
    """For the step and for the norm. Each device loads its own copy of the code."""
    return Launcher(programs.step, step_constants(variant)), Launcher(programs.squares, squares_constants(variant))


class CudaKernel:
    queued, native = True, False

    @torch.inference_mode(False)
    def __init__(
        self, variant: Variant, device: torch.device, operands: Operands, addresses: np.ndarray, settings: Settings
    ) -> None:
        self.variant, self.device, self.settings, self.scalars = variant, device, settings, operands.scalars
        rows, pieces = tables(operands, addresses, settings, programs.PIECE.value)
        first, last = operands.grad[0], operands.grad[-1]
        rows[:, GRAD] -= first  # Only the gradients' addresses change, so only they are sent again.
        self.changing = queued.Mirror([settings.table, addresses[first : last + 1]], device)
        self.count, self.pieces, self.rows = len(pieces), queued.upload(pieces, device), queued.upload(rows, device)
        self.table = self.changing.parts[0].view(torch.float64).view(settings.table.shape)
        self.grads, self.shared = self.changing.parts[1], self.table[0, : len(Shared._fields)].unbind()
        self.sums = torch.empty(self.count, dtype=torch.float64, device=device)
        self.done = torch.zeros((), dtype=torch.int64, device=device)
        self.memory = self.rows, self.pieces, self.changing.words, self.sums, self.done
        self.stepping, self.summing = launchers(variant, self.rows.device)
        self.index = self.rows.device.index if self.rows.is_cuda else None
        self.streams = set() if self.index is None else {torch_compat.raw_stream(self.index)}
        self.skipped = queued.skip_flag(settings, device) if variant.method.clipped else self.done  # Then unused.

    def squares(self, tensors: Sequence[Tensor]) -> Tensor:
        total = torch.empty((), dtype=torch.float64, device=self.device)
        with self._current():
            stream = self._stream()
            self.changing.refresh()
            self.summing.launch(self.count, stream, self.rows, self.pieces, self.grads, self.sums, self.done, total)
        return total

    def prepare(self, tensors: Sequence[Tensor]) -> Action:
        with self._current():
            stream = self._stream()
            self.changing.refresh(again=self.variant.method.clipped)
            shared = list(self.shared)
            for (row, column), value in self.settings.live.items():
                if row == 0:
                    shared[column] = value.to(self.device, torch.float64)
                else:
                    self.table[row, column].copy_(value.detach().reshape(()), non_blocking=True)
            if self.changing.replayed and queued.is_capturing():
                queued.keep_for_replay(self.memory, [tensors[i] for i in self.scalars.flat])
        return partial(self._step, stream, shared)

    def _step(self, stream: int | None, shared: list[Tensor]) -> None:
        with self._current():
            pointers = self.rows, self.pieces, self.grads, self.table, *shared, self.skipped
            self.stepping.launch(self.count, stream, *pointers)

    def _current(self) -> AbstractContextManager[object]:
        """Triton launches on the current device. Changing to it costs as much as the launch."""
        here = self.index is None or self.index == torch.cuda.current_device()
        return nullcontext() if here else torch.cuda.device(self.index)

    def _stream(self) -> int | None:
        """The handle of the device's current stream, or None on a CPU."""
        if self.index is None:
            return None
        stream = torch_compat.raw_stream(self.index)
        if stream not in self.streams and not queued.is_capturing():
            self.streams.add(stream)
            for table in self.memory:  # Or a new plan could take this memory while a step still reads it.
                table.record_stream(torch.cuda.current_stream(self.index))
        return stream
