"""The schedules, and the clock that an optimizer reads them by."""

import pickle

import numpy as np
import pytest
import reference
import torch
from cases import ADAMW, CASE, Twin, assert_close, clones, each, fill, params_of, through_a_file, train, weights
from hypothesis import given
from hypothesis import strategies as st

import dwindle

FLOORS, WARMUPS = st.floats(0, 1), st.integers(0, 4)
SHAPES = st.sampled_from(["linear", "sqrt", "cosine"])
SCHEDULES = (
    st.tuples(st.just("cosine"), st.integers(5, 150), FLOORS, WARMUPS)
    | st.tuples(st.just("restarts"), st.integers(5, 30), st.sampled_from([1, 1.1, 1.5, 2, 3]), FLOORS, WARMUPS, FLOORS)
    | st.tuples(st.just("linear"), st.integers(5, 150), FLOORS, WARMUPS)
    | st.tuples(st.just("wsd"), st.integers(54, 150), st.integers(1, 50), FLOORS, WARMUPS, SHAPES)
    | st.tuples(st.just("step_drop"), st.lists(st.integers(4, 150), max_size=4), FLOORS, WARMUPS)
)


def eta(optimizer, group=0):
    return optimizer.describe()[group]["lr"] / optimizer.param_groups[group]["lr"]


def cycle_ends(optimizer, steps):
    return [step for step in range(1, steps + 1) if train(optimizer, 1).cycle_ended]


@given(SCHEDULES)
def test_a_schedule_is_the_references_on_numbers_and_arrays(choice):
    name, *arguments = choice
    schedule = pickle.loads(pickle.dumps(getattr(dwindle, name)(*arguments)))
    expected = [getattr(reference, name)(*arguments).eta(step) for step in range(200)]
    assert [schedule(step) for step in range(200)] == pytest.approx(expected, abs=1e-14)
    assert schedule(np.arange(200)).tolist() == pytest.approx(expected, abs=1e-14)
    assert schedule(torch.tensor(7)) == schedule(np.int64(7)) == schedule(7)


def test_the_papers_restarts():
    schedule = dwindle.restarts(100, 2)
    assert [step for step in range(1, 1600) if schedule(step) == 1] == [100, 300, 700, 1500]


