"""Saving and loading: with torch, between formats, and when the checkpoint is not what it should be."""

import contextlib
import copy
import math
import warnings
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from cases import (
    ADAMW,
    CASE,
    CASES,
    IN_TORCH,
    STORAGE,
    STORAGES,
    Twin,
    assert_close,
    bits,
    clones,
    each,
    params_of,
    snapshot,
    through_a_file,
    train,
    weights,
)
from torch import nn

import dwindle

REAL = STORAGES[:-1]
STORED = Path(__file__).parent / "checkpoints"


def in_torch(case, params, **settings):
    return case.in_torch(params, **case.keywords(**settings))


def saved_run(case=ADAMW, storage=STORAGE["float32"], **settings):
    optimizer = train(case.build(weights(storage.dtype), **storage.settings, **settings), 3)
    return optimizer, through_a_file(optimizer.state_dict())


def moments_of(state):
    keys = [key.removesuffix("_code") for key in state if key not in ("step", "mu_product", "weight_extra")]
    return {key: reference.stored_moment(state, key) for key in keys}


def assert_nearest_moments(state, source):
    """Each moment is the source's, to within half a place of its own format."""
    new, old = moments_of(state), moments_of(source)
    assert new.keys() == old.keys()
    for key, (value, gap) in new.items():
        assert ((value - old[key][0]).abs() <= 0.501 * gap).all(), key


@each("case", IN_TORCH)
def test_checkpoints_go_both_ways_with_torch(case):
    whole, moving = train(in_torch(case, weights(torch.float64)), 8), train(in_torch(case, weights(torch.float64)), 2)
    for start, cls in ((2, getattr(dwindle, case.name)), (5, case.in_torch)):
        saved = through_a_file(moving.state_dict())
        moving = cls(clones(params_of(moving)), weight_decay=0.2)  # All else comes from the checkpoint.
        with torch.optim.preserve_state_dtype_on_load(False):
            moving.load_state_dict(saved)
        train(moving, 3, start)
    # On loading, torch casts NAdam's float32 product of momenta to the parameter's dtype.
    assert_close(params_of(moving), params_of(whole), 1e-8 if case.name == "NAdam" else 1e-12)


@each("case", IN_TORCH)
@each("storage", STORAGES)
def test_to_torch_from_any_format_and_back(case, storage):
    ours, _ = saved_run(case, storage)
    before = snapshot(ours)
    wide = torch.promote_types(storage.dtype, torch.float32)
    exported = through_a_file(dwindle.to_torch(ours, wide))
    theirs = in_torch(case, clones(params_of(ours), wide))
    theirs.load_state_dict(exported)
    plain = train(in_torch(case, weights(wide)), 3)
    assert exported["param_groups"] == plain.state_dict()["param_groups"]
    for p, q, r in zip(*map(params_of, (ours, theirs, plain)), strict=True):
        assert theirs.state[q].keys() == plain.state[r].keys()
        for key, (value, _) in moments_of(ours.state.get(p, {})).items():
            assert torch.equal(reference.exact(theirs.state[q][key]), value)

    back = case.build(clones(params_of(ours)), **storage.settings)
    back.load_state_dict(exported)
    for p, q in zip(params_of(ours), params_of(back), strict=True):
        assert_nearest_moments(back.state.get(q, {}), ours.state.get(p, {}))
    train(theirs, 1)
    assert snapshot(ours) == before


@each("source", REAL)
def test_any_format_loads_into_any_other(source):
    first, saved = saved_run(storage=source)
    for target in REAL:
        twin = Twin(ADAMW, clones(params_of(first), target.dtype), **target.settings)
        twin.optimizer.load_state_dict(saved)
        for p, q in zip(params_of(first), twin.params, strict=True):
            old, new = first.state[p], twin.optimizer.state[q]
            assert sum(t.itemsize for key, t in new.items() if key != "step") == target.adam_bytes, target.id
            assert_nearest_moments(new, old)
            (weight, gap), (exact, _) = reference.stored_weight(q, new), reference.stored_weight(p, old)
            if source.dtype == target.dtype:
                assert ((weight - exact).abs() <= gap).all(), target.id
            twin.follow(q)
            twin.reference.steps[q] = 3
            twin.reference.moments[q] |= {key: value for key, (value, _) in moments_of(new).items()}
        twin.run(2)


