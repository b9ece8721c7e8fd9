"""Training under CUDA graphs, and several runs to a GPU."""

import csv
from pathlib import Path

import pytest
import torch

from dwindle.study.data.selection import Selection, load
from dwindle.study.settings import OPTIMIZERS, settle
from dwindle.study.training.batches import Batches
from dwindle.study.training.loop import Run
from dwindle.study.training.tasks import advance

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
SMALL = {"train_size": 250, "batch_size": 32, "width": 4, "epochs": 2, "augment": "crop-flip", "precision": "float32"}


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def launched_one_by_one(settings, data):
    run = Run(settings, Batches(data, torch.device("cuda", 0)))
    run.replayer = None
    list(run.steps())
    return run


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_replayed_steps_equal_launched_ones(name):
    settings = settle(SMALL | {"optimizer": name, "decay": 0.01})
    data = load(Selection.of(settings))
    run = Run(settings, Batches(data, torch.device("cuda", 0)))
    list(run.steps())
    assert len(run.replayer.graphs) == 2  # Batches of 31 and of 32.
    torch.testing.assert_close(run.weights(), launched_one_by_one(settings, data).weights(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("save_every", [None, 0.0])
def test_runs_that_share_the_gpu_equal_runs_alone(save_every):
    runs = [settle(SMALL | {"optimizer": "SGDWR", "seed": seed, "lr": 0.02 * (1 + seed)}) for seed in range(4)]
    data, checkpoints = load(Selection.of(runs[0])), [None] * len(runs)
    while True:
        progress = advance(data, list(zip(runs, checkpoints, strict=True)), save_every)
        if not any(checkpoints := [each.checkpoint for each in progress]):
            break
    for settings, each in zip(runs, progress, strict=True):
        expected = [row.test_loss for row in launched_one_by_one(settings, data).history]
        assert [row.test_loss for row in each.record.history] == pytest.approx(expected, rel=1e-3)


def test_both_commands_learn_on_the_gpu(ask, study_file):
    assert ask("train", "--epochs=4", "--lr=0.01", "--batch-size=48")["test_error"] < 0.1
    study = study_file("epochs = 30\nlr = [0.01, 0.02, 0.04]\neval_every = 30\n[optimizers.AdamW]")
    assert ask("study", study, "--dry-run")["seconds"] > 0
    assert ask("study", study)["trained"] == 3
    rows = csv.DictReader(Path("runs/tiny/results.csv").read_text().splitlines())
    assert min(float(row["train_loss"]) for row in rows) < 0.7


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_without_triton_steps_are_launched_one_by_one(ask, monkeypatch, name):
    monkeypatch.setenv("DWINDLE_KERNEL", "tensor")
    assert ask("train", f"--optimizer={name}", "--epochs=4", "--lr=0.01", "--batch-size=48")["test_error"] < 0.2
