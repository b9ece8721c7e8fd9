"""Seconds to reach tuned AdamW's held-out loss: python benchmarks/muon_race.py --images FOLDER

AdamW is tuned for a task's full length and Muon for half of it, each with the same number of runs and then three
momenta. Muon then runs at several lengths, each with its own schedule, and the length at which it equals AdamW is
interpolated. torch's pair of optimizers takes the same steps as our Muon, so it runs with our settings at the nearest
length. Writes results/muon_runs.csv and muon_race.csv.
"""

import argparse
import csv
import math
import sysconfig
import time
from functools import partial
from pathlib import Path
from statistics import fmean, median
from types import SimpleNamespace

import numpy as np
import torch
import tuning_tables
from torch.nn import functional as F

import dwindle

TABLE = Path(__file__).with_name("results") / "muon_runs.csv"
ARMS = ("fused AdamW", "dwindle Muon", "torch Muon and AdamW")
LENGTHS, SEEDS = (0.3, 0.5, 0.7, 1), (101, 102, 103)  # Seeds that the tuning has not seen.


class LanguageModel:
    """A byte-level transformer of 2 layers × 64 on Python's standard library. No window comes twice."""

    steps, batch, held_out, guess, torch_seeds = 1000, 32, 4000, 0.01, 3

    def __init__(self, folder):
        text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
        windows = torch.tensor(list(b" ".join(text.split()))).clamp(max=127).unfold(0, 33, 32)
        windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
        self.inputs, self.targets = windows[:, :-1], windows[:, 1:]

    def model(self):
        return tuning_tables.Transformer(64, 32)


class Classifier(tuning_tables.Classifier):
    """Four convolutions with BatchNorm on 45,000 images at 16×16."""

    steps, batch, held_out, guess, torch_seeds = 1000, 128, 5000, 0.02, 3

    def __init__(self, folder):
        self.inputs, self.targets = tuning_tables.read_images(folder, 50_000, 16)


class FineTune(tuning_tables.FineTune):
    guess, torch_seeds = 0.002, 1


TASKS = {"language model": LanguageModel, "classifier": Classifier, "fine-tune": FineTune}
MOMENTA = (0.8, 0.9, 0.95)  # AdamW's first beta, or Muon's momentum. The rate is tuned at the middle one.
BETAS = (0.9, 0.99)


def optimizers(arm, model, momentum, **settings):
    if arm == "fused AdamW":
        return [torch.optim.AdamW(dwindle.param_groups(model), betas=(momentum, BETAS[1]), fused=True, **settings)]
    groups = dwindle.muon_groups(model)
    if arm == "dwindle Muon":
        return [dwindle.Muon(groups, momentum=momentum, betas=BETAS, **settings)]
    # torch's takes only matrices, so each convolution is stepped through a view.
    hidden = [p for group in groups if group["use_muon"] for p in group["params"]]
    flat = [p.detach().movedim(1, -1).view(len(p), -1) for p in hidden]
    muon = torch.optim.Muon(flat, momentum=momentum, adjust_lr_fn="match_rms_adamw", **settings)
    views = list(zip(flat, hidden, strict=True))
    muon.register_step_pre_hook(
        lambda *_: [setattr(v, "grad", p.grad.movedim(1, -1).reshape(v.shape)) for v, p in views] and None
    )
    return [muon, torch.optim.AdamW([g for g in groups if not g["use_muon"]], betas=BETAS, fused=True, **settings)]


