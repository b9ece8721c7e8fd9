"""A bad setting gets an error that names it, wherever it comes in, and changes nothing."""

import copy
import math

import numpy as np
import pytest
import torch
from cases import ADAMW, CASE, CASES, IN_TORCH, Twin, assert_close, each, params_of, snapshot, train, weights

import dwindle

ERRORS = (TypeError, ValueError)
BAD = [
    ("lr", -1e-3),
    ("lr", math.nan),
    ("lr", math.inf),
    ("lr", None),
    ("lr", torch.tensor(-1.0)),
    ("lr", torch.ones(2)),
    ("betas", (1.5, 0.999)),
    ("betas", (0.9, 1.0)),
    ("betas", (0.9,)),
    ("betas", 0.9),
    ("eps", -1.0),
    ("weight_decay", -0.1),
    ("weight_decay", math.nan),
    ("decay", -0.1),
    ("timescale", 0),
    ("l2", -0.1),
    ("base_lr", -1.0),
    ("moments", "int8"),
    ("weight_bits", 8),
    ("differentiable", True),
]
TEXTS = [
    ("lr", "1e-3"),
    ("eps", "1e-8"),
    ("betas", ["0.9", "0.999"]),
    ("weight_decay", "1e-2"),
    ("decay", "1e-4"),
    ("base_lr", "1e-3"),
    ("amsgrad", "false"),
    ("corrected_decay", "false"),
    ("cautious_decay", "false"),
]


def two_groups(**second):
    return [{"params": weights()}, {"params": weights(), **second}]


@each(("key", "value"), BAD + TEXTS)
def test_a_bad_group_is_named_at_construction_or_when_added(key, value):
    with pytest.raises(ERRORS, match=f"group 1.*{key}"):
        dwindle.AdamW(two_groups(**{key: value}))
    optimizer = train(dwindle.AdamW(weights()), 1)
    before, group = snapshot(optimizer), {"params": weights(), key: value}
    with pytest.raises(ERRORS, match=f"group 1.*{key}"):
        optimizer.add_param_group(group)
    assert snapshot(optimizer) == before
    assert list(group) == ["params", key]


@each(("key", "value"), BAD + TEXTS)
def test_a_bad_edit_is_named_and_can_be_undone(key, value):
    edited, plain = (train(dwindle.AdamW(two_groups()), 1) for _ in range(2))
    group = edited.param_groups[1]
    original, group[key] = dict(group), value
    for _ in range(2):
        with pytest.raises(ERRORS, match=f"group 1.*{key}"):
            edited.step()
    group.clear()
    group.update(original)
    assert snapshot(train(edited, 1)) == snapshot(train(plain, 1))


@each("case", CASES)
def test_every_number_of_every_class_is_checked(case):
    for key in (key for key, value in case.build(weights()).defaults.items() if type(value) in (float, int)):
        with pytest.raises(ValueError, match=f"group 1.*{key}"):
            case.build(two_groups(**{key: -1.0}))


@each(("key", "value"), [*TEXTS, ("max_grad_norm", "1.0"), ("total_steps", "100")])
def test_text_in_the_constructor_is_called_text(key, value):
    with pytest.raises(TypeError, match=f"{key}.*text"):
        dwindle.AdamW(weights(), **{key: value})


@each(
    ("key", "value"),
    [
        *BAD[-8:],
        ("max_grad_norm", 0),
        ("max_grad_norm", -1),
        ("max_grad_norm", math.nan),
        ("total_steps", 0),
        ("schedule", "cosine"),
        ("moments", torch.bfloat16),
    ],
)
def test_a_bad_keyword_is_named(key, value):
    with pytest.raises(ERRORS, match=key):
        dwindle.AdamW(weights(), **{key: value})


@each(
    ("typo", "meant"),
    [("weight_decy", "weight_decay"), ("weight-decay", "weight_decay"), ("LR", "lr"), ("time_scale", "timescale")],
)
def test_a_misspelt_key_gets_a_suggestion(typo, meant):
    suggestion = f"{typo}.*'{meant}'"
    with pytest.raises(TypeError, match=suggestion):
        dwindle.AdamW(weights(), **{typo: 0.1})
    with pytest.raises(ValueError, match=f"group 1.*{suggestion}"):
        dwindle.AdamW(two_groups(**{typo: 0.1}))
    optimizer = train(dwindle.AdamW(two_groups()), 1)
    optimizer.param_groups[1][typo] = 0.1
    with pytest.raises(ValueError, match=f"group 1.*{suggestion}"):
        optimizer.step()


USERS_KEYS = (
    "name lr_scale lr_mult wd_mult decay_mult layer_decay lr_decay weight_decay_mult initial_lr max_lr min_lr swa_lr "
    "base_momentum max_momentum is_expert_parallel group_name layer_id step rank scale apply_wd WD_exclude use_muon "
    "weight_decay_end initial_weight_decay weight_decay_scale base_wd base_lrs_ratio no_decay fix_lr momentum"
)


