"""The sentences with which every report opens."""

from collections.abc import Sequence
from typing import NamedTuple

from dwindle.study.search.choice import Edge, Point

MOST_LISTED = 6


class Line(NamedTuple):
    label: str
    text: str

    def __str__(self) -> str:
        return f"{self.label + ':':<9}{self.text}"


def setting(point: Point, unit: str | None) -> str:
    return f"lr={point.lr:g}" + (f", {unit}={point.amount:g}" if unit else "")


def ties_line(ties: Sequence[Point], unit: str | None) -> Line:
    if not ties:
        return Line("Ties", "none. Every other setting that was tried is clearly worse.")
    count = "1 other setting is" if len(ties) == 1 else f"{len(ties)} other settings are"
    values = [f"({point.lr:g}, {point.amount:g})" if unit else f"{point.lr:g}" for point in ties]
    return Line("Ties", f"{count} not clearly worse: {f'(lr, {unit})' if unit else 'lr'} = {listed(values, ', ')}.")


def edge_text(edge: Edge) -> str:
    values = " and ".join(f"{value:g}" for value in dict.fromkeys(edge.beyond))
    return f"best {edge.name} is the {edge.side} that was tried, at the grid's edge: widen the grid to {values}."


def listed(items: Sequence[str], between: str = "; ") -> str:
    more = [f"and {len(items) - MOST_LISTED} more"] if len(items) > MOST_LISTED else []
    return between.join([*items[:MOST_LISTED], *more])
