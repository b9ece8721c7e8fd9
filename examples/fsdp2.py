"""FSDP2, clipped by the norm over all shards. Given a folder, it saves a Distributed Checkpoint there.

Run it with `torchrun --nproc-per-node 2 examples/fsdp2.py`.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dwindle

mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
fully_shard(model, mesh=mesh)  # Shard first, since this replaces the parameters.
optimizer = dwindle.AdamWR(dwindle.param_groups(model), lr=0.03, first_cycle=10, max_grad_norm=1.0)

torch.manual_seed(dist.get_rank())  # Each rank has its own data.
losses = []
for x in torch.randn(30, 32, 8):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

if sys.argv[1:]:
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=sys.argv[1])
if dist.get_rank() == 0:
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
dist.destroy_process_group()
