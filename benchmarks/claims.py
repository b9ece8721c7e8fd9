"""Gives the paper's claims their verdicts, and draws docs/paper.md's figures, from the tables in results/paper.

With --runs FOLDER, it first replaces those tables with the results of the studies under that folder.
"""

import argparse
import csv
import math
from bisect import bisect_left
from collections import defaultdict
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from scipy import stats

from dwindle.study import intervals
from dwindle.study.intervals import Interval
from dwindle.study.report import drawing
from dwindle.text import table

HERE = Path(__file__).parent
TABLES, FIGURES = HERE / "results" / "paper", HERE.parent / "docs" / "figures"
STUDIES = "figure1-small", "figure2-small", "figure4-small", "normalized-small", "normalized-digits"
UNITS = "decay", "l2", "normalized_decay"
NUMBERS = "lr", "seed", "epoch", "step", "validation_error", "validation_loss", "test_error", "test_images"
FLAGS = "chosen", "result", "cycle_ended"


def collect(runs):
    """Keeps the columns that are used here, and the whole curve of the chosen cells alone."""
    for name in STUDIES:
        rows = csv.DictReader((runs / name / "results.csv").read_text().splitlines())
        with (TABLES / f"{name}.csv").open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(["arm", "amount", *NUMBERS, *FLAGS])
            for row in rows:
                if row["arm"] and "True" in (row["result"], row["chosen"]):
                    numbers = (f"{float(row[key] or 'nan'):.5g}" for key in NUMBERS)
                    amount = next(row[unit] for unit in UNITS if row[unit])
                    writer.writerow([row["arm"], amount, *numbers, *(int(row[key] == "True") for key in FLAGS)])


def read(name):
    arms = defaultdict(list)
    for row in csv.DictReader((TABLES / f"{name}.csv").read_text().splitlines()):
        arms[row.pop("arm")].append({key: float(value) for key, value in row.items()})
    return arms


def where(rows, **values):
    return [row for row in rows if all(row[key] == value for key, value in values.items())]


def column(rows, key):
    return [row[key] for row in rows]


def distinct(rows, key):
    return sorted(set(column(rows, key)))


def gap(higher, lower):
    """In test error, as a fraction."""
    errors = (column(rows, "test_error") for rows in (higher, lower))
    return intervals.difference(*errors, int(higher[0]["test_images"]))


def best_decay(rows):
    """Its log₂, from a parabola through the lowest validation loss and its neighbours. An edge stands for itself."""
    xs, ys = np.array(sorted((math.log2(row["amount"]), row["validation_loss"]) for row in rows)).T
    if (at := np.nanargmin(ys)) in (0, len(xs) - 1):
        return xs[at]
    a, b, _ = np.polyfit(xs[at - 1 : at + 2], ys[at - 1 : at + 2], 2)
    return -b / (2 * a)


def best_decays(rows, along):
    """A pair of log₂ values, of the setting `along` and of the best decay, for each of that setting's seeds."""
    ends = where(rows, result=1)
    places = sorted({(row[along], row["seed"]) for row in ends})
    return [(math.log2(x), best_decay(where(ends, seed=seed, **{along: x}))) for x, seed in places]


def slope(points):
    return intervals.slope(*zip(*points, strict=True), step=0)


def near(interval, predicted, tolerance):
    """The verdict on a claim that a value lies within `tolerance` of `predicted`."""
    return Interval(tolerance - abs(interval.value - predicted), interval.margin).verdict


def line(claim, interval, verdict=None, scale=1):
    value, margin = scale * interval.value, scale * interval.margin
    measured = f"{value:.2f} [{value - margin:.2f}, {value + margin:.2f}]"
    return {"claim": claim, "measured": measured, "verdict": verdict or interval.verdict}


def optimizers_and_schedules():
    best = {arm: where(rows, chosen=1, result=1) for arm, rows in read("figure1-small").items()}
    for other in "Adam with L2", "AdamW, drops", "AdamW, constant":
        yield line(f"points of error that AdamW gains on {other}", gap(best[other], best["AdamW"]), scale=100)
    behind = gap(best["AdamW"], best["SGD with L2"])
    yield line(
        "AdamW is under 0.5 points behind SGD", behind, Interval(0.005 - behind.value, behind.margin).verdict, 100
    )


def language_model():
    """The rates within 4 times of the middle one, and the two seeds that the best cells all have."""
    rows = csv.DictReader((HERE / "results" / "tuning_runs.csv").read_text().splitlines())
    names = {"lr": "lr", "seed": "seed", "amount": "total_decay", "validation_loss": "loss"}
    runs = [{a: float(row[b]) for a, b in names.items()} for row in rows if row["task"] == "language model"]
    return [run | {"result": 1} for run in runs if 0.0025 <= run["lr"] <= 0.04 and run["seed"] < 2 and run["amount"]]


def separability():
    for arm, rows in (read("figure2-small") | {"AdamW on a language model": language_model()}).items():
        found = slope(best_decays(rows, "lr"))
        verdict = Interval(-found.value, found.margin).verdict if "L2" in arm else near(found, 0, 0.5)
        yield line(f"slope of the best decay against the rate, {arm}", found, verdict)


