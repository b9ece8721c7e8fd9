"""How sure a number is. Every interval here is at 95%."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, linear_regression, variance
from typing import Literal, NamedTuple

from scipy.special import betaincinv, stdtrit

UPPER = 0.975


class Interval(NamedTuple):
    value: float
    margin: float | None  # None where the runs cannot tell, as with one seed.

    @property
    def verdict(self) -> Literal["held", "contradicted", "undecided"]:
        """On the claim that the value is above zero."""
        if self.margin is None or abs(self.value) <= self.margin:
            return "undecided"
        return "held" if self.value > 0 else "contradicted"


class Noise(NamedTuple):
    """How much the seed moves a score."""

    deviation: float
    freedom: int

    def gap(self, value: float, seeds: int, images: int | None = None) -> Interval:
        """The interval around a difference between two means of `seeds` runs."""
        return _interval(value, 2 * self.deviation**2 / seeds, self.freedom, images)


def pooled(samples: Iterable[Sequence[float]]) -> Noise | None:
    """None without a second seed, or where seeds make no difference: that shows nothing about the noise."""
    repeated = [sample for sample in samples if len(sample) > 1]
    squares = sum(variance(sample) * (len(sample) - 1) for sample in repeated)
    freedom = sum(len(sample) - 1 for sample in repeated)
    return Noise(math.sqrt(squares / freedom), freedom) if squares else None


def difference(first: Sequence[float], second: Sequence[float], images: int) -> Interval:
    """Welch's interval for the first mean error less the second, each measured on the same `images`."""
    value = fmean(first) - fmean(second)
    if min(len(first), len(second)) < 2:
        return Interval(value, None)
    # Errors are counts, so seeds can agree by chance. They are taken to differ by half an image at least.
    a, b = (max(variance(errors), (0.5 / images) ** 2) / len(errors) for errors in (first, second))
    return _interval(value, a + b, (a + b) ** 2 / (a**2 / (len(first) - 1) + b**2 / (len(second) - 1)), images)


def slope(xs: Sequence[float], ys: Sequence[float], step: float) -> Interval | None:
    """Of a line through at least three points, whose `ys` were chosen from values `step` apart."""
    if (freedom := len(xs) - 2) < 1:
        return None
    line = linear_regression(xs, ys)
    scatter = sum((y - line.intercept - line.slope * x) ** 2 for x, y in zip(xs, ys, strict=True)) / freedom
    return _interval(line.slope, max(scatter, step**2 / 12) / variance(xs) / (len(xs) - 1), freedom, None)


def error_range(error: float, images: int) -> tuple[float, float]:
    """Jeffreys' interval for the error on other images of the same kind."""
    low, high = betaincinv(error * images + 0.5, (1 - error) * images + 0.5, [1 - UPPER, UPPER]).tolist()
    return min(low, error), max(high, error)


def _interval(value: float, spread: float, freedom: float, images: int | None) -> Interval:
    margin = float(stdtrit(freedom, UPPER)) * math.sqrt(spread)
    # A gap of k errors rests on at least k images. That least part of the images' own noise is added, so that a gap
    # of two or three images is never clear.
    return Interval(value, math.hypot(margin, 1.96 * math.sqrt(abs(value) / images)) if images else margin)
