import csv
import functools
import html
import json
import math
import re
import runpy
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dwindle
from dwindle.study.report import tuning as report
from dwindle.study.tuning.fingerprint import changed, describe
from dwindle.study.tuning.search import search

BOWL = """
import math

def bowl(lr, weight_decay, seed):
    return math.log(lr / 0.008) ** 2 + math.log((lr * weight_decay + 1e-6) / 0.0032) ** 2 / 9 + seed / 100
"""
exec(BOWL, scope := {"__name__": "a notebook"})
bowl = scope["bowl"]
DRAWINGS = report._drawings


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    monkeypatch.setattr(report, "_drawings", lambda *args: [])
    monkeypatch.setattr(sys, "path", [*sys.path])


def logged(function):
    def train(lr, weight_decay, seed):
        calls.append((lr, weight_decay, seed))
        return function(lr, weight_decay, seed)

    calls = []
    return train, calls


def searched(function, lr, weight_decay, runs):
    train, calls = logged(function)
    losses = search(lr, weight_decay, runs, lambda trials: [train(*trial) for trial in trials])
    assert len(set(calls)) == len(calls) == runs
    assert any(decay == 0 for _, decay, _ in calls) or runs < 12
    return losses.ranked()[0]


OFF = st.floats(-1, 1).map(lambda power: 30**power)


@given(OFF, OFF, st.booleans())
def test_from_a_guess_thirty_times_off_it_ends_near_the_best(rate_off, decay_off, has_cliff):
    def train(lr, weight_decay, seed):
        return math.inf if has_cliff and lr > 0.03 else bowl(lr, weight_decay, seed)

    best = searched(train, 0.008 * rate_off, 0.4 * decay_off, 16)
    assert 1 / 2 < best.lr / 0.008 < 2
    assert 1 / 4 < best.lr * best.amount / 0.0032 < 4
    assert len(best.scores) > 1


@given(OFF, OFF)
def test_where_any_decay_hurts_it_ends_with_none(rate_off, decay_off):
    best = searched(lambda lr, decay, _: math.log(lr) ** 2 + math.sqrt(lr * decay), rate_off, 0.001 * decay_off, 16)
    assert 1 / 2 < best.lr < 2
    assert best.amount == 0


@given(st.randoms(use_true_random=True), st.integers(6, 60), st.sampled_from([0, 0.1]))
def test_any_losses_spend_the_runs_exactly_and_none_twice(random, runs, weight_decay):
    def train(lr, decay, seed):
        return random.choice([0, 0, 1, random.random(), math.inf]) if (lr, seed) != (1, 0) and not seed else 0.5

    train, calls = logged(train)
    search(1, weight_decay, runs, lambda trials: [train(*trial) for trial in trials])
    assert len(set(calls)) == len(calls) == runs


def test_the_report_opens_with_the_verdict_and_ends_with_the_code(monkeypatch, capsys):
    monkeypatch.setattr(report, "_drawings", DRAWINGS)
    best = dwindle.tune(bowl, lr=1e-3, weight_decay=0.1, runs=16, out="mine", steps=100)
    assert (best.lr, best.weight_decay, best.loss) == (0.008, 0.4, pytest.approx(0.01, abs=1e-6))
    page = html.unescape(re.sub("<[^>]*>", "", Path("mine/report.html").read_text().partition("</h1>")[2])).strip()
    printed = capsys.readouterr().out
    for text in page, printed.partition("\n\n")[2].strip():
        assert re.match(r"Choice:? *lr=0.008, weight_decay=0.4,", text)
        assert "weight_decay=0.4, decay=0.0032, normalized_decay=0.032, timescale=312.5" in text
        assert text.endswith("bowl(lr=0.008, weight_decay=0.4, seed=0)")
    assert "16/16" in printed
    rows = list(csv.DictReader(Path("mine/results.csv").read_text().splitlines()))
    assert len(rows) == 16
    assert np.mean([float(row["loss"]) for row in rows if row["chosen"] == "True"]) == pytest.approx(best.loss)


def test_lists_give_a_plain_grid_whose_edge_is_named():
    train, calls = logged(bowl)
    best = dwindle.tune(train, lr=np.array([1e-3, 2e-3]), weight_decay=(0, "1.6", 100))
    assert sorted(calls) == [(lr, decay, 0) for lr in (1e-3, 2e-3) for decay in (0, 1.6, 100)]
    assert (best.lr, best.weight_decay, best.summary["ties"], best.summary["edges"]) == (2e-3, 1.6, None, ["lr"])
    assert "widen the grid to 0.004 and 0.008" in best.summary["verdict"][-1]


