"""Shares the work on whole matrices between the ranks that hold shards or copies of them."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from dwindle.kernels.tensor.arrays import sum_of_squares
from dwindle.optim import distributed

WAIT = 5.0  # Seconds for which the first step waits to hear from the other ranks.
_seen: Counter[str] = Counter()


class Sharing:
    def __init__(self) -> None:
        self.replicated: bool | None = None

    def look_for_replicas(self, grads: list[Tensor]) -> None:
        """Nothing marks a parameter of DDP, but its first gradient is the same on every rank.

        The ranks compare through the store, since a collective would hang if one of them had no such optimizer.
        """
        if self.replicated is not None or distributed.process_count() < 2 or not (squares := sum_of_squares(grads)):
            return
        name = f"{squares} {hash(tuple(grad.shape for grad in grads))}"
        _seen[name] += 1
        store = dist.PrefixStore(f"dwindle/replicas/{name}/{_seen[name]}", distributed.store())
        store.add("ranks", 1)
        deadline = time.monotonic() + WAIT
        while not (everyone := store.add("ranks", 0) == distributed.process_count()) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.replicated = store.compare_set("verdict", "", str(everyone)) == b"True"  # The first to decide is right.

    def apply(self, function: Callable[[Tensor], Tensor], model: Tensor, stack: Tensor, shape: tuple[int, int]) -> None:
        """Put each matrix through `function`. `stack` holds this rank's parts of some tensors like `model`."""
        if distributed.is_distributed(model):
            mesh = model.device_mesh
            groups: Sequence[dist.ProcessGroup | None] = mesh.get_all_groups()
            whole = torch.stack([distributed.gathered(model, part.to(mesh.device_type)) for part in stack])
        else:
            whole, groups = stack, [dist.group.WORLD] if self.replicated and distributed.process_count() else []
        matrices, rank, ranks = whole.reshape(-1, *shape), 0, 1
        for group in groups:
            rank, ranks = rank * dist.get_world_size(group) + dist.get_rank(group), ranks * dist.get_world_size(group)
        if ranks == 1:
            matrices = function(matrices)
        else:
            mine, matrices = matrices[rank::ranks], torch.zeros_like(matrices, memory_format=torch.contiguous_format)
            if len(mine):
                matrices[rank::ranks] = function(mine)
            for group in groups:
                dist.all_reduce(matrices, group=group)  # Adding zeros is exact, so replicas stay equal.
        results = matrices.reshape(whole.shape)
        if whole is stack:
            stack.copy_(results)
        else:
            for part, result in zip(stack, results, strict=True):
                part.copy_(distributed.local_like(model, result.float() if result.itemsize < 4 else result))


_by_owner: WeakKeyDictionary[object, Sharing] = WeakKeyDictionary()


def of(owner: object) -> Sharing:
    """One for each optimizer, whichever of its parameters have gradients."""
    return _by_owner.setdefault(owner, Sharing())
