"""What earlier releases stored opens whole. The samples come from stored/write.py."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from study.stored.write import RUNS

from dwindle.study.report import study as report
from dwindle.study.training.loop import Run

STUDY = "study", "study.toml", "--workers=1", "--out=study"


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """Copies the samples here. Gives the steps that are then trained."""
    shutil.copytree(Path(__file__).with_name("stored"), ".", dirs_exist_ok=True)
    taken, train_on = [], Run.train_on
    monkeypatch.setattr(Run, "train_on", lambda run, plan: (taken.append(run.step), train_on(run, plan)))
    monkeypatch.setattr(report, "drawings", lambda findings: [])
    return taken


def losses(path):
    return [row["test_loss"] for row in json.loads(Path(path).read_text())["history"]]


def results():
    return [
        row for row in csv.DictReader(Path("study/results.csv").read_text().splitlines()) if row["result"] == "True"
    ]


@pytest.mark.parametrize("name", RUNS)
def test_an_unfinished_run_ends_as_it_would_have(ask, steps, name):
    ask("train", *RUNS[name].split(), f"--out={name}")
    assert steps == list(range(5, 14))
    assert losses(f"{name}/result.json") == pytest.approx(losses(f"{name}-whole.json"), rel=1e-5)


def test_restarts_keep_the_papers_decay_at_any_rate(ask):
    words = "train", *RUNS["run-default-decay"].split()
    assert ask(*words)["test_loss"] == ask(*words, "--normalized-decay=0.025")["test_loss"]


def test_a_study_trains_only_the_rest_of_its_unfinished_run(ask, steps):
    before = results()
    assert ask(*STUDY)["trained"] == 1
    assert steps == list(range(2, 6))
    assert {row["test_loss"] for row in before} < {row["test_loss"] for row in results()}
