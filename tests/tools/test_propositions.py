import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dwindle

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples/propositions.py")))
problems = st.integers(0, 2**32).map(example.Problem)
rates = st.floats(0.02, 0.3)
decays = st.floats(0.01, 0.1)
few = settings(max_examples=10)


@few
@given(problems, rates, decays)
def test_under_plain_sgd_decay_is_a_penalty(problem, alpha, decay):
    assert example.proposition_1(problem, alpha, decay) < 1e-10


@few
@given(problems, rates, decays)
def test_an_l2_term_matches_decay_only_under_a_multiple_of_the_identity(problem, alpha, decay):
    assert example.proposition_2(problem, alpha, decay, [3.0] * example.SIZE) < 1e-10
    # Otherwise the gap is the sine of the angle between θ and θ/s.
    cosine = torch.cosine_similarity(problem.start, problem.start / torch.tensor(problem.scales), dim=0)
    gap = example.proposition_2(problem, alpha, decay, problem.scales)
    assert gap == pytest.approx(float(1 - cosine**2) ** 0.5)
    assert gap > 0.1


@settings(max_examples=4)
@given(problems, rates, decays)
def test_no_l2_term_makes_adam_adamw(problem, alpha, decay):
    assert example.proposition_2_for_adam(problem, alpha, decay) > 0.1


@few
@given(problems, rates, decays)
def test_under_a_fixed_preconditioner_decay_is_a_scaled_penalty_but_not_the_printed_one(problem, alpha, decay):
    assert example.proposition_3(problem, alpha, decay) < 1e-10
    assert example.proposition_3(problem, alpha, decay, as_printed=True) > 0.1


@few
@given(problems, st.floats(0.03, 0.2))
def test_a_kalman_filter_decays_and_does_not_penalize(problem, decay):
    with_decay, with_l2 = example.bayesian_filter(problem, decay)
    assert with_decay < 1e-10
    assert with_l2 > 0.01


@pytest.mark.parametrize(("decay", "lost"), [({"l2": 0.01}, [2e-4, 2e-3]), ({"weight_decay": 0.01}, [2e-3] * 2)])
def test_the_worked_example(decay, lost):
    """Two weights of 2, whose gradients of ±10 and ±1 cancel in the mean."""
    p = torch.full((2, 2), 2.0, dtype=torch.float64, requires_grad=True)
    optimizer = dwindle.AdamW([p], lr=0.1, **decay)
    for step in range(400):
        p.data.fill_(2.0)
        p.grad = (-1) ** step * torch.tensor([[10.0, 1.0], [-10.0, -1.0]], dtype=torch.float64)
        optimizer.step()
    assert (2 - p.mean(dim=0)).tolist() == pytest.approx(lost, rel=0.01)


def test_the_example_prints_its_verdicts(capsys):
    example.main()
    same = [line.endswith("the same steps") for line in capsys.readouterr().out.splitlines()]
    assert same == [True, False, False, True, False, True, False]
