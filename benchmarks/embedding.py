"""Times whole training steps on one table, beside dense fused AdamW and SparseAdam. Writes results/embedding.csv."""

import argparse
import csv
import statistics
import time
from pathlib import Path

import torch

import dwindle

LOOKUPS = 4096
JOBS = [(10**power, 64, "uniform") for power in (4, 5, 6, 7)]
JOBS += [(10**6, 64, "skewed"), (10**6, 8, "uniform"), (10**6, 50, "uniform"), (10**6, 256, "uniform")]
MOST_DENSE = 1 << 28  # Elements. A dense run of more needs over 4 GB.
CONTENDERS = {
    "dwindle": (dwindle.Embedding, {}, dwindle.AdamW, {}),
    "SparseAdam": (torch.nn.Embedding, {"sparse": True}, torch.optim.SparseAdam, {}),
    "dense fused AdamW": (torch.nn.Embedding, {}, torch.optim.AdamW, {"fused": True}),
}


def trainer(name, rows, width, spread, device):
    layer_class, layer_options, optimizer_class, options = CONTENDERS[name]
    layer = layer_class.from_pretrained(torch.full((rows, width), 0.1, device=device), freeze=False, **layer_options)
    optimizer, target = optimizer_class(layer.parameters(), **options), torch.randn(LOOKUPS, width, device=device)
    generator = torch.Generator().manual_seed(0)

    def step():
        """Its seconds."""
        draws = torch.rand(LOOKUPS, generator=generator, dtype=torch.float64)
        index = (rows * draws if spread == "uniform" else rows**draws - 1).long().to(device)  # Zipf's law.
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(layer(index), target)
        loss.backward()
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return step


def race(job, device, warm_up, rounds):
    """The median milliseconds of each contender. They take turns of five steps."""
    names = [name for name in CONTENDERS if "dense" not in name or job[0] * job[1] <= MOST_DENSE or device == "cuda"]
    steps = {name: trainer(name, *job, device) for name in names}
    for name, step in steps.items():
        for _ in range(2 if "dense" in name else warm_up):  # Until rows have long gaps.
            step()
    times = {name: [] for name in names}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name] += [step() for _ in range(1 if "dense" in name and job[0] > 10**5 else 5)]
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=range(len(JOBS)), help="positions in JOBS")
    parser.add_argument("--warm-up", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "embedding.csv")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    hardware = torch.cuda.get_device_name() if device == "cuda" else torch.backends.cpu.get_cpu_capability()
    with args.out.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["device", "threads", "rows", "width", "indices", *(f"{name} ms" for name in CONTENDERS)])
        for job in map(JOBS.__getitem__, args.jobs):
            ms = race(job, device, args.warm_up, args.rounds)
            writer.writerow(
                [hardware, torch.get_num_threads(), *job, *(f"{ms[n]:.3g}" if n in ms else "" for n in CONTENDERS)]
            )
            print(job, ", ".join(f"{name} {t:.3g} ms ({t / ms['dwindle']:.2f}x)" for name, t in ms.items()), flush=True)


if __name__ == "__main__":
    main()
