"""`max_grad_norm` and `grad_norm`."""

import math

import pytest
import reference
import torch
from cases import (
    ADAMW,
    CASE,
    CASES,
    FLOAT32,
    IN_TORCH,
    STORAGE,
    STORAGES,
    Twin,
    assert_close,
    each,
    fill,
    params_of,
    snapshot,
    train,
    weights,
)

import dwindle


def exact_norm(params):
    return math.hypot(*(x for p in params if p.grad is not None for x in reference.exact(p.grad).flatten().tolist()))


@each("case", IN_TORCH)
@each("limit", [0.5, 9.0, math.inf])
def test_clipping_is_clip_grad_norm_inside_the_step(case, limit):
    ours = case.build(weights(torch.float64), max_grad_norm=limit)
    theirs = case.in_torch(weights(torch.float64), **case.keywords())
    assert ours.grad_norm is None
    for step in range(4):
        train(ours, 1, start=step)
        fill(params_of(theirs), step)
        assert_close(ours.grad_norm, torch.nn.utils.clip_grad_norm_(params_of(theirs), limit))
        theirs.step()
    assert_close(params_of(ours), params_of(theirs))


def test_one_norm_over_every_group_format_and_layout(kernel):
    storages = [FLOAT32, STORAGE["bfloat16"], STORAGE["float16-32-compact"], STORAGE["complex64"]]
    groups = [{"params": weights(storage.dtype, kernel), **storage.settings} for storage in storages]
    groups.append({"params": [weights(device=kernel)[0].detach()[:, ::2], *weights(device=kernel)]})
    twin = Twin(ADAMW, groups, max_grad_norm=1.0, eps=0.1)  # A large eps lets the gradient's size show.
    for _ in range(2):
        twin.fill()
        twin.params[0].grad = twin.params[0].grad.to_sparse()
        twin.params[-1].grad = None
        twin.step()
        assert twin.optimizer.grad_norm.item() == pytest.approx(exact_norm(twin.params), rel=1e-6)


@each(("dtype", "size"), [(torch.float16, 6e4), (torch.bfloat16, 1e25), (torch.float32, 1e25), (torch.float32, 1e36)])
def test_finite_gradients_whose_squares_overflow_are_clipped(dtype, size, kernel):
    twin = Twin(CASE["SGD"], weights(dtype, kernel), max_grad_norm=1.0)
    for p in twin.params:
        p.grad = torch.full_like(p, size)
    twin.step()
    assert twin.optimizer.grad_norm.item() == pytest.approx(exact_norm(twin.params), rel=1e-6)


@each("storage", STORAGES[:2] + STORAGES[4:5])
def test_the_norm_of_a_large_gradient_is_accurate(storage, fast_kernel):
    p = torch.zeros(3_000_001, dtype=storage.dtype, device=fast_kernel)
    p.grad = torch.full_like(p, 0.3)
    optimizer = dwindle.SGD([p], max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(p.grad[0].item() * math.sqrt(p.numel()), rel=1e-5)


def skip_one(optimizer, bad):
    """On a GPU the warning comes late, so that no step waits: reading the norm brings it out."""
    fill(params_of(optimizer), 0)
    params_of(optimizer)[-1].grad[-1] = bad
    with pytest.warns(UserWarning, match="skipped"):  # noqa: PT031
        optimizer.step()
        optimizer.grad_norm.item()  # This waits for the GPU.
        norm = optimizer.grad_norm.item()
    assert norm == pytest.approx(abs(bad), nan_ok=True)


@each("bad", [math.nan, math.inf, -math.inf])
@each("name", ["AdamWR", "SGD-dampened"])
def test_a_step_with_a_bad_gradient_is_skipped(name, bad, kernel):
    optimizer = train(CASE[name].build(weights(torch.bfloat16, kernel), max_grad_norm=1.0), 1)
    before = snapshot(optimizer)
    skip_one(optimizer, bad)
    assert snapshot(optimizer) == before


@each("case", CASES)
def test_a_skipped_first_step_leaves_no_trace(case):
    skipping, plain = (case.build(weights(torch.float64), max_grad_norm=1.0) for _ in range(2))
    skip_one(skipping, math.nan)
    skipping.load_state_dict(skipping.state_dict())
    assert snapshot(train(skipping, 3)) == snapshot(train(plain, 3))


def test_no_gradients_have_a_norm_of_zero(kernel):
    optimizer = ADAMW.build(weights(device=kernel), max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm == 0


def test_a_norm_that_was_read_keeps_its_value(kernel):
    optimizer = train(ADAMW.build(weights(device=kernel), max_grad_norm=1.0), 1)
    kept, expected = optimizer.grad_norm, exact_norm(params_of(optimizer))
    train(optimizer, 1, start=1)
    assert kept.item() == pytest.approx(expected)
