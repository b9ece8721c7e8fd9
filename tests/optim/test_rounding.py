"""Decay and updates that other optimizers lose to rounding."""

import copy
import pickle
import platform

import pytest
import reference
import torch
from cases import ADAMW, CASE, CASES, STORAGES, Twin, clones, each, params_of, snapshot, through_a_file, train, weights

import dwindle

NARROW = [storage for storage in STORAGES if storage.dtype.itemsize == 2]


def steady(optimizer, grad, steps):
    (p,) = params_of(optimizer)
    p.grad = torch.full_like(p, grad)
    for _ in range(steps):
        optimizer.step()
    return reference.stored_weight(p, optimizer.state[p])[0]


def ones(dtype, device="cpu"):
    return [torch.ones(10_000, dtype=dtype, device=device, requires_grad=True)]


@each("storage", NARROW)
def test_idle_16_bit_weights_decay(storage, fast_kernel):
    optimizer = dwindle.AdamW(ones(storage.dtype, fast_kernel), lr=1e-3, weight_decay=0.1, **storage.settings)
    assert steady(optimizer, 0, 1000).mean() == pytest.approx(0.9048, abs=7e-4)


@each("storage", NARROW)
def test_16_bit_weights_take_small_updates(storage, fast_kernel):
    optimizer = dwindle.AdamW(ones(storage.dtype, fast_kernel), lr=1e-4, weight_decay=0, **storage.settings)
    assert steady(optimizer, 1, 500).mean() == pytest.approx(0.95, abs=7e-4)


@each("lr", [2e-5, 1e-5, 5e-6, 2e-6])
def test_float32_weights_get_the_decay_asked_for(lr, fast_kernel):
    start = (0.02 * torch.randn(50_000)).to(fast_kernel)
    decayed, free = clones([start, start])
    optimizer = dwindle.AdamW([{"params": [decayed]}, {"params": [free], "weight_decay": 0}], lr=lr, weight_decay=0.01)
    for _ in range(100):
        decayed.grad = free.grad = torch.randn_like(start)
        optimizer.step()
    shrink = (free - decayed).double() @ start.double() / start.double().square().sum()
    assert shrink.item() / (100 * lr * 0.01) == pytest.approx(1, abs=0.005)


@each("moments", ["bfloat16", "compact"])
def test_a_narrow_second_moment_comes_down(moments, fast_kernel):
    (p,) = ones(torch.bfloat16, fast_kernel)
    optimizer = dwindle.AdamW([p], moments=moments)
    steady(optimizer, 1.25, 1000)
    steady(optimizer, 0.125, 3000)
    expected = 1.25**2 * (1 - 0.999**1000) * 0.999**3000 + 0.125**2 * (1 - 0.999**3000)
    assert reference.stored_moment(optimizer.state[p], "exp_avg_sq")[0].mean() == pytest.approx(expected, rel=0.01)


@each("case", CASES)
def test_only_the_decay_acts_on_float16_weights_without_a_gradient(case):
    default_eps = {"eps": 1e-8} if "eps" in case.settings else {}
    weight = steady(case.build(ones(torch.float16), decay=0.25, **default_eps), 0, 1)
    assert (weight == 0.75).all()


EVEN, OUTLIER = torch.arange(2048) % 2 == 0, torch.arange(2048) % 256 == 0
UNEVEN_GRADIENTS = {
    "every other falls tenfold": (1.0, torch.where(EVEN, 0.1, 1.0), EVEN),
    "one in 256 is 3,000 times the rest": (1 + 2999 * OUTLIER, 1 + 2999 * OUTLIER, ~OUTLIER),
}


