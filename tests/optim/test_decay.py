"""The five ways to give the decay, and what `describe` says of them."""

import copy
import math

import pytest
import torch
from cases import ADAMW, CASE, CASES, UNSCHEDULED, Twin, assert_close, each, params_of, snapshot, train, weights
from hypothesis import given, settings
from hypothesis import strategies as st

import dwindle

DECAYS = {"weight_decay": 0.3, "decay": 0.02, "normalized_decay": 0.05, "timescale": 40, "l2": 0.3}
NEW_UNITS = list(DECAYS)[1:]
SCHEDULES = [None, ("cosine", 12, 0.1, 2), ("restarts", 3, 1.5, 0.2, 1), ("restarts", 4, 1), ("step_drop", [3, 6], 0.5)]


def doubles():
    return weights(torch.float64)


def length(case, schedule=None):
    """What normalized decay needs, where no schedule has it."""
    return {} if "schedule" in case.implied or (schedule and schedule[0] != "step_drop") else {"total_steps": 100}


def real_shrink(optimizer):
    """What the next step takes from each group's idle weights. The moments must be zero."""
    before = [group["params"][0].detach().clone() for group in optimizer.param_groups]
    for p in params_of(optimizer):
        p.grad = torch.zeros_like(p)
    optimizer.step()
    return [1 - (g["params"][0] / old).mean().item() for g, old in zip(optimizer.param_groups, before, strict=True)]


@each(
    ("name", "keywords", "expected"),
    [
        ("AdamW", {"weight_decay": 0.2}, 0.88202637),
        ("AdamW", {"decay": 0.2}, 0.63857637),
        ("Adam", {"weight_decay": 0.2}, 0.88575623),
        ("AdamW", {"l2": 0.2}, 0.88575623),
        ("SGDW", {"decay": 0.2}, 0.671),
        ("SGD", {"weight_decay": 0.2}, 0.923),
        ("SGD", {"decay": 0.02}, 0.932),
    ],
)
def test_the_worked_values(name, keywords, expected, kernel):
    theta = torch.ones(1, dtype=torch.float64, device=kernel, requires_grad=True)
    rule = {"momentum": 0.9} if name.startswith("SGD") else {"betas": (0.9, 0.95), "eps": 0.1}
    optimizer = getattr(dwindle, name)([theta], lr=0.1, **rule, **keywords)
    for lr, grad in ((0.1, 0.3), (0.05, -0.1)):
        optimizer.param_groups[0]["lr"], theta.grad = lr, torch.full_like(theta, grad)
        optimizer.step()
    assert theta.item() == pytest.approx(expected, abs=5e-9)


def test_the_papers_usual_decay_in_torchs_unit():
    optimizer = dwindle.AdamW(doubles(), lr=1e-3, normalized_decay=0.05, total_steps=39_100)
    assert optimizer.param_groups[0]["weight_decay"] == pytest.approx(0.253, abs=5e-4)
    assert real_shrink(optimizer) == pytest.approx([2.53e-4], abs=5e-7)


@each("case", CASES)
@each("unit", list(DECAYS))
def test_every_unit_follows_the_paper_while_the_rate_changes(case, unit):
    twin = Twin(case, doubles(), **{unit: DECAYS[unit]}, **length(case))
    for lr in (0.05, 0.06, 0.06, 0.07) if "schedule" in case.implied else (0.01, 0.05, 0.06, 0.02):
        twin.set(0, "lr", lr)
        twin.run(2)


@each("case", [ADAMW, CASE["SGDW"], CASE["Adam-amsgrad"], CASE["SGD-nesterov"], CASE["RMSprop-centered"]])
@each("flags", [["corrected_decay"], ["cautious_decay"], ["corrected_decay", "cautious_decay"]])
def test_corrected_and_cautious_decay(case, flags):
    Twin(case, doubles(), ("restarts", 3), normalized_decay=0.1, **dict.fromkeys(flags, True)).run(7)


def test_all_the_options_at_once_on_every_kernel(kernel):
    options = {"corrected_decay": True, "cautious_decay": True, "max_grad_norm": 1.0, "normalized_decay": 0.1}
    Twin(ADAMW, weights(torch.float64, kernel), ("restarts", 2), **options).run(4)


