"""The checks that every optimizer passes in every format, on every kernel."""

import numpy as np
import pytest
import reference
import torch
from cases import (
    ADAMW,
    ALL_PAIRS,
    CASES,
    SOME_PAIRS,
    STORAGES,
    Twin,
    assert_close,
    bits,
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


def test_every_optimizer_has_a_row():
    classes = {name for name in dwindle.__all__ if name[0].isupper()}
    assert classes == {case.name for case in CASES} | {"Muon", "Embedding", "EmbeddingBag"}  # In files of their own.


@each("name", ["numba", "tensor"])
@each(("case", "storage"), ALL_PAIRS)
def test_steps_follow_the_reference(case, storage, name, use_kernel):
    Twin(case, weights(storage.dtype, use_kernel(name)), **storage.settings).run(7)  # RAdam adapts from step 6.


@each(("case", "storage"), ALL_PAIRS)
def test_triton_gives_numbas_bits(case, storage, use_kernel):
    saved = train(case.build(weights(storage.dtype, use_kernel("numba")), **storage.settings), 5)
    runs = []
    for name in ("numba", "triton"):
        device = use_kernel(name)
        optimizer = case.build([p.detach().to(device, copy=True) for p in params_of(saved)], **storage.settings)
        optimizer.load_state_dict(saved.state_dict())
        runs.append(train(optimizer, 2, start=5))
    if storage.dtype == torch.float64:  # Libraries differ in the last place of β**t.
        assert_close(*map(params_of, runs), 1e-14)
    else:
        assert snapshot(runs[0]) == snapshot(runs[1])


@each("case", CASES)
def test_first_steps_in_groups(case, kernel):
    first, second = weights(torch.float64, kernel)
    Twin(case, [{"params": [first]}, {"params": [second], "lr": 0.01, "weight_decay": 0}]).run(2)


class ExactRoots(torch.overrides.TorchFunctionMode):
    """torch's square root is not correctly rounded on the CPU, and NumPy's is."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.sqrt, torch.Tensor.sqrt):
            return torch.from_numpy(np.sqrt(args[0].numpy()))
        return func(*args, **kwargs or {})


@each("storage", STORAGES)
def test_the_tensor_path_rounds_as_numba_does(storage, use_kernel):
    shapes = [(40, 50), (7,), (600, 500), (33,)]  # Some are joined, and one is split.
    with ExactRoots():
        fused, plain = (
            train(ADAMW.build(weights(storage.dtype, use_kernel(name), shapes), **storage.settings), 2)
            for name in ("numba", "tensor")
        )
    if storage.adam_bytes < 8:
        assert snapshot(fused) == snapshot(plain)
    else:  # With nothing stochastic, it may use torch's compound operations.
        full = ([reference.stored_weight(p, o.state[p])[0] for p in params_of(o)] for o in (fused, plain))
        assert_close(*full, 2 * torch.finfo(torch.promote_types(storage.dtype, torch.float32)).eps)


@each(("case", "storage"), ALL_PAIRS)
def test_a_resumed_run_is_equal_to_the_last_bit(case, storage):
    whole = train(case.build(weights(storage.dtype), **storage.settings), 3)
    resumed = case.build(clones(params_of(whole)), **storage.settings)
    resumed.load_state_dict(through_a_file(whole.state_dict()))
    assert snapshot(resumed) == snapshot(whole)
    assert snapshot(train(resumed, 4, start=3)) == snapshot(train(whole, 4, start=3))


@each(("case", "storage"), ALL_PAIRS)
def test_step_in_backward_is_equal_to_the_last_bit(case, storage):
    usual, early = (case.build(weights(storage.dtype), **storage.settings) for _ in range(2))
    for _ in range(3):
        sum(p.abs().square().sum() for p in params_of(usual)).backward()
        usual.step()
        usual.zero_grad()
        early.step_in_backward(sum(p.abs().square().sum() for p in params_of(early)))
        assert all(p.grad is None for p in params_of(early))
    assert snapshot(early) == snapshot(usual)


@each("case", CASES)
def test_32_weight_bits_equal_a_float32_master_copy(case):
    model = torch.nn.ParameterList(weights(torch.bfloat16))
    masters = params_of(train(case.build(clones(model, torch.float32)), 20))
    optimizer = train(case.build(model.parameters(), weight_bits=32, moments="float32"), 20)
    assert_close(list(dwindle.full_weights(model, optimizer).values()), masters, 0)


@each("storage", STORAGES)
def test_state_is_shaped_like_its_parameter_and_no_larger_than_promised(storage):
    optimizer = train(ADAMW.build(weights(storage.dtype), **storage.settings), 1)
    for p, state in optimizer.state.items():
        arrays = [value for key, value in state.items() if key != "step"]
        assert {array.shape for array in arrays} == {p.shape}
        assert sum(array.untyped_storage().nbytes() for array in arrays) == storage.adam_bytes * p.numel()


@each("case", CASES)
def test_groups_of_different_formats_share_an_optimizer(case):
    groups = [{"params": weights(storage.dtype), **storage.settings} for storage in STORAGES]
    Twin(case, groups).run(2)


@each("case", CASES)
def test_a_step_at_rate_zero_moves_the_moments_alone(case):
    twin = Twin(case, weights(torch.float64))
    twin.set(0, "lr", 0.0)
    assert snapshot(twin.run(2).optimizer)["weights"] == [bits(p) for p in weights(torch.float64)]


@each(("case", "storage"), SOME_PAIRS)
def test_a_bad_gradient_spoils_its_own_weight_alone(case, storage):
    clean, spoiled = (case.build(weights(storage.dtype, shapes=[70, 1]), **storage.settings) for _ in range(2))
    (p, _), (q, _) = params_of(clean), params_of(spoiled)
    fill(params_of(spoiled), 0)
    q.grad[[3, 69]] = torch.nan
    spoiled.step()
    train(clean, 3)
    train(spoiled, 2, start=1)
    assert q.isnan().nonzero().flatten().tolist() == [3, 69]
    assert torch.equal(p[~q.isnan()], q[~q.isnan()])


@each("storage", STORAGES[:-1])
@each("decay", [0, 0.1])
def test_an_infinite_weight_stays_infinite(storage, decay):
    """As in an attention mask that is registered as a parameter."""
    mask = torch.tensor([-torch.inf, torch.inf] * 20, dtype=storage.dtype, requires_grad=True)
    train(ADAMW.build([mask], weight_decay=decay, **storage.settings), 3)
    assert mask.tolist() == [-torch.inf, torch.inf] * 20


@each("storage", STORAGES[:-1])
def test_rounding_is_right_on_average(storage, fast_kernel):
    """Equal weights with equal gradients differ only by their rounding, so their mean follows the reference."""
    p = torch.ones(20_000, dtype=storage.dtype, device=fast_kernel, requires_grad=True)
    q = torch.ones(1, dtype=torch.float64, requires_grad=True)
    settings = {"lr": 1e-3, "weight_decay": 0.1}
    optimizer, exact = ADAMW.build([p], **settings, **storage.settings), Twin(ADAMW, [q], **settings).reference
    for g in (torch.randn(200) + 0.5).bfloat16().tolist():
        p.grad, q.grad = torch.full_like(p, g), torch.full_like(q, g)
        optimizer.step()
        exact.step()
    state = optimizer.state[p]
    moved = 1 - reference.stored_weight(p, state)[0].mean().item()
    assert moved == pytest.approx(1 - exact.weights[q].item(), rel=0.005)
    for key, moment in exact.moments[q].items():
        assert reference.stored_moment(state, key)[0].mean().item() == pytest.approx(moment.item(), rel=0.005)


@each("dtype", [torch.bfloat16, torch.float16])
def test_adagrads_first_sum_has_the_precision_of_its_moments(dtype):
    optimizer = dwindle.Adagrad(weights(dtype), initial_accumulator_value=0.1, moments="float32")
    assert all(torch.equal(state["sum"], torch.full(p.shape, 0.1)) for p, state in optimizer.state.items())
