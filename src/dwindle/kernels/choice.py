"""Which kernel steps a tensor, and which reader checks it. A compiler loads only if it is needed."""

import os

import torch

from dwindle.kernels.element import Variant
from dwindle.kernels.fingerprints import Reader
from dwindle.kernels.table import Kernel
from dwindle.kernels.tensor.kernel import TensorKernel

CHOICES = ("numba", "triton", "tensor")


def forced() -> str | None:
    name = os.environ.get("DWINDLE_KERNEL") or None
    if name not in (*CHOICES, None):
        raise ValueError(f"DWINDLE_KERNEL is {name!r}: set it to one of {', '.join(CHOICES)}, or unset it")
    return name


def kernel_for(variant: Variant, device: torch.device, name: str | None) -> type[Kernel]:
    """For dense tensors, given the `forced` name."""
    if name == "triton" or (name is None and device.type == "cuda"):
        from dwindle.kernels.cuda import trial

        return trial.triton_kernel(variant, device, required=name == "triton")
    if name != "tensor" and device.type == "cpu":
        from dwindle.kernels.cpu.kernel import CpuKernel

        return CpuKernel
    return TensorKernel


def reader_for(params: list[torch.Tensor]) -> type[Reader]:
    if forced() == "tensor" or not all(p.is_cpu or p.is_cuda for p in params):
        return Reader
    from dwindle.kernels.cpu import fingerprints

    return fingerprints.best_reader()
