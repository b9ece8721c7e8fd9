"""Muon, against the float64 iteration and torch's. It meets the shared checks here, on matrices."""

import copy

import pytest
import reference
import torch
from cases import (
    DECOUPLED,
    STORAGE,
    STORAGES,
    Case,
    Twin,
    assert_close,
    clones,
    each,
    fill,
    params_of,
    snapshot,
    through_a_file,
    train,
    weights,
)

import dwindle
from dwindle.kernels import newton_schulz
from dwindle.optim import matrices

MUON = Case("Muon", reference.muon, {"momentum": 0.9}, DECOUPLED)
SHAPES = [(5, 15), (9, 4), (6, 6), (5, 15), (1, 7)]


@pytest.fixture(autouse=True)
def _in_float32(monkeypatch):
    """As on hardware without bfloat16, so that every machine can be held to the same tolerance."""
    monkeypatch.setattr(newton_schulz, "_has_bfloat16", lambda device: False)


def slack_for(storage):
    return 0.0 if storage.dtype == torch.float64 else 2e-4


@each("storage", STORAGES[:-1])
def test_steps_follow_the_reference(storage, kernel):
    twin = Twin(MUON, weights(storage.dtype, kernel, SHAPES[:4]), **storage.settings)
    for _ in range(2):
        twin.fill()
        twin.step(slack_for(storage))


OPTIONS = [
    {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
    {"normalized_decay": 0.1, "schedule": ("restarts", 2)},
    {"timescale": 9, "corrected_decay": True, "schedule": ("cosine", 9)},
    {"decay": 0.1, "cautious_decay": True},
    {"l2": 0.3, "max_grad_norm": 2.0},
]


@each("options", OPTIONS)
def test_every_option_in_a_whole_model(options, kernel, monkeypatch):
    monkeypatch.setattr(matrices, "CHUNK", {"cpu": 80})
    *plain, conv, stack, vector = weights(torch.float64, kernel, [*SHAPES, (4, 3, 2, 2), (3, 4, 5), (7,)])
    conv.data = conv.data.contiguous(memory_format=torch.channels_last)
    plain[1].data = plain[1].data.T.contiguous().T
    groups = [{"params": [*plain, conv]}, {"params": [stack], "stacked": True}, {"params": [vector], "use_muon": False}]
    Twin(MUON, groups, **options).run(3)


@each("shape", [(64, 64), (32, 128), (200, 8), (48, 64)])
@each("falloff", [0, 3])
@each("bfloat16", [False, True])
def test_it_is_no_further_from_float64_than_torchs(shape, falloff, bfloat16, monkeypatch):
    monkeypatch.setattr(newton_schulz, "_has_bfloat16", lambda device: bfloat16)
    grads = torch.randn(4, *shape) * torch.logspace(0, -falloff, shape[1])
    errors = []
    for cls in (dwindle.Muon, torch.optim.Muon):
        params = [torch.zeros(shape) for _ in grads]
        for p, grad in zip(params, grads, strict=True):
            p.grad = grad.clone()
        cls(params, lr=1).step()
        exact = torch.stack([reference.muon(grad.double(), {"momentum_buffer": 0}, 1, 1) for grad in grads])
        errors.append((torch.stack(params) + exact).norm() / exact.norm())
    assert errors[0] <= (1.1 if bfloat16 else 0.05) * errors[1]


def test_many_iterations_on_a_matrix_of_low_rank_stay_bounded():
    p = torch.zeros(16, 256)
    p.grad = torch.randn(16, 2) @ torch.randn(2, 256)
    dwindle.Muon([p], lr=1, ns_steps=30).step()
    assert torch.linalg.matrix_norm(p, 2) < 1.25


@each("storage", STORAGES[:-1])
def test_a_resume_a_copy_and_step_in_backward_are_equal_to_the_last_bit(storage):
    first = train(MUON.build(weights(storage.dtype, shapes=SHAPES[:3]), **storage.settings), 2)
    resumed, early = MUON.build(clones(params_of(first)), **storage.settings), copy.deepcopy(first)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    for optimizer in (first, resumed, early):
        optimizer.zero_grad()
        loss = sum(p.square().sum() for p in params_of(optimizer))
        optimizer.step_in_backward(loss) if optimizer is early else (loss.backward(), optimizer.step())
    assert snapshot(first) == snapshot(resumed) == snapshot(early)


def test_it_is_torchs_class_and_checkpoints_go_both_ways():
    ours, theirs = (cls(weights(shapes=SHAPES)) for cls in (dwindle.Muon, torch.optim.Muon))
    assert isinstance(ours, torch.optim.Muon)
    assert ours.state_dict() == theirs.state_dict()
    for source, target in ((theirs, ours), (ours, theirs)):
        target.load_state_dict(through_a_file(train(source, 2).state_dict()))
        assert snapshot(target)["state"] == snapshot(source)["state"]
    theirs.load_state_dict(dwindle.to_torch(train(ours, 1)))
    assert snapshot(theirs)["state"] == snapshot(ours)["state"]
    with pytest.raises(ValueError, match="momentum"):
        ours.load_state_dict(train(dwindle.SGDW(weights(shapes=SHAPES)), 1).state_dict())


@each("eps", [0, 1e-7])
def test_a_zero_gradient_gives_only_the_decay_even_in_bfloat16(eps):
    p = torch.ones(100, 100, dtype=torch.bfloat16)
    p.grad, optimizer = torch.zeros_like(p), dwindle.Muon([p], eps=eps)
    for _ in range(100):
        optimizer.step()
    assert p.float().mean() == pytest.approx(0.9999**100, abs=3e-4)


def test_a_vector_is_an_error_that_names_muon_groups():
    with pytest.raises(ValueError, match=r"'bias' of group 0.*muon_groups"):
        dwindle.Muon(torch.nn.Linear(3, 3).named_parameters())
    optimizer = dwindle.Muon([{"params": weights(), "use_muon": False}])
    optimizer.param_groups[0]["use_muon"] = True
    with pytest.raises(ValueError, match="muon_groups"):
        train(optimizer, 1)
    assert not optimizer.state


@each(("key", "value"), [("ns_steps", 100), ("ns_coefficients", (1, 2)), ("adjust_lr_fn", "rms"), ("momentum", -1)])
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(ValueError, match=key):
        dwindle.Muon(weights(shapes=SHAPES), **{key: value})


def test_scratch_does_not_grow_with_the_layers():
    sizes = []
    for layers in (10, 40):
        optimizer = train(dwindle.Muon(weights(shapes=[(128, 256)] * layers)), 1)
        (batch,) = optimizer._plans[None].batches.values()
        sizes.append(batch.kernels[0].chunks[0].stack.untyped_storage().nbytes())
    assert sizes[0] == sizes[1]


def test_the_adamw_groups_are_torchs_adamw():
    ours, theirs = weights(STORAGE["float64"].dtype), weights(torch.float64)
    for optimizer in (
        dwindle.Muon([{"params": ours, "use_muon": False}], betas=(0.8, 0.9)),
        torch.optim.AdamW(theirs, betas=(0.8, 0.9), weight_decay=0.1),
    ):
        fill(params_of(optimizer), 0)
        train(optimizer, 3)
    assert_close(ours, theirs)


def test_a_step_under_autocast_is_the_same():
    plain, cast = (dwindle.Muon(weights(shapes=[(8, 200), (3, 3)])) for _ in range(2))
    with torch.autocast("cpu"):
        train(cast, 1)
    assert snapshot(cast) == snapshot(train(plain, 1))
