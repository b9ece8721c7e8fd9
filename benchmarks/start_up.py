"""Times what happens once: a process's first optimizer and step, each command's start, and each tool's call."""

import os
import shlex
import subprocess
import sys
import tempfile
import timeit
from functools import partial

PROCESS = """
import functools, time, torch, dwindle
model = torch.nn.Linear(64, 10)
model(torch.ones(64)).sum().backward()
start = time.perf_counter()
{}(model.parameters()).step()
print(time.perf_counter() - start)
"""
COMMANDS = [
    "-c 'import torch'",
    "-c 'import dwindle'",
    "-m dwindle train --help",
    "-m dwindle study --show",
    "-m dwindle convert 0.05 --from normalized --to torch --lr 1e-3 --steps 39100",
    "-m dwindle audit torch.optim:Adam",
    "-m dwindle study --dry-run",
]


def tools():
    """Calls on a bfloat16 transformer of 38 M parameters in 144 tensors."""
    import torch

    import dwindle

    model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(512, 8) for _ in range(12))).bfloat16()
    optimizer = dwindle.AdamW(model.parameters(), moments="compact", weight_bits=24)
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    optimizer.step()
    return {
        "param_groups": partial(dwindle.param_groups, model),
        "describe": optimizer.describe,
        "full_weights": partial(dwindle.full_weights, model, optimizer),
        "to_torch": partial(dwindle.to_torch, optimizer),
        "audit": partial(dwindle.audit, torch.optim.Adam),
    }


def slowest(count, cache, optimizer="dwindle.AdamW"):
    command, environment = [sys.executable, "-c", PROCESS.format(optimizer)], os.environ | {"NUMBA_CACHE_DIR": cache}
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(count)]
    return max(float(process.communicate()[0]) for process in processes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        print(f"new install: {slowest(1, one):.2f} s")
        print(f"later: {slowest(1, one):.2f} s")
        print(f"torch fused: {slowest(1, one, 'functools.partial(torch.optim.AdamW, fused=True)'):.2f} s")
        print(f"eight at once on a new install: {slowest(8, other):.2f} s")
    for words in COMMANDS:
        start = partial(subprocess.run, [sys.executable, *shlex.split(words)], check=True, capture_output=True)
        print(f"python {words}: {min(timeit.repeat(start, number=1, repeat=2)):.2f} s")
    for name, call in tools().items():
        print(f"{name}: {1e3 * min(timeit.repeat(call, number=1, repeat=3)):.3g} ms")