@each(("early", "late", "watched"), UNEVEN_GRADIENTS)
def test_compact_steps_are_close_to_exact_ones(early, late, watched, fast_kernel):
    params = [torch.zeros(2048, dtype=dtype, device=fast_kernel) for dtype in (torch.float32, torch.float64)]
    optimizer = dwindle.AdamW([{"params": params[:1], "moments": "compact"}, {"params": params[1:]}], weight_decay=0)
    taken = []
    for step in range(3500):
        grad = ((torch.randn(2048) + 0.3) * (early if step < 1000 else late)).to(fast_kernel)
        for p in params:
            p.zero_().grad = grad.to(p.dtype)
        optimizer.step()
        if step >= 3400:
            taken.append(torch.stack([p.cpu().double()[watched] for p in params]))
    compact, exact = torch.cat(taken, dim=1)
    assert compact.mean() / exact.mean() == pytest.approx(1, abs=0.02)
    assert (compact - exact).norm() / exact.norm() < 0.15


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="only x86 is slowed by them")
@each("storage", STORAGES[:5])
def test_fading_momentum_never_becomes_denormal(storage):
    (p,) = weights(storage.dtype, shapes=[(70,)])
    optimizer = train(dwindle.AdamW([p], betas=(0.5, 0.6), **storage.settings), 1)
    p.grad.zero_()
    smallest = torch.finfo(storage.dtype).smallest_normal
    for _ in range(200):
        for _ in range(8):
            optimizer.step()
        for moment in optimizer.state[p].values():
            assert not moment.is_floating_point() or not ((moment != 0) & (moment.abs() < smallest)).any()
    assert reference.stored_moment(optimizer.state[p], "exp_avg")[0].abs().max() < 1e-20


