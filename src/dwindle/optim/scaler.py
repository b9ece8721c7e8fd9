"""With `fused=True`, as in torch, a `GradScaler` leaves the unscaling and the skipping to the step, and never waits."""

from collections import defaultdict

import torch
from torch import Tensor

from dwindle import torch_compat
from dwindle.kernels.table import Number

OVERFLOW = -1.0  # In place of the sum of squares, it skips a step without a warning.


@torch.no_grad()
def unscale(optimizer: torch.optim.Optimizer, params: list[Tensor]) -> Tensor:
    """Unscale the gradients, and return whether the scaler found an infinite one."""
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        grads = defaultdict(list)
        for param in params:
            if param.grad is not None:
                grads[param.grad.device].append(param.grad)
        for device, together in grads.items():
            torch_compat.for_each("mul_", together, scale.reciprocal().reshape(()).to(device, non_blocking=True))
    return torch.as_tensor(vars(optimizer)["found_inf"]).reshape(()) > 0


def gate(squares: Number | None, overflow: Tensor, on_device: bool) -> Number:
    """The sum of squares that a kernel sees. It steps only if that is finite and not negative."""
    if squares is None:
        squares = 0.0
    if on_device:
        return torch.where(overflow, OVERFLOW, squares).double()
    return OVERFLOW if overflow else squares
