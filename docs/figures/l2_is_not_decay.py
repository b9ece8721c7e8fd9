"""Draws the picture of docs/l2-is-not-decay.md: python docs/figures/l2_is_not_decay.py"""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import dwindle

NOISES = (10, 1, 0.1)
ARMS = {"Adam with L2 of 0.01": {"l2": 0.01}, "AdamW with weight_decay=0.01": {"weight_decay": 0.01}}

figure = Figure(figsize=(9, 3.4), layout="constrained")
panels = figure.subplots(1, 2, sharey=True)
for axes, (title, decay) in zip(panels, ARMS.items(), strict=True):
    torch.manual_seed(0)
    weights = torch.full((len(NOISES), 20_000), 2.0, requires_grad=True)
    optimizer = dwindle.AdamW([weights], lr=0.1, **decay)
    means = [weights.detach().mean(dim=1)]
    for _ in range(2000):
        weights.grad = torch.tensor(NOISES)[:, None] * torch.randn_like(weights)
        optimizer.step()
        means.append(weights.detach().mean(dim=1))
    for noise, curve, style in zip(NOISES, torch.stack(means).T, ("-", "--", ":"), strict=True):
        axes.plot(curve, style, linewidth=2, label=f"gradients of size {noise}")
    axes.set(title=title, xlabel="step")
    axes.spines[["top", "right"]].set_visible(False)
panels[0].set_ylabel("mean weight")
panels[1].legend(frameon=False)
figure.savefig(Path(__file__).with_name("l2-is-not-decay.png"), dpi=110)
