"""The numbers of a report. Choices are made on the validation split, and reported on the test split."""

import math
import statistics
from typing import NamedTuple

from dwindle import units
from dwindle.study.search.findings import Cell, Finding, ranked
from dwindle.study.training.recipe import recipe


class Drift(NamedTuple):
    """How far the best decay moves as the rate changes."""

    best: dict[float, float]  # The best decay at each rate.
    factor: float | None  # The largest over the smallest.
    slope: float | None  # Of log(best decay) against log(rate): 0 if they are independent, -1 if their product counts.


def drift(finding: Finding) -> Drift | None:
    """A rate at which no decay at all is best has no logarithm, and stays out of the factor and the slope."""
    if len(finding.rates) < 2 or len(finding.amounts) < 2:
        return None
    chosen = {cell.settings.lr: cell.settings.amount or 0.0 for cell in reversed(finding.learners())}
    best = dict(sorted(chosen.items()))
    positive = {rate: amount for rate, amount in best.items() if amount}
    if len(positive) < 2:
        return Drift(best, None, None)
    slope = statistics.linear_regression([*map(math.log, positive)], [*map(math.log, positive.values())]).slope
    return Drift(best, max(positive.values()) / min(positive.values()), slope)


class Race(NamedTuple):
    """When a run with restarts ended a cycle with `error`, and when one without them first did as well."""

    restarts: str
    baseline: str
    error: float
    epoch: float
    baseline_epoch: float | None

    @property
    def sooner(self) -> float | None:
        return None if self.baseline_epoch is None else self.baseline_epoch / self.epoch


def races(findings: list[Finding]) -> list[Race]:
    found = []
    for ours, our_best in successes(findings):
        for other, other_best in successes(findings):
            if (
                ours.settings.schedule != "restarts"
                or other.settings.schedule == "restarts"
                or _kin(ours) != _kin(other)
            ):
                continue
            epochs, errors = other_best.curve("epoch"), other_best.curve("test_error")
            for row, error in zip(our_best.stable[0].history, our_best.curve("test_error").tolist(), strict=True):
                if row.cycle_ended:
                    reached = epochs[errors <= error + 1e-12].tolist()
                    found.append(
                        Race(ours.panel.title, other.panel.title, error, row.epoch, min(reached, default=None))
                    )
    return found


def _kin(finding: Finding) -> tuple[object, ...]:
    """Equal for two panels that differ only in their schedule, their length and their decay's unit."""
    run = finding.settings
    family = run.optimizer.removesuffix("R")
    return (
        family,
        run.unit == "l2",
        finding.data.fingerprint,
        run.depth,
        run.width,
        run.batch_size,
        run.augment,
    )


class Budget(NamedTuple):
    """One length of training: its decays at the best rate, as the paper's λ and as normalized decay."""

    finding: Finding
    steps: int
    cells: list[Cell]

    def decays(self, cell: Cell) -> tuple[float, float]:
        run = cell.settings
        decay = units.to_paper(run.amount or 0.0, units.KEYWORDS[str(run.unit)], lr=run.lr, steps=self.steps)
        return decay, units.from_paper(decay, "normalized", steps=self.steps)

    @property
    def best(self) -> Cell:
        return ranked(self.cells)[0]


def budgets(findings: list[Finding]) -> list[list[Budget]]:
    """For each optimizer whose decoupled decay was varied at several lengths of training, those lengths."""
    groups: dict[tuple[str, str], list[Budget]] = {}
    for finding, best in successes(findings):
        run = finding.settings
        # `weight_decay` is an L2 coefficient on all but AdamW and SGDW.
        decoupled = run.unit in units.KEYWORDS and (run.unit != "weight_decay" or run.optimizer.endswith("W"))
        if decoupled and run.schedule != "restarts" and len(finding.amounts) > 1:
            cells = [cell for cell in finding.cells if cell.settings.lr == best.settings.lr and not cell.diverged]
            budget = Budget(finding, run.epochs * finding.data.epoch_steps(run), cells)
            groups.setdefault((run.optimizer, run.schedule), []).append(budget)
    return [group for group in groups.values() if len({budget.steps for budget in group}) > 1]


class Advice(NamedTuple):
    title: str
    data: str
    code: str
    command: str


def advice(findings: list[Finding]) -> list[Advice]:
    """For each data set, the setting with the lowest validation error among the panels' best."""
    groups: dict[str, list[tuple[Finding, Cell]]] = {}
    for finding, best in successes(findings):
        groups.setdefault(finding.settings.data, []).append((finding, best))
    found = []
    for group in groups.values():
        finding, best = min(
            group,
            key=lambda pair: (pair[1].diverged, *map(pair[1].mean, ("validation_error", "validation_loss"))),
        )
        code = recipe(best.settings, finding.data.epoch_steps(best.settings)).code("model.parameters()")
        found.append(Advice(finding.panel.title, finding.data.name, f"optimizer = {code}", best.settings.command()))
    return found


def successes(findings: list[Finding]) -> list[tuple[Finding, Cell]]:
    return [(finding, finding.best) for finding in findings if finding.best]
