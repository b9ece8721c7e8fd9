"""The report's numbers, on records whose answers are worked out by hand."""

import numpy as np
import pytest

from dwindle.study.data.selection import Data
from dwindle.study.data.source import Split
from dwindle.study.report import analysis
from dwindle.study.runs.records import Evaluation, Record
from dwindle.study.search.findings import Cell, Finding, best_cell
from dwindle.study.search.study_file import Panel
from dwindle.study.settings import settle

SPLIT = Split(np.zeros(1280), np.arange(1280) % 10)  # Ten steps an epoch, and guessing is wrong 90% of the time.
DATA = Data("made up", (), SPLIT, SPLIT, SPLIT, (), (), 1, "")


def cell(validation, curves=([0.5],), ends=(), loss=1.0, diverged=False, **given):
    settings = settle(given)
    histories = [
        [
            Evaluation(10 * epoch, epoch, 0, epoch in ends, diverged, 1.0, validation, loss, error, 1.0)
            for epoch, error in enumerate(curve, 1)
        ]
        for curve in curves
    ]
    return Cell(settings, [Record(settings, "", "", 1, 10, "", history) for history in histories])


def finding(*cells):
    panel = Panel(cells[0].settings.optimizer, "", tuple(cell.settings for cell in cells))
    return Finding(panel, DATA, list(cells), best_cell(cells))


def test_the_choice_looks_at_validation_alone():
    chosen = cell(0.1, [[0.2], [0.3], [0.4]], loss=0.5, lr=3)
    cells = cell(0.2, [[0.0]], lr=1), cell(0.1, [[0.0]], lr=2), chosen, cell(0.0, diverged=True, lr=4)
    best = finding(*cells).best
    assert best is chosen
    assert (best.mean("test_error"), best.spread()) == pytest.approx((0.3, 0.1))
    assert finding(*cells).edges() == []
    assert finding(*cells[:3]).edges() == ["lr"]
    (advice,) = analysis.advice([finding(cell(0.11, [[0.0]], optimizer="SGD")), finding(*cells)])
    assert advice.code == "optimizer = dwindle.AdamW(model.parameters(), lr=3.0, schedule=dwindle.cosine(steps=280))"


@pytest.mark.parametrize(
    ("error", "factor", "slope"),
    [(lambda lr, l2: abs(lr * l2 - 4), 4, -1), (lambda lr, l2: abs(l2 - 2), 1, 0), (lambda lr, l2: l2, None, None)],
)
def test_how_far_the_best_decay_moves(error, factor, slope):
    cells = [cell(error(lr, l2) / 100, lr=lr, l2=l2) for lr in (1, 2, 4) for l2 in (0, 1, 2, 4)]
    guessing = [cell(0.9 - l2 / 100, lr=8, l2=l2) for l2 in (0, 1, 2, 4)]
    drift = analysis.drift(finding(*cells, *guessing))
    assert (drift.factor, drift.slope) == pytest.approx((factor, slope))


def test_how_much_sooner_restarts_are_than_their_own_optimizer():
    restarts = finding(cell(0, [[0.4, 0.9, 0.3, 0.9, 0.9, 0.9, 0.1]], ends=(1, 3, 7), optimizer="AdamWR"))
    cosine = finding(cell(0, [[0.9, 0.8, 0.7, 0.5, 0.4, 0.3, 0.2]]))
    others = finding(cell(0, optimizer="SGDW")), finding(cell(0, l2=0.1))
    races = analysis.races([cosine, restarts, *others])
    assert [(race.error, race.sooner) for race in races] == [(0.4, 5), (0.3, 2), (0.1, None)]


def test_budgets_give_the_best_decay_in_both_units():
    findings = [
        finding(*(cell(abs(value - 0.1), epochs=epochs, normalized_decay=value) for value in (0.05, 0.1, 0.2)))
        for epochs in (10, 40)
    ]
    ((short, long),) = analysis.budgets(findings)
    assert [*short.decays(short.best), *long.decays(long.best)] == pytest.approx([0.01, 0.1, 0.005, 0.1])
    assert not analysis.budgets(findings[:1])
