"""Steps some rows of a table. To the Triton kernel, each row is a parameter of its own."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dwindle import formats
from dwindle.kernels import element
from dwindle.kernels.element import Shared, Variant
from dwindle.kernels.table import Kernel, Operands, Rows, Settings
from dwindle.kernels.tensor.arrays import TORCH, load, piece_size, unload
from dwindle.kernels.tensor.kernel import TensorKernel

MOST_ROWS = 1 << 15  # In one call of a kernel, which bounds its tables.


def step(
    kernel: type[Kernel],
    variant: Variant,
    arrays: Sequence[Tensor],
    rows: Rows,
    scalars: list[float],
    settings: Settings,
) -> None:
    """`arrays` are contiguous matrices. The new `scalars` are left to the caller."""
    by_tensors = issubclass(kernel, TensorKernel)
    if not (by_tensors or kernel.queued):
        from dwindle.kernels.cpu import rows as on_cpu

        on_cpu.step(variant, arrays, rows, scalars, settings)
        return
    most = max(1, piece_size(arrays[0].device) // arrays[0].shape[1]) if by_tensors else MOST_ROWS
    for start in range(0, len(rows.indices), most):
        part = rows.part(start, start + most)
        if by_tensors:
            _by_tensors(variant, arrays, part, scalars, settings)
        else:
            _queued(kernel, variant, arrays, part, scalars, settings)


def _queued(
    kernel: type[Kernel],
    variant: Variant,
    arrays: Sequence[Tensor],
    rows: Rows,
    scalars: list[float],
    settings: Settings,
) -> None:
    count, (_, width), device = len(rows.indices), arrays[0].shape, arrays[0].device
    numbers = np.tile(np.array(scalars, variant.scalar_dtype)[:, None], count)
    own = torch.from_numpy(numbers).to(device)  # A kernel advances the scalars of each of its parameters.
    grad, order = arrays[0] if rows.grad is None else rows.grad, np.arange(count)
    columns = [
        order * (width * grad.itemsize) + grad.data_ptr(),
        *(rows.indices * (width * array.itemsize) + array.data_ptr() for array in arrays),
        np.arange(numbers.size) * own.itemsize + own.data_ptr(),
    ]
    addresses = np.concatenate(columns)
    at, split = np.arange(len(addresses)).reshape(-1, count).T, 1 + len(arrays)
    groups, sizes = np.broadcast_to(rows.groups, count), np.full(count, width)
    operands = Operands(order, groups, rows.seeds, sizes, at[:, 1:split], at[:, split:])
    stepper = kernel(variant, device, operands, addresses, settings)
    stepper.prepare(())()


@torch.no_grad()
def _by_tensors(
    variant: Variant, arrays: Sequence[Tensor], rows: Rows, scalars: list[float], settings: Settings
) -> None:
    device, table = arrays[0].device, settings.table
    indices = torch.from_numpy(rows.indices).to(device)
    codes = [load(array.index_select(0, indices)) for array in arrays]
    if isinstance(rows.groups, int):
        numbers = table[rows.groups + 1].tolist()
    else:
        numbers = torch.from_numpy(table[rows.groups + 1].T[:, :, None].astype(variant.precision)).to(device).unbind()
    seeds = torch.from_numpy(rows.seeds.astype(np.int32)[:, None]).to(device)
    key = formats.noise_key(torch.full_like(seeds, int(scalars[-1]) if variant.stochastic else 0), seeds)
    noise = (
        formats.noise(key, torch.arange(arrays[0].shape[1], dtype=torch.int32, device=device))
        if variant.stochastic
        else (0, 0)
    )
    grad = codes[0] if rows.grad is None else load(rows.grad)
    codes, _ = element.update(
        TORCH, variant, codes, grad, scalars, numbers, Shared(*table[0].tolist()[: len(Shared._fields)]), noise
    )
    for array, code in zip(arrays, codes, strict=True):
        array.index_copy_(0, indices, unload(code, array.dtype))
