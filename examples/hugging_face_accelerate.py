"""A training loop under Accelerate, with mixed precision and gradient accumulation."""

import torch
from accelerate import Accelerator
from torch import nn

import dwindle

accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
# `schedule=` counts optimizer steps, whatever the accumulation and the number of processes.
optimizer = dwindle.AdamW(dwindle.param_groups(model), lr=0.03, decay=1e-3, schedule=dwindle.cosine(30))
model, optimizer = accelerator.prepare(model, optimizer)

losses = []
for x in torch.randn(60, 32, 8, device=accelerator.device):
    with accelerator.accumulate(model):
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    losses.append(loss.item())
accelerator.print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
