"""Writes the tables of docs/speed.md and the README, and the plot, from results/step.csv."""

import csv
import re
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
from jobs import PEER_JOBS
from models import TUNED, UNTUNED
from step import BANDWIDTH, RESULTS

ROOT = Path(__file__).parent.parent
BEST = "torch's best"
HEADLINES = [
    ("AdamW", "torch default"),
    ("AdamW", "torch fused"),
    ("clip", "torch clip + fused"),
    ("bfloat16", "torch master copies"),
]
SHOWN = HEADLINES + [(job, BEST) for job in ("clip, compact", "SGD", "NAdam", "tensor path", "step_in_backward")]


def read():
    """A rival's milliseconds and ours, by (device, threads) with most threads first, (job, model) and rival."""
    times = defaultdict(lambda: defaultdict(dict))
    for row in csv.DictReader(RESULTS.read_text().splitlines()):
        pair = float(row["rival_ms"]), float(row["dwindle_ms"])
        times[row["device"], int(row["threads"])][row["job"], row["model"]][row["rival"]] = pair
    devices = [device for device, _ in times]
    return {key: times[key] for key in sorted(times, key=lambda key: (devices.index(key[0]), -key[1]))}


def ratio(times, rival):
    chosen = [pair for name, pair in times.items() if name == rival or (rival == BEST and name.startswith("torch "))]
    return min((theirs / ours for theirs, ours in chosen), default=None)


def table(run, rows, models):
    models = [model for model in models if any((job, model) in run for job, _ in rows)]
    lines = [["job", "against", *models], ["---"] * (len(models) + 2)]
    for job, rival in rows:
        ratios = [ratio(run.get((job, model), {}), rival) for model in models]
        if any(ratios):
            lines.append([job, rival, *("" if r is None else f"{r:.{2 if r < 1.995 else 1}f}" for r in ratios)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) if lines[2:] else ""


def section(device, threads, run):
    peers = [(job, name) for job, contenders in PEER_JOBS.items() for name in contenders if name != "dwindle"]
    parts = [f"{device}, {threads} thread{'s' * (threads > 1)}:\n", table(run, SHOWN + peers, [*TUNED, "1B"])]
    parts.append(table(run, HEADLINES[1:], UNTUNED))
    for (_, model), times in run.items():
        if BANDWIDTH in times:
            parts.append(
                f"On {model}, `AdamW` moves memory at {ratio(times, BANDWIDTH):.0%} of the measured bandwidth.\n"
            )
    return "\n".join(part for part in parts if part)


def fill(page, text):
    marked = re.compile(r"(<!-- made by make bench -->\n).*(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda match: match[1] + text + match[2], page.read_text("utf-8")), "utf-8")


def plot(run, title):
    figure, axes = plt.subplots(1, len(TUNED), figsize=(10, 2.3), sharey=True, layout="constrained")
    for axis, model in zip(axes, TUNED, strict=True):
        names, pairs = ["torch default", "torch fused", "dwindle"], run["AdamW", model]
        times = {name: pair[0] for name, pair in pairs.items()} | {"dwindle": pairs["torch fused"][1]}
        bars = axis.barh(names, [times[name] for name in names], color=["#b8b8b8", "#8a8a8a", "#1f6fb2"])
        axis.bar_label(bars, fmt="%.3g ms", padding=3)
        axis.set(title=model, xticks=[], xlim=(0, 1.45 * max(times[name] for name in names)))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.suptitle(title, fontsize=10)
    figure.savefig(ROOT / "docs" / "figures" / "speed.png", dpi=130)


def main():
    runs = read()
    fill(ROOT / "docs" / "speed.md", "\n".join(section(*key, run) for key, run in runs.items()))
    (device, threads), first = next(iter(runs.items()))
    fill(ROOT / "README.md", table(first, HEADLINES, TUNED))
    plot(first, f"One float32 AdamW step ({device}, {threads} threads)")


if __name__ == "__main__":
    main()
