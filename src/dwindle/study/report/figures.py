"""The paper's figures, drawn from a study's findings."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from dwindle.study.report.analysis import Budget, budgets, successes
from dwindle.study.report.drawing import Drawing, Tile, chart, colour, drawable, finished, heatmap, wrapped
from dwindle.study.search.findings import Cell, Finding, held_out

UNIT_NAMES = {
    None: "default decay",
    "weight_decay": "weight_decay",
    "decay": "decay λ",
    "normalized_decay": "normalized decay",
    "timescale": "timescale in steps",
    "l2": "L2 coefficient",
}


def drawings(findings: list[Finding]) -> Iterator[Drawing]:
    """Those figures that the study has the runs for."""
    if any(len(finding.cells) > 1 for finding in findings):
        caption = (
            "The validation scores by which the settings are chosen; darker is lower. The star is the best cell, "
            "rings tie with it, and a cross is a cell that diverged."
        )
        yield Drawing("heatmaps", "Rate against decay", caption, heatmaps(findings))
    if not successes(findings):
        return
    caption = "Each optimizer at its best setting, averaged over seeds."
    yield Drawing("curves", "Learning curves", caption, learning_curves(findings))
    caption = (
        "One point for each setting; those that hardly learned are left out. "
        "At equal training loss, a lower point generalizes better."
    )
    yield Drawing("generalization", "Test error against training loss", caption, generalization(findings))
    if any(finding.settings.schedule == "restarts" for finding, _ in successes(findings)):
        caption = "Dots are the ends of cycles, whose weights are the ones to keep. Dashed lines have no restarts."
        yield Drawing("restarts", "Error over time", caption, restarts(findings))
    if groups := budgets(findings):
        caption = "The same runs in two units, at the best rate. Stars are the best cells."
        yield Drawing("budgets", "Decay over training budgets", caption, decay_over_budgets(groups))


def label(finding: Finding) -> str:
    """A title that the figures' font cannot draw gives way to its number in the page's table."""
    title = finding.panel.title
    return wrapped(title if drawable(title) else f"no. {finding.number}: {finding.settings.optimizer}")


def heatmaps(findings: list[Finding]) -> Figure:
    per_label = len(findings) / len({finding.panel.label for finding in findings})
    columns = min(len(findings), int(per_label) if per_label in (3, 4) else 2)
    rows = math.ceil(len(findings) / columns)
    width = min(10, max(4.6, 2.1 + 0.46 * max(len(finding.amounts) for finding in findings)))
    height = min(8, 1.5 + 0.42 * max(len(finding.rates) for finding in findings))
    figure = Figure((columns * width, rows * height), layout="constrained")
    for index, finding in enumerate(findings):
        rivals = [other for other in findings if held_out(other.settings) == held_out(finding.settings)]
        scores = [_score(other, cell) for other in rivals for cell in other.learners()] or [0, 1]
        # One scale for the panels that can be compared, spent on the better cells.
        scale = Normalize(min(scores), max(float(np.quantile(scores, 0.8)), 1.01 * min(scores) + 1e-9))
        axes = figure.add_subplot(rows, columns, index + 1)
        heatmap(axes, tiles(finding), scale, _score_name(finding))
        axes.set(title=label(finding), xlabel=UNIT_NAMES[finding.settings.unit])
    return figure


def tiles(finding: Finding) -> list[Tile]:
    marks = {point[:2]: "tie" for point in finding.ties() or []}
    if finding.best:
        marks[finding.best.settings.lr, finding.best.settings.amount] = "best"
    places = [(cell.settings.lr, cell.settings.amount) for cell in finding.cells]
    return [
        Tile(*place, None if cell.diverged else _score(finding, cell), marks.get(place))
        for place, cell in zip(places, finding.cells, strict=True)
    ]


def _score(finding: Finding, cell: Cell) -> float:
    return cell.mean(finding.measure) * (100 if finding.measure == "validation_error" else 1)


def _score_name(finding: Finding) -> str:
    return "validation error (%)" if finding.measure == "validation_error" else "validation loss"


def learning_curves(findings: list[Finding]) -> Figure:
    figure, (left, right) = chart(2)
    for index, (finding, best) in enumerate(successes(findings)):
        left.plot(best.curve("epoch"), best.curve("train_loss"), ".-", color=colour(index), label=label(finding))
        right.plot(best.curve("epoch"), 100 * best.curve("test_error"), ".-", color=colour(index))
    left.set(xlabel="epoch", ylabel="training loss")
    right.set(xlabel="epoch", ylabel=_error_name(findings))
    return finished(figure, logarithmic="y")


def generalization(findings: list[Finding]) -> Figure:
    figure, (axes,) = chart(1)
    for index, (finding, _) in enumerate(successes(findings)):
        points = [(cell.mean("train_loss"), 100 * cell.mean("test_error")) for cell in finding.learners()]
        axes.plot(*zip(*points, strict=True), "os^Dv"[index % 5], alpha=0.75, color=colour(index), label=label(finding))
    axes.set(xlabel="training loss in the last epoch", ylabel=_error_name(findings))
    return finished(figure, logarithmic="xy")


def restarts(findings: list[Finding]) -> Figure:
    figure, (axes,) = chart(1)
    for index, (finding, best) in enumerate(successes(findings)):
        ends = [row.cycle_ended for row in best.stable[0].history]
        line = "o-" if finding.settings.schedule == "restarts" else "--"
        axes.plot(
            best.curve("epoch"),
            100 * best.curve("test_error"),
            line,
            markevery=ends,
            color=colour(index),
            label=label(finding),
        )
    axes.set(xlabel="epoch", ylabel=_error_name(findings))
    return finished(figure, logarithmic="y")


def decay_over_budgets(groups: list[list[Budget]]) -> Figure:
    """A row for each data set, since their errors can be far apart."""
    every = [budget for group in groups for budget in group]
    names = list(dict.fromkeys(budget.finding.data.name for budget in every))
    figure = Figure((10, 1 + 3.4 * len(names)), layout="constrained")
    charts = figure.subplots(len(names), 2, squeeze=False, sharex="col")
    for index, budget in enumerate(every):
        for unit, axes in enumerate(charts[names.index(budget.finding.data.name)]):
            finding = budget.finding
            points = [(budget.decays(cell)[unit], _score(finding, cell)) for cell in budget.cells]
            xs, ys = [x for x, _ in points if x], [y for x, y in points if x]
            axes.plot(xs, ys, ".-", color=colour(index), label=None if unit else label(finding))
            if best := budget.decays(budget.best)[unit]:
                axes.plot(best, _score(finding, budget.best), "*", color=colour(index), markersize=14)
            axes.set(xlabel=UNIT_NAMES["normalized_decay" if unit else "decay"], ylabel=_score_name(finding))
    return finished(figure, logarithmic="xy")


def _error_name(findings: list[Finding]) -> str:
    return "top-5 test error (%)" if all(finding.data.top == 5 for finding in findings) else "test error (%)"
