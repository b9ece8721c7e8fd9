"""A study's finished runs, by panel and cell, and the choice among them."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dwindle.study.data.selection import Data
from dwindle.study.intervals import error_range
from dwindle.study.search import choice
from dwindle.study.search.study_file import Panel
from dwindle.study.settings import Settings
from dwindle.study.training.records import Record

FEW_ERRORS = 30  # Fewer than these are too coarse a count to choose by.
FEW_IMAGES = 100  # With fewer, the luck of the split outweighs that of the seeds.


class Cell(NamedTuple):
    """One setting's runs, one for each seed."""

    settings: Settings
    records: list[Record]

    @property
    def stable(self) -> list[Record]:
        return [record for record in self.records if not record.diverged]

    @property
    def diverged(self) -> int:
        return len(self.records) - len(self.stable)

    def values(self, name: str) -> list[float]:
        return [getattr(record.result, name) for record in self.stable]

    def mean(self, name: str) -> float:
        return statistics.fmean(self.values(name))

    def spread(self) -> float | None:
        """The test error's standard deviation over seeds. Equal counts of errors are chance, and give none."""
        return statistics.stdev(errors) if len(set(errors := self.values("test_error"))) > 1 else None

    def point(self, measure: str) -> choice.Point:
        scores = (math.inf if record.diverged else getattr(record.result, measure) for record in self.records)
        return choice.Point(self.settings.lr, self.settings.amount, tuple(scores))

    def curve(self, name: str) -> np.ndarray:
        return self.seeds(name).mean(0)

    def seeds(self, name: str) -> np.ndarray:
        """A row for each seed, and a column for each evaluation."""
        return np.array([[getattr(row, name) for row in record.history] for record in self.stable])


def held_out(settings: Settings) -> tuple[object, ...]:
    """Equal for runs that are judged on the same images, and so can be compared."""
    return settings.data, settings.validation, settings.eval_size


def measure_for(cells: Iterable[Cell], images: int) -> str:
    """What to choose by among `cells`, which share their validation images."""
    least = min((cell.mean("validation_error") for cell in cells if not cell.diverged), default=1)
    return "validation_loss" if round(least * images, 6) < FEW_ERRORS or images < FEW_IMAGES else "validation_error"


def ranked(cells: Iterable[Cell], measure: str) -> list[Cell]:
    """Best first, without those in which a seed diverged."""
    return sorted((cell for cell in cells if not cell.diverged), key=lambda cell: standing(cell, measure))


def standing(cell: Cell, measure: str) -> tuple[float, ...]:
    return cell.diverged, round(cell.mean(measure), 12), cell.mean("validation_loss")


class Finding(NamedTuple):
    number: int  # Its place in the study, from 1.
    panel: Panel
    data: Data
    measure: str
    cells: list[Cell]
    best: Cell | None  # With the further seeds. None if every cell diverged.

    @property
    def settings(self) -> Settings:
        """Those that all the cells share; its rate and decay are just one cell's."""
        return self.panel.cells[0]

    @property
    def rates(self) -> list[float]:
        return sorted({cell.lr for cell in self.panel.cells})

    @property
    def amounts(self) -> list[float | None]:
        return list(dict.fromkeys(cell.amount for cell in self.panel.cells))

    def learners(self) -> list[Cell]:
        """The cells, best first, that are nearer to the best than to guessing. The rest are noise."""
        cells, labels = ranked(self.cells, self.measure), self.data.validation.labels
        guessing = 1 - int(np.sort(np.bincount(labels))[-self.data.top :].sum()) / len(labels)
        errors = [cell.mean("validation_error") for cell in cells]
        near = [cell for cell, error in zip(cells, errors, strict=True) if 2 * error <= min(errors) + guessing]
        return near or cells[:1]

    def ties(self) -> list[choice.Point] | None:
        if self.best is None:
            return []
        images, others = len(self.data.validation.labels), ranked(self.cells, self.measure)[1:]
        if images < FEW_IMAGES:
            _, high = error_range(self.best.mean("validation_error"), images)
            return [cell.point(self.measure) for cell in others if cell.mean("validation_error") <= high]
        points = [cell.point(self.measure) for cell in (self.best, *others)]
        return choice.ties(points, images if self.measure == "validation_error" else None)

    def edges(self) -> list[choice.Edge]:
        points = [cell.point(self.measure) for cell in self.cells]
        return choice.edges(self.best.point(self.measure), points, str(self.settings.unit)) if self.best else []
