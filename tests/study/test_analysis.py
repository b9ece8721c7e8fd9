"""The report's numbers, on records whose answers are worked out by hand."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dwindle.study import intervals
from dwindle.study.data.selection import Data
from dwindle.study.data.source import Split
from dwindle.study.report import analysis, figures
from dwindle.study.report import study as report
from dwindle.study.search.findings import Cell, Finding, measure_for, ranked
from dwindle.study.search.study_file import Panel, Study
from dwindle.study.settings import settle
from dwindle.study.training.records import Evaluation, Record


def data(images):
    """Ten steps an epoch, and guessing is wrong 90% of the time."""
    train, held = (Split(np.zeros(count), np.arange(count) % 10) for count in (1280, images))
    return Data("made up", (), train, held, held, (), (), 1, "")


def cell(validation, curves=([0.5],), ends=(), loss=1.0, diverged=False, every=1, **given):
    """A curve of test errors for each seed. `validation` is one error, or one for each seed."""
    settings = settle(given)
    histories = [
        [
            Evaluation(10 * epoch, epoch, 0, epoch in ends, diverged, 1.0, float(held), loss, error, 1.0)
            for epoch, error in enumerate(curve, 1)
            if epoch % every == 0 or epoch in (*ends, len(curve))
        ]
        for curve, held in zip(curves, np.broadcast_to(validation, len(curves)), strict=True)
    ]
    return Cell(settings, [Record(settings, "", "", 1, 10, "", history) for history in histories])


def finding(*cells, images=10_000, label=None):
    panel = Panel(label or cells[0].settings.optimizer, "", tuple(cell.settings for cell in cells))
    measure = measure_for(cells, images)
    return Finding(1, panel, data(images), measure, list(cells), ranked(cells, measure)[0])


@pytest.fixture
def text_of(monkeypatch, tmp_path):
    monkeypatch.setattr(report, "drawings", lambda findings: [])
    return lambda *findings: report.write_report(Study("", "", "", [], [], []), list(findings), tmp_path)[1]


def test_the_choice_looks_at_validation_alone():
    chosen = cell(0.1, [[0.2], [0.3], [0.4]], loss=0.5, lr=3)
    cells = cell(0.2, [[0.0]], lr=1), cell(0.1, [[0.0]], lr=2), chosen, cell(0.0, diverged=True, lr=4)
    best = finding(*cells).best
    assert best is chosen
    assert (best.mean("test_error"), best.spread()) == pytest.approx((0.3, 0.1))
    assert finding(*cells).edges() == []
    (contest,) = analysis.contests([finding(cell(0.11, [[0.0]], optimizer="SGD")), finding(*cells)])
    assert contest.code() == "optimizer = dwindle.AdamW(model.parameters(), lr=3.0, schedule=dwindle.cosine(steps=280))"


@pytest.mark.parametrize(("images", "rate"), [(10_000, 1), (1000, 2)])
def test_few_errors_leave_the_choice_to_the_loss_and_the_star_is_on_the_darkest_tile(images, rate):
    found = finding(cell(0.01, [[0.9]], loss=0.5, lr=1), cell(0.02, [[0.9]], loss=0.4, lr=2), images=images)
    darkest = min(figures.tiles(found), key=lambda tile: tile.value)
    assert (found.best.settings.lr, darkest.lr, darkest.mark) == (rate, rate, "best")


def test_the_verdict_names_ties_clear_gaps_and_what_to_run_next(text_of):
    noise, seeds = np.array([-0.01, 0, 0.01]), [[0.19], [0.2], [0.21]]
    adam = finding(*(cell(error + noise, seeds, lr=lr) for lr, error in [(0.01, 0.3), (0.03, 0.21), (0.09, 0.2)]))
    near = finding(cell(0.21 + noise, [[0.2], [0.21], [0.22]], optimizer="SGDW"))
    far = finding(cell(0.3 + noise, [[0.29], [0.3], [0.31]], optimizer="SGD"))
    text = text_of(far, near, adam)
    assert text.split("\n\n")[1].splitlines() == [
        "Choice:  AdamW with lr=0.09, by validation error.",
        "Ties:    1 other setting is not clearly worse: lr = 0.03.",
        "Arms:    no clear difference in test error from SGDW (+1.00 ± 2.28 points).",  # 2.776 · √(2/3), and 0.2.
        "Arms:    its test error is clearly lower than that of SGD (+10.00 ± 2.35 points).",
        "Next:    for AdamW, the best lr is the highest that was tried, at the grid's edge: "
        "widen the grid to 0.27 and 0.81.",
    ]
    assert "widen the grid" in text.splitlines()[-2]


@pytest.mark.parametrize("seeds", [1, 2])
def test_two_arms_that_are_the_same_run_do_not_differ(text_of, seeds):
    text = text_of(*(finding(cell(0.1, [[0.2]] * seeds, **{unit: 0}), label=unit) for unit in ("decay", "l2")))
    assert "no clear difference" in text
    assert "± 0.00" not in text


def test_eighteen_images_decide_nothing(text_of):
    first = finding(cell(1 / 18, [[1 / 18]] * 5, loss=0.1, lr=1), cell(3 / 18, [[0.5]] * 5, lr=2), images=18)
    text = text_of(first, finding(cell(2 / 18, [[3 / 18]] * 5, optimizer="SGD"), images=18))
    assert "with 18 validation images, its true error may be anywhere from 1% to 23%" in text
    assert "not clearly worse: lr = 2" in text
    assert "no clear difference" in text


ERRORS = st.lists(st.integers(0, 1000).map(lambda count: count / 1000), min_size=2, max_size=6, unique=True)


@given(ERRORS, ERRORS)
def test_intervals_are_scipys(first, second):
    welch = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    gap = intervals.difference(first, second, images=10**18)
    assert (gap.value - gap.margin, gap.value + gap.margin) == pytest.approx(tuple(welch), abs=1e-6)
    first, second = zip(*zip(first, second, strict=False), strict=True)
    student = stats.ttest_ind(first, second).confidence_interval()
    assert intervals.pooled([first, second]).gap(0, len(first)).margin == pytest.approx(
        (student.high - student.low) / 2
    )


def test_arms_that_are_equal_seldom_seem_to_differ():
    errors = np.random.default_rng(0).binomial(360, 0.02, size=(1000, 2, 3)) / 360
    verdicts = [intervals.difference(*pair, images=360).verdict for pair in errors.tolist()]
    assert verdicts.count("undecided") >= 950


@pytest.mark.parametrize(
    ("rates", "error", "factor", "slope"),
    [
        ((1, 2, 4), lambda lr, l2: abs(lr * l2 - 4), 4, -1),
        ((1, 2, 4), lambda lr, l2: abs(l2 - 2), 1, 0),
        ((1, 2, 4), lambda lr, l2: l2, None, None),
        ((1, 2), lambda lr, l2: abs(lr * l2 - 4), None, None),
    ],
)
def test_how_far_the_best_decay_moves(rates, error, factor, slope):
    cells = [cell(0.1 + error(lr, l2) / 100, lr=lr, l2=l2) for lr in rates for l2 in (0, 1, 2, 4)]
    guessing = [cell(0.9 - l2 / 100, lr=8, l2=l2) for l2 in (0, 1, 2, 4)]
    drift = analysis.drift(finding(*cells, *guessing))
    assert (drift.factor, drift.slope and drift.slope.value) == pytest.approx((factor, slope))
    assert not drift.slope or drift.slope.margin == pytest.approx(12.706 / math.sqrt(24), rel=1e-4)  # The grid's step.


def race_at(speed, every):
    """Restarts learn `speed` times as fast as the baseline."""

    def curves(pace):
        return [[shift + 0.9 / (1 + pace * epoch / 20) for epoch in range(1, 101)] for shift in (0, 1e-3, 2e-3)]

    restarts = finding(cell(0.1, curves(speed), ends=(1, 3, 7, 15), every=every, optimizer="AdamWR"))
    others = finding(cell(0.1, optimizer="SGDW")), finding(cell(0.1, l2=0.1))
    races = analysis.races([finding(cell(0.1, curves(1), every=every)), restarts, *others])
    assert [race.epoch for race in races] == [1, 3, 7, 15]
    return races


@given(st.floats(0.3, 5), st.integers(1, 50))
def test_how_much_sooner_restarts_are_does_not_depend_on_the_evaluations(speed, every):
    for race in race_at(speed, every):
        assert race.sooner in (None, pytest.approx(speed, rel=0.02))
        assert race.at_least <= speed <= (race.at_most or math.inf)
        assert race.verdict in ("undecided", "held" if speed > 1 else "contradicted")


def test_frequent_evaluations_show_a_real_gain():
    race = race_at(3, every=1)[-1]
    assert (race.sooner, race.verdict) == (pytest.approx(3), "held")


def test_budgets_give_the_best_decay_in_both_units():
    findings = [
        finding(*(cell(0.1 + abs(value - 0.1), epochs=epochs, normalized_decay=value) for value in (0.05, 0.1, 0.2)))
        for epochs in (10, 40)
    ]
    ((short, long),) = analysis.budgets(findings)
    assert [*short.decays(short.best), *long.decays(long.best)] == pytest.approx([0.01, 0.1, 0.005, 0.1])
    assert not analysis.budgets(findings[:1])
