"""A study's finished runs, by panel and cell, and the choice among them."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dwindle.study.data.selection import Data
from dwindle.study.runs.records import Record
from dwindle.study.search.study_file import Panel
from dwindle.study.settings import Settings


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
        """The test error's standard deviation over seeds."""
        return statistics.stdev(self.values("test_error")) if len(self.stable) > 1 else None

    def curve(self, name: str) -> np.ndarray:
        """The mean over seeds at each evaluation."""
        return np.mean([[getattr(row, name) for row in record.history] for record in self.stable], axis=0)


def ranked(cells: Iterable[Cell]) -> list[Cell]:
    """Best first, without those in which a seed diverged. The loss breaks a small split's many ties."""
    stable = [cell for cell in cells if not cell.diverged]
    return sorted(stable, key=lambda cell: (round(cell.mean("validation_error"), 12), cell.mean("validation_loss")))


def best_cell(cells: Iterable[Cell]) -> Cell | None:
    return next(iter(ranked(cells)), None)


class Finding(NamedTuple):
    panel: Panel
    data: Data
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
        cells, labels = ranked(self.cells), self.data.validation.labels
        guessing = 1 - int(np.sort(np.bincount(labels))[-self.data.top :].sum()) / len(labels)
        errors = [cell.mean("validation_error") for cell in cells]
        return cells[: max(1, sum(2 * error <= errors[0] + guessing for error in errors))]

    def edges(self) -> list[str]:
        """The settings whose best value is the grid's first or last, so that a better one may lie outside."""
        if self.best is None:
            return []
        best = self.best.settings
        axes = ("lr", best.lr, self.rates), (best.unit, best.amount, self.amounts)
        return [
            str(name) for name, value, values in axes if value and len(values) > 1 and value in (values[0], values[-1])
        ]
