"""What `watch` adds to a training run at its default interval: python benchmarks/watch.py

A reading is too rare to show against the noise of whole runs. So single steps are timed, in turn without a
watch, with one between readings, and with a reading, and their medians are weighted by the interval.
"""

import argparse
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


def measure(build, shape, repeats, make):
    steps = [trainer(build, shape, make, every) for every in (None, 10**9, 1)]
    first = [step() for step in steps]
    times = [[], [], []]
    for _ in range(repeats):
        for step, seen in zip(steps, times, strict=True):
            step()  # Brings this model back into the caches.
            seen.append(step())
    plain, between, reading = map(median, times)
    return {
        "step, ms": round(1e3 * plain, 2),
        "between readings, µs": round(1e6 * (between - plain)),
        "a reading, ms": round(1e3 * (reading - plain), 1),
        "the first, ms": round(1e3 * (first[2] - plain)),
        "readings cost": f"{(reading - plain) / (EVERY * plain):.2%}",
    }


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [
        {"model": name, "optimizer": label, **measure(*model, make)}
        for name, model in MODELS.items()
        for label, make in OPTIMIZERS.items()
    ]
    print(table(rows))
