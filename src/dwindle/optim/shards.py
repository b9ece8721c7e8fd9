"""Parameters that are spread over processes: their local parts, and sums over all the parts."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dwindle.kernels.fingerprints import PLAIN

Spread = tuple[Any, ...]  # The process groups over which a tensor is cut up.


def is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if a DTensor exists.
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    """The plain tensor that this process holds. A subclass with its own arithmetic stays as it is."""
    if type(tensor) in PLAIN or not isinstance(tensor, Tensor):
        return tensor
    if is_distributed(tensor):
        return local(tensor._local_tensor)  # type: ignore[attr-defined]
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor.detach().as_subclass(Tensor)
    return tensor.wait() if hasattr(tensor, "trigger_wait") else tensor  # The result of a collective.


def local_like(param: Any, tensor: Any) -> Any:
    """The part of a gradient or a moment that lies beside this process's part of `param`."""
    if tensor is not None and is_distributed(param):
        if not is_distributed(tensor):
            from torch.distributed.tensor import distribute_tensor

            tensor = distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
        elif tensor.placements != param.placements:
            tensor = tensor.detach().redistribute(param.device_mesh, param.placements)
    return local(tensor)


def spread_like(param: Any, part: Tensor) -> Tensor:
    """The inverse of `local_like`."""
    if not is_distributed(param):
        return part
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(part, param.device_mesh, param.placements, shape=param.shape, stride=param.stride())


def spread_of(param: Any) -> Spread:
    if not is_distributed(param):
        return ()
    return tuple(param.device_mesh.get_group(i) for i, p in enumerate(param.placements) if not p.is_replicate())


def is_partial(param: Any) -> bool:
    return is_distributed(param) and any(p.is_partial() for p in param.placements)


def total(value: float | Tensor, spread: Spread, device: torch.device) -> float | Tensor:
    """The sum of `value` over the processes."""
    if not spread:
        return value
    result = torch.as_tensor(value, dtype=torch.float64, device=device).clone()
    for group in spread:
        dist.all_reduce(result, group=group)
    return result


def process_count() -> int:
    """0 where torch.distributed is not in use."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0
