"""A class that torch also has takes the same arguments and the same steps."""

import copy
import inspect
import re
import warnings

import pytest
import torch
from cases import IN_TORCH, assert_close, clones, each, fill, params_of, snapshot, train, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import dwindle

NAMES = sorted({case.name for case in IN_TORCH})
NUMBERS = {
    "lr": st.floats(1e-5, 0.1),
    "weight_decay": st.just(0) | st.floats(1e-4, 0.5),
    "betas": st.tuples(st.floats(0, 0.99), st.floats(0.5, 0.9999)),
    "eps": st.floats(1e-8, 0.1),
    "momentum": st.floats(0.1, 0.99),
    "dampening": st.floats(0, 1),
    "momentum_decay": st.floats(0, 0.1),
    "lr_decay": st.floats(0, 1),
    "alpha": st.floats(0.7, 0.999),
}
SWITCHES = dict.fromkeys(("maximize", "decoupled_weight_decay", "amsgrad"), st.booleans())
SHAPES = st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=3)
SCHEDULERS = [
    lambda o: lr_scheduler.LambdaLR(o, dwindle.restarts(3, warmup=1)),
    lambda o: lr_scheduler.StepLR(o, 2, 0.5),
    lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10, cycle_momentum=_has_momentum(o)),
]


def _has_momentum(optimizer):
    return bool(optimizer.defaults.keys() & {"betas", "momentum"})


def assert_same_run(ours, theirs, tolerance=1e-12):
    assert_close(params_of(ours), params_of(theirs), tolerance)
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        assert_close(ours.state.get(p, {}), theirs.state.get(q, {}), tolerance)


@each("case", IN_TORCH)
@settings(max_examples=15)
@given(data=st.data())
def test_random_runs_agree(case, data):
    accepted = inspect.signature(case.in_torch).parameters
    options = {key: NUMBERS[key] for key in case.keywords() if key in NUMBERS}
    options |= {key: strategy for key, strategy in SWITCHES.items() if key in accepted}
    keywords = case.keywords(**data.draw(st.fixed_dictionaries(options)))
    groups = data.draw(st.lists(st.tuples(SHAPES, st.fixed_dictionaries({}, optional=options)), min_size=1, max_size=3))
    make_scheduler, resting = data.draw(st.sampled_from(SCHEDULERS)), data.draw(st.integers(0, 2**40))
    runs = []
    for cls in (getattr(dwindle, case.name), case.in_torch):
        optimizer = cls([{"params": weights(torch.float64, shapes=s), **own} for s, own in groups], **keywords)
        scheduler, params = make_scheduler(optimizer), params_of(optimizer)
        for step in range(8):
            optimizer.zero_grad()
            fill([p for i, p in enumerate(params) if (resting >> (3 * step + i)) % 4 != 3], step)
            optimizer.step()
            scheduler.step()
        runs.append(optimizer)
    assert_same_run(*runs)


@each("case", IN_TORCH)
@each(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.complex128, 1e-12), (torch.float32, 2e-5)])
def test_long_runs_agree(case, dtype, tolerance):
    ours = train(case.build(weights(dtype), lr=1e-3), 60)
    assert_same_run(ours, train(case.in_torch(weights(dtype), **case.keywords(lr=1e-3)), 60), tolerance)


@each("name", NAMES)
def test_arguments_defaults_and_keys_are_torchs(name):
    ours, theirs = getattr(dwindle, name), getattr(torch.optim, name)
    assert issubclass(ours, theirs)
    mine, its = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values() if p.kind != p.VAR_KEYWORD]
        for cls in (ours, theirs)
    )
    assert mine[: len(its)] == its
    a, b = (cls(weights(torch.float64)) for cls in (ours, theirs))
    assert a.defaults == b.defaults
    assert snapshot(a) == snapshot(b)
    assert train(a, 3).state_dict().keys() == train(b, 3).state_dict().keys()
    assert a.state_dict()["param_groups"] == b.state_dict()["param_groups"]
    assert_same_run(a, b)


@each("case", IN_TORCH)
def test_foreach_and_fused_change_nothing(case):
    plain = snapshot(train(case.build(weights()), 2))
    for flag in {"foreach", "fused"} & inspect.signature(case.in_torch).parameters.keys():
        flagged = snapshot(train(case.build(weights(), **{flag: True}), 2))
        assert (flagged["weights"], flagged["state"]) == (plain["weights"], plain["state"])