@each("name", ["SGD", "SGD-dampened"])
@each("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_sgd_with_fused_moves_every_weight(name, dtype):
    Twin(CASE[name], weights(dtype, shapes=[(1000,)]), lr=0.5, fused=True).run(2)


@each("storage", NARROW)
def test_rounding_neither_reads_nor_moves_torchs_generator(storage):
    runs = []
    for seed in (1, 2):
        generator = torch.manual_seed(seed).get_state()
        runs.append(snapshot(train(ADAMW.build(weights(storage.dtype), **storage.settings), 3)))
        assert torch.equal(torch.get_rng_state(), generator)
    assert runs[0] == runs[1]


@each("start", {"from the first step": 0, "past what a float32 counts": 2**24})
def test_rounding_differs_between_elements_steps_and_parameters(start):
    """Each step takes half of a bfloat16's last place, so a weight moves as a fair coin falls."""
    params = [torch.empty(20_000, dtype=torch.bfloat16) for _ in range(3)]
    optimizer, coins = dwindle.SGD(params, lr=2**-9), []
    for _ in range(4):
        for p in params:
            p.fill_(1).grad = torch.ones_like(p)
        optimizer.step()
        coins += [(p < 1).double() for p in params]
        for state in optimizer.state.values():
            state["step"].clamp_(min=start)
    coins += [coins[0].roll(shift) for shift in (1, 2, 16, 128, 4096)]
    assert (torch.stack(coins).mean(dim=1) - 0.5).abs().max() < 0.015
    assert (torch.corrcoef(torch.stack(coins)) - torch.eye(len(coins))).abs().max() < 0.035


@each("storage", NARROW)
def test_a_weight_with_no_update_keeps_its_value(storage):
    every = torch.arange(-(2**15), 2**15).short().view(storage.dtype)
    usual = every.isnan() | (every == 0) | (every.float().abs() >= torch.finfo(torch.float32).smallest_normal)
    (p,) = clones([every[usual]])
    steady(dwindle.AdamW([p], weight_decay=0, **storage.settings), 0, 3)
    torch.testing.assert_close(p.detach(), every[usual], rtol=0, atol=0, equal_nan=True)


@each("storage", [storage for storage in NARROW if "weight_bits" in storage.settings])
def test_extra_bits_of_overwritten_weights_are_harmless(storage):
    model = torch.nn.ParameterList(weights(storage.dtype))
    twin = Twin(ADAMW, list(model), **storage.settings).run(3)
    with torch.no_grad():
        model[0].zero_()
    assert dwindle.full_weights(model, twin.optimizer)["0"].abs().max() <= 2**-25
    twin.follow(model[0])
    twin.run(1)
    assert model[0].abs().median() > 1e-3


@each("storage", [storage for storage in NARROW if "weight_bits" in storage.settings])
def test_the_model_sees_the_nearest_16_bits(storage):
    (p,) = weights(storage.dtype, shapes=[(5000,)])
    optimizer = train(ADAMW.build([p], **storage.settings), 3)
    full = reference.stored_weight(p, optimizer.state[p])[0]
    assert (full != p).float().mean() > 0.9
    assert ((full - p).abs() <= (full - full.to(storage.dtype)).abs()).all()


def _new_optimizer(optimizer):
    return dwindle.AdamW(params_of(optimizer), lr=1e-3, weight_decay=0.1)


def _cleared(optimizer):
    optimizer.state.clear()
    return optimizer


def _round_trip_of_a_new_one(optimizer):
    """As Accelerate does before the first step."""
    new = _new_optimizer(optimizer)
    new.load_state_dict(through_a_file(new.state_dict()))
    return new


@each("reset", {f.__name__: f for f in (_new_optimizer, _cleared, _round_trip_of_a_new_one)})
def test_the_noise_goes_on_when_the_state_is_reset(reset, fast_kernel):
    optimizer = dwindle.AdamW(ones(torch.bfloat16, fast_kernel), lr=1e-3, weight_decay=0.1)
    for _ in range(100):
        weight = steady(optimizer, 0, 10)
        optimizer = reset(optimizer)
    assert weight.mean() == pytest.approx(0.9048, abs=7e-4)
    assert (weight - 0.9999**1000).square().mean().sqrt() == pytest.approx(0.018, abs=0.002)


@each("case", CASES)
@each("steps", [0, 2])
def test_a_run_whose_state_was_reset_resumes_and_copies_to_the_last_bit(case, steps):
    first = train(case.build(weights(torch.bfloat16)), 3)
    train(_cleared(first), steps)
    resumed = case.build(clones(params_of(first)))
    resumed.load_state_dict(through_a_file(first.state_dict()))
    copies = resumed, copy.deepcopy(first), pickle.loads(pickle.dumps(first))
    expected = snapshot(train(first, 2))
    assert [snapshot(train(other, 2)) == expected for other in copies] == [True] * 3


def test_optimizers_of_one_parameter_each_round_independently():
    optimizers = [dwindle.SGD(ones(torch.bfloat16), lr=2**-9) for _ in range(4)]
    coins = torch.stack([steady(optimizer, 1, 1) < 1 for optimizer in optimizers]).double()
    assert (torch.corrcoef(coins) - torch.eye(4)).abs().max() < 0.04


@each("source", [torch.bfloat16, torch.float16])
@each("target", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_extra_bits_join_the_weight_when_the_model_is_cast(source, target):
    model = torch.nn.ParameterList([(1 + torch.rand(500)).to(source)])
    optimizer = train(dwindle.AdamW(model.parameters(), weight_bits=32), 3)
    before = reference.stored_weight(model[0], optimizer.state[model[0]])[0]
    model.to(target)
    optimizer.param_groups[0]["lr"] = 0.0
    state = train(optimizer, 1).state[model[0]]
    assert ("weight_extra" in state) == (target.itemsize == 2)
    lost_in_the_cast = 2**-7 if (source, target) == (torch.float16, torch.bfloat16) else 0
    assert (reference.stored_weight(model[0], state)[0] - before).abs().max() <= lost_in_the_cast + 2**-22


@each("keys", [("exp_avg", "exp_avg_sq"), ("exp_avg",), ("exp_avg_sq",)])
def test_moments_written_beside_compact_ones_are_obeyed(keys):
    """As ReLoRA resets them."""
    optimizer = train(dwindle.AdamW(weights(), moments="compact"), 3)
    p = params_of(optimizer)[0]
    state = optimizer.state[p]
    m, v = (reference.stored_moment(state, key)[0] for key in ("exp_avg", "exp_avg_sq"))
    written = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": 4 * v.float().view(p.shape)}
    state.update({key: written[key] for key in keys})
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert state.keys() == {"step", "exp_avg_code", "exp_avg_sq_code"}
    for key, old, beta in (("exp_avg", m, 0.9), ("exp_avg_sq", v, 0.999)):
        expected, (stored, gap) = (
            beta * written[key].double() if key in keys else beta * old,
            reference.stored_moment(state, key),
        )
        assert ((stored - expected).abs() <= 2 * gap).all()


@each("name", ["AdamW", "NAdam", "RAdam", "Adagrad", "RMSprop"])
@each("eps", [0, 1e-30])
@each("grad", [1e-18, 1e-25])
def test_a_gradient_whose_square_underflows_takes_no_giant_step(name, eps, grad, kernel):
    p = torch.zeros(3, device=kernel)
    p.grad = torch.full_like(p, grad)
    getattr(dwindle, name)([p], lr=1e-3, eps=eps).step()
    assert p.abs().max() <= (1e-2 if name == "RMSprop" else 1.06e-3)