@settings(max_examples=60)
@given(data=st.data(), case=st.sampled_from(UNSCHEDULED), schedule=st.sampled_from(SCHEDULES))
def test_random_groups_units_and_schedules(data, case, schedule):
    decays = st.sampled_from([{unit: value} for unit, value in DECAYS.items()])
    own = st.builds(
        dict.__or__, decays | st.sampled_from([{}, {"weight_decay": 0}]), st.sampled_from([{}, {"lr": 0.02}])
    )
    groups = [{"params": doubles(), **group} for group in [{}, *data.draw(st.lists(own, max_size=2))]]
    twin = Twin(case, groups, schedule, **data.draw(decays), **length(case, schedule)).run(4)
    twin.add_group({"params": doubles(), **data.draw(own)})
    for _ in range(7):
        for row, group in zip(twin.optimizer.describe(), twin.reference.groups, strict=True):
            assert (row["lr"], row["shrink"], row["l2"] or 0) == pytest.approx(twin.reference.numbers(group))
        twin.run(1)


@each(
    ("name", "keywords", "shrink"),
    [
        ("AdamW", {}, 1e-3 * 0.01),
        ("SGDW", {}, 0),
        ("SGDW", {"weight_decay": 0.5}, 1e-3 * 0.5),
        ("AdamWR", {"first_cycle": 100}, 0.0025),
        ("SGDWR", {"first_cycle": 100}, 0.0025 * 1e-3 / 0.05),
        ("AdamWR", {"first_cycle": 100, "weight_decay": 0}, 0),
        ("AdamWR", {"first_cycle": 100, "decay": 0}, 0),
        ("AdamWR", {"first_cycle": 100, "timescale": 50}, 0.02),
        ("AdamW", {"decay": 0.1, "weight_decay": 0}, 0.1),
        ("AdamW", {"decay": 0}, 0),
        ("AdamW", {"decay": None}, 1e-3 * 0.01),
        ("AdamW", {"timescale": math.inf}, 0),
        ("AdamW", {"decay": 0.1, "base_lr": 4e-3}, 0.025),
    ],
)
def test_a_decay_replaces_the_class_default(name, keywords, shrink):
    assert real_shrink(getattr(dwindle, name)(doubles(), lr=1e-3, **keywords)) == pytest.approx([shrink], abs=1e-14)


def test_the_papers_classes():
    assert issubclass(dwindle.AdamWR, dwindle.AdamW)
    assert issubclass(dwindle.SGDWR, dwindle.SGDW)
    assert dwindle.SGDW(doubles()).defaults["momentum"] == 0.9


def test_sgd_and_sgdw_differ_only_once_the_rate_changes():
    runs = [cls(doubles(), lr=0.1, momentum=0.9, decay=0.01) for cls in (dwindle.SGD, dwindle.SGDW)]
    assert_close(*(params_of(train(optimizer, 4)) for optimizer in runs))
    for optimizer in runs:
        optimizer.param_groups[0]["lr"] = 0.05
    assert not torch.allclose(*(params_of(train(optimizer, 1))[0] for optimizer in runs))


@each(("first", "second"), [(a, b) for i, a in enumerate(DECAYS) for b in list(DECAYS)[i + 1 :]])
def test_two_decays_are_an_error_that_names_both(first, second):
    both, named = {first: 0.01, second: 0.01}, rf"(?=.*\b{first}\b)(?=.*\b{second}\b)"
    with pytest.raises(ValueError, match=named):
        dwindle.AdamW(doubles(), total_steps=9, **both)
    with pytest.raises(ValueError, match=f"group 1{named}"):
        dwindle.AdamW([{"params": doubles()}, {"params": doubles(), **both}], total_steps=9)


@each(("unit", "equal"), [("decay", 0.2), ("normalized_decay", 0.05), ("timescale", 0.25), ("l2", 0.3)])
def test_a_decay_that_reaches_no_parameter_is_an_error(unit, equal):
    groups = [{"params": doubles(), "weight_decay": w} for w in (0.0, 0.1)] + [{"params": []}]
    with pytest.raises(ValueError, match=rf"{unit}=.*weight_decay={equal}\b"):
        dwindle.AdamW(groups, lr=0.1, total_steps=100, **{unit: DECAYS[unit]})


