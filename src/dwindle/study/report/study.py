"""A study's report, as a page, as text and as plain values."""

from collections.abc import Iterator
from pathlib import Path

from dwindle.study.intervals import Interval, error_range
from dwindle.study.report import analysis
from dwindle.study.report.analysis import Contest
from dwindle.study.report.figures import drawings
from dwindle.study.report.page import write_page
from dwindle.study.report.verdict import Line, edge_text, listed, setting, ties_line
from dwindle.study.runs.store import Json
from dwindle.study.search.findings import FEW_IMAGES, Finding
from dwindle.study.search.study_file import Study
from dwindle.text import table


def write_report(study: Study, findings: list[Finding], out: Path) -> tuple[Json, str]:
    contests = analysis.contests(findings)
    verdict = [line for contest in contests for line in _verdict(contest, named=len(contests) > 1)]
    verdict += _next_steps(findings)
    summary: Json = _summary(findings, contests) | {"verdict": list(map(str, verdict))}
    shown = {"title": study.title, "verdict": verdict, "scales": dict.fromkeys(map(_scale, findings))}
    summary |= write_page(out, "study.html", drawings(findings), **summary | shown, text=study.text, error=_error)
    rows = [
        {
            "test error": _error(panel["test_error"], panel["spread"]),
            "seeds": panel["seeds"],
            "lr": panel["lr"],
            "decay": None if panel["amount"] is None else f"{panel['unit']}={panel['amount']:.4g}",
            "optimizer": panel["title"],  # Last, since a name can have any width.
        }
        for panel in summary["panels"]
    ]
    caveat = "# At the grid's edge: widen the grid before you rely on this.\n"
    code = [caveat * item["at_edge"] + item["code"] for item in summary["advice"]]
    parts = [study.title, "\n".join(summary["verdict"]), table(rows), f"Report: {summary['report']}", *code]
    return summary, "\n\n".join(parts)


def _verdict(contest: Contest, named: bool) -> Iterator[Line]:
    finding, best = contest.entries[0]
    unit, images = finding.settings.unit, len(finding.data.validation.labels)
    measure = "error" if finding.measure == "validation_error" else "loss, since the errors are too few to count"
    where = f"on {finding.data.name}, " * named
    chosen = setting(best.point(finding.measure), unit)
    yield Line("Choice", f"{where}{finding.panel.title} with {chosen}, by validation {measure}.")
    if images < FEW_IMAGES:
        low, high = error_range(best.mean("validation_error"), images)
        text = f"with {images} validation images, its true error may be anywhere from {low:.0%} to {high:.0%}"
        yield Line("Caution", f"{text}, so the choice is uncertain. Add images, or raise validation.")
    if (ties := finding.ties()) is None:
        yield Line("Ties", "unknown, since the runs show no noise to compare with. Give more seeds or best_seeds.")
    elif len(finding.cells) > 1:
        yield ties_line(ties, unit)

    rivals = [each for each in contest.comparisons() if each.first is finding]
    for outcome, opening in (
        ("undecided", "no clear difference in test error from"),
        ("held", "its test error is clearly lower than that of"),
        ("contradicted", "its test error is clearly higher, despite the validation images, than that of"),
    ):
        if names := [
            f"{each.second.panel.title} ({_points(each.gap)})" for each in rivals if each.gap.verdict == outcome
        ]:
            yield Line("Arms", f"{opening} {listed(names)}.")


def _next_steps(findings: list[Finding]) -> Iterator[Line]:
    if not analysis.successes(findings):
        yield Line("Next", "Every run diverged. Lower the rates and run the study again.")
    for finding in findings:
        for edge in finding.edges():
            yield Line("Next", f"for {finding.panel.title}, the {edge_text(edge)}")


def _summary(findings: list[Finding], contests: list[Contest]) -> Json:
    return {
        "panels": [_panel(finding) for finding in findings],
        "comparisons": [
            {"first": first.panel.title, "second": second.panel.title, "gap": gap.value}
            | {"margin": gap.margin, "verdict": gap.verdict}
            for contest in contests
            for first, second, gap in contest.comparisons()
        ],
        "restarts": [race._asdict() for race in analysis.races(findings)],
        "budgets": [
            {"title": budget.finding.panel.title, "steps": budget.steps}
            | dict(zip(("decay", "normalized_decay"), budget.decays(budget.best), strict=True))
            for group in analysis.budgets(findings)
            for budget in group
        ],
        "advice": [_advice(contest) for contest in contests],
    }


def _advice(contest: Contest) -> Json:
    finding, best = contest.entries[0]
    return {
        "title": finding.panel.title,
        "data": finding.data.name,
        "code": contest.code(),
        "command": best.settings.command(),
        "at_edge": bool(finding.edges()),
    }


def _panel(finding: Finding) -> Json:
    best, drift, ties = finding.best, analysis.drift(finding), finding.ties()
    slope, margin = drift.slope if drift and drift.slope else (None, None)
    return {
        "title": finding.panel.title,
        "unit": finding.settings.unit,
        "lr": best and best.settings.lr,
        "amount": best and best.settings.amount,
        "chosen_by": finding.measure,
        "validation_error": best and best.mean("validation_error"),
        "validation_loss": best and best.mean("validation_loss"),
        "test_error": best and best.mean("test_error"),
        "spread": best and best.spread(),
        "seeds": len(best.stable) if best else 0,
        "diverged_seeds": best.diverged if best else 0,
        "diverged_cells": sum(bool(cell.diverged) for cell in finding.cells),
        "cells": len(finding.cells),
        "ties": ties and [{"lr": point.lr, "amount": point.amount} for point in ties],
        "edges": [edge.name for edge in finding.edges()],
        "drift": drift and {"best": list(drift.best.items()), "factor": drift.factor, "slope": slope, "margin": margin},
    }


def _scale(finding: Finding) -> str:
    run, data = finding.settings, finding.data
    network = (
        f"Shake-Shake {run.depth} 2x{run.width}d" if run.depth else f"four convolutions, the first {run.width} wide"
    )
    return (
        f"{data.name} at {run.image_size}×{run.image_size}: {len(data.train.labels):,} training, "
        f"{len(data.validation.labels):,} validation and {len(data.test.labels):,} test images, "
        f"top-{data.top} error. Network: {network}. {run.epochs:,} epochs of {data.epoch_steps(run):,} steps."
    )


def _points(gap: Interval) -> str:
    if gap.margin is None:
        return f"{100 * gap.value:+.2f} points, from one seed"
    return f"{100 * gap.value:+.2f} ± {100 * gap.margin:.2f} points"


def _error(value: float | None, spread: float | None = None) -> str:
    if value is None:
        return "diverged"
    return f"{value:.2%}" + ("" if spread is None else f" ± {100 * spread:.2g}")
