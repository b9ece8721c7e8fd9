"""dwindle.tune's search against a grid, random search and Optuna: python benchmarks/tuning.py  (needs optuna)

The race trains no network. A run's loss comes from the tables that tuning_tables.py made: the mean over seeds,
interpolated between cells, plus fresh noise as large as the seeds' there. Each start draws a guess whose rate and
weight_decay are both up to 30 times off. A choice is scored by its regret: how far its mean loss is above the best
cell's, in deviations of the seeds.
"""

import argparse
import csv
import itertools
import math
import random
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import fmean, median, variance

import numpy as np
import optuna
import torch
from scipy.interpolate import RegularGridInterpolator
from tuning_tables import TASKS, read_table, train

import dwindle
from dwindle.study.tuning.search import search
from dwindle.text import table

RESULTS = Path(__file__).with_name("results") / "tuning.csv"
OFF = 30
BUDGETS = (8, 12, 16, 24, 32, 48, 64)


class Task:
    def __init__(self, name):
        self.steps, cells = TASKS[name].steps, read_table()[name]
        rates, decays = (sorted(set(axis)) for axis in zip(*cells, strict=True))
        ceiling = 2 * cells[rates[0], 0][0]  # A run that diverged counts as twice the loss of one that learned nothing.
        cells = {cell: np.fmin(losses, ceiling).tolist() for cell, losses in cells.items()}
        seeds = max(map(len, cells.values()))
        ranked = sorted((cell for cell in cells if len(cells[cell]) == seeds), key=lambda cell: fmean(cells[cell]))
        self.best_loss = fmean(cells[ranked[0]])
        self.noise = math.sqrt(fmean(variance(cells[cell]) for cell in ranked[:10]))
        lr, total = next(cell for cell in ranked if cell[1])
        self.centre = lr, total / self.steps / lr

        def summary(losses):
            return fmean(losses), variance(losses) if len(losses) > 1 else self.noise**2

        self.axes = np.log(rates), np.log(np.add(decays, 0.1))
        self.surface = RegularGridInterpolator(self.axes, [[summary(cells[lr, d]) for d in decays] for lr in rates])

    def at(self, lr, weight_decay):
        """The loss's mean and variance. Beyond the table, those at its edge."""
        place = math.log(lr), math.log(lr * weight_decay * self.steps + 0.1)
        inside = [np.clip(value, axis[0], axis[-1]) for value, axis in zip(place, self.axes, strict=True)]
        return self.surface(inside)[0].tolist()

    def regret(self, lr, weight_decay):
        return (self.at(lr, weight_decay)[0] - self.best_loss) / self.noise


class Start:
    def __init__(self, task, number):
        self.task, self.number, dice = task, number, random.Random(number)
        self.lr, self.weight_decay = (value * OFF ** dice.uniform(-1, 1) for value in task.centre)

    def train(self, lr, weight_decay, seed=0):
        """The noise is new for each setting, since the least change sends a real run another way."""
        mean, spread = self.task.at(lr, weight_decay)
        return random.Random(f"{self.number} {lr} {weight_decay} {seed}").gauss(mean, math.sqrt(spread))


def ours(start):
    for runs in BUDGETS:
        best, *_ = search(
            start.lr, start.weight_decay, runs, lambda asked: [start.train(*run) for run in asked]
        ).ranked()
        yield runs, (best.lr, best.amount)


def grid(start):
    """A square grid in torch's unit, over the range that the guess may be off by."""
    for side in range(3, 9):
        factors = [OFF ** ((2 * index + 1) / side - 1) for index in range(side)]
        cells = [(start.lr * a, start.weight_decay * b) for a, b in itertools.product(factors, repeat=2)]
        yield side**2, min(cells, key=lambda cell: start.train(*cell))


def with_optuna(sampler, paper, most, start):
    """Optuna is told the range that holds the best cell. It starts from the guess, and keeps one seed."""
    tried = []

    def objective(trial):
        lr = trial.suggest_float("lr", start.lr / OFF, start.lr * OFF, log=True)
        decay = trial.suggest_float("decay", guess / reach, guess * reach, log=True)
        tried.append((lr, decay / lr if paper else decay))
        return start.train(*tried[-1])

    guess, reach = (start.lr * start.weight_decay, OFF**2) if paper else (start.weight_decay, OFF)
    study = optuna.create_study(sampler=sampler(seed=start.number))
    study.enqueue_trial({"lr": start.lr, "decay": guess})
    study.optimize(objective, most)
    for runs in BUDGETS:
        if runs <= most:
            yield runs, min(tried[:runs], key=lambda cell: start.train(*cell))


TPE, GP = optuna.samplers.TPESampler, optuna.samplers.GPSampler
METHODS = {
    "dwindle.tune": ours,
    "grid": grid,
    "random": partial(with_optuna, optuna.samplers.RandomSampler, False, 64),
    "TPE": partial(with_optuna, TPE, False, 64),
    "TPE, paper's coordinates": partial(with_optuna, TPE, True, 64),
    "GP": partial(with_optuna, GP, False, 24),
    "GP, paper's coordinates": partial(with_optuna, GP, True, 24),
}


def race(name, method, starts):
    task, regrets = Task(name), {}
    for number in range(starts):
        for runs, chosen in METHODS[method](Start(task, number)):
            regrets.setdefault(runs, []).append(task.regret(*chosen))
    for runs, values in regrets.items():
        yield {
            "task": name,
            "method": method,
            "runs": runs,
            "starts": starts,
            "median_regret": round(median(values), 2),
            "worst_regret": round(max(values), 2),
            "within_noise": round(fmean(value <= 1 for value in values), 2),
        }


def live(folder):
    """The whole of dwindle.tune on real runs, as a check on the tables. New seeds score its choice."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for name, make in TASKS.items():
        table_of, run = Task(name), partial(train, make(folder))
        with tempfile.TemporaryDirectory() as out:
            best = dwindle.tune(run, lr=1e-3, weight_decay=0.1, runs=16, out=out)
        loss = fmean(run(best.lr, best.weight_decay, seed) for seed in range(5, 10))
        regret = (loss - table_of.best_loss) / table_of.noise
        yield {"task": name, "lr": best.lr, "weight_decay": best.weight_decay, "loss": loss, "regret": regret}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--starts", type=int, default=30)
    parser.add_argument("--live", type=Path, metavar="IMAGES", help="train for real instead, from the default guess")
    args = parser.parse_args()
    if args.live:
        print(table(list(live(args.live))))
        return
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    rows = [row for name, method in itertools.product(TASKS, METHODS) for row in race(name, method, args.starts)]
    with RESULTS.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    print(table(rows))


if __name__ == "__main__":
    main()
