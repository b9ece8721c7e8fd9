"""Around the best rate and decay, of a study or of a user's function: what ties with it, and where the grid ends."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from dwindle.study.intervals import Noise, pooled

NEAR_THE_BEST = 5  # The points whose seeds give the noise. Poor settings are noisier than those that matter.


class Point(NamedTuple):
    lr: float
    amount: float | None  # Of decay.
    scores: tuple[float, ...]  # Lower is better, and infinite if the run diverged. Seeds are in one order everywhere.

    @property
    def diverged(self) -> bool:
        return math.inf in self.scores

    def above(self, other: "Point") -> float:
        """On the seeds that both have, since a seed is often lucky for every setting."""
        return fmean(ours - theirs for ours, theirs in zip(self.scores, other.scores, strict=False))


class Edge(NamedTuple):
    """A setting whose best value is the lowest or the highest that was tried."""

    name: str
    side: str
    beyond: list[float]  # The values to try next.


def seed_noise(ranked: Sequence[Point]) -> Noise | None:
    return pooled([score for score in point.scores if score < math.inf] for point in ranked[:NEAR_THE_BEST])


def ties(ranked: Sequence[Point], images: int | None = None) -> list[Point] | None:
    """The points that are not clearly worse than the first. None if the noise is unknown."""
    best, *others = ranked
    if not (noise := seed_noise(ranked)):
        return None if others else []
    gaps = (noise.gap(point.above(best), min(len(point.scores), len(best.scores)), images) for point in others)
    return [point for point, gap in zip(others, gaps, strict=True) if gap.verdict != "held"]


def edges(best: Point, points: Sequence[Point], unit: str) -> list[Edge]:
    """No decay is no edge: nothing lies beyond it."""
    found = []
    for name, value, tried in (
        ("lr", best.lr, sorted({point.lr for point in points})),
        (unit, best.amount, sorted({point.amount or 0 for point in points})),
    ):
        if value and len(tried) > 1 and value in (tried[0], tried[-1]):
            inner = tried[1] if value == tried[0] else tried[-2]
            beyond = [float(f"{value * (value / inner if inner else 3) ** step:.2g}") for step in (1, 2)]
            found.append(Edge(name, "lowest" if value == tried[0] else "highest", beyond))
    return found
