"""Times whole optimizer calls beside their peers, and writes the medians to results/step.csv.

We and one rival take turns, each on its own parameters and right after a matrix product, as in training.
"""

import argparse
import csv
import gc
import math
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


def sampling(params):
    """Before each step, leave gradients on 12 random tensors."""
    grads, choice = [param.grad for param in params], random.Random(0)

    def sample():
        for param in params:
            param.grad = None
        for i in choice.sample(range(len(params)), 12):
            params[i].grad = grads[i]

    return sample


def race(calls, device, seconds):
    """The median milliseconds of each (call, what to do before it)."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    work, times = torch.randn(192, 192, device=device), [[] for _ in calls]
    deadline, rounds, order = time.perf_counter() + seconds, 0, random.Random(0)
    while rounds < 5 or time.perf_counter() < deadline:
        for i, (call, before) in order.sample(list(enumerate(calls)), len(calls)):  # One warms the caches for the next.
            before()
            work @ work
            wait()
            start = time.perf_counter()
            call()
            wait()
            times[i].append(time.perf_counter() - start)
        rounds += 1
    return [1e3 * statistics.median(values) for values in times]


def enter(contender, model, job, device):
    """A contender's call, warmed up, and what to do before each."""
    params = parameters(model, device)
    made = contender(params)
    call, before = made if isinstance(made, tuple) else (made, lambda: None)
    call()
    before()
    call()
    some = {"experts": routing, "heads": sampling}.get(model.split()[0])
    return call, some(params) if some and job in ("AdamW", "clip") else before


def measure(model, job, device, seconds):
    """Each rival's milliseconds, and ours in the same race. More than two at once would share code unevenly."""
    gc.collect()
    torch.compiler.reset()  # Past a few compilations of one function, torch stops compiling it.
    rivals, results = dict((JOBS | PEER_JOBS)[job]), {}
    ours = enter(rivals.pop("dwindle"), model, job, device)
    tuned = model not in UNTUNED | TENFOLD or model == "heads"
    for name, contender in rivals.items():
        if name in ("torch default", "torch foreach") and "torch fused" in rivals and (job != "AdamW" or not tuned):
            continue  # They take long, and are never torch's best.
        try:
            results[name] = race([enter(contender, model, job, device), ours], device, seconds)
        except Exception as error:
            print(f"left out {name}: {type(error).__name__}: {str(error)[:100]}", file=sys.stderr)
    if job == "AdamW" and model in ("GPT-2", "1B"):
        a, b = torch.ones(2, sum(math.prod(shape) for shape in MODELS[model]()), device=device)
        loops = {lambda: b.copy_(a): 8, lambda: a.neg_(): 8, lambda: b.add_(a): 12}  # With their bytes an element.
        *times, own = race([*((loop, lambda: None) for loop in loops), ours], device, seconds)
        results[BANDWIDTH] = min(ms * 28 / moved for ms, moved in zip(times, loops.values(), strict=True)), own
    return results


def save(path, key, results):
    """Replace one job's rows, and keep the rest."""
    rows = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
    named = dict(zip(KEY, map(str, key), strict=True))
    rows = [row for row in rows if any(row[column] != value for column, value in named.items())]
    for name, (theirs, ours) in results.items():
        rows.append(named | {"rival": name, "rival_ms": f"{theirs:.4g}", "dwindle_ms": f"{ours:.4g}"})
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*KEY, "rival", "rival_ms", "dwindle_ms"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def middle(pairs):
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[(len(pairs) - 1) // 2]


def main():
    gpu = torch.cuda.is_available()
    tuned = [*TUNED, "1B"] if gpu else list(TUNED)
    suites = {
        "main": (tuned, list(JOBS)),
        # On a CPU, torch takes minutes to compile its step for hundreds of tensors.
        "peers": (tuned[1:], list(PEER_JOBS)) if gpu else (["LoRA", "GPT-2"], list(PEER_JOBS)[:-1]),
        "untuned": (list(UNTUNED), list(JOBS)),
        "tenfold": (list(TENFOLD), list(JOBS)),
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
                results = {name: middle([run[name] for run in runs if name in run]) for name in runs[0]}
                save(args.out, (hardware, args.threads, model, job), results)
                ratios = (f"{theirs / ours:.2f}x {name} ({ours:.3g} ms)" for name, (theirs, ours) in results.items())
                print(f"{model}, {job}: {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