def budgets():
    runs = [row for rows in read("normalized-small").values() for row in rows]
    for epochs in (1, 4, 16), (4, 16, 64):
        found = slope(best_decays([run for run in runs if run["epoch"] in epochs], "step"))
        for rule, predicted in ("normalized decay", -0.5), ("timescale", 0):
            yield line(
                f"slope against the steps, over {epochs} epochs, for {rule}", found, near(found, predicted, 0.25)
            )
    digits, cifar = (
        [y for _, y in best_decays(rows, "step")]
        for rows in (read("normalized-digits")["AdamW"], where(runs, epoch=16))
    )
    low, high = stats.ttest_ind(digits, cifar, equal_var=False).confidence_interval()
    found = Interval((low + high) / 2, (high - low) / 2)
    for rule, predicted in ("normalized decay", 2), ("timescale", 5):
        yield line(f"doublings of the best decay on the digits, for {rule}", found, near(found, predicted, 1))


def restarts():
    arms = {arm: where(rows, chosen=1) for arm, rows in read("figure4-small").items()}
    for epoch in 3, 7, 15:
        ours = where(arms["AdamWR"], epoch=epoch)
        if epoch < 15:
            # The long cosine is not evaluated at the restart itself, and its error jumps between evaluations.
            epochs = distinct(arms["AdamW"], "epoch")
            after = bisect_left(epochs, epoch)
            for then in epochs[after - 1 : after + 1]:
                long = where(arms["AdamW"], epoch=then)
                yield line(f"lead at epoch {epoch} on the long cosine at {then:.2f}", gap(long, ours), scale=100)
        control = where(arms.get(f"Short AdamW, epochs {epoch}", arms["AdamW"]), result=1)
        yield line(f"lead on a cosine that ends at epoch {epoch}", gap(control, ours), scale=100)


def chosen_cells():
    for name in STUDIES:
        for arm, rows in read(name).items():
            best = where(rows, chosen=1, result=1)
            errors = [100 * error for error in column(best, "test_error")]
            setting = {"lr": f"{best[0]['lr']:g}", "decay": f"{best[0]['amount']:g}", "seeds": len(best)}
            yield {"study": name, "arm": arm, **setting, "test error": f"{fmean(errors):.1f} ± {stdev(errors):.1f}"}


def draw_grids(name):
    arms = {arm: where(rows, result=1) for arm, rows in read(name).items()}
    tiles = defaultdict(list)
    for arm, rows in arms.items():
        for lr, amount in {(row["lr"], row["amount"]) for row in rows}:
            cell = where(rows, lr=lr, amount=amount)
            error = 100 * fmean(column(cell, "validation_error"))
            tiles[arm].append(drawing.Tile(lr, amount, error, "best" if cell[0]["chosen"] else None))
    lowest = min(tile.value for each in tiles.values() for tile in each)
    figure = Figure((10, 3 * math.ceil(len(arms) / 2)), layout="constrained")
    for index, arm in enumerate(sorted(arms)):
        axes = figure.add_subplot(math.ceil(len(arms) / 2), 2, index + 1)
        drawing.heatmap(axes, tiles[arm], Normalize(lowest, lowest + 10), "validation error (%)")
        axes.set(title=arm, xlabel="L2 coefficient" if "L2" in arm else "decay λ")
    return figure


def means(rows, x, y):
    return distinct(rows, x), [fmean(column(where(rows, **{x: value}), y)) for value in distinct(rows, x)]


def draw_budgets():
    figure, (left, right) = drawing.chart(2)
    arms = [("CIFAR-10", rows) for rows in sorted(read("normalized-small").values(), key=lambda rows: rows[0]["step"])]
    for name, rows in (*arms, ("digits", read("normalized-digits")["AdamW"])):
        ends = where(rows, result=1)
        (decays, losses), steps = map(np.array, means(ends, "amount", "validation_loss")), ends[0]["step"]
        left.plot(decays, losses - losses.min(), ".-", label=f"{name}, {steps:,.0f} steps")
        right.plot(decays * math.sqrt(steps), losses - losses.min(), ".-")
    left.set(xlabel="decay λ", ylabel="validation loss above the best", ylim=(-0.003, 0.08))
    right.set(xlabel="normalized decay", ylim=left.get_ylim())
    return drawing.finished(figure, logarithmic="x")


def draw_restarts():
    figure, (axes,) = drawing.chart(1)
    for arm, rows in sorted(read("figure4-small").items()):
        epochs, errors = means(where(rows, chosen=1), "epoch", "test_error")
        axes.plot(epochs, 100 * np.array(errors), "-" if len(epochs) > 1 else "o", label=arm)
    axes.set(xlabel="epoch", ylabel="test error (%)")
    return drawing.finished(figure, logarithmic="")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path)
    if runs := parser.parse_args().runs:
        collect(runs)
    print(table([*optimizers_and_schedules(), *separability(), *budgets(), *restarts()]), end="\n\n")
    print(table(list(chosen_cells())))
    figures = {"figure2": draw_grids("figure2-small"), "figure4": draw_restarts(), "normalized": draw_budgets()}
    for name, figure in figures.items():
        figure.savefig(FIGURES / f"study-{name}.png", dpi=90)


if __name__ == "__main__":
    main()