@each("storage", REAL)
@each("dtype", [torch.float32, torch.bfloat16])
def test_torchs_adamw_loads_into_any_format_and_training_goes_on(storage, dtype):
    theirs = train(in_torch(ADAMW, weights(dtype)), 5)
    ours = ADAMW.build(clones(params_of(theirs), storage.dtype), **storage.settings)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        assert_nearest_moments(ours.state[p], theirs.state[q])
    for p, q in zip(params_of(train(ours, 2, 5)), params_of(train(theirs, 2, 5)), strict=True):
        assert_close(p.float(), q.float(), 0.03)


def test_an_old_torch_checkpoint_loads():
    """Before 1.12 the count was a Python number, and groups had fewer keys."""
    theirs = train(in_torch(ADAMW, weights(torch.float64)), 3)
    saved = through_a_file(theirs.state_dict())
    for key in ("maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"):
        del saved["param_groups"][0][key]
    for state in saved["state"].values():
        state["step"] = 3
    ours = ADAMW.build(clones(params_of(theirs)))
    ours.load_state_dict(saved)
    assert_close(params_of(train(ours, 2)), params_of(train(theirs, 2)))


def test_a_first_moment_too_large_for_compact_saturates():
    saved = saved_run()[1]
    saved["state"][0]["exp_avg"] *= 1e6
    optimizer = ADAMW.build(weights(), moments="compact")
    optimizer.load_state_dict(saved)
    (m, _), (v, _) = moments_of(optimizer.state[params_of(optimizer)[0]]).values()
    assert torch.equal(m.sign().float(), saved["state"][0]["exp_avg"].sign())
    assert ((m.abs() / v.sqrt() - 16).abs() < 1).all()


@each("storage", STORAGES)
def test_a_checkpoint_of_this_release_still_resumes(storage):
    stored = torch.load(STORED / f"{storage.id}.pt", weights_only=True)
    optimizer = dwindle.AdamWR(stored["weights"], first_cycle=4, **storage.settings)
    optimizer.load_state_dict(stored["optimizer"])
    for grads in stored["grads"]:
        for p, grad in zip(stored["weights"], grads, strict=True):
            p.grad = grad
        optimizer.step()
    assert_close(stored["weights"], stored["later"], 1e-14 if storage.dtype == torch.float64 else 0)


def test_a_later_format_is_refused():
    optimizer, saved = saved_run(storage=STORAGE["float32-compact"])
    assert_refused(optimizer, saved | {"format_version": 2}, "version")


@each("storage", STORAGES)
def test_a_checkpoint_has_only_torchs_two_keys(storage):
    assert list(saved_run(storage=storage)[1]) == ["state", "param_groups"]


@each("storage", [STORAGE["float32"], STORAGE["bfloat16-24-compact"]])
def test_loading_copies(storage):
    _, saved = saved_run(storage=storage, lr=torch.tensor(0.05))
    before = copy.deepcopy(saved)
    optimizer = ADAMW.build(weights(storage.dtype), **storage.settings)
    optimizer.load_state_dict(state_dict=saved)
    train(optimizer, 1).param_groups[0]["lr"].mul_(2)
    assert_close(saved["state"], before["state"], 0)
    assert saved["param_groups"] == before["param_groups"]


def test_going_back_to_an_earlier_checkpoint(kernel):
    optimizer = CASE["AdamWR"].build(weights(torch.bfloat16, kernel))
    for start in (0, 2):  # The first checkpoint has no state.
        saved, values = through_a_file(optimizer.state_dict()), clones(params_of(optimizer))
        expected = snapshot(train(optimizer, 2, start))
        torch._foreach_copy_([p.data for p in params_of(optimizer)], [p.data for p in values])
        optimizer.load_state_dict(saved)
        assert snapshot(train(optimizer, 2, start)) == expected


