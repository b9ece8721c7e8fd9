"""ZeroRedundancyOptimizer. A rank steps only some parameters, so clipping needs `norm_group`.

Run it with `torchrun --nproc-per-node 2 examples/zero.py`.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import dwindle

mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
model = DistributedDataParallel(model)
optimizer = ZeroRedundancyOptimizer(
    model.parameters(), dwindle.AdamW, lr=0.03, decay=1e-3, max_grad_norm=1.0, norm_group=mesh.get_group()
)

torch.manual_seed(dist.get_rank())  # Each rank has its own data.
losses = []
for x in torch.randn(30, 32, 8):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
del model  # If DDP outlives its gloo group, torch can deadlock as it frees them.
dist.destroy_process_group()
