import json
import math
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch.nn import functional as F

import dwindle
from dwindle.cli import main
from dwindle.study.data.selection import Selection, load
from dwindle.study.network import ShakeShake
from dwindle.study.settings import DECAYS, OPTIMIZERS, SCHEDULES, settle
from dwindle.study.training.batches import Batches
from dwindle.study.training.loop import Run, make_network
from dwindle.study.training.memory import least_bytes
from dwindle.study.training.recipe import recipe
from dwindle.study.training.records import RunFolder


@pytest.fixture
def tiny(pictures):
    """Four steps an epoch."""
    return ["train", f"--data={pictures}", "--image-size=8", "--width=2", "--batch-size=12", "--precision=float32"]


def stop(words, step, number=signal.SIGINT):
    """Runs the command, with a real signal in the middle of the step."""
    train_on = Run.train_on

    def signalled(run, plan):
        if run.step + 1 == step:
            signal.raise_signal(number)
        train_on(run, plan)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Run, "train_on", signalled)
        assert main(words) == 130


def assert_same_weights(first, second):
    torch.testing.assert_close(torch.load(f"{first}/weights.pt"), torch.load(f"{second}/weights.pt"), rtol=0, atol=0)


def test_it_learns_the_digits_and_saves_the_weights_that_it_measured(ask):
    answer = ask("train", "--epochs=2", "--width=8", "--lr=0.01", "--batch-size=48", "--precision=float32")
    assert answer["test_error"] < 0.15
    inputs = json.loads(Path(answer["out"], "inputs.json").read_text())
    model, test = ShakeShake(8, 8, len(inputs["classes"])).eval(), load(Selection.of(settle({}))).test
    model.load_state_dict(torch.load(answer["weights"]))
    images = torch.tensor((test.images - inputs["mean"]) / inputs["std"]).float().permute(0, 3, 1, 2)
    assert (model(images).argmax(1).numpy() != test.labels).mean() == answer["test_error"]


@pytest.mark.parametrize("more", [{}, {"warmup": 0.4, "betas": [0.5, 0.9], "max_grad_norm": 0.1}])
def test_training_equals_a_plain_loop_with_torchs_optimizer(pictures, more):
    given = {"data": str(pictures), "image_size": 8, "network": "convnet", "width": 2, "batch_size": 10} | more
    settings = settle(given | {"epochs": 2, "lr": 0.01, "decay": 0.02, "precision": "float32"})
    batches = Batches(load(Selection.of(settings)), torch.device("cpu"))
    run, model = Run(settings, batches), Run(settings, batches).model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=2, betas=more.get("betas", (0.9, 0.999)))
    warm = 2 if more else 0
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: step / warm if step < warm else (1 + math.cos(math.pi * (step - warm) / (10 - warm))) / 2,
    )
    for epoch in range(2):
        total = 0
        for plan in batches.epoch(settings, epoch):
            images, labels = batches.training(plan, augment=True)
            loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), more.get("max_grad_norm", math.inf))
            optimizer.step()
            scheduler.step()
            total += loss.item() * len(labels)
    list(run.steps())
    torch.testing.assert_close(run.weights(), dict(model.state_dict()), atol=1e-4, rtol=1e-4)
    assert run.history[-1].train_loss == pytest.approx(total / 48, rel=1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_takes_every_decay_under_every_schedule(name):
    """The line that is printed is run on an idle weight, which must shrink as its unit says."""
    restarts = name.endswith("WR")
    for schedule in ["restarts"] if restarts else SCHEDULES:
        steps = 10 if schedule == "restarts" else 70
        shrinks = {"decay": 0.02, "normalized_decay": 0.02 / math.sqrt(steps), "timescale": 1 / 8}
        for unit in DECAYS:
            settings = settle(
                {"optimizer": name, "schedule": schedule, "epochs": 7, unit: 8 if unit == "timescale" else 0.02}
            )
            weight = torch.ones(1, 1, requires_grad=True)
            weight.grad = torch.zeros(1, 1)
            optimizer = eval(recipe(settings, 10).code("[weight]"), {"dwindle": dwindle, "weight": weight})
            assert type(optimizer) is type(recipe(settings, 10).make([weight])) is getattr(dwindle, name)
            optimizer.step()
            assert weight.item() == pytest.approx(1 - shrinks[unit]) if unit in shrinks else weight.item() < 1


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", ["SGD", "SGDW", "RMSprop"])
def test_warm_up_and_momentum_reach_the_optimizer(name, schedule):
    settings = settle({"optimizer": name, "schedule": schedule, "warmup": 1, "momentum": 0.5, "normalized_decay": 0.1})
    optimizer = eval(recipe(settings, 10).code("[weight]"), {"dwindle": dwindle, "weight": torch.ones(1)})
    assert [optimizer.schedule(step) for step in (0, 5, 10)] == [0, 0.5, 1]
    assert optimizer.param_groups[0]["momentum"] == 0.5


def test_muon_trains_with_falling_peaks(ask, tiny):
    settings = settle({"optimizer": "Muon", "schedule": "restarts", "first_cycle": 1, "peak_mult": 0.5})
    assert recipe(settings, 10).make([torch.ones(1, 1)]).schedule(10) == 0.5
    ask(*tiny, "--optimizer=muon", "--lr=0.02", "--schedule=wsd", "--epochs=3", "--out=out")
    first, *_, last = RunFolder(Path("out")).record().history
    assert last.train_loss < first.train_loss


def test_evaluations_within_an_epoch(ask, tiny):
    ask(*tiny, "--epochs=1", "--eval-every=0.5", "--out=out")
    assert [row.epoch for row in RunFolder(Path("out")).record().history] == [0.5, 1]


@pytest.mark.parametrize("given", [{"network": "convnet"}, {"depth": 8}, {"depth": 26, "width": 32}, {"depth": 50}])
def test_the_memory_that_is_asked_for_is_less_than_a_step_holds(given):
    settings, held = settle(given | {"image_size": 16}), {}
    model = make_network(settings, 10)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.setdefault(x.data_ptr(), x), lambda x: x):
        model(torch.zeros(16, 3, 16, 16))
    weights = 8 * sum(map(torch.numel, model.parameters()))
    outputs = 2 * sum(x.numel() for x in held.values() if x.grad_fn)
    assert (weights + outputs) / 5 < least_bytes(settings, 16) < weights + outputs