def test_a_class_default_that_reaches_no_parameter_is_no_error():
    optimizer = dwindle.AdamWR([{"params": doubles(), "weight_decay": 0.1}], lr=0.1, first_cycle=5)
    assert real_shrink(optimizer) == pytest.approx([0.01])


def test_alpha_is_each_groups_own_rate_and_the_first_groups_for_a_late_one():
    groups = [{"params": doubles()}, {"params": doubles(), "lr": 0.01}, {"params": doubles(), "base_lr": 0.4}]
    optimizer = dwindle.AdamW(groups, lr=0.1, decay=0.02)
    optimizer.param_groups[0]["lr"] = 0.05
    optimizer.add_param_group({"params": doubles(), "lr": 0.01})
    optimizer.add_param_group({"params": doubles(), "lr": 0.01, "base_lr": 0.01})
    optimizer.add_param_group({"params": doubles(), "lr": 0.0})  # As a fine-tuning callback does.
    assert real_shrink(optimizer) == pytest.approx([0.01, 0.02, 0.005, 0.002, 0.02, 0])


def test_alpha_is_not_one_cycles_initial_rate():
    optimizer = dwindle.AdamW(doubles(), lr=0.1, decay=0.02)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=10)
    optimizer.add_param_group({"params": doubles()})
    assert real_shrink(optimizer) == pytest.approx([0.02 / 25, 0.02])


def test_alpha_stays_when_a_tensor_rate_changes_in_place():
    lr = torch.tensor(0.125)
    optimizer = dwindle.AdamW(doubles(), lr=lr, decay=0.02)
    lr /= 2
    assert real_shrink(optimizer) == pytest.approx([0.01])


@each("unit", NEW_UNITS[:-1])
def test_the_new_units_are_refused_at_rate_zero(unit):
    keywords = {"lr": 0.0, "total_steps": 9, unit: DECAYS[unit]}
    with pytest.raises(ValueError, match=f"{unit}.*base_lr"):
        dwindle.AdamW(doubles(), **keywords)
    assert real_shrink(dwindle.AdamW(doubles(), base_lr=0.1, **keywords)) == [0]


@each("schedule", [None, dwindle.step_drop([3]), lambda step: 1.0])
def test_normalized_decay_asks_for_the_length_of_the_run(schedule):
    with pytest.raises(ValueError, match="total_steps"):
        dwindle.AdamW(doubles(), normalized_decay=0.05, schedule=schedule)


def test_two_lengths_of_the_run_must_agree():
    with pytest.raises(ValueError, match="total_steps"):
        dwindle.AdamW(doubles(), normalized_decay=0.05, schedule=dwindle.cosine(100), total_steps=200)
    optimizer = dwindle.AdamW(doubles(), normalized_decay=0.05, schedule=dwindle.cosine(100), total_steps=100)
    assert real_shrink(optimizer) == pytest.approx([0.005])


@each("flag", ["corrected_decay", "cautious_decay"])
def test_the_flags_are_refused_with_l2(flag):
    with pytest.raises(ValueError, match=f"{flag}.*L2"):
        dwindle.Adam(doubles(), weight_decay=0.1, **{flag: True})


def test_a_group_can_turn_a_flag_off_or_on():
    groups = [{"params": doubles(), "corrected_decay": False, "cautious_decay": True}, {"params": doubles()}]
    Twin(ADAMW, groups, ("cosine", 5), decay=0.1, corrected_decay=True).run(4)


@each("schedule", [None, lambda step: 1.0 + 9 * min(step, 1)])
def test_eta_well_above_one_warns_once(schedule):
    optimizer = train(dwindle.AdamW(doubles(), lr=1e-3, decay=1e-4, schedule=schedule), 1)
    optimizer.param_groups[0]["lr"] *= 1 if schedule else 10
    with pytest.warns(UserWarning, match="decay grows") as caught:
        train(optimizer, 3)
    assert len(caught) == 1


def test_a_rising_rate_is_no_warning_in_torchs_unit():
    optimizer = dwindle.AdamW(doubles(), lr=1e-3, weight_decay=0.1)
    optimizer.param_groups[0]["lr"] = 0.1
    assert real_shrink(optimizer) == pytest.approx([0.01])


