"""Times whole optimizer calls beside their peers, and writes the medians to results/step.csv.

Contenders take turns, each on its own parameters and right after a matrix product, as in training.
"""

import argparse
import csv
import gc
import random
import statistics
import sys
import time
from pathlib import Path

import torch
from jobs import JOBS, PEER_JOBS
from models import MODELS, TENFOLD, TUNED, UNTUNED

RESULTS = Path(__file__).parent / "results" / "step.csv"
KEY = ("device", "threads", "model", "job")
BANDWIDTH = "memory bandwidth"  # The time that 28 bytes a parameter take, at the best rate of a simple loop.
EVERYDAY = ["AdamW", "clip", "bfloat16", "zero_grad", "state_dict", "load_state_dict", "construct and first step"]


def parameters(model, device):
    shapes = MODELS[model]()
    noise = torch.randn(1 << 20, device=device) * 0.02
    layout = {"memory_format": torch.channels_last} if model.startswith("ConvNeXt") else {}

    def filled(shape):
        size = torch.Size(shape).numel()
        values = noise[:size].clone() if size <= len(noise) else noise.repeat(-(-size // len(noise)))[:size].clone()
        return values.view(shape).contiguous(**layout) if len(shape) == 4 else values.view(shape)

    params = [torch.nn.Parameter(filled(shape)) for shape in shapes]
    for param in params:
        param.grad = param.detach().flip(-1).contiguous(**layout) if param.dim() == 4 else param.detach().flip(-1)
    return params


def routing(params):
    """Before each step, leave gradients on a random quarter of the experts, which have four tensors each."""
    grads, choice = [param.grad for param in params], random.Random(0)

    def route():
        active = [choice.random() < 0.25 for _ in params[::4]]
        for i, (param, grad) in enumerate(zip(params, grads, strict=True)):
            param.grad = grad if active[i // 4] else None

    return route


def bandwidth_calls(size, device):
    a, b = torch.ones(size, device=device), torch.ones(size, device=device)
    return {"copy": (lambda: b.copy_(a), 8), "scale": (a.neg_, 8), "add": (lambda: b.add_(a), 12)}


def race(calls, device, seconds):
    """The median milliseconds of each (call, what to do before it)."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    work, times = torch.randn(192, 192, device=device), {name: [] for name in calls}
    deadline, rounds, order = time.perf_counter() + seconds, 0, random.Random(0)
    while rounds < 5 or time.perf_counter() < deadline:
        for name, (call, before) in order.sample(list(calls.items()), len(calls)):  # One warms the caches for the next.
            before()
            work @ work
            wait()
            start = time.perf_counter()
            call()
            wait()
            times[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def measure(model, job, device, seconds):
    gc.collect()
    torch.compiler.reset()  # Past a few compilations of one function, torch stops compiling it.
    calls = {}
    for name, contender in (JOBS | PEER_JOBS)[job].items():
        params = parameters(model, device)
        try:
            made = contender(params)
            call, before = made if isinstance(made, tuple) else (made, lambda: None)
            call()
            before()
            call()
        except Exception as error:
            if name == "dwindle":
                raise
            print(f"left out {name}: {type(error).__name__}: {str(error)[:100]}", file=sys.stderr)
            continue
        routed = model.startswith("experts") and job in ("AdamW", "clip")
        calls[name] = call, routing(params) if routed else before
    loops = (
        bandwidth_calls(sum(p.numel() for p in params), device) if job == "AdamW" and model in ("GPT-2", "1B") else {}
    )
    times = race(calls | {name: (call, lambda: None) for name, (call, _) in loops.items()}, device, seconds)
    if loops:
        times[BANDWIDTH] = min(times.pop(name) * 28 / moved for name, (_, moved) in loops.items())
    return times


def save(path, key, times):
    """Replace one job's rows, and keep the rest."""
    rows = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
    named = dict(zip(KEY, map(str, key), strict=True))
    rows = [row for row in rows if any(row[column] != value for column, value in named.items())]
    rows += [named | {"contender": name, "ms": f"{ms:.4g}"} for name, ms in times.items()]
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*KEY, "contender", "ms"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def main():
    gpu = torch.cuda.is_available()
    tuned = [*TUNED, "1B"] if gpu else list(TUNED)
    suites = {
        "main": (tuned, list(JOBS)),
        "peers": (tuned[1:], list(PEER_JOBS)),
        "untuned": (list(UNTUNED), EVERYDAY),
        "tenfold": (list(TENFOLD), EVERYDAY[:3]),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["main", "peers"], help=f"any of {', '.join(suites)}")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), help="in place of the suite's")
    parser.add_argument("--jobs", nargs="+", choices=[*JOBS, *PEER_JOBS], help="in place of the suite's")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.3, help="for each repeat")
    parser.add_argument("--repeats", type=int, default=3, help="with new tensors, since where they lie matters")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    hardware = torch.cuda.get_device_name() if gpu else torch.backends.cpu.get_cpu_capability()
    for models, jobs in map(suites.get, args.suites):
        for model in args.models or models:
            for job in args.jobs or jobs:
                runs = [measure(model, job, "cuda" if gpu else "cpu", args.seconds) for _ in range(args.repeats)]
                times = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
                save(args.out, (hardware, args.threads, model, job), times)
                ours = times.pop("dwindle")
                others = ", ".join(f"{name} {ms / ours:.2f}x" for name, ms in times.items())
                print(f"{model}, {job}: {ours:.4g} ms; {others}", flush=True)


if __name__ == "__main__":
    main()