@pytest.mark.parametrize("command", ["train", "study"])
def test_a_network_too_large_for_the_memory_is_refused(refusal, command):
    Path("big.toml").write_text("depth = 1202\nwidth = [2, 1024]\n[optimizers.AdamW]")
    words = ["--depth=1202", "--width=1024"] if command == "train" else ["big.toml", "--workers=1"]
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**33, limits[1]))
    try:
        assert "GB of memory on the cpu device" in refusal(command, *words)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_data_names_are_taken_in_any_spelling_unless_a_folder_has_it(refusal):
    assert (settle({"data": "Digits"}), settle({"data": "CIFAR-10"}).data) == (settle({}), "cifar10")
    Path("Digits").mkdir()
    assert settle({"data": "Digits"}).data == "Digits"
    Path("table.csv").write_text("x,y\n1,2")
    assert "table.csv is neither a folder of images" in refusal("train", "--data=table.csv")


def test_what_a_library_prints_from_c_stays_out_of_the_json(tiny, capfd, monkeypatch):
    train_on = Run.train_on
    monkeypatch.setattr(Run, "train_on", lambda *args: (os.write(1, b"[Gloo] connected"), train_on(*args)))
    assert main([*tiny, "--epochs=1", "--json"]) == 0
    printed = capfd.readouterr()
    assert "test_error" in json.loads(printed.out)
    assert "[Gloo]" in printed.err


def test_drops_are_at_the_papers_epochs():
    schedule = recipe(settle({"schedule": "drops", "epochs": 100}), 391).make([torch.ones(1)]).schedule
    epochs = [29.9, 30, 59.9, 60, 79.9, 80]
    assert [schedule(int(391 * epoch)) for epoch in epochs] == pytest.approx([1, 0.1, 0.1, 0.01, 0.01, 0.001])


@pytest.mark.parametrize("options", [["--optimizer=AdamWR"], ["--optimizer=SGD", "--precision=bfloat16"]])
def test_a_run_stopped_twice_equals_an_unbroken_one(ask, tiny, options):
    words = [*tiny, "--epochs=3", *options]
    whole = ask(*words, "--out=whole")
    for step, number in (2, signal.SIGINT), (8, signal.SIGTERM):
        stop([*words, "--out=broken"], step, number)
        assert RunFolder(Path("broken")).checkpoint()["step"] == step
    resumed = ask(*words, "--out=broken")
    assert (resumed["train_loss"], resumed["test_loss"]) == (whole["train_loss"], whole["test_loss"])
    assert_same_weights("whole", "broken")
    assert ask(*words, "--out=broken") == resumed  # Its seconds too: nothing ran.


