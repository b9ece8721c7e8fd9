"""Parameters that are spread over processes: their local parts, and sums over all the parts."""

import gc
import math
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from dwindle.kernels.fingerprints import PLAIN
from dwindle.kernels.queued import is_capturing

Spread = tuple[Any, ...]  # The process groups over which a tensor is cut up.
PATIENCE = 8  # Steps for which a rank looks for its neighbour's first norm.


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
    return local(tensor)


def spread_like(param: Any, part: Tensor) -> Tensor:
    """The inverse of `local_like`."""
    if not is_distributed(param):
        return part
    from torch.distributed.tensor import DTensor

    # `DTensor.from_local` would move the part of an offloaded parameter to the mesh's device.
    spec = param._spec.shallow_copy_with_tensor_meta(param._spec.tensor_meta._replace(dtype=part.dtype))
    return DTensor(part, spec, requires_grad=False)


def sendable(value: Any) -> Any:
    """A state entry that a checkpoint tool can gather: neither gloo nor NCCL carries int16."""
    return value.int() if is_distributed(value) and value.dtype == torch.int16 else value


def spread_of(param: Any) -> Spread:
    if not is_distributed(param):
        return ()
    return tuple(param.device_mesh.get_group(i) for i, p in enumerate(param.placements) if not p.is_replicate())


def is_partial(param: Any) -> bool:
    return is_distributed(param) and any(p.is_partial() for p in param.placements)


def check_gatherable(param: Tensor, dtypes: Iterable[torch.dtype], name: str) -> None:
    """Refuse now what would otherwise end the run at its first checkpoint."""
    if _is_flattened(param) and not all(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
        raise ValueError(
            f"{name} is under FullyShardedDataParallel, which cannot save the integers of moments='compact' or of "
            "weight_bits above 16: leave those out, or shard with fully_shard"
        )


def _is_flattened(param: Tensor) -> bool:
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


class NormScope:
    """Takes one optimizer's gradient norm over `norm_group`, and sees to it that this is the whole model's.

    A plain tensor does not say whether it is a copy or a part. Asking the other ranks would hang if one of them has
    no such optimizer, so none of these checks waits for another rank.
    """

    def __init__(self, norm_group: Any) -> None:
        self.group = norm_group
        self.checked = False
        self.first: float | None = None
        self.looks = PATIENCE if norm_group is None else 0

    def total(self, squares: float | Tensor, groups: list[dict[str, Any]], device: torch.device) -> float | Tensor:
        if not self.checked:
            if process_count() > 1:
                self._check_hosts(groups)
            else:
                self.looks = 0
            self.checked = True
        if self.looks and not is_capturing():
            self.looks -= 1
            self._compare(float(squares))
        return squares if self.group is None else total(squares, (self.group,), device)

    def _check_hosts(self, groups: list[dict[str, Any]]) -> None:
        params = {param for group in groups for param in group["params"]}
        summed = {dist.get_rank()} if self.group is None else _ranks(self.group)
        for host, group, advice in _cuts(params):
            if not _ranks(group) <= summed and (self.group is None or len(summed) > 1):
                raise RuntimeError(
                    f"under {host} this rank sees only part of the model, so max_grad_norm needs the ranks to sum "
                    f"over: pass {advice} as norm_group="
                )
        if len(summed) > 1 and not any("norm_group" in group for group in groups):  # Only ZeRO's groups have it.
            for host, group in _wholes(params):
                if len(_ranks(group) & summed) > 1:
                    raise RuntimeError(
                        f"under {host}, ranks {sorted(_ranks(group))} already have one norm, and norm_group would "
                        "count it more than once: leave it out, or give only ranks that hold different parameters"
                    )

    def _compare(self, squares: float) -> None:
        """For engines that we cannot recognize: copies of one model have one norm, and its parts do not."""
        rank = dist.get_rank() if process_count() else 0
        try:
            store = dist.PrefixStore("dwindle/norms", dist.distributed_c10d._get_default_store())
            if self.first is None:
                if 0 < squares < math.inf:
                    store.append(str(rank), f"{squares} ")  # type: ignore[attr-defined]
                    self.first = squares
                return
            neighbour = (rank + 1) % process_count()
            mine, theirs = (store.get(str(r)).split() if store.check([str(r)]) else [] for r in (rank, neighbour))
        except (RuntimeError, ValueError):  # The store has gone, with the process group or the rank that served it.
            self.looks = 0
            return
        if any(math.isclose(float(other), self.first, rel_tol=1e-4) for other in theirs):
            self.looks = 0
        elif len(theirs) >= len(mine):  # It is not merely behind.
            self.looks = 0
            warnings.warn(
                f"ranks {rank} and {neighbour} have different gradients, and max_grad_norm clips each by its own norm. "
                "If they hold parts of one model, pass their process group as norm_group=. If each trains its own, "
                "say so with norm_group=torch.distributed.new_subgroups(1)[0].",
                stacklevel=2,
            )


def _cuts(params: set[Tensor]) -> Iterator[tuple[str, Any, str]]:
    """The hosts that hand these parameters over as plain parts, each with the process group that has the rest."""
    for stage in _instances("torch.distributed.pipelining.stage", "_PipelineStageBase"):
        if not params.isdisjoint(stage.submod.parameters()):
            yield "pipeline parallelism", stage.group, "the pipeline's process group"
    for handle in _flat_handles(params):
        if handle.uses_sharded_strategy:
            yield "FullyShardedDataParallel", handle.process_group, "the process group that it shards over"


def _wholes(params: set[Tensor]) -> Iterator[tuple[str, Any]]:
    """The process groups within which the norm of these parameters is complete without `norm_group`."""
    for mesh in {param.device_mesh for param in params if is_distributed(param)}:  # type: ignore[attr-defined]
        for group in mesh.get_all_groups():
            yield "FSDP2 or tensor parallelism", group
    for model in _instances("torch.nn.parallel", "DistributedDataParallel"):
        if params.issuperset(param for param in model.parameters() if param.requires_grad):
            yield "DistributedDataParallel", model.process_group
    for handle in _flat_handles(params):
        if not handle.uses_sharded_strategy:
            yield "FullyShardedDataParallel without sharding", handle.process_group


def _flat_handles(params: set[Tensor]) -> list[Any]:
    """FSDP1's records of these parameters."""
    if not any(map(_is_flattened, params)):
        return []
    handles = _instances("torch.distributed.fsdp._flat_param", "FlatParamHandle")
    return [h for h in handles if not params.isdisjoint([h.flat_param, *(h.flat_param._params or ())])]


def _instances(module: str, name: str) -> list[Any]:
    """Nothing leads from a parameter to its host, so search the heap. That happens once, and only if it is loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return [x for x in gc.get_objects() if issubclass(type(x), kind)] if kind else []


def _ranks(group: Any) -> set[int]:
    return set(dist.get_process_group_ranks(group or dist.group.WORLD))
