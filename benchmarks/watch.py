"""What `watch` adds to a training run at its default interval: python benchmarks/watch.py

The cost is too small to show against the noise of whole runs, so its two parts are timed on single steps, in
turn with and without a watch: a reading, and the hooks that count every step. The hooks cost the same on any
model, and are timed on the smallest.
"""

import inspect
from functools import partial
from itertools import pairwise
from statistics import median
from time import perf_counter

import torch
from torch import nn

import dwindle
from dwindle.study.network import ShakeShake
from dwindle.text import table

EVERY = inspect.signature(dwindle.watch).parameters["every"].default


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def transformer():
    block = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(block, 4), nn.Flatten(), nn.Linear(32 * 128, 10))


MODELS = {  # How to build it, a batch's shape, and how many times to time it.
    "MLP 64-64-10, batch 32": (partial(mlp, 64, 64, 10), (32, 64), 100),
    "MLP 784-512-512-10, batch 128": (partial(mlp, 784, 512, 512, 10), (128, 784), 40),
    "transformer 4 × 128, 16 × 32 tokens": (transformer, (16, 32, 128), 15),
    "Shake-Shake 14 2x16d, batch 32": (partial(ShakeShake, depth=14, width=16), (32, 3, 32, 32), 10),
}
OPTIMIZERS = {"dwindle.AdamW": dwindle.AdamW, "torch AdamW": torch.optim.AdamW, "torch Adam": torch.optim.Adam}


def trainer(build, shape, make, every):
    """A function that takes one training step and returns its time."""
    torch.manual_seed(0)
    model = build()
    optimizer = make(dwindle.param_groups(model), lr=1e-4, weight_decay=0.01)
    if every:
        dwindle.watch(model, optimizer, every=every)

    def step():
        inputs, labels = torch.randn(shape), torch.randint(10, shape[:1])
        start = perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        return perf_counter() - start

    return step


def compare(build, shape, make, every, repeats):
    """A plain step's time, what a watch adds to it, and what it adds to the first."""
    steps = [trainer(build, shape, make, interval) for interval in (None, every)]
    first = [step() for step in steps][1]
    # Each is timed on its second run in a row, when its model is back in the caches.
    times = [[(step(), step())[1] for step in steps] for _ in range(repeats)]
    plain = median(a for a, _ in times)
    return plain, median(b - a for a, b in times), first - plain


def main():
    rows = []
    for label, make in OPTIMIZERS.items():
        build, shape, _ = next(iter(MODELS.values()))
        hooks = compare(build, shape, make, 10**9, 500)[1]
        for name, (build, shape, repeats) in MODELS.items():
            plain, reading, first = compare(build, shape, make, 1, repeats)
            rows.append(
                {
                    "optimizer": label,
                    "model": name,
                    "step, ms": round(1e3 * plain, 2),
                    "hooks, µs": round(1e6 * hooks),
                    "a reading, ms": round(1e3 * reading, 1),
                    "the first, ms": round(1e3 * first),
                    "cost": f"{(hooks + reading / EVERY) / plain:.2%}",
                }
            )
    print(table(rows))


if __name__ == "__main__":
    main()
