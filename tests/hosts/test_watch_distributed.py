"""`watch` under torch's distributed engines. One rank watches alone, so a collective of its own would hang."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from hosts.common import LR, assert_same, network, train, weights
from hosts.ranks import on_ranks
from hosts.test_distributed import ZeroRedundancyOptimizer, ddp, fsdp2

import dwindle

DECAY = 0.5
ENGINES = {"DDP": ddp, "FSDP2": fsdp2, "ZeRO": ddp}


def optimizer_for(engine, library, model):
    make = torch.optim.AdamW if library == "torch" else dwindle.AdamW
    options = {"lr": LR, "weight_decay": DECAY}
    if library == "dwindle":  # Its clipping talks to the other ranks, which a copy must not.
        options |= {"max_grad_norm": 0.5, "norm_group": dist.group.WORLD if engine == "ZeRO" else None}
    if engine == "ZeRO":
        make = partial(ZeroRedundancyOptimizer, optimizer_class=make)
    return make(list(model.parameters()), **options)


@pytest.mark.parametrize("library", ["torch", "dwindle"])
@pytest.mark.parametrize("engine", ENGINES)
@on_ranks(2)
def test_one_rank_reads_its_own_part_and_changes_nothing(engine, library):
    ends = []
    for watching_rank in (None, 1):  # FSDP2 leaves this one an empty part of the last layer.
        model, share = ENGINES[engine](network())
        optimizer = optimizer_for(engine, library, model)
        watcher = dwindle.watch(model, optimizer, every=2) if dist.get_rank() == watching_rank else None
        train(model, optimizer, range(2), share)
        ends.append(weights(model))
        if watcher:
            held = set((optimizer.optim if engine == "ZeRO" else optimizer).param_groups[0]["params"])
            parts = {n: p.to_local() if engine == "FSDP2" else p for n, p in model.named_parameters() if p in held}
            norms = {name: float(part.detach().norm()) for name, part in parts.items() if part.numel()}
            assert {row["layer"]: row["norm"] for row in watcher.latest} == pytest.approx(norms)
            for row in watcher.latest:
                assert (row["step"], row["asked"], row["applied"]) == pytest.approx((2, LR * DECAY, LR * DECAY), 1e-3)
    assert_same(*ends)
