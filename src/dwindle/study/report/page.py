"""Writes a report: one HTML page that needs no other file, and its figures beside it."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path

import jinja2

from dwindle.study.report.drawing import Drawing
from dwindle.study.runs.files import write
from dwindle.study.runs.store import FIGURES


def write_page(out: Path, template: str, drawings: Iterable[Drawing], **values: object) -> dict[str, str]:
    """Returns where the page and the table are."""
    figures = {}
    for drawing in drawings:
        image = io.BytesIO()
        drawing.figure.savefig(image, format="png", dpi=120)
        write(out / f"{drawing.name}.png", image.getvalue())
        figures[drawing.name] = drawing._asdict() | {"png": base64.b64encode(image.getvalue()).decode()}
    for name in set(FIGURES) - figures.keys():  # Left by an earlier form of the study.
        (out / f"{name}.png").unlink(missing_ok=True)
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["number"] = lambda value: "–" if value is None else f"{value:.3g}"
    write(out / "report.html", pages.get_template(template).render(values, figures=figures).encode(errors="replace"))
    return {"report": str(out / "report.html"), "table": str(out / "results.csv")}
