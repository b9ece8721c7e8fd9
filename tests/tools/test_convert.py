import json
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dwindle import convert
from dwindle.cli import main
from dwindle.units import UNITS

CIFAR = {"epochs": 100, "examples": 50_000, "batch_size": 128}
units = st.sampled_from(UNITS)
shrinks = st.floats(1e-9, 0.99)
rates = st.floats(1e-6, 1)
lengths = st.integers(1, 10**8)


@pytest.mark.parametrize("budget", [{"steps": 39_100}, CIFAR])
@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("paper", 2.5286e-4),
        ("torch", 0.25286),
        ("timescale", 3954.7),
        ("Keras", 0.25286),
        ("composer", 2.5286e-4),
    ],
)
def test_the_papers_usual_decay(budget, target, value):
    assert convert(0.05, source="normalized", target=target, lr=1e-3, **budget) == pytest.approx(value, rel=1e-4)


@given(shrinks, units, units, units, rates, lengths)
def test_the_route_does_not_matter(shrink, source, middle, target, lr, steps):
    run = {"lr": lr, "steps": steps}
    value = convert(shrink, "paper", source, **run)
    detour = convert(convert(value, source, middle, **run), middle, target, **run)
    assert detour == pytest.approx(convert(value, source, target, **run))


@given(shrinks, units, units, rates, rates, lengths, lengths)
def test_a_new_budget_keeps_the_normalized_decay(shrink, source, target, lr, to_lr, steps, to_steps):
    value = convert(shrink * min(1, to_steps / steps) ** 0.5, "paper", source, lr=lr, steps=steps)
    moved = convert(value, source, target, lr=lr, steps=steps, to_lr=to_lr, to_steps=to_steps)
    before = convert(value, source, "normalized", lr=lr, steps=steps)
    assert convert(moved, target, "normalized", lr=to_lr, steps=to_steps) == pytest.approx(before)


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        ({"steps": 1000, "to_steps": 4000}, 0.05),
        ({**CIFAR, "to_epochs": 400}, 0.05),
        ({**CIFAR, "to_steps": 4 * 39_100}, 0.05),
        ({"epochs": 9, "examples": 1024, "batch_size": 32, "to_batch_size": 128}, 0.2),
        ({"examples": 1024, "batch_size": 32, "to_examples": 4096, "keep": "timescale"}, 0.025),
        ({**CIFAR, "to_epochs": 400, "keep": "timescale"}, 0.1),
        ({"epochs": 100, "to_epochs": 400}, 0.05),
        ({"epochs": 100, "to_epochs": 400, "keep": "timescale"}, 0.1),
        ({"steps": 9, "examples": 1024, "batch_size": 32, "to_batch_size": 64, "keep": "timescale"}, 0.2),
        ({"lr": "1e-3", "to_lr": 2e-3}, 0.05),
        ({}, 0.1),
    ],
)
def test_torchs_unit_in_another_run(arguments, value):
    assert convert(0.1, "torch", "optax", **arguments) == pytest.approx(value)


def test_what_cancels_is_not_asked_for():
    assert convert(5e-4, "l2", "torch", optimizer="sgd", momentum=0.9) == pytest.approx(5e-3)
    assert convert(0.1, "normalized", "normalized", to_lr=0.1, keep="timescale") == 0.1
    assert convert(0.1, "normalized", "normalized", epochs=1, to_epochs=4, keep="timescale") == pytest.approx(0.2)


def test_no_decay_is_an_endless_timescale():
    assert convert(0, "paper", "timescale") == math.inf
    assert convert(math.inf, "timescale", "torch", lr=0.1) == 0


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_l2_under_sgd_matches_how_fast_an_idle_weight_falls(momentum):
    weight, buffer = 1.0, 0.0
    for _ in range(300):
        buffer = momentum * buffer + 5e-4 * weight
        before, weight = weight, weight - 0.1 * buffer
    sgd = {"lr": 0.1, "optimizer": "sgd", "momentum": momentum}
    decay = convert(5e-4, "l2", "paper", **sgd)
    assert decay == pytest.approx(1 - weight / before, rel=0.01)
    assert convert(decay, "paper", "l2", **sgd) == pytest.approx(5e-4)


