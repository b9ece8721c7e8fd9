"""Sees to it that a clipping norm is the whole model's, and not one rank's part of it."""

import gc
import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dwindle.kernels.queued import is_capturing
from dwindle.optim.shards import is_distributed, is_flattened, process_count, total

PATIENCE = 8  # Steps for which a rank looks for its neighbour's first norm.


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
    if not any(map(is_flattened, params)):
        return []
    handles = _instances("torch.distributed.fsdp._flat_param", "FlatParamHandle")
    return [h for h in handles if not params.isdisjoint([h.flat_param, *(h.flat_param._params or ())])]


def _instances(module: str, name: str) -> list[Any]:
    """Nothing leads from a parameter to its host, so search the heap. That happens once, and only if it is loaded."""
    kind = getattr(sys.modules.get(module), name, None)
    return [x for x in gc.get_objects() if issubclass(type(x), kind)] if kind else []


def _ranks(group: Any) -> set[int]:
    return set(dist.get_process_group_ranks(group or dist.group.WORLD))
