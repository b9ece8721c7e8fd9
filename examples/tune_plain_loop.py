"""Find the rate and decay for a plain training loop, on scikit-learn's digits. Needs the study extra.

Run this file, or: dwindle tune examples/tune_plain_loop.py:train --lr 1e-3 --weight-decay 0.1
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import dwindle

STEPS, TRAINING = 200, 300
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16


def train(lr, weight_decay, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 10))
    groups = dwindle.param_groups(model)
    optimizer = dwindle.AdamW(groups, lr=lr, weight_decay=weight_decay, schedule=dwindle.cosine(STEPS))
    for batch in torch.randint(TRAINING, (STEPS, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        return F.cross_entropy(model(images[TRAINING:]), labels[TRAINING:])


if __name__ == "__main__":
    best = dwindle.tune(train, lr=1e-3, weight_decay=0.1, runs=16, steps=STEPS, out="runs/digits-mlp")
    print(f"loss {train(1e-3, 0.1, seed=0):.3f} -> {best.loss:.3f}")