def test_a_users_own_keys_pass():
    own = dict.fromkeys(USERS_KEYS.split(), 0.5) | {7: "a number as a key", "mask": np.ones(3), "mean": torch.ones(3)}
    marked, plain = (train(dwindle.AdamW([{"params": weights(), **keys}]), 2) for keys in (own, {}))
    marked.param_groups[0].update(mask=np.zeros(3), mean=torch.zeros(3))
    assert snapshot(train(marked, 2))["weights"] == snapshot(train(plain, 2))["weights"]


@each(("key", "value"), [("max_grad_norm", 1.0), ("schedule", dwindle.cosine(9)), ("total_steps", 9)])
def test_what_applies_to_the_whole_optimizer_is_refused_in_a_group(key, value):
    with pytest.raises(ValueError, match=f"group 1.*{key}.*constructor"):
        dwindle.AdamW(two_groups(**{key: value}), decay=0.01)
    optimizer = train(dwindle.AdamW(two_groups(), decay=0.01), 1)
    optimizer.param_groups[1][key] = value
    with pytest.raises(ValueError, match=f"group 1.*{key}.*constructor"):
        optimizer.step()


@each("lr", [1, np.float32(0.125), np.float64(0.125), torch.tensor(0.125), torch.tensor([0.125])])
def test_a_rate_may_be_any_kind_of_number(lr):
    twin = Twin(ADAMW, weights(torch.float64)).run(1)
    twin.set(0, "lr", lr)
    twin.run(1)


def test_betas_in_a_list_can_change_in_place():
    betas = [0.9, 0.99]
    twin = Twin(ADAMW, [{"params": weights(torch.float64), "betas": betas}]).run(2)
    betas[0] = 0.5
    twin.run(2)


def test_groups_can_be_replaced_reordered_and_removed():
    groups = [{"params": weights(torch.float64), "lr": lr, "eps": lr} for lr in (0.01, 0.02, 0.03)]
    twin = Twin(ADAMW, groups, decay=0.1).run(2)
    twin.optimizer.param_groups = [dict(group) for group in reversed(twin.optimizer.param_groups)]
    twin.run(2)
    twin.optimizer.zero_grad()
    del twin.optimizer.param_groups[0], twin.reference.groups[-1]
    twin.run(2)


def test_a_class_with_restarts_takes_no_other_schedule():
    with pytest.raises(TypeError, match="first_cycle"):
        CASE["AdamWR"].build(weights(), schedule=dwindle.cosine(9))


def test_an_unknown_kernel_is_named(monkeypatch):
    monkeypatch.setenv("DWINDLE_KERNEL", "cuda")
    with pytest.raises(ValueError, match=r"DWINDLE_KERNEL.*triton"):
        train(dwindle.AdamW(weights()), 1)


THEIR_OWN = {"base_lr": 1e-5, "decay_steps": 7, "no_weight_decay": True, "beta": 0.5, "clock": "noon"}
THEIR_OWN |= {"total_steps": 9, "max_grad_norm": 1e-3, "schedule": "warmup_linear", "norm_group": "layers"}


@each("case", IN_TORCH)
def test_a_program_for_torch_keeps_its_own_keys_whatever_their_names(case):
    runs = []
    for cls in (getattr(dwindle, case.name), case.in_torch):
        optimizer = train(cls([{"params": weights(torch.float64), **THEIR_OWN}], **case.keywords()), 2)
        optimizer.param_groups[0].update(total_steps=10, decay_steps=8)
        saved = copy.deepcopy(train(optimizer, 1).state_dict())
        optimizer.param_groups[0].update(total_steps=0, clock="dusk")
        with torch.optim.preserve_state_dtype_on_load():
            optimizer.load_state_dict(saved)
        runs.append(train(optimizer, 1))
    assert_close(*map(params_of, runs))
    assert runs[0].state_dict()["param_groups"] == runs[1].state_dict()["param_groups"]


@each("key", [{"decay": 0.9}, {"timescale": 2}])
def test_a_groups_decay_that_is_probably_the_users_own_factor_is_refused(key):
    with pytest.raises(ValueError, match=r"group 1.*rename"):
        dwindle.AdamW(two_groups(**key))
    optimizer = dwindle.AdamW(two_groups())
    optimizer.param_groups[1].update(key)
    with pytest.raises(ValueError, match=r"group 1.*rename"):
        train(optimizer, 1)
    assert dwindle.AdamW(two_groups(**key), **dict.fromkeys(key, 1)).describe()[1]["shrink"] >= 0.5


@each(("cls", "key"), [(dwindle.SGD, "dampening"), (dwindle.RMSprop, "alpha")])
def test_a_share_above_one_is_refused_in_a_group(cls, key):
    with pytest.raises(ValueError, match=f"group 1.*{key}"):
        cls(two_groups(**{key: 1.5}))


@each("key", ["lr", "eps", "betas"])
@each("value", {"None": None, "enormous": 10**400})
def test_none_and_an_enormous_number_are_named(key, value):
    value = (0.9, value) if key == "betas" else value
    with pytest.raises(ERRORS, match=key[:4]):
        dwindle.AdamW(weights(), **{key: value})
    with pytest.raises(ERRORS, match=f"group 1.*{key}"):
        dwindle.AdamW(two_groups(**{key: value}))
