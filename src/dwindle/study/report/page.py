"""A study's report: one HTML page that needs no other file, the figures beside it, and a summary."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2

from dwindle.study.report import analysis
from dwindle.study.report.figures import drawings
from dwindle.study.runs.files import write
from dwindle.study.runs.store import FIGURES
from dwindle.study.search.findings import Finding
from dwindle.study.search.study_file import Study
from dwindle.text import table


def write_report(study: Study, findings: list[Finding], out: Path) -> tuple[dict[str, Any], str]:
    """Returns the summary, as plain values and as text."""
    figures = {}
    for drawing in drawings(findings):
        image = io.BytesIO()
        drawing.figure.savefig(image, format="png", dpi=120)
        write(out / f"{drawing.name}.png", image.getvalue())
        figures[drawing.name] = drawing._asdict() | {"png": base64.b64encode(image.getvalue()).decode()}
    for name in set(FIGURES) - figures.keys():  # Left by an earlier form of the study.
        (out / f"{name}.png").unlink(missing_ok=True)

    summary = _summary(findings)
    summary |= {"report": str(out / "report.html"), "table": str(out / "results.csv")}
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    pages.filters |= {"number": _number, "error": _error}
    page = pages.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    scales = dict.fromkeys(map(_scale, findings))
    write(
        out / "report.html",
        page.render(summary, study=study, figures=figures, scales=scales).encode(errors="replace"),
    )

    rows = [
        {
            "optimizer": panel["title"],
            "test error": _error(panel["test_error"], panel["spread"]),
            "seeds": panel["seeds"],
            "lr": panel["lr"],
            "decay": None if panel["amount"] is None else f"{panel['unit']}={panel['amount']:.4g}",
        }
        for panel in summary["panels"]
    ]
    lines = [
        study.title,
        table(rows),
        f"Report: {summary['report']}",
        *(item["code"] for item in summary["advice"]),
    ]
    return summary, "\n\n".join(lines)


def _summary(findings: list[Finding]) -> dict[str, Any]:
    return {
        "panels": [_panel(finding) for finding in findings],
        "restarts": [race._asdict() | {"sooner": race.sooner} for race in analysis.races(findings)],
        "budgets": [
            {"title": budget.finding.panel.title, "steps": budget.steps}
            | dict(zip(("decay", "normalized_decay"), budget.decays(budget.best), strict=True))
            for group in analysis.budgets(findings)
            for budget in group
        ],
        "advice": [item._asdict() for item in analysis.advice(findings)],
    }


def _panel(finding: Finding) -> dict[str, Any]:
    best, drift = finding.best, analysis.drift(finding)
    return {
        "title": finding.panel.title,
        "unit": finding.settings.unit,
        "lr": best and best.settings.lr,
        "amount": best and best.settings.amount,
        "validation_error": best and best.mean("validation_error"),
        "test_error": best and best.mean("test_error"),
        "spread": best and best.spread(),
        "seeds": len(best.stable) if best else 0,
        "diverged_seeds": best.diverged if best else 0,
        "diverged_cells": sum(bool(cell.diverged) for cell in finding.cells),
        "cells": len(finding.cells),
        "edges": finding.edges(),
        "drift": drift and drift._asdict() | {"best": list(drift.best.items())},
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


def _number(value: float | None) -> str:
    return "–" if value is None else f"{value:.3g}"


def _error(value: float | None, spread: float | None = None) -> str:
    if value is None:
        return "diverged"
    return f"{value:.2%}" + ("" if spread is None else f" ± {100 * spread:.2f}")
