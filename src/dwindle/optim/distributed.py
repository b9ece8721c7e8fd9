"""Parameters that are spread over processes: their local parts, and sums over all the parts."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from dwindle import torch_compat
from dwindle.kernels.fingerprints import PLAIN
from dwindle.kernels.table import Number

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

type Spread = tuple[dist.ProcessGroup, ...]  # The process groups over which a tensor is cut up.


def is_distributed(tensor: object) -> TypeGuard["DTensor"]:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and loaded if a DTensor exists.
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """The plain tensor that this process holds. A subclass with its own arithmetic stays as it is."""
    if type(tensor) not in PLAIN and is_distributed(tensor):
        tensor = torch_compat.local_shard(tensor)
    if type(tensor) in PLAIN or not isinstance(tensor, Tensor) or is_lazy(tensor):
        return tensor
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return tensor.detach().as_subclass(Tensor)
    return tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor  # The result of a collective.


def local_like(param: Tensor, tensor: Tensor) -> Tensor:
    """The part of a gradient or a moment that lies beside this process's part of `param`."""
    if is_distributed(param):
        if not is_distributed(tensor):
            from torch.distributed.tensor import distribute_tensor

            tensor = distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
        elif tensor.placements != param.placements:
            with torch.no_grad():
                tensor = tensor.redistribute(param.device_mesh, param.placements)
    part = local(tensor)
    # A fingerprint does not show that a subclass is a lazy view.
    return part if type(part) in PLAIN else part.resolve_conj().resolve_neg()


def empty_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor that is spread as `param` is, and lies in memory as it does."""
    return torch.empty_like(param if is_distributed(param) else local(param), dtype=dtype)


def gathered(param: "DTensor", part: Tensor) -> Tensor:
    """The whole of a tensor that is spread as `param` is."""
    return (
        type(param)
        .from_local(part, param.device_mesh, param.placements, shape=param.shape, stride=param.stride())
        .full_tensor()
    )


def sendable[T](value: T) -> T | Tensor:
    """A part of the state in a form that a checkpoint tool can gather: neither gloo nor NCCL carries int16."""
    return value.int() if is_distributed(value) and value.dtype == torch.int16 else value


def spread_of(param: Tensor) -> Spread:
    if not is_distributed(param):
        return ()
    return tuple(param.device_mesh.get_group(i) for i, p in enumerate(param.placements) if not p.is_replicate())


def is_partial(param: Tensor) -> bool:
    return is_distributed(param) and any(p.is_partial() for p in param.placements)


def check_gatherable(param: Tensor, dtypes: Iterable[torch.dtype], name: str) -> None:
    """Refuse now what would otherwise end the run at its first checkpoint."""
    if torch_compat.is_flattened(param) and not all(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
        raise ValueError(
            f"{name} is under FullyShardedDataParallel, which cannot save the integers of moments='compact' or of "
            "weight_bits above 16: leave those out, or shard with fully_shard"
        )


def total(value: Number, spread: Spread, device: torch.device) -> Number:
    """The sum of `value` over the processes."""
    if not spread:
        return value
    result = torch.as_tensor(value, dtype=torch.float64, device=device).clone()
    for group in spread:
        # The group chooses the device: an idle rank, or one whose parameters are offloaded, must match the others.
        kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
        kind = "cpu" if "cpu" in kinds else kinds[0]
        result = result.to(device if device.type == kind else kind)
        dist.all_reduce(result, group=group)
    return result.to(device)


def store() -> dist.Store:
    """Where ranks can leave notes for each other, without waiting as they do in a collective."""
    return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]


def process_count() -> int:
    """0 where torch.distributed is not in use."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0