@pytest.fixture(scope="module")
def torchs_cases():
    """The import forbids setting torch.backends' flags, and the context takes that back."""
    with getattr(torch.backends, "__allow_nonbracketed_mutation")(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_optimizers import optim_db
    return {info.name: info for info in optim_db}


@each("name", NAMES)
def test_torchs_constructor_cases(name, torchs_cases):
    inputs = torchs_cases[name].optim_inputs_func(device="cpu", dtype=torch.float32)
    assert inputs
    for case in inputs:
        classes = getattr(dwindle, name), getattr(torch.optim, name)
        runs = [train(cls(weights(torch.float64), **copy.deepcopy(case.kwargs)), 7) for cls in classes]
        float32_settings = any(map(torch.is_tensor, [*case.kwargs.values(), *case.kwargs.get("betas", ())]))
        assert_same_run(*runs, 1e-6 if float32_settings else 1e-12)


@each("name", NAMES)
def test_torchs_error_cases(name, torchs_cases):
    inputs = torchs_cases[name].optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert inputs
    for case in inputs:
        given = case.optimizer_error_input
        assert case.error_on.name == "CONSTRUCTION_ERROR"
        with pytest.raises(case.error_type, match=re.compile(case.error_regex)):  # A warning is raised too.
            getattr(dwindle, name)(weights() if given.params is None else given.params, **given.kwargs)


@each("case", [case for case in IN_TORCH if not case.id.startswith("SGD-")])  # torch's SGD starts two buffers.
def test_a_parameter_listed_twice_is_stepped_twice(case):
    runs = []
    for cls in (getattr(dwindle, case.name), case.in_torch):
        with pytest.warns(UserWarning, match="duplicate parameters"):
            optimizer = cls(2 * weights(torch.float64), **case.keywords())
        runs.append(train(train(optimizer, 1), 2))
    assert_same_run(*runs)


@each("case", IN_TORCH)
def test_a_group_added_later_agrees(case):
    if case.name == "Adagrad" and torch.__version__ < "2.13":
        pytest.skip("older versions of torch's Adagrad fail on a later group")
    runs = []
    for cls in (getattr(dwindle, case.name), case.in_torch):
        optimizer = train(cls(weights(torch.float64), **case.keywords()), 2)
        optimizer.add_param_group({"params": weights(torch.float64), "lr": 0.01})
        runs.append(train(optimizer, 3))
    assert_same_run(*runs)


def test_momentum_turned_on_and_off_agrees():
    runs = [cls(weights(torch.float64), lr=0.1, dampening=0.5) for cls in (dwindle.SGD, torch.optim.SGD)]
    for momentum in (0, 0.9, 0, 0.5):
        for optimizer in runs:
            optimizer.param_groups[0]["momentum"] = momentum
            train(optimizer, 2)
        assert_same_run(*runs)


def test_settings_held_in_tensors_are_read_at_every_step():
    lr, betas = torch.tensor(0.5, dtype=torch.float64), tuple(torch.tensor([0.9, 0.99], dtype=torch.float64))
    runs = [cls(weights(torch.float64), lr=lr, betas=betas) for cls in (dwindle.AdamW, torch.optim.AdamW)]
    for step in range(4):
        for optimizer in runs:
            train(optimizer, 1, start=step)
        lr *= 0.5
        betas[0].mul_(0.9)
    assert_same_run(*runs)


def test_the_closure_runs_first_with_gradients_enabled():
    params = weights(torch.float64)
    ours, theirs = dwindle.AdamW(params), torch.optim.AdamW(clones(params))
    losses = []
    for optimizer in (ours, theirs):

        def closure(optimizer=optimizer):
            loss = sum(p.square().sum() for p in params_of(optimizer))
            loss.backward()
            return loss

        with torch.no_grad():
            losses.append(optimizer.step(closure))
    assert losses[0] == losses[1]
    assert_same_run(ours, theirs)


def test_zero_grad_agrees():
    for set_to_none in (True, False):
        grads = []
        for cls in (dwindle.SGD, torch.optim.SGD):
            params = weights(shapes=[(3,)] * 4)
            fill(params[:1], 0)
            params[1].grad = torch.ones(3).to_sparse()
            params[2].grad = 2 * params[2]  # As after create_graph=True.
            cls(params).zero_grad(set_to_none)
            grads.append([p.grad if p.grad is None else (p.grad.to_dense().tolist(), p.grad.grad_fn) for p in params])
        assert grads[0] == grads[1]