def run(task, arm, steps, lr, weight_decay, seed, momentum=MOMENTA[1]):
    """The held-out loss, and the seconds of processor time that training took."""
    torch.manual_seed(seed)
    model, count = task.model(), len(task.inputs) - task.held_out
    both = optimizers(arm, model, momentum, lr=lr, weight_decay=weight_decay)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(o, dwindle.linear(steps, warmup=max(1, steps // 10))) for o in both]
    order = torch.cat([torch.randperm(count) for _ in range(1 + steps * task.batch // count)]) + task.held_out

    def loss_of(rows):
        return F.cross_entropy(model(task.inputs[rows]).flatten(0, -2), task.targets[rows].flatten())

    began = time.process_time()
    for rows in order.split(task.batch)[:steps]:
        if not (loss := loss_of(rows)).isfinite():
            return math.nan, math.nan
        model.zero_grad()
        loss.backward()
        for part in (*both, *schedulers):
            part.step()
    seconds = time.process_time() - began
    with torch.no_grad():
        model.eval()
        return fmean(loss_of(rows).item() for rows in torch.arange(task.held_out).split(250)), seconds


def loss_only(task, arm, steps, lr, weight_decay, seed, momentum=MOMENTA[1]):
    return run(task, arm, steps, lr, weight_decay, seed, momentum)[0]


def mean_loss(name, task, arm, steps, best, seeds=SEEDS):
    """A run that is in the table is not repeated."""
    losses = []
    for seed in seeds:
        key = list(map(str, (name, arm, steps, f"{best.lr:.3g}", f"{best.weight_decay:.3g}", best.momentum, seed)))
        known = [row[-1] for row in csv.reader(TABLE.read_text().splitlines()) if row[:-1] == key]
        if not known:
            known = [f"{loss_only(task, arm, steps, best.lr, best.weight_decay, seed, best.momentum):.4f}"]
            with TABLE.open("a") as file:
                print(*key, *known, sep=",", file=file)
        losses.append(float(known[0]))
    return fmean(losses)


def tuned(name, task, arm, steps, out, runs):
    """An arm that is in the table is not tuned again."""
    known = [row for row in csv.reader(TABLE.read_text().splitlines()) if row[:3] == [name, arm, str(steps)]]
    if known:
        lr, weight_decay = map(float, known[0][3:5])
    else:
        train = partial(loss_only, task, arm, steps)
        best = dwindle.tune(train, lr=task.guess, weight_decay=0.1, runs=runs, out=out / arm)
        lr, weight_decay = best.lr, best.weight_decay
    choices = [SimpleNamespace(lr=lr, weight_decay=weight_decay, momentum=momentum) for momentum in MOMENTA]
    return min(choices, key=lambda choice: mean_loss(name, task, arm, steps, choice, seeds=[0]))


def race(name, task, out, runs):
    """For each arm, the steps to AdamW's loss and the milliseconds of one."""
    adam = tuned(name, task, ARMS[0], task.steps, out, runs)
    muon = tuned(name, task, ARMS[1], task.steps // 2, out, runs)
    target, lengths = mean_loss(name, task, ARMS[0], task.steps, adam), [round(x * task.steps) for x in LENGTHS]
    losses = np.array([mean_loss(name, task, ARMS[1], steps, muon) for steps in lengths])
    mean_loss(name, task, ARMS[2], lengths[abs(losses - target).argmin()], muon, SEEDS[: task.torch_seeds])
    needed = np.interp(-target, -np.minimum.accumulate(losses), lengths, right=math.nan)
    short = max(2, task.steps // 50)  # The arms take turns, since a machine's speed drifts.
    rounds = [[run(task, arm, short, muon.lr, 0.1, 0)[1] for arm in ARMS[: 2 + (i < 3)]] for i in range(9)]
    paces = [1e3 * median(times[i] for times in rounds if i < len(times)) / short for i in range(3)]
    return [
        [name, arm, f"{target:.4f}", f"{steps:.0f}", f"{ms:.3g}"]
        for arm, steps, ms in zip(ARMS, (task.steps, needed, needed), paces, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--runs", type=int, default=16, help="of tuning, for each arm")
    parser.add_argument("--out", type=Path, default=Path("runs/muon_race"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    if not TABLE.exists():
        TABLE.write_text("task,arm,steps,lr,weight_decay,momentum,seed,loss\n")
    rows = [row for name in args.tasks for row in race(name, TASKS[name](args.images), args.out / name, args.runs)]
    text = "".join(",".join(row) + "\n" for row in [["task", "arm", "loss", "steps", "ms_a_step"], *rows])
    TABLE.with_name("muon_race.csv").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