def test_a_setting_that_diverges_on_any_seed_is_not_chosen(monkeypatch):
    monkeypatch.setattr(report, "_drawings", DRAWINGS)
    losses = {1: [3, 3], 2: [1, math.nan], 3: [-math.inf], 4: [math.inf], 5: [math.nan]}
    train, calls = logged(lambda lr, decay, seed: torch.tensor(losses[lr][seed]))
    for _ in range(2):
        assert dwindle.tune(train, lr=list(losses), weight_decay=0, runs=7).lr == 1
    assert len(calls) == 7
    with pytest.raises(ValueError, match="every setting gave NaN"):
        dwindle.tune(lambda **_: math.nan, out="broken")


def test_a_decay_that_never_came_to_hurt_is_named():
    def train(lr, weight_decay, seed):
        return math.log(lr / 1e-6) ** 2 + (lr * weight_decay) ** 2 + seed / 100

    assert "strongest decay ties with the choice" in dwindle.tune(train, lr=1e-6, runs=8).summary["verdict"][-1]


def test_a_function_that_ignores_its_decay_and_seed_is_asked_about_it():
    verdict = "\n".join(dwindle.tune(lambda lr, **_: abs(math.log(lr))).summary["verdict"])
    assert "Does the function use its seed?" in verdict
    assert "Does the function pass it to its optimizer?" in verdict