def test_torchs_hooks_run():
    (optimizer, saved), calls = saved_run(), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, state_dict: {"wrapped": state_dict})
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: state_dict["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["saving", "loaded"]
    assert_close(optimizer.state_dict()["wrapped"]["state"], saved["state"], 0)


@each(("name", "key", "value"), [("AdamW", "amsgrad", True), ("RMSprop", "momentum", 0.5), ("SGD", "momentum", 0.5)])
def test_a_checkpoint_saved_just_after_an_edit_loads(name, key, value):
    first, _ = saved_run(CASE[name])
    first.param_groups[0][key] = value
    resumed = CASE[name].build(clones(params_of(first)))
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert snapshot(train(resumed, 2)) == snapshot(train(first, 2))


def named(order, prefix=""):
    params = dict(zip("abc", weights(shapes=[(4,), (4,), (2, 3)]), strict=True))
    return [(prefix + name, params[name]) for name in order]


@each("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
def test_parameters_in_another_order_are_matched_by_name(prefix):
    first = train(ADAMW.build(named("abc", prefix)), 2)
    second = ADAMW.build(named("cba"))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert snapshot(second)["state"] == snapshot(first)["state"][::-1]
    assert second.param_groups[0]["param_names"] == list("cba")


def test_groups_in_another_order_are_matched_by_name():
    first = train(ADAMW.build([{"params": named("ab"), "lr": 0.1}, {"params": named("c"), "weight_decay": 0}]), 2)
    second = ADAMW.build([{"params": named("c"), "weight_decay": 0}, {"params": named("ba")}])
    second.load_state_dict(through_a_file(first.state_dict()))
    assert snapshot(second)["state"] == snapshot(first)["state"][::-1]
    assert [group["lr"] for group in second.param_groups] == [0.05, 0.1]


def assert_refused(optimizer, saved, cause):
    before = snapshot(optimizer)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before


def test_without_names_another_order_is_an_error_where_the_shapes_differ():
    assert_refused(train(ADAMW.build(weights()[::-1]), 1), saved_run()[1], "shape")


def test_a_name_on_one_side_only_is_an_error():
    other = ADAMW.build([*named("ab"), ("d", torch.zeros(2, 3))])
    assert_refused(other, train(ADAMW.build(named("abc")), 1).state_dict(), "'[cd]'")


def test_smaller_state_is_an_error_that_names_the_parameter_and_both_shapes():
    optimizer = train(ADAMW.build(named("abc")), 1)
    saved = through_a_file(optimizer.state_dict())
    saved["state"][2]["exp_avg_sq"] = torch.ones(2, 2)
    assert_refused(optimizer, saved, r"(?=.*'c')(?=.*\(2, 2\))(?=.*\(2, 3\))")


def _in_state(key, change):
    return lambda saved: saved["state"][1].update({key: change(saved["state"][1][key])})


def _in_group(**settings):
    return lambda saved: saved["param_groups"][0].update(settings)


def _as_a_model(saved):
    saved.clear()
    saved.update(nn.Linear(2, 2).state_dict())


DAMAGE = {
    "empty": (dict.clear, "state"),
    "a model's": (_as_a_model, "weight"),
    "no state": (lambda saved: saved.pop("state"), "state"),
    "no groups": (lambda saved: saved["param_groups"].clear(), "groups"),
    "a group too many": (lambda saved: saved["param_groups"].append({"params": []}), "groups"),
    "no params": (lambda saved: saved["param_groups"][0].pop("params"), "params"),
    "a parameter too few": (_in_group(params=[0]), "size"),
    "no betas": (lambda saved: saved["param_groups"][0].pop("betas"), "betas"),
    "negative rate": (_in_group(lr=-1.0), "lr"),
    "text as decay": (_in_group(weight_decay="0.1"), "weight_decay"),
    "negative clock": (_in_group(clock=-1), "clock"),
    "negative cycle": (_in_group(decay_steps=-4), "decay_steps"),
    "text as base rate": (_in_group(base_lr="0.1"), "base_lr"),
    "betas that compact cannot hold": (_in_group(betas=(0.9, 0.5)), "betas"),
    "keys turned to text": (lambda saved: saved.update(state={str(k): v for k, v in saved["state"].items()}), "state"),
    "list as state": (lambda saved: saved["state"].update({1: [1]}), "parameter 1"),
    "no count": (lambda saved: saved["state"][1].pop("step"), "step"),
    "no first moment": (lambda saved: saved["state"][1].pop("exp_avg_code"), "exp_avg"),
    "no second moment": (lambda saved: saved["state"][1].pop("exp_avg_sq_code"), "exp_avg_sq"),
    "None as a moment": (_in_state("exp_avg_code", lambda t: None), "exp_avg"),
    "negative count": (_in_state("step", lambda t: -t), "step"),
    "NaN as a count": (_in_state("step", lambda t: t * math.nan), "step"),
    "meta count": (_in_state("step", lambda t: t.to("meta")), "step"),
    "short moment": (_in_state("exp_avg_code", lambda t: t[:2]), "shape"),
    "short extra bits": (_in_state("weight_extra", lambda t: t[:2]), "shape"),
    "codes cast to floats": (_in_state("exp_avg_sq_code", torch.Tensor.bfloat16), "cast"),
    "codes widened": (_in_state("exp_avg_code", torch.Tensor.short), "exp_avg"),
    "codes narrowed": (_in_state("exp_avg_sq_code", torch.Tensor.char), "parameter 1"),
    "list as a moment": (_in_state("exp_avg_code", torch.Tensor.tolist), "exp_avg"),
    "meta moment": (_in_state("exp_avg_code", lambda t: t.to("meta")), "meta"),
}


@each(("damage", "cause"), DAMAGE)
def test_a_damaged_checkpoint_is_refused_and_nothing_changes(damage, cause):
    optimizer, saved = saved_run(CASE["AdamWR"], STORAGE["bfloat16-24-compact"], normalized_decay=0.05)
    damage(saved)
    assert_refused(train(optimizer, 1), saved, cause)


@each("damage", ["no count", "negative count", "NaN as a count", "meta count"])
def test_a_damaged_count_is_refused_without_a_schedule_too(damage):
    optimizer, saved = saved_run()
    DAMAGE[damage][0](saved)
    assert_refused(train(optimizer, 1), saved, "step")


@each("what", [None, "optimizer.pt", [1]])
def test_what_is_no_dict_is_refused(what):
    assert_refused(saved_run()[0], what, "checkpoint|dict")


@each("reader", CASES)
def test_another_algorithms_checkpoint_is_refused(reader):
    """Adam, NAdam and RAdam keep the same moments, so those may pass between them."""
    adams = {reference.adam, reference.nadam, reference.radam}
    for writer in CASES:
        if writer.rule != reader.rule and not {writer.rule, reader.rule} <= adams:
            optimizer = train(reader.build(weights(), weight_decay=0), 1)
            assert_refused(optimizer, saved_run(writer, weight_decay=0)[1], "checkpoint")


def test_sgdw_refuses_the_buffer_of_torchs_sgd():
    saved = train(torch.optim.SGD(weights(), momentum=0.9), 2).state_dict()
    assert_refused(dwindle.SGDW(weights()), saved, "rate")


def shrink(optimizer):
    return optimizer.describe()[0]["shrink"]


DECAYS = [{"weight_decay": 0.5}, {"decay": 0.02}, {"timescale": 10}, {"normalized_decay": 0.3, "total_steps": 100}]


@each("old", DECAYS)
@each("new", [{"weight_decay": 0}, {"decay": 0.001}, {"normalized_decay": 0.3, "total_steps": 400}])
def test_a_checkpoint_that_changes_the_decay_warns(old, new):
    first, saved = saved_run(**old)
    second = ADAMW.build(clones(params_of(first)), **new)
    with pytest.warns(UserWarning, match="decay") as caught:
        second.load_state_dict(saved)
    assert len(caught) == 1
    assert shrink(second) == pytest.approx(shrink(first))
    assert_close(params_of(train(second, 2)), params_of(train(first, 2)), 1e-6)


@each("decay", DECAYS)
def test_the_same_decay_loads_silently_under_another_rate(decay):
    first, _ = saved_run(**decay)
    first.param_groups[0]["lr"] = 0.01  # As a scheduler leaves it.
    second = ADAMW.build(weights(), lr=1e-3, betas=(0.5, 0.5), **decay)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert second.describe() == first.describe() or "weight_decay" in decay
    assert (shrink(second), second.param_groups[0]["betas"]) == (shrink(first), (0.9, 0.999))


@each("in_group", [False, True])
def test_the_warnings_advice_keeps_the_constructors_decay(in_group):
    groups = [{"params": weights(), **({"decay": 0.001} if in_group else {})}]
    optimizer = ADAMW.build(groups, **({} if in_group else {"decay": 0.001}))
    with pytest.warns(UserWarning, match=r"group\['decay'\]"):
        optimizer.load_state_dict(saved_run(decay=0.02)[1])
    optimizer.param_groups[0]["decay"] = 0.001
    assert shrink(optimizer) == pytest.approx(0.001)


def test_the_constructor_keeps_a_decay_of_the_other_kind():
    coupled = train(torch.optim.Adam(weights(), lr=0.05, weight_decay=0.3), 2)
    optimizer = ADAMW.build(weights(), decay=0.02)
    with pytest.warns(UserWarning, match="L2"):
        optimizer.load_state_dict(coupled.state_dict())
    assert (shrink(optimizer), optimizer.describe()[0]["l2"]) == (pytest.approx(0.02), None)
    assert snapshot(optimizer)["state"] == snapshot(coupled)["state"]

    optimizer = ADAMW.build(weights(), l2=0.3)
    with pytest.warns(UserWarning, match="decoupled"):
        optimizer.load_state_dict(saved_run(decay=0.02, cautious_decay=True)[1])
    assert (shrink(optimizer), optimizer.describe()[0]["l2"]) == (0, 0.3)


def test_a_warning_turned_into_an_error_changes_nothing():
    optimizer = train(ADAMW.build(weights(), decay=0.001), 1)
    before = snapshot(optimizer)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        optimizer.load_state_dict(saved_run(decay=0.02)[1])
    assert snapshot(optimizer) == before


def test_the_constructor_keeps_the_storage_and_the_schedule():
    first = ADAMW.build([{"params": weights(), "moments": "compact"}], schedule=lambda step: 0.5)
    second = ADAMW.build(weights(), schedule=dwindle.cosine(4))
    second.load_state_dict(through_a_file(train(first, 2).state_dict()))
    assert second.describe()[0]["lr"] == pytest.approx(0.025)
    assert {state["exp_avg"].dtype for state in train(second, 1).state.values()} == {torch.float32}


@each(
    ("name", "keywords"),
    [
        ("AdamW", {"decay": 0.02}),
        ("AdamW", {"timescale": 30, "max_grad_norm": 1e9}),
        ("AdamW", {"normalized_decay": 0.1, "schedule": dwindle.cosine(9, warmup=2)}),
        ("Adam-amsgrad", {"decay": 0.02}),
        ("RAdam", {"decay": 0.02}),
        ("SGD-dampened", {"l2": 0.02, "max_grad_norm": 1e9}),
    ],
)
def test_torch_goes_on_from_to_torch_with_the_same_steps(name, keywords):
    ours = train(CASE[name].build(weights(torch.float64), **keywords), 3)
    theirs = CASE[name].in_torch(clones(params_of(ours)))
    theirs.load_state_dict(through_a_file(dwindle.to_torch(ours)))
    scheduler = "schedule" in keywords and torch.optim.lr_scheduler.LambdaLR(theirs, keywords["schedule"], last_epoch=2)
    for step in range(3):
        assert_close(*(params_of(train(optimizer, 1, step)) for optimizer in (ours, theirs)))
        if scheduler:
            scheduler.step()


@each(
    ("name", "keywords", "cause"),
    [
        ("SGDW", {}, "SGDW"),
        ("AdamWR", {}, "AdamWR"),
        ("AdamW", {"l2": 0.1}, "l2"),
        ("SGD", {"decay": 0.1}, "decoupled"),
        ("RMSprop", {"decay": 0.1}, "decoupled"),
        ("Adagrad", {"decay": 0.1}, "decoupled"),
        ("AdamW", {"cautious_decay": True}, "cautious_decay"),
        ("AdamW", {"corrected_decay": True}, "corrected_decay"),
        ("AdamW", {"normalized_decay": 0.1, "schedule": dwindle.restarts(5)}, "restart"),
    ],
)
def test_to_torch_refuses_what_torch_cannot_express(name, keywords, cause):
    with pytest.raises(ValueError, match=cause):
        dwindle.to_torch(CASE[name].build(weights(), **keywords))


def test_the_exports_take_our_optimizers_only():
    with pytest.raises(TypeError, match="dwindle"):
        dwindle.to_torch(torch.optim.AdamW(weights()))


@each("storage", REAL[1:])
def test_full_weights(storage):
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model.to(storage.dtype, memory_format=torch.channels_last)[3].weight = model[2].weight
    optimizer = train(ADAMW.build([p for p in model.parameters() if p.dim() > 1], **storage.settings), 3)
    before, full = snapshot(optimizer), dwindle.full_weights(model, optimizer)
    assert list(full) == list(model.state_dict())
    for name, value in model.state_dict(keep_vars=True).items():
        if value.is_floating_point():
            assert (full[name].dtype, full[name].requires_grad) == (torch.float32, False)
            assert_close(full[name].double(), reference.stored_weight(value, optimizer.state.get(value, {}))[0], 1e-11)
        else:
            assert bits(full[name]) == bits(value)
    copy.deepcopy(model).float().load_state_dict(through_a_file(full))
    torch._foreach_zero_(list(full.values()))
    assert snapshot(optimizer) == before


@each("settings", [{"lr": np.float32(0.125)}, {"betas": UserList([0.5, np.float64(0.75)])}, {"betas": np.ones(2) / 2}])
def test_settings_of_any_type_are_saved_as_plain_numbers(settings):
    first = train(dwindle.AdamW([{"params": weights(), **settings}]), 1)
    torch.optim.lr_scheduler.StepLR(first, 5)
    resumed = dwindle.AdamW(clones(params_of(first)))
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert snapshot(train(resumed, 1))["weights"] == snapshot(train(first, 1))["weights"]


@each(
    ("name", "key"),
    [
        ("AdamW", "exp_avg_sq"),
        ("Adam-amsgrad", "max_exp_avg_sq"),
        ("Adagrad", "sum"),
        ("RMSprop-centered", "square_avg"),
    ],
)
def test_a_negative_or_missing_square_is_refused(name, key):
    optimizer, saved = saved_run(CASE[name])
    saved["state"][1][key][2] = -1e-9
    assert_refused(optimizer, saved, f"{key} for parameter 1")
    del saved["state"][1][key]
    assert_refused(optimizer, saved, f"{key} for parameter 1")


@each("case", IN_TORCH)
@each("preserve", [False, True])
def test_to_torch_suits_torch_on_the_same_bfloat16_model(case, preserve):
    ours, _ = saved_run(case, STORAGE["bfloat16-24-compact"])
    theirs = in_torch(case, clones(params_of(ours)))
    with torch.optim.preserve_state_dtype_on_load() if preserve else contextlib.nullcontext():
        theirs.load_state_dict(dwindle.to_torch(ours))
    for p, q in zip(params_of(train(ours, 1)), params_of(train(theirs, 1)), strict=True):
        assert_close(p, q, 0.05)


@each(
    ("source", "target"),
    [("bfloat16-32-float32", "bfloat16"), ("float32-bfloat16", "float32"), ("float32-compact", "float32")],
)
def test_saved_dtypes_are_preserved_when_torch_is_told_to(source, target):
    first, saved = saved_run(storage=STORAGE[source])
    optimizer = ADAMW.build(weights(STORAGE[target].dtype))
    with torch.optim.preserve_state_dtype_on_load():
        optimizer.load_state_dict(saved)
    old, new = ({key: t.dtype for key, t in o.state[params_of(o)[0]].items()} for o in (first, train(optimizer, 1)))
    assert all(new[key] == old[key] for key in old if key.startswith("exp_avg"))


def test_parameters_that_have_changed_groups_are_matched_by_name():
    first = train(ADAMW.build([{"params": named("ab")}, {"params": named("c"), "weight_decay": 0}]), 2)
    for groups in ([{"params": named("a")}, {"params": named("bc"), "weight_decay": 0}], [{"params": named("abc")}]):
        second = ADAMW.build(groups)
        second.load_state_dict(through_a_file(first.state_dict()))
        assert snapshot(second)["state"] == snapshot(first)["state"]


def test_a_whole_optimizer_pickled_by_the_first_release_goes_on():
    stored = torch.load(STORED / "pickled.pt", weights_only=False)
    assert_close(params_of(train(stored["optimizer"], 3, start=3)), stored["later"], 0)
