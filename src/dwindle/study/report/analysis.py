"""The numbers of a report. Choices are made on the validation split, and reported on the test split."""

import itertools
import math
from typing import NamedTuple

from dwindle import units
from dwindle.study import intervals
from dwindle.study.intervals import Interval
from dwindle.study.search.findings import Cell, Finding, held_out, ranked, standing
from dwindle.study.training.recipe import line_of_code

FINE = 1.25  # Evaluations whose epochs are within this ratio pin down when an error was reached.


class Drift(NamedTuple):
    """How far the best decay moves as the rate changes."""

    best: dict[float, float]  # The best decay at each rate.
    factor: float | None  # The largest over the smallest.
    slope: Interval | None  # Of log(best decay) against log(rate): 0 if independent, -1 if their product counts.


def drift(finding: Finding) -> Drift | None:
    """A rate at which no decay at all is best has no logarithm, and stays out of the factor and the slope."""
    if len(finding.rates) < 2 or len(finding.amounts) < 2:
        return None
    chosen = {cell.settings.lr: cell.settings.amount or 0.0 for cell in reversed(finding.learners())}
    best = dict(sorted(chosen.items()))
    positive = {rate: amount for rate, amount in best.items() if amount}
    tried = [math.log(amount) for amount in finding.amounts if amount]
    if len(positive) < 3 or len(tried) < 2:
        return Drift(best, None, None)
    step = (tried[-1] - tried[0]) / (len(tried) - 1)
    slope = intervals.slope([*map(math.log, positive)], [*map(math.log, positive.values())], step)
    return Drift(best, max(positive.values()) / min(positive.values()), slope)


class Race(NamedTuple):
    """A run with restarts ended a cycle with `error`. One without them took some multiple of that `epoch`."""

    restarts: str
    baseline: str
    error: float
    epoch: float
    baseline_epoch: float | None  # None if it never did as well, or was not evaluated often enough to say when.
    sooner: float | None
    at_least: float  # The multiple at which the baseline was still clearly worse.
    at_most: float | None  # And at which it was clearly better, if ever.
    verdict: str  # On the claim that restarts were sooner.


def races(findings: list[Finding]) -> list[Race]:
    return [
        _race(ours, our_best, index, other, other_best)
        for (ours, our_best), (other, other_best) in itertools.permutations(successes(findings), 2)
        if ours.settings.schedule == "restarts" != other.settings.schedule and _kin(ours) == _kin(other)
        for index, row in enumerate(our_best.stable[0].history)
        if row.cycle_ended
    ]


def _race(ours: Finding, our_best: Cell, index: int, other: Finding, other_best: Cell) -> Race:
    """The baseline's error is known only at its evaluations, so the time at which it draws level is a range."""
    epoch, errors = our_best.curve("epoch").tolist()[index], our_best.seeds("test_error")[:, index].tolist()
    epochs, images = other_best.curve("epoch").tolist(), len(ours.data.test.labels)
    gaps = [intervals.difference(column, errors, images) for column in other_best.seeds("test_error").T.tolist()]
    level = next((place for place, gap in enumerate(gaps) if gap.value <= 1e-12), len(gaps))
    at_least = max((epochs[place] / epoch for place in range(level) if gaps[place].verdict == "held"), default=0.0)
    better = (when / epoch for when, gap in zip(epochs, gaps, strict=True) if gap.verdict == "contradicted")
    at_most, reached = next(better, None), None
    if 0 < level < len(gaps) and epochs[level] <= FINE * epochs[level - 1]:
        behind, ahead = gaps[level - 1].value, gaps[level].value
        reached = epochs[level - 1] + (epochs[level] - epochs[level - 1]) * behind / (behind - ahead)
    verdict = "held" if at_least >= 1 else "contradicted" if at_most and at_most <= 1 else "undecided"
    titles, error = (ours.panel.title, other.panel.title), sum(errors) / len(errors)
    return Race(*titles, error, epoch, reached, reached and reached / epoch, at_least, at_most, verdict)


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
        run.betas,
        run.momentum,
        run.max_grad_norm,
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
        return ranked(self.cells, self.finding.measure)[0]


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


class Comparison(NamedTuple):
    first: Finding
    second: Finding
    gap: Interval  # The second's test error less the first's.


class Contest(NamedTuple):
    """The panels on one data set, best first by validation."""

    entries: list[tuple[Finding, Cell]]

    def comparisons(self) -> list[Comparison]:
        return [
            Comparison(first, second, _gap(first, ours, theirs))
            for (first, ours), (second, theirs) in itertools.combinations(self.entries, 2)
        ]

    def code(self) -> str:
        finding, best = self.entries[0]
        return "optimizer = " + line_of_code(best.settings, finding.data.epoch_steps(best.settings))


def _gap(finding: Finding, ours: Cell, theirs: Cell) -> Interval:
    return intervals.difference(theirs.values("test_error"), ours.values("test_error"), len(finding.data.test.labels))


def contests(findings: list[Finding]) -> list[Contest]:
    groups: dict[tuple[object, ...], list[tuple[Finding, Cell]]] = {}
    for finding, best in successes(findings):
        groups.setdefault(held_out(finding.settings), []).append((finding, best))
    return [Contest(sorted(group, key=lambda pair: standing(pair[1], pair[0].measure))) for group in groups.values()]


def successes(findings: list[Finding]) -> list[tuple[Finding, Cell]]:
    return [(finding, finding.best) for finding in findings if finding.best]
