"""The losses that a search has seen, the choice among them, and the plain grid."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from dwindle.study.search.choice import Point


class Trial(NamedTuple):
    lr: float
    weight_decay: float
    seed: int


type Measure = Callable[[list[Trial]], list[float]]  # Gives infinity for a run that diverged.


class Losses:
    """For each setting that was tried, the losses of seeds 0, 1, 2 and so on."""

    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self.scores: dict[tuple[float, float], list[float]] = {}

    def add_seed(self, settings: Iterable[tuple[float, float]]) -> None:
        """A setting that is given twice gets two."""
        settings = list(settings)
        seeds = {setting: itertools.count(len(self.scores.get(setting, ()))) for setting in settings}
        trials = [Trial(*setting, next(seeds[setting])) for setting in settings]
        for setting, loss in zip(settings, self.measure(trials), strict=True):
            self.scores.setdefault(setting, []).append(loss)

    def points(self) -> list[Point]:
        return [Point(*setting, tuple(scores)) for setting, scores in self.scores.items()]

    def ranked(self) -> list[Point]:
        """Best first, without those that diverged. The finalists lead, in the order of the seeds that they all have."""
        stable = [point for point in self.points() if not point.diverged]
        shared = min((len(point.scores) for point in stable if len(point.scores) > 1), default=1)
        return sorted(stable, key=lambda point: (len(point.scores) == 1, fmean(point.scores[:shared]), point.amount))

    def repeat_the_best(self, runs: int) -> None:
        """The finalists get equal shares, and what is left over goes to those that then lead."""
        finalists = self.ranked()[: max(2, round(math.sqrt(runs)))]
        rounds, left = divmod(runs, len(finalists) or 1)
        self.add_seed((point.lr, point.amount or 0.0) for point in finalists * rounds)
        self.add_seed((point.lr, point.amount or 0.0) for point in self.ranked()[:left])


def grid(rates: Sequence[float], decays: Sequence[float], runs: int, measure: Measure) -> Losses:
    losses = Losses(measure)
    losses.add_seed(itertools.product(rates, decays))
    losses.repeat_the_best(runs - len(losses.scores))
    return losses
