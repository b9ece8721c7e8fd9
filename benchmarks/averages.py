"""How well moving averages follow bfloat16 weights that take a random walk. hosts.py has their speed."""

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

import dwindle
from dwindle.text import table

SIZE, UPDATES = 20_000, 10_000
KINDS = {
    "torch, bfloat16": (get_ema_multi_avg_fn, torch.bfloat16),
    "dwindle, bfloat16": (dwindle.ema, torch.bfloat16),
    "dwindle, float32": (dwindle.ema, torch.float32),
}


def follow(make, dtype, decay):
    torch.manual_seed(0)
    weights, update = 0.02 * torch.randn(SIZE), make(decay)
    start = weights.bfloat16().double()
    average, exact = start.to(dtype), start.clone()
    for count in range(1, UPDATES + 1):
        seen = weights.add_(torch.randn(SIZE), alpha=4e-5).bfloat16()
        exact.lerp_(seen.double(), 1 - decay)
        update([average], [seen], count)
    moved = exact - start
    kept, error = (average - start) @ moved / (moved @ moved), (average - exact).norm() / moved.norm()
    return {"movement kept": f"{kept:.1%}", "RMS error, of the movement": f"{error:.1%}"}


if __name__ == "__main__":
    print(table([{"decay": d, "average": name, **follow(*KINDS[name], d)} for d in (0.999, 0.9999) for name in KINDS]))
