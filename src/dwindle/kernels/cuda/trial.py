"""Tries each variant of the Triton kernel on a few tiny tensors, before it may touch a user's weights."""

import os
import warnings
from functools import cache

import numpy as np
import torch
from torch import Tensor

from dwindle import formats
from dwindle.formats import HALFWAY
from dwindle.kernels.element import GROUP_COLUMNS, Shared, Variant
from dwindle.kernels.table import GRAD_SQUARES, Kernel, Operands, Settings
from dwindle.kernels.tensor.arrays import TORCH, load, unload
from dwindle.kernels.tensor.kernel import TensorKernel

CPU = torch.device("cpu")
# Sizes and offsets that reach every path: whole blocks with a tail, and a view that is not aligned. On a GPU, two
# programs share the first tensor too. The interpreter runs one program at a time, so that would show nothing there.
SHAPES = {"cuda": ((17_000, 0), (5, 1)), "cpu": ((1_030, 0), (5, 1))}
_warned: list[str] = []


def triton_kernel(variant: Variant, device: torch.device, required: bool) -> type[Kernel]:
    """The Triton kernel if it passes. If not, the tensor path, or an error if it is `required`."""
    try:
        if (os.environ.get("TRITON_INTERPRET") == "1") == (device.type == "cuda"):
            raise RuntimeError("it needs CUDA tensors, or else CPU tensors and TRITON_INTERPRET=1")
        return _passed(variant, device)
    except Exception as error:  # Triton is missing, or the compiler, the driver or the comparison failed.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "out of memory" in str(error):
            raise  # It says nothing about the kernel, which the next step tries again.
        message = f"the Triton kernel does not work on {device} ({type(error).__name__}: {error})"
        if required:
            raise RuntimeError(f"{message}: unset DWINDLE_KERNEL") from error
        if not _warned:
            _warned.append(message)
            warnings.warn(f"{message}, so steps use tensor operations, which are right but slower.", stacklevel=2)
        return TensorKernel


@cache
@torch.no_grad()
def _passed(variant: Variant, device: torch.device) -> type[Kernel]:
    from dwindle.kernels.cuda.kernel import CudaKernel

    shapes = SHAPES[device.type]
    results = _run(CudaKernel, variant, device, shapes), _run(TensorKernel, variant, CPU, shapes)
    for got, expected in zip(*results, strict=True):
        # A last bit of difference in a root can round an element the other way, so a few may be a code apart.
        close = torch.isclose(got, expected, rtol=1e-5, atol=1e-6, equal_nan=True)
        if close.double().mean() < 0.99 or not torch.allclose(got, expected, rtol=0.1, atol=0.01, equal_nan=True):
            raise ArithmeticError("its results differ from those of the tensor operations")
    return CudaKernel


def _run(
    kind: type[Kernel], variant: Variant, device: torch.device, shapes: tuple[tuple[int, int], ...]
) -> list[Tensor]:
    """One step from a fixed start: the norm, and then the weights, moments and scalars as float64."""
    tensors: list[Tensor] = []
    for size, offset in shapes:
        for code, dtype in zip(_start(variant, size + offset), (variant.grad.dtype, *variant.dtypes), strict=True):
            tensors.append(unload(code, getattr(torch, dtype)).to(device, copy=True)[offset:])
        starts = [0.5 if key == "mu_product" else 7 for key in variant.scalars]
        tensors += [torch.tensor(x, dtype=getattr(torch, variant.scalar_dtype), device=device) for x in starts]
    at, end = np.arange(len(tensors)).reshape(len(shapes), -1), 1 + len(variant.dtypes)
    indices, sizes = np.arange(len(shapes)), np.array(shapes)[:, 0]
    operands = Operands(at[:, 0], 0 * indices, indices, sizes, at[:, 1:end], at[:, end:])

    settings = Settings(1, len(variant.columns))
    settings.table[0, : len(Shared._fields)] = Shared(eta=0.5, cycle_steps=8, max_grad_norm=40, grad_squares=0)
    settings.table[1] = 0.9
    settings.table[1, : len(GROUP_COLUMNS)] = 0.2, 0.3, 4, 6
    kernel = kind(variant, device, operands, np.array([t.data_ptr() for t in tensors], np.int64), settings)
    squares = float(kernel.squares(tensors)) if variant.method.clipped else 0.0
    settings.put(0, GRAD_SQUARES, 6400.0)
    kernel.prepare(tensors)()

    split = len(variant.weights.dtypes)
    codes = [load(torch.cat([tensors[i] for i in column]).cpu()) for column in operands.arrays.T]
    values = [
        variant.weights.decode(TORCH, codes[:split]),
        *formats.decode_moments(TORCH, variant.moments, codes[split:]),
    ]
    values += [torch.stack([tensors[i] for i in operands.scalars.flat]).cpu()]
    return [torch.tensor(squares, dtype=torch.float64, device=CPU), *(value.double() for value in values)]


def _start(variant: Variant, size: int) -> list[Tensor]:
    """The codes of a gradient, the weights and the moments. They use none of torch's random numbers."""
    wave = torch.arange(size, dtype=torch.float32, device=CPU)
    moments = [0.5 + (wave + i).cos() / 16 for i in range(len(variant.moments))]
    return [
        variant.grad.encode(TORCH, (3 * wave).sin(), HALFWAY),
        *variant.weights.encode(TORCH, wave.sin(), HALFWAY),
        *formats.encode_moments(TORCH, variant.moments, moments, HALFWAY, HALFWAY),
    ]
