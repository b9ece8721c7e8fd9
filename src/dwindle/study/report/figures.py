"""The paper's figures, drawn from a study's findings."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.typing import ColorType

from dwindle.study.report.analysis import Budget, budgets, successes
from dwindle.study.search.findings import Finding, ranked

UNIT_NAMES = {
    None: "default decay",
    "weight_decay": "weight_decay",
    "decay": "decay λ",
    "normalized_decay": "normalized decay",
    "timescale": "timescale in steps",
    "l2": "L2 coefficient",
}
MARKED = 10  # As in the paper's Figure 2.


class Drawing(NamedTuple):
    name: str
    title: str
    caption: str
    figure: Figure


def drawings(findings: list[Finding]) -> Iterator[Drawing]:
    """Those figures that the study has the runs for."""
    if any(len(finding.cells) > 1 for finding in findings):
        caption = (
            "Test error in percent; darker is lower. The star is the cell with the lowest validation error, "
            "rings are the next best, and a cross is a cell that diverged."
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
        caption = "The same runs in two units, at the best rate. Stars have the lowest validation error."
        yield Drawing("budgets", "Decay over training budgets", caption, decay_over_budgets(groups))


def heatmaps(findings: list[Finding]) -> Figure:
    per_label = len(findings) / len({finding.panel.label for finding in findings})
    columns = min(len(findings), int(per_label) if per_label in (3, 4) else 2)
    rows = math.ceil(len(findings) / columns)
    width = min(10, max(3.8, 1.3 + 0.42 * max(len(finding.amounts) for finding in findings)))
    height = min(8, 1.2 + 0.42 * max(len(finding.rates) for finding in findings))
    figure = Figure((columns * width + 0.8, rows * height), layout="constrained")
    errors = [100 * cell.mean("test_error") for finding in findings for cell in finding.learners()] or [0, 100]
    # One scale for all panels, spent on the better cells.
    scale = Normalize(min(errors), max(float(np.quantile(errors, 0.8)), min(errors) + 0.1))
    for index, finding in enumerate(findings):
        image = _heatmap(figure.add_subplot(rows, columns, index + 1), finding, scale)
    figure.colorbar(image, ax=figure.axes, label=_error_name(findings), extend="max", aspect=12 + 10 * rows)
    return figure


def _heatmap(axes: Axes, finding: Finding, scale: Normalize) -> AxesImage:
    rates, amounts = finding.rates, finding.amounts
    errors = np.full((len(rates), len(amounts)), np.nan)
    order = {cell.settings: place for place, cell in enumerate(ranked(finding.cells))}
    for cell in finding.cells:
        x, y = amounts.index(cell.settings.amount), rates.index(cell.settings.lr)
        if cell.diverged:
            axes.plot(x, y, "x", color="0.3")
            continue
        errors[y, x] = error = 100 * cell.mean("test_error")
        ink = "white" if scale(error) < 0.55 else "black"
        if max(errors.shape) <= 20:
            axes.text(x, y - 0.12, f"{error:.1f}", ha="center", va="center", fontsize=8, color=ink)
        if order[cell.settings] == 0:
            axes.plot(x, y + 0.24, "*", color="white", markeredgecolor="black", markeredgewidth=0.6, markersize=12)
        elif order[cell.settings] < min(MARKED, len(finding.cells) // 4):
            axes.plot(x, y + 0.25, "o", color=ink, fillstyle="none", markersize=5)
    colours = mpl.colormaps["viridis"].with_extremes(bad="0.9")
    image = axes.imshow(errors, cmap=colours, norm=scale, origin="lower", aspect="auto")
    labels = ["" if amount is None else f"{amount:.3g}" for amount in amounts]
    axes.set_xticks(range(len(amounts)), labels, rotation=45, ha="right", rotation_mode="anchor", fontsize=9)
    axes.set_yticks(range(len(rates)), [f"{rate:.3g}" for rate in rates], fontsize=9)
    axes.set(title=_plain(finding.panel.title), xlabel=UNIT_NAMES[finding.settings.unit], ylabel="rate α")
    return image


def learning_curves(findings: list[Finding]) -> Figure:
    figure, (left, right) = _chart(2)
    for index, (finding, best) in enumerate(successes(findings)):
        left.plot(best.curve("epoch"), best.curve("train_loss"), ".-", **_style(index, finding))
        right.plot(best.curve("epoch"), 100 * best.curve("test_error"), ".-", color=_colour(index))
    left.set(xlabel="epoch", ylabel="training loss")
    right.set(xlabel="epoch", ylabel=_error_name(findings))
    return _finished(figure, logarithmic="y")


def generalization(findings: list[Finding]) -> Figure:
    figure, (axes,) = _chart(1)
    for index, (finding, _) in enumerate(successes(findings)):
        points = [(cell.mean("train_loss"), 100 * cell.mean("test_error")) for cell in finding.learners()]
        axes.plot(*zip(*points, strict=True), "os^Dv"[index % 5], alpha=0.75, **_style(index, finding))
    axes.set(xlabel="training loss in the last epoch", ylabel=_error_name(findings))
    return _finished(figure, logarithmic="xy")


def restarts(findings: list[Finding]) -> Figure:
    figure, (axes,) = _chart(1)
    for index, (finding, best) in enumerate(successes(findings)):
        ends = [row.cycle_ended for row in best.stable[0].history]
        line = "o-" if finding.settings.schedule == "restarts" else "--"
        axes.plot(
            best.curve("epoch"),
            100 * best.curve("test_error"),
            line,
            markevery=ends,
            **_style(index, finding),
        )
    axes.set(xlabel="epoch", ylabel=_error_name(findings))
    return _finished(figure, logarithmic="y")


def decay_over_budgets(groups: list[list[Budget]]) -> Figure:
    """A row for each data set, since their errors can be far apart."""
    every = [budget for group in groups for budget in group]
    names = list(dict.fromkeys(budget.finding.data.name for budget in every))
    figure = Figure((10, 1 + 3.4 * len(names)), layout="constrained")
    charts = figure.subplots(len(names), 2, squeeze=False, sharex="col")
    for index, budget in enumerate(every):
        for unit, axes in enumerate(charts[names.index(budget.finding.data.name)]):
            points = [(budget.decays(cell)[unit], 100 * cell.mean("test_error")) for cell in budget.cells]
            style = _style(index, budget.finding) if unit == 0 else {"color": _colour(index)}
            axes.plot([x for x, _ in points if x], [y for x, y in points if x], ".-", **style)
            if best := budget.decays(budget.best)[unit]:
                axes.plot(best, 100 * budget.best.mean("test_error"), "*", color=_colour(index), markersize=14)
            label = UNIT_NAMES["normalized_decay" if unit else "decay"]
            axes.set(xlabel=label, ylabel=_error_name([budget.finding]))
    return _finished(figure, logarithmic="xy")


def _chart(columns: int) -> tuple[Figure, list[Axes]]:
    figure = Figure((10, 4.6), layout="constrained")
    return figure, list(figure.subplots(1, columns, squeeze=False)[0])


def _finished(figure: Figure, logarithmic: str) -> Figure:
    for axes in figure.axes:
        for name in logarithmic:
            if getattr(axes.dataLim, f"{name}min") > 0:  # Easy data can give an error of 0, which has no logarithm.
                axes.set(**{f"{name}scale": "log"})
    for axes in figure.axes:
        axes.grid(alpha=0.25, which="major")
        axes.spines[["top", "right"]].set_visible(False)
        for axis in axes.xaxis, axes.yaxis:
            low, high = axis.get_view_interval()
            if axis.get_scale() == "log" and high < 100 * low:  # Powers of ten alone would be too few.
                axis.set_major_locator(
                    ticker.LogLocator(subs=(1, 2, 5)) if high > 5 * low else ticker.MaxNLocator(6, steps=[1, 2, 5])
                )
                axis.set_major_formatter("{x:g}")
                axis.set_minor_locator(ticker.NullLocator())
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def _style(index: int, finding: Finding) -> dict[str, Any]:
    return {"color": _colour(index), "label": " " + _plain(finding.panel.title)}  # A leading "_" would hide a label.


def _colour(index: int) -> ColorType:
    return mpl.colormaps["tab20"](2 * index % 20 + index // 10 % 2)


def _error_name(findings: list[Finding]) -> str:
    return "top-5 test error (%)" if all(finding.data.top == 5 for finding in findings) else "test error (%)"


def _plain(text: str) -> str:
    return text.replace("$", r"\$")  # Matplotlib reads $...$ as mathematics.