@pytest.mark.parametrize(
    ("value", "source", "target", "arguments", "message"),
    [
        (0.1, "torch", "paper", {}, "give lr="),
        (0.1, "torch", "torch", {"to_lr": 0.1}, "give lr="),
        (0.1, "paper", "normalized", {}, "give steps="),
        (0.1, "paper", "paper", {"to_steps": 10}, "give steps="),
        (0.1, "paper", "normalized", {"epochs": 3, "examples": 100}, "give batch_size=$"),
        (0.1, "paper", "normalized", {"epochs": 3, "to_epochs": 6}, "give examples= and batch_size=$"),
        (0.1, "paper", "paper", {"epochs": 3, "to_steps": 6}, "give examples= and batch_size=$"),
        (0.1, "paper", "paper", {"steps": 10, "to_batch_size": 8}, "give to_steps="),
        (0.1, "paper", "normalized", {"steps": 10, **CIFAR}, "not both"),
        (0.1, "l2", "torch", {"lr": 0.1}, "Proposition 2"),
        (0.1, "paper", "l2", {"lr": 0.1, "optimizer": "adam", "momentum": 0.9}, "Proposition 2"),
        (0.1, "l2", "torch", {"optimizer": "sgd"}, "give momentum="),
        (0.1, "l2", "torch", {"optimizer": "sgd", "momentum": 1}, "below 1"),
        (0.1, "normalised", "paper", {}, "did you mean 'normalized'"),
        *(
            (0.1, name, "paper", {}, "'keras' for .* 'tensorflow-addons' for")
            for name in ("TensorFlow", "tf", "tensorflw")
        ),
        (5, "paper", "torch", {"lr": 1e-3}, "5 times each weight"),
        (5, "paper", "paper", {}, "5 times each weight"),
        (0.1, "timescale", "paper", {}, "10 times each weight"),
        (2000, "torch", "paper", {"lr": 1e-3}, "2 times each weight"),
        (30, "normalized", "paper", {"steps": 100}, "3 times each weight"),
        (0.1, "paper", "torch", {"lr": 0}, "lr= must be finite and above 0"),
        (0.1, "paper", "torch", {"lr": "fast"}, "lr= must be a number"),
        (0.1, "paper", "paper", {"keep": "all"}, "keep="),
        (-1, "paper", "paper", {}, "no paper decay"),
        (math.nan, "paper", "paper", {}, "no paper decay"),
        (0, "timescale", "paper", {}, "above 0"),
    ],
)
def test_refusals_name_the_cause(value, source, target, arguments, message):
    with pytest.raises(ValueError, match=message):
        convert(value, source, target, **arguments)


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("0.05 --from normalized --to torch --lr 1e-3 --steps 39100", pytest.approx(0.252861)),
        ("0.1 --from torch --lr 0.01", pytest.approx({"torch": 0.1, "paper": 1e-3, "timescale": 1000})),
        ("5e-4 --from l2 --to paper --lr 0.1 --optimizer sgd --momentum 0.9", pytest.approx(5e-4)),
        ("0 --from paper --to timescale", None),
    ],
)
def test_command(capsys, line, value):
    assert main(["convert", *line.split(), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0.1 --from torch", "give --lr\n"),
        ("5 --from paper --lr 1e-3", "check its unit\n"),
        ("0.1 --from paper --to normalized --epochs 3", "give --examples and --batch-size\n"),
        ("0.1 --from l2 --to torch", "give --optimizer sgd and --momentum\n"),
    ],
)
def test_command_asks_by_flag(capsys, line, message):
    assert main(["convert", *line.split()]) == 2
    assert capsys.readouterr().err.endswith(message)


def test_command_loads_no_framework():
    code = (
        "import sys; from dwindle.cli import main; main('convert 1000 --from timescale --to paper'.split());"
        "print({'torch', 'numpy', 'numba', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["0.001", "set()"]
