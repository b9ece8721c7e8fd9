"""Which kernel steps a tensor."""

import os
from typing import Any

import torch

from dwindle.kernels.element import Variant
from dwindle.kernels.tensor import TensorKernel

CHOICES = ("numba", "triton", "tensor")


def forced() -> str | None:
    name = os.environ.get("DWINDLE_KERNEL") or None
    if name not in (*CHOICES, None):
        raise ValueError(f"DWINDLE_KERNEL is {name!r}: set it to one of {', '.join(CHOICES)}, or unset it")
    return name


def kernel_for(variant: Variant, device: torch.device, name: str | None) -> Any:
    """The class of kernel for dense tensors, given the `forced` name. A compiler loads only if it is needed."""
    if name == "triton" or (name is None and device.type == "cuda"):
        from dwindle.kernels import trial

        return trial.triton_kernel(variant, device, required=name == "triton")
    if name != "tensor" and device.type == "cpu":
        from dwindle.kernels.cpu import CpuKernel

        return CpuKernel
    return TensorKernel
