"""Parameters that are spread over processes: their local parts, and sums over all the parts."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from dwindle.kernels.fingerprints import PLAIN

Spread = tuple[Any, ...]  # The process groups over which a tensor is cut up.


def is_distributed(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if a DTensor exists.
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    """The plain tensor that this process holds. A subclass with its own arithmetic stays as it is."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # Quicker than `is_distributed`, for every tensor of every step.
    if type(tensor) in PLAIN or not isinstance(tensor, Tensor) or is_lazy(tensor):
        return tensor
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor.detach().as_subclass(Tensor)
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor  # The result of a collective.


def local_like(param: Any, tensor: Any) -> Any:
    """The part of a gradient or a moment that lies beside this process's part of `param`."""
    if tensor is not None and is_distributed(param):
        if not is_distributed(tensor):
            from torch.distributed.tensor import distribute_tensor

            tensor = distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
        elif tensor.placements != param.placements:
            tensor = tensor.detach().redistribute(param.device_mesh, param.placements)
    part = local(tensor)
    # A fingerprint does not show that a subclass is a lazy view.
    return part if part is None or type(part) in PLAIN else part.resolve_conj().resolve_neg()


def spread_like(param: Any, part: Tensor) -> Tensor:
    """The inverse of `local_like`."""
    if not is_distributed(param):
        return part
    from torch.distributed.tensor import DTensor

    # `DTensor.from_local` would move the part of an offloaded parameter to the mesh's device.
    spec = param._spec.shallow_copy_with_tensor_meta(param._spec.tensor_meta._replace(dtype=part.dtype))
    return DTensor(part, spec, requires_grad=False)


def sendable(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a parameter's state that a checkpoint tool can gather: neither gloo nor NCCL carries int16."""
    return {key: t.int() if is_distributed(t) and t.dtype == torch.int16 else t for key, t in state.items()}


def spread_of(param: Any) -> Spread:
    if not is_distributed(param):
        return ()
    return tuple(param.device_mesh.get_group(i) for i, p in enumerate(param.placements) if not p.is_replicate())


def is_partial(param: Any) -> bool:
    return is_distributed(param) and any(p.is_partial() for p in param.placements)


def check_gatherable(param: Tensor, dtypes: Iterable[torch.dtype], name: str) -> None:
    """Refuse now what would otherwise end the run at its first checkpoint."""
    if is_flattened(param) and not all(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
        raise ValueError(
            f"{name} is under FullyShardedDataParallel, which cannot save the integers of moments='compact' or of "
            "weight_bits above 16: leave those out, or shard with fully_shard"
        )


def is_flattened(param: Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened")


def total(value: float | Tensor, spread: Spread, device: torch.device) -> float | Tensor:
    """The sum of `value` over the processes."""
    if not spread:
        return value
    result = torch.as_tensor(value, dtype=torch.float64, device=device).clone()
    for group in spread:
        # The group chooses the device: an idle rank, or one whose parameters are offloaded, must match the others.
        kind = dist.distributed_c10d._get_object_coll_device(group)
        result = result.to(device if device.type == kind else kind)
        dist.all_reduce(result, group=group)
    return result.to(device)


def process_count() -> int:
    """0 where torch.distributed is not in use."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0
