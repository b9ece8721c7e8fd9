"""Sees to it that a clipping norm is the whole model's: not one rank's part of it, and no part counted twice.

A plain tensor does not say whether it is a copy or a part. But copies of a model have one norm, and its parts do not.
"""

import math
import sys
import time
import warnings
from itertools import pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from dwindle import torch_compat
from dwindle.kernels.cuda.queued import is_capturing
from dwindle.kernels.table import Number
from dwindle.optim import distributed
from dwindle.optim.distributed import is_distributed, process_count, total

PATIENCE = 8  # Steps for which it looks for a norm to compare.
WAIT = 5.0  # Seconds for which the first step waits for another rank's norm, under a host that cuts models up.


class NormScope:
    def __init__(self, norm_group: dist.ProcessGroup | None) -> None:
        self.group, self.looks = norm_group, PATIENCE
        self.first: float | None = None
        self.refusal = ""

    def total(self, squares: Number, params: list[Tensor], device: torch.device, under_zero: bool) -> Number:
        if self.looks and not is_capturing():
            self.looks = self.looks - 1 if process_count() > 1 and not under_zero else 0
            if self.looks and self.group is None:
                self._look_for_parts(float(squares), params)
            elif self.looks and self.group is not None:
                self._look_for_copies(float(squares), params, self.group, device)
        if self.refusal:
            raise RuntimeError(self.refusal)
        return squares if self.group is None else total(squares, (self.group,), device)

    def _look_for_copies(
        self, squares: float, params: list[Tensor], group: dist.ProcessGroup, device: torch.device
    ) -> None:
        ranks = dist.get_process_group_ranks(group)
        mine = torch.tensor([squares * (rank == dist.get_rank()) for rank in ranks], dtype=torch.float64, device="cpu")
        norms = sorted(x for x in torch.as_tensor(total(mine, (group,), device)).tolist() if 0 < x < math.inf)
        meshes = {param.device_mesh for param in params if is_distributed(param)}
        summed = [set(dist.get_process_group_ranks(g)) for mesh in meshes for g in mesh.get_all_groups()]
        if any(a == b for a, b in pairwise(norms)) or any(len(whole.intersection(ranks)) > 1 for whole in summed):
            self.refusal = (
                f"some of ranks {ranks} already have one norm, as under DistributedDataParallel, fully_shard or "
                "FullyShardedDataParallel without sharding, and norm_group would count it more than once: leave it "
                "out, or give only ranks that hold different parameters"
            )
        self.looks = 0 if norms else self.looks

    def _look_for_parts(self, squares: float, params: list[Tensor]) -> None:
        """Compare through the store. A collective would hang if another rank had no such optimizer."""
        rank, shapes = dist.get_rank(), hash(tuple(param.shape for param in params))
        neighbour, flattened = (rank + 1) % process_count(), any(map(torch_compat.is_flattened, params))
        staged = "torch.distributed.pipelining" in sys.modules
        deadline = time.monotonic() + (WAIT if self.first is None and (flattened or staged) else 0)
        try:
            store = dist.PrefixStore("dwindle/norms", distributed.store())
            if self.first is None:
                if not 0 < squares < math.inf:
                    return
                store.append(str(rank), f"{squares},{shapes} ")  # type: ignore[attr-defined]
                self.first = squares
            count = len(_posted(store, rank))
            while len(theirs := _posted(store, neighbour)) < count and time.monotonic() < deadline:
                time.sleep(0.01)
        except (RuntimeError, ValueError):  # The store has gone, with the process group or the rank that served it.
            self.looks = 0
            return
        if any(math.isclose(other, self.first, rel_tol=1e-4) for other, _ in theirs):
            self.looks = 0
        elif len(theirs) >= count:  # It is not merely behind.
            self.looks = 0
            if flattened or (staged and theirs[count - 1][1] != shapes):
                self.refusal = (
                    f"under {'FullyShardedDataParallel' if flattened else 'pipeline parallelism'} this rank sees only "
                    "part of the model, so max_grad_norm needs the ranks to sum over: pass their group as norm_group="
                )
            else:
                warnings.warn(
                    f"ranks {rank} and {neighbour} have different gradients, and max_grad_norm clips each by its own "
                    "norm. If they hold parts of one model, pass their process group as norm_group=. If each trains "
                    "its own, say so with norm_group=torch.distributed.new_subgroups(1)[0].",
                    stacklevel=2,
                )


def _posted(store: dist.Store, rank: int) -> list[tuple[float, int]]:
    """The first norm, and a hash of the shapes, of each of a rank's optimizers."""
    entries = store.get(str(rank)).split() if store.check([str(rank)]) else []
    return [(float(norm), int(shapes)) for norm, shapes in (entry.split(b",") for entry in entries)]