@pytest.mark.parametrize(
    "fault", [ZeroDivisionError("mine"), SystemExit(0), None, "0.5", True, torch.ones(2), {"loss": 1}]
)
def test_a_fault_stops_with_its_settings_and_loses_nothing(fault):
    def train(lr, weight_decay, seed):
        calls.append((lr, weight_decay, seed))
        if len(calls) == 5 and isinstance(fault, BaseException):
            raise fault
        return fault if len(calls) == 5 else bowl(lr, weight_decay, seed)

    calls, raises = [], isinstance(fault, BaseException)
    with pytest.raises(type(fault) if raises else TypeError) as caught:
        dwindle.tune(train)
    text = "".join(traceback.format_exception(caught.value))
    assert ("raise fault" if raises else "it must return one number") in text
    assert "train(lr={}, weight_decay={}, seed={})".format(*calls[-1]) in text
    assert dwindle.tune(train) == dwindle.tune(bowl)
    assert len(calls) == 17


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lr": 0}, "lr must be above 0"),
        ({"lr": None}, "lr must be a number"),
        ({"weight_decay": [0.1, math.nan]}, "weight_decay must be finite"),
        ({"lr": []}, "empty list"),
        ({"runs": 3}, "needs 6 runs"),
        ({"runs": 16.5}, "whole number"),
        ({"lr": [1, 2, 3], "runs": 2}, "3 settings"),
        ({"workers": 0}, "workers must be"),
        ({"train": lambda lr, weight_decay: 0}, "must take lr, weight_decay and seed"),
        ({"train": 0.3}, "without calling it"),
        ({"train": functools.partial(lambda lock, **_: 0, threading.Lock()), "workers": 2}, "cannot be sent"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dwindle.tune(**{"train": bowl} | given)
    assert not Path("runs").exists()


PROGRAM = """
import argparse, dataclasses, functools, torch
import helper
EPOCHS, CONFIG, ARGS = 3, {"width": [4, 8]}, argparse.Namespace(batch=32)

@dataclasses.dataclass
class Options:
    dropout: float = 0.1

class Net(torch.nn.Module):
    def forward(self, x):
        return x + 10

@functools.cache
def load():
    return 20

def timed(function):
    return lambda **settings: function(**settings)

OPTIONS = Options(dropout=0.2)

@timed
@torch.no_grad()
def train(lr, weight_decay, seed, scale=30):
    import late
    # A comment.
    return [Net()(load()) + helper.part() for _ in range(EPOCHS)], CONFIG, ARGS, OPTIONS, 40

UNUSED = 50
"""


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("40", "41", "the function"),
        ("=30", "=31", "the function"),
        ("= 3,", "= 4,", "EPOCHS"),
        ("[4, 8]", "[4, 9]", "CONFIG"),
        ("=32", "=64", "ARGS.batch"),
        ("=0.2", "=0.3", "OPTIONS.dropout"),
        ("+ 10", "- 10", "Net.forward"),
        ("return 20", "return 21", "load"),
        ("return 60", "return 61", "helper.part"),
        ("70", "71", "the module late"),
        ("# A comment.", "\n\n", None),
        ("= 50", "= 51", None),
    ],
)
def test_what_counts_as_a_change(old, new, name, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def described(old, new):
        for file, text in {"mine": PROGRAM, "helper": "def part():\n    return 60", "late": "X = 70"}.items():
            Path(f"{file}.py").write_text(text.replace(old, new))
        try:
            return describe(runpy.run_path("mine.py")["train"])
        finally:
            del sys.modules["helper"]

    names = changed(described("", ""), described(old, new))
    assert any(name in each for each in names) if name else not names


def test_a_changed_function_starts_afresh_aloud_unless_told_to_reuse(capsys):
    def train(lr, weight_decay, seed):
        state.calls += 1
        return lr + state.offset

    state = SimpleNamespace(calls=0, offset=0)
    tune = functools.partial(dwindle.tune, train, lr=[1, 2])
    assert (tune().loss, tune().loss, state.calls) == (1, 1, 2)
    assert "Changed" not in capsys.readouterr().out
    state.offset = 10
    assert (tune(reuse=True).loss, state.calls) == (1, 2)
    assert (tune().loss, state.calls) == (11, 4)
    assert ".offset. They are kept, and not reused" in capsys.readouterr().out
    state.offset = 0
    assert (tune().loss, state.calls) == (1, 4)


def test_after_a_kill_the_same_command_repeats_no_finished_run(ask):
    Path("mine.py").write_text(
        f"""{BOWL}
import os, pathlib, sys

def train(lr, weight_decay, seed):
    with open("calls", "a") as log:
        print(lr, weight_decay, seed, file=log)
    if len(pathlib.Path("calls").read_text().splitlines()) == 7:
        print("torch" in sys.modules, flush=True)
        os.kill(os.getpid(), 9)
    return bowl(lr, weight_decay, seed)

if __name__ == "__main__":
    raise SystemExit("this block is not run")
"""
    )
    killed = subprocess.run([sys.executable, "-m", "dwindle", "tune", "mine.py:train"], capture_output=True, text=True)
    assert (killed.returncode, killed.stderr.split()[-1]) == (-9, "False")
    answer = ask("tune", "mine.py:train")
    assert (answer["lr"], answer["weight_decay"], answer["trained"]) == (0.008, 0.4, 10)
    assert len(Path("calls").read_text().splitlines()) == 17


@pytest.mark.parametrize(
    ("text", "target", "messages"),
    [
        (
            "def train(lr, **_):\n    return int('x')",
            "mine.py",
            ['mine.py", line 2', "in train(lr=0.001, weight_decay"],
        ),
        ("import absent", "mine.py:train", ['mine.py", line 1', "while it loaded"]),
        ("def train(): ...", "mine.py:trian", ["did you mean train?"]),
        ("", "other.py:train", ["there is no file other.py"]),
        ("", "mine", ["as in model.py:train"]),
    ],
)
def test_the_command_shows_the_users_own_errors(refusal, text, target, messages):
    Path("mine.py").write_text(text)
    printed = refusal("tune", target)
    assert [message for message in messages if message not in printed] == []


def test_workers_give_the_same_search_and_keep_what_ran_beside_a_fault():
    class Odd(Exception):
        def __init__(self, first, second):  # Such an error does not unpickle.
            super().__init__(first + second)

    def train(lr, weight_decay, seed):
        if (weight_decay, seed) == (0.4, 1) and Path("fault").exists():
            raise Odd("mi", "ne")
        return bowl(lr, weight_decay, seed)

    Path("fault").touch()
    with pytest.raises(RuntimeError, match=r"(?s)in train.*Odd: mine.*weight_decay=0.4, seed=1"):
        dwindle.tune(train, workers=2)
    Path("fault").unlink()
    best = dwindle.tune(train)
    assert best == dwindle.tune(bowl)
    assert best.summary["trained"] <= 2


def test_a_studys_folder_is_not_taken_for_a_search(refusal):
    Path("out/runs/0").mkdir(parents=True)
    Path("out/runs/0/result.json").write_text(json.dumps({"version": 1, "history": []}))
    Path("mine.py").write_text(BOWL)
    assert "is not a run of dwindle.tune" in refusal("tune", "mine.py:bowl", "--out=out")


def test_the_plain_example_finds_a_lower_loss(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/tune_plain_loop.py"), run_name="__main__")
    guess, found = map(float, re.search(r"loss (\S+) -> (\S+)", capsys.readouterr().out).groups())
    assert found < 0.85 * guess


def test_an_interpreter_started_by_a_relative_path_takes_torch_for_a_library():
    code = "import torch; from dwindle.study.tuning import fingerprint; "
    code += "print(len(fingerprint.describe(lambda: torch.nn.Linear)))"
    python = Path(sys.executable)
    command = [f"../{python.parent.name}/{python.name}", "-W", "ignore", "-c", code]
    assert int(subprocess.run(command, cwd=python.parent, check=True, capture_output=True, timeout=100).stdout) == 2
