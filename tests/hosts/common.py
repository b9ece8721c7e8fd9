"""A small regression that every host trains."""

from pathlib import Path

import pytest
import torch
from torch import nn

import dwindle

EXAMPLES = Path(__file__).parents[2] / "examples"
LR = 1e-2
ROWS = 12  # In a batch. One, two, three or four ranks can share it evenly.
FORMATS = {
    "compact": (torch.float32, {"moments": "compact"}),
    "bfloat16": (torch.bfloat16, {}),
    "24 bits": (torch.bfloat16, {"weight_bits": 24, "moments": "compact"}),
    "32 bits": (torch.bfloat16, {"weight_bits": 32, "moments": "float32"}),
    "float16": (torch.float16, {}),
}
THIRD_PARTY_WARNINGS = pytest.mark.filterwarnings(
    r"ignore:`isinstance\(treespec, LeafSpec\)` is deprecated",
    "ignore:Checkpoint directory .* exists and is not empty",
    "ignore:The 'train_dataloader' does not have many workers",
    "ignore:.PU available but not used",
)


def network(dtype=torch.float32):
    """Its sizes give uneven shards, and the last layer leaves every rank but the first an empty one."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 5), nn.Tanh(), nn.Linear(5, 1)).to(dtype)


def batch(step):
    x = torch.randn(ROWS, 7, generator=torch.Generator().manual_seed(step))
    return x, 3 * x[:, :1] - x[:, 1:2] ** 2


def loss_of(model, x, y):
    return nn.functional.mse_loss(model(x.to(next(model.parameters()).dtype)).float(), y)


def train(model, optimizer, steps, share=(0, 1), clip=None, scheduler=None):
    """Take these steps on one `share` of each batch. With `clip`, use torch's clipping and return its last norm."""
    norm = None
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, *(t.chunk(share[1])[share[0]] for t in batch(step))).backward()
        if clip:
            norm = nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return norm


def as_configured():
    """Three steps on the first batch, with the optimizer that the examples' configuration files describe."""
    model, schedule = network(), dwindle.cosine(1000, warmup=10)
    settings = {"lr": 3e-3, "betas": (0.9, 0.95), "timescale": 2000, "moments": "compact"}
    train(model, dwindle.AdamW(model.parameters(), schedule=schedule, **settings), [0, 0, 0])
    return model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def weights(model):
    return torch.cat([whole(p.detach()).flatten() for p in model.parameters()])


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_near(a, b):
    torch.testing.assert_close(a, b, rtol=1e-5, atol=2e-6)