def test_the_weights_kept_are_those_of_the_last_full_cycle(ask, tiny):
    words = [*tiny, "--optimizer=SGDWR", "--first-cycle=0.5", "--cycle-mult=3"]  # Cycles end at steps 2, 8 and 26.
    exact = ask(*words, "--epochs=2", "--out=exact")
    stop([*words, "--epochs=3", "--out=longer"], 10)
    assert_same_weights("exact", "longer")
    longer = ask(*words, "--epochs=3", "--out=longer")
    assert_same_weights("exact", "longer")
    assert (longer["step"], longer["test_loss"]) == (8, exact["test_loss"])


def test_a_full_disk_loses_nothing(ask, refusal, tiny):
    words = [*tiny, "--epochs=1", "--save-every=0"]
    stop([*words, "--out=full"], 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # Writes now fail part of the way through.
    try:
        assert "cannot write full/checkpoint.pt" in refusal(*words, "--out=full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert RunFolder(Path("full")).checkpoint()["step"] == 1
    assert ask(*words, "--out=full")["test_loss"] == ask(*words, "--out=whole")["test_loss"]


def test_a_run_that_diverges_stops_early_and_says_so(ask, tiny):
    answer = ask(*tiny, "--optimizer=SGD", "--lr=1e9", "--l2=1e9", "--epochs=1000", "--eval-every=100")
    assert [answer[key] for key in ("diverged", "epoch", "test_error", "weights")] == [True, 1, 1, None]


def test_a_folder_is_never_taken_over(ask, refusal, tiny):
    stop([*tiny, "--epochs=1", "--out=out"], 1)
    assert "holds a run with --epochs 1" in refusal(*tiny, "--epochs=2", "--out=out")
    ask(*tiny, "--epochs=1", "--out=out")
    assert "holds a run with other images" in refusal(*tiny, "--epochs=1", "--train-size=30", "--out=out")


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("content", [Hostile(), {"record": {"version": 99}}, [1]])
def test_a_foreign_checkpoint_is_named_and_left_alone(refusal, tiny, content):
    Path("out").mkdir()
    torch.save(content, "out/checkpoint.pt")
    assert "out/checkpoint.pt cannot be read" in refusal(*tiny, "--out=out")
    assert Path("out/checkpoint.pt").exists()
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--decay=0.1 --l2=0.1", "--l2 and decay both give the decay"),
        ("--lr=nan", "--lr must be a number"),
        ("--lr=0", "--lr must be above 0"),
        ("--depth=10", "--depth must be 8, 14"),
        ("--optimizer=lion", "--optimizer must be one of AdamW"),
        ("--betas=0.9", "--betas must be two numbers"),
        ("--momentum=0.5", "--momentum has no effect"),
        ("--warmup=100", "--warmup counts epochs"),
        ("--first-cycle=3", "--first-cycle has no effect"),
        ("--optimizer=AdamWR --schedule=cosine", "use AdamW for another"),
    ],
)
def test_bad_flags_are_named(refusal, words, message):
    assert message in refusal("train", *words.split())


@pytest.mark.parametrize("command", ["train", "study"])
def test_a_missing_extra_says_how_to_install_it(refusal, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert 'pip install ".[study]"' in refusal(command)


def test_help_and_study_files_load_no_framework():
    code = "import sys, dwindle.cli.study, dwindle.cli.train; sys.exit(bool({'torch', 'numpy'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_torchrun_takes_over_a_run_and_averages_uneven_shares(tiny):
    words = [*tiny, "--network=convnet", "--batch-size=7", "--optimizer=SGD", "--schedule=constant", "--epochs=1"]
    stop([*words, "--out=out"], 2)
    checkpoint = RunFolder(Path("out")).checkpoint()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [*launcher, f"--master-port={port}", "-m", "dwindle", *words, "--out=out", "--json"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        capture_output=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr.decode()
    answer = json.loads(done.stdout)

    # The same steps in one process. BatchNorm sees each share alone, and the first one's statistics are kept.
    settings = RunFolder(Path("out")).record().settings
    run = Run(settings, Batches(load(Selection.of(settings)), torch.device("cpu")), checkpoint)
    for plan in run.batches.epoch(settings, 0)[2:]:
        run.optimizer.zero_grad()
        for rank in range(2):
            buffers = {name: buffer.clone() for name, buffer in run.model.named_buffers()} if rank else {}
            images, labels = run.batches.training(plan[rank::2], augment=True)
            scores = torch.func.functional_call(run.model, buffers, images)
            (F.cross_entropy(scores, labels, reduction="sum") / len(plan)).backward()
        run.optimizer.step()
    torch.testing.assert_close(torch.load("out/weights.pt"), run.weights())
    assert (answer["test_error"], answer["test_loss"]) == pytest.approx(run.evaluate("test"), rel=1e-5)
