"""The optax front end, against optax's own AdamW and against the torch classes."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dwindle
from dwindle.optax import adamw, adamwr, sgdw, sgdwr

LR, STEPS = 0.01, 9
CLASSES = {adamw: "AdamW", sgdw: "SGDW", adamwr: "AdamWR", sgdwr: "SGDWR"}


def tree(seed):
    rng = np.random.default_rng(seed)
    return {"b": rng.standard_normal(3, np.float32), "w": rng.standard_normal((4, 3), np.float32)}


def run(optimizer, edit=lambda t, state: None, compiled=jax.jit):
    @compiled
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = tree(0)
    state = optimizer.init(params)
    for t in range(STEPS):
        edit(t, state)
        params, state = step(params, state, tree(t + 1))
    return params


def run_torch(name, edit=lambda t, group: None, **options):
    params = {key: torch.tensor(value) for key, value in tree(0).items()}
    optimizer = getattr(dwindle, name)(params.values(), lr=LR, **options)
    for t in range(STEPS):
        edit(t, optimizer.param_groups[0])
        for key, grad in tree(t + 1).items():
            params[key].grad = torch.tensor(grad)
        optimizer.step()
    return {key: value.numpy() for key, value in params.items()}


def assert_near(a, b):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=2e-6, atol=2e-6), a, b)


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": 1.0, "eps": 100.0},  # Shows the default decay.
        {"b1": 0.8, "b2": 0.9, "eps": 1e-3, "eps_root": 0.1, "weight_decay": 0.5},
        {"learning_rate": optax.warmup_cosine_decay_schedule(0, LR, 2, 8), "weight_decay": lambda t: 0.1 * t},
        {"weight_decay": 0.5, "mask": {"b": False, "w": True}},
        {"weight_decay": 0.5, "mask": lambda params: jax.tree.map(lambda p: p.ndim > 1, params)},
        {"weight_decay": 0.5, "mask": False},
    ],
)
def test_adamw_replaces_optaxs(options):
    options = {"learning_rate": LR} | options
    assert_near(run(adamw(**options)), run(optax.adamw(**options)))


CASES = [
    (adamw, {"decay": 0.01, "schedule": dwindle.cosine(12, floor=0.1, warmup=2)}),
    (adamw, {"normalized_decay": 0.05, "total_steps": 25}),
    (adamw, {"timescale": 50, "base_lr": 2 * LR, "corrected_decay": True, "schedule": dwindle.step_drop([4])}),
    (adamw, {"l2": 0.5}),
    (adamw, {"weight_decay": 0.5, "cautious_decay": True}),
    (sgdw, {}),
    (sgdw, {"momentum": 0.5, "decay": 0.01, "weight_decay": 0, "schedule": dwindle.step_drop([3, 6], 0.5)}),
    (adamwr, {"first_cycle": 2}),
    (adamwr, {"first_cycle": 3, "cycle_mult": 1.5, "floor": 0.1, "warmup": 1, "normalized_decay": 0.1}),
    (sgdwr, {"first_cycle": 4, "cycle_mult": 1}),
    (sgdwr, {"first_cycle": 2, "weight_decay": 0.5}),
]


@pytest.mark.parametrize(("make", "options"), CASES)
def test_agrees_with_the_torch_class_with_and_without_injection(make, options):
    expected = run_torch(CLASSES[make], **options)
    assert_near(run(make(LR, **options)), expected)
    options = {key: value for key, value in options.items() if value != 0}
    assert_near(run(optax.inject_hyperparams(make)(LR, **options)), expected)


def test_without_jit_and_in_float64():
    options = {"first_cycle": 2, "decay": 0.01}
    expected = run_torch("AdamWR", **options)
    assert_near(run(adamwr(LR, **options), compiled=lambda f: f), expected)
    with jax.enable_x64():
        narrow = run(adamwr(LR, **options))
        theta, optimizer = jnp.ones(1, jnp.float64), adamw(LR, decay=1e-12)
        update, _ = optimizer.update(0 * theta, optimizer.init(theta), theta)
        assert 1 - optax.apply_updates(theta, update).item() == pytest.approx(1e-12, rel=1e-3, abs=0)
    assert narrow["w"].dtype == jnp.float32
    assert_near(narrow, expected)


def test_an_injected_rate_moves_the_decay_as_a_torch_scheduler_does():
    def halve(t, state):
        state.hyperparams["learning_rate"] = jnp.float32(LR / 2**t)

    expected = run_torch("AdamW", lambda t, group: group.update(lr=LR / 2**t), decay=0.01)
    assert_near(run(optax.inject_hyperparams(adamw)(LR, decay=0.01), halve), expected)
    assert_near(run(adamw(lambda t: LR / 2**t, decay=0.01, base_lr=LR)), expected)


def test_an_injected_rate_may_end_at_zero_but_not_start_there():
    optimizer = optax.inject_hyperparams(sgdw)(lambda t: LR * (t == 0), decay=0.25)
    theta = jnp.ones(())
    first, state = optimizer.update(0 * theta, optimizer.init(theta), theta)
    assert_near((first, optimizer.update(0 * theta, state, theta)[0]), (-0.25, 0))
    with pytest.raises(ValueError, match="base_lr="):
        optax.inject_hyperparams(sgdw)(lambda t: LR * t, decay=0.25).init(theta)


@pytest.mark.parametrize("compiled", [jax.jit, lambda f: f])
def test_an_injected_warm_up_is_noticed(compiled):
    optimizer = optax.inject_hyperparams(adamw)(optax.linear_schedule(LR / 25, LR, 5), decay=1e-4)
    with pytest.warns(UserWarning, match="base_lr="):
        jax.block_until_ready(run(optimizer, compiled=compiled))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.chain(optax.clip_by_global_norm(0.5), tx, optax.scale(0.5)),
        lambda tx: optax.partition({"ours": tx, "frozen": optax.set_to_zero()}, {"w": "ours", "b": "frozen"}),
        lambda tx: optax.MultiSteps(tx, 3),
        lambda tx: optax.apply_if_finite(tx, 1),
    ],
)
def test_composes_as_optaxs_does(wrap):
    assert_near(run(wrap(adamw(LR, decay=0.5 * LR))), run(wrap(optax.adamw(LR, weight_decay=0.5))))


def test_a_sweep_under_vmap_and_the_states_map_over_parameters():
    def final(rate):
        return run(adamw(rate, decay=0.01), compiled=lambda f: f)

    assert_near(jax.tree.map(lambda x: x[1], jax.vmap(final)(jnp.array([1.0, LR]))), run_torch("AdamW", decay=0.01))
    optimizer = adamw(LR)
    shapes = optax.tree_map_params(optimizer, jnp.shape, optimizer.init(tree(0)))
    assert shapes.moments["exp_avg_sq"] == {"b": (3,), "w": (4, 3)}


def test_a_missing_gradient_and_an_infinite_weight_stay():
    params = {"frozen": jnp.ones(2), "mask": jnp.array([-jnp.inf, 1]), "narrow": jnp.array([jnp.inf], jnp.bfloat16)}
    optimizer = adamw(LR, decay=0.5)
    grads = jax.tree.map(jnp.zeros_like, params) | {"frozen": None}
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    assert updates.pop("frozen") is None
    assert_near(updates, {"mask": np.array([0, -0.5]), "narrow": np.zeros(1)})


def repeat(optimizer, theta, grad, steps):
    def step(_, carry):
        update, state = optimizer.update(grad, carry[1], carry[0])
        return optax.apply_updates(carry[0], update), state

    return jax.lax.fori_loop(0, steps, step, (theta, optimizer.init(theta)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("grad", "lr", "weight_decay", "steps", "mean"), [(0, 1e-3, 0.1, 1000, 0.9048), (1, 1e-4, 0, 500, 0.95)]
)
def test_16_bit_weights_keep_small_steps(dtype, grad, lr, weight_decay, steps, mean):
    theta = jnp.ones(4096, dtype)
    theta, state = repeat(adamw(lr, weight_decay=weight_decay), theta, grad * theta, steps)
    assert (theta.dtype, state.moments["exp_avg_sq"].dtype) == (dtype, jnp.bfloat16)
    assert theta.astype(jnp.float32).mean() == pytest.approx(mean, abs=1e-3)


def test_16_bit_weights_under_apply_if_finite_with_float32_gradients():
    theta = jnp.ones(4096, jnp.bfloat16)
    optimizer = optax.apply_if_finite(adamw(1e-3, weight_decay=0.1), 1)
    theta, _ = repeat(optimizer, theta, optax.tree.cast(0 * theta, jnp.float32), 1000)
    assert theta.astype(jnp.float32).mean() == pytest.approx(0.9048, abs=1e-3)


def test_mu_dtype_sets_the_first_moment_alone():
    theta = jnp.ones(4096)
    theta, state = repeat(adamw(1e-4, mu_dtype=jnp.bfloat16, weight_decay=0), theta, theta, 500)
    assert [x.dtype for x in state.moments.values()] == [jnp.bfloat16, jnp.float32]
    assert theta.mean() == pytest.approx(0.95, abs=1e-4)


@settings(max_examples=10)
@given(st.floats(1e-5, 1), st.floats(1e-9, 0.5), st.integers(1, 10**6))
def test_every_unit_gives_its_shrink_at_any_rate(lr, shrink, steps):
    units = {"weight_decay": shrink / lr, "decay": shrink, "timescale": 1 / shrink}
    for keyword, value in (units | {"normalized_decay": shrink * steps**0.5}).items():
        optimizer, theta = sgdw(lr, total_steps=steps, **{keyword: value}), jnp.ones(())
        assert -optimizer.update(0 * theta, optimizer.init(theta), theta)[0].item() == pytest.approx(shrink, 1e-5, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: adamw(LR, decay=0.1, timescale=5), "decay=0.1 and timescale=5"),
        (lambda: adamw(optax.constant_schedule(LR), decay=0.1), "base_lr="),
        (lambda: adamw(0, timescale=5), "base_lr="),
        (lambda: adamw(LR, normalized_decay=0.1), "total_steps="),
        (lambda: adamw(LR, schedule=dwindle.cosine(5), total_steps=6), "its own length"),
        (lambda: adamw("1e-3"), "learning_rate is the text"),
        (lambda: adamw(-1), "learning_rate is -1"),
        (lambda: adamw(LR, b2=1), "b2 is 1"),
        (lambda: adamw(LR, timescale=0), "timescale is 0"),
        (lambda: adamw(LR, timescale=0.01), "100 times each weight"),
        (lambda: sgdw(LR, decay=2), "2 times each weight"),
        (lambda: adamwr(LR, first_cycle=4, normalized_decay=6), "3 times each weight"),
        (lambda: adamw(LR, l2=0.1, cautious_decay=True), "decoupled"),
        (lambda: adamw(LR, nesterov=True), "nadamw"),
        (lambda: adamw(LR, mu_dtype=jnp.int8), "int8"),
        (lambda: sgdwr(LR, first_cycle=2.5), "whole number"),
        (lambda: adamw(LR).init(jnp.ones(1, jnp.complex64)), "complex"),
        (lambda: adamw(LR).update(tree(1), adamw(LR).init(tree(0))), "params"),
        (lambda: adamw(LR).update(tree(1), tree(0), adamw(LR).init(tree(0))), "the state is a dict"),
        (lambda: adamw(LR).update(tree(1), optax.adamw(LR).init(tree(0)), tree(0)), "state of optax.adamw"),
        (lambda: optax.inject_hyperparams(adamw)(LR).init(jnp.ones(1, jnp.bfloat16)), "hyperparam_dtype"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_torch_is_never_loaded():
    code = """if True:
        import sys, dwindle
        optimizer = dwindle.optax.adamwr(0.1, first_cycle=2)
        optimizer.update(1.0, optimizer.init(1.0), 1.0)
        assert not {"torch", "numba"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