def test_restarts_agree_with_torchs():
    optimizer = torch.optim.SGD(weights(), lr=1.0)
    theirs = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5, 3, eta_min=0.1)
    for step in range(70):
        assert dwindle.restarts(5, 3, floor=0.1)(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


@each(
    ("name", "arguments", "cause"),
    [
        ("cosine", (0,), "steps"),
        ("cosine", (10.5,), "steps"),
        ("cosine", ("100",), "text"),
        ("cosine", (10, 1.5), "floor"),
        ("cosine", (10, 0, 10), "warmup"),
        ("cosine", (10, 0, 0.1), "warmup"),
        ("restarts", (-1,), "first_cycle"),
        ("restarts", (10, 0.5), "cycle_mult"),
        ("restarts", (10, float("nan")), "cycle_mult"),
        ("restarts", (10, 2, 0, 0, 1.5), "peak_mult"),
        ("linear", (10, 0, 10), "warmup"),
        ("wsd", (10, 0.2), "cooldown"),
        ("wsd", (10, 8, 0, 3), "cooldown"),
        ("wsd", (10, 2, 0, 0, "exp"), "shape"),
        ("step_drop", (30,), "milestones"),
        ("step_drop", ([-1],), "milestone"),
        ("step_drop", ([3], -0.1), "factor"),
    ],
)
def test_bad_arguments_are_named(name, arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        getattr(dwindle, name)(*arguments)


def test_schedule_equals_lambda_lr_and_leaves_lr_alone():
    schedule = dwindle.cosine(12, floor=0.1, warmup=3)
    ours = dwindle.AdamW(weights(torch.float64), lr=0.1, schedule=schedule)
    theirs = torch.optim.AdamW(weights(torch.float64), lr=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(theirs, schedule)
    for step in range(12):
        assert_close(*(params_of(train(optimizer, 1, start=step)) for optimizer in (ours, theirs)))
        scheduler.step()
        assert ours.param_groups[0]["lr"] == 0.1


@each("name", ["AdamWR", "SGDWR"])
@each(("cycle_mult", "ends"), [(2, [10, 30, 70]), (1.5, [10, 25, 47]), (1, [10, 20, 30, 40, 50, 60, 70])])
def test_cycle_ended_is_true_after_the_last_step_of_each_cycle(name, cycle_mult, ends):
    optimizer = getattr(dwindle, name)(weights(), first_cycle=10, cycle_mult=cycle_mult, warmup=2)
    assert not optimizer.cycle_ended
    assert cycle_ends(optimizer, 75) == ends


def test_no_cycle_ends_without_a_schedule():
    assert cycle_ends(dwindle.AdamW(weights()), 3) == []


@each("name", ["AdamWR", "SGDWR"])
@each("with_clock", [True, False])
def test_restarts_resumed_at_step_35(name, with_clock):
    def build():
        return getattr(dwindle, name)(weights(), first_cycle=10, cycle_mult=2)

    saved, resumed = through_a_file(train(build(), 35).state_dict()), build()
    if not with_clock:
        del saved["param_groups"][0]["clock"]
    resumed.load_state_dict(saved)
    assert eta(resumed) == pytest.approx(0.9619, abs=5e-5)
    assert [35 + step for step in cycle_ends(resumed, 40)] == [70]


def test_a_torch_checkpoint_supplies_the_clock():
    optimizer = dwindle.AdamW(weights(), schedule=dwindle.cosine(10))
    optimizer.load_state_dict(train(torch.optim.AdamW(weights()), 5).state_dict())
    assert eta(optimizer) == pytest.approx(0.5)


@each("writer", ["torch", "to_torch"])
def test_a_checkpoint_whose_rate_is_already_scheduled_is_not_scheduled_twice(writer):
    def build(params):
        return dwindle.AdamW(params, lr=0.1, schedule=dwindle.cosine(10))

    if writer == "torch":
        first = torch.optim.AdamW(weights(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(first, dwindle.cosine(10))
        for _ in range(5):
            train(first, 1)
            scheduler.step()
    else:
        first = train(build(weights()), 5)
    resumed = build(clones(params_of(first)))
    resumed.load_state_dict(first.state_dict() if writer == "torch" else dwindle.to_torch(first))
    assert resumed.describe()[0]["lr"] == pytest.approx(0.05)


def test_a_group_added_in_the_middle_joins_at_the_current_eta():
    twin = Twin(ADAMW, weights(torch.float64), ("restarts", 4), normalized_decay=0.1).run(8)
    twin.add_group({"params": weights(torch.float64), "lr": 0.01})
    assert eta(twin.optimizer, 1) == pytest.approx(0.5)
    twin.run(6)


def test_the_clock_counts_applied_steps(kernel):
    optimizer = train(ADAMW.build(weights(device=kernel), schedule=dwindle.cosine(4, warmup=1)), 1)
    (group,) = optimizer.param_groups
    assert group["clock"] == 1  # η was 0, and the gradients were not.
    optimizer.zero_grad(set_to_none=False)
    group["lr"] = 0.0
    optimizer.step()  # The step that Distributed Checkpoint hides.
    assert group["clock"] == 1
    fill(group["params"], 0)
    optimizer.step()
    assert group["clock"] == 2


def test_a_warmup_from_zero_ends_although_the_gradients_are_zero():
    optimizer = ADAMW.build(weights(), schedule=dwindle.cosine(4, warmup=1))
    for p in params_of(optimizer):
        p.grad = torch.zeros_like(p)
    optimizer.step()
    assert eta(optimizer) == 1


def test_a_step_that_fails_does_not_count():
    optimizer = train(CASE["AdamWR"].build(weights()), 1)
    optimizer.param_groups[0]["eps"] = -1
    with pytest.raises(ValueError, match="eps"):
        optimizer.step()
    assert optimizer.param_groups[0]["clock"] == 1


def test_two_schedules_warn_once():
    optimizer = dwindle.AdamW([{"params": [p]} for p in weights()], schedule=dwindle.cosine(100))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 1 - (step - 2) / 10))

    def run(steps):
        for _ in range(steps):
            train(optimizer, 1)
            scheduler.step()

    run(3)  # A constant one is no second schedule.
    with pytest.warns(UserWarning, match="two schedules") as caught:
        run(4)
    assert len(caught) == 1


def test_past_its_end_a_cosine_stays_at_its_floor_and_warns_once():
    twin = Twin(ADAMW, weights(torch.float64), ("cosine", 3, 0.25)).run(3)
    with pytest.warns(UserWarning, match="floor") as caught:
        twin.run(3)
    assert len(caught) == 1
    assert eta(twin.optimizer) == 0.25


@each("value", [float("nan"), -0.1, None, "0.5"])
def test_a_schedule_that_gives_no_multiplier_moves_nothing(value):
    optimizer = dwindle.AdamW(weights(), schedule=lambda step: value)
    with pytest.raises((TypeError, ValueError), match="schedule"):
        train(optimizer, 1)
    assert_close(params_of(optimizer), weights(), 0)