def _add_a_group(optimizer):
    optimizer.add_param_group({"params": doubles()})
    return optimizer


def _reload(optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return optimizer


EVENTS = {"nothing": lambda optimizer: optimizer, "new group": _add_a_group, "reload": _reload, "copy": copy.deepcopy}


@each(("unit", "shrink"), [("weight_decay", 0.03), ("decay", 0.02), ("timescale", 0.025)])
@each("event", EVENTS)
@each("first", ["edit", "event"])
def test_a_decay_written_into_a_group_takes_effect(unit, shrink, event, first):
    optimizer = dwindle.AdamW(doubles(), lr=0.1, decay=0.001)
    real_shrink(optimizer)
    optimizer = event(optimizer) if first == "event" else optimizer
    optimizer.param_groups[0][unit] = DECAYS[unit]
    optimizer = event(optimizer) if first == "edit" else optimizer
    assert real_shrink(optimizer)[0] == pytest.approx(shrink)


def test_the_last_decay_written_counts():
    optimizer = dwindle.AdamW([{"params": doubles(), "decay": 0.02}], lr=0.1)
    for key, value, shrink in [("weight_decay", 0, 0), ("decay", 0.02, 0.02), ("timescale", 10, 0.1)] * 2:
        optimizer.param_groups[0][key] = value
        assert real_shrink(optimizer) == pytest.approx([shrink]), key


@each("second", ["decay", "weight_decay"])
def test_two_decays_written_before_one_step_are_an_error(second):
    optimizer = train(dwindle.AdamW(doubles(), lr=0.1, decay=0.02), 1)
    optimizer.param_groups[0].update({"timescale": 20, second: 0.1})
    with pytest.raises(ValueError, match=rf"(?=.*\btimescale\b)(?=.*\b{second}\b)"):
        optimizer.step()


def test_describe_gives_the_size_and_every_unit():
    groups = [{"params": doubles()}, {"params": doubles()[1:], "weight_decay": 0}, {"params": doubles(), "l2": 0.3}]
    optimizer = train(dwindle.AdamWR(groups, lr=0.1, normalized_decay=0.08, first_cycle=4, cycle_mult=4), 12)
    before, (decayed, spared, coupled) = snapshot(optimizer), optimizer.describe()
    expected = {"parameters": 78, "lr": 0.05, "shrink": 0.01, "decay": 0.02, "weight_decay": 0.2, "timescale": 50}
    assert {key: decayed[key] for key in expected} == pytest.approx(expected)
    assert decayed["normalized_decay"] == pytest.approx(0.08)
    assert (spared["parameters"], spared["shrink"], spared["decay"]) == (3, 0, 0)
    assert (coupled["l2"], coupled["shrink"], coupled["decay"]) == (0.3, 0, None)
    assert snapshot(optimizer) == before
    head, first, *rest = (line.split() for line in str(optimizer.describe()).splitlines())
    assert len(rest) == 2
    assert dict(zip(head, first, strict=True))["timescale"] == "50"


def test_describe_gives_the_shrink_that_the_next_step_takes():
    optimizer = dwindle.SGDWR(doubles(), lr=0.1, first_cycle=3, warmup=1, corrected_decay=True)
    for _ in range(12):
        described = [row["shrink"] for row in optimizer.describe()]
        assert real_shrink(optimizer) == pytest.approx(described, abs=1e-14)


def test_describe_works_at_rate_zero():
    (row,) = dwindle.AdamW(doubles(), lr=0.0, weight_decay=0.1).describe()
    assert (row["lr"], row["shrink"], row["weight_decay"]) == (0, 0, 0.1)


@each(("cls", "paper_rate"), [(dwindle.AdamWR, 1e-3), (dwindle.SGDWR, 0.05)])
@each("ratio", [0.02, 1, 3])
def test_the_default_of_restarts_is_the_papers_at_its_rate_and_in_proportion_below(cls, paper_rate, ratio):
    optimizer = cls(doubles(), lr=ratio * paper_rate, first_cycle=50)
    assert real_shrink(optimizer) == pytest.approx([0.025 * min(1, ratio) / math.sqrt(50)])
