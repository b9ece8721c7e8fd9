"""The fused kernels write through pointers: whatever a tensor's memory looks like, the result is right or an error."""

import ctypes
import gc
import mmap
import os
import sys
import weakref

import numpy as np
import pytest
import torch
from cases import (
    ADAMW,
    CASE,
    CASES,
    FLOAT32,
    SOME_PAIRS,
    STORAGE,
    Twin,
    assert_close,
    bits,
    clones,
    each,
    fill,
    kernels_of,
    params_of,
    snapshot,
    train,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st

import dwindle
from dwindle.kernels import fingerprints
from dwindle.kernels.cpu import fingerprints as compiled
from dwindle.kernels.tensor.kernel import TensorKernel

STORAGES = [FLOAT32, STORAGE["bfloat16-24-compact"]]
SHAPE = (2, 3, 4, 4)
sharing = pytest.mark.filterwarnings("ignore:.*share their memory")


def shifted(t):
    return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)


# Each gives a tensor with the same values, laid out differently.
LAYOUTS = {
    "contiguous": lambda t: t.clone(memory_format=torch.contiguous_format),
    "transposed": lambda t: t.mT.contiguous().mT,
    "channels_last": lambda t: t.clone(memory_format=torch.channels_last),
    "unaligned": shifted,
    "strided": lambda t: torch.stack([t, t], dim=-1)[..., 1],
    "window": lambda t: torch.cat([t, t], dim=2)[:, :, : t.shape[2]],
}
GRADIENTS = LAYOUTS | {
    "expanded": lambda t: t[:1, :1].expand(t.shape),
    "negated": lambda t: torch._neg_view(t),
    "sparse": lambda t: t.relu().to_sparse(),
    "sparse rows": lambda t: t.to_sparse(1),
    "subclass": lambda t: t.as_subclass(Tagged),
}


class Tagged(torch.Tensor):
    pass


@pytest.fixture
def fused_only(use_kernel, monkeypatch):
    monkeypatch.setattr(TensorKernel, "prepare", lambda *_: pytest.fail("the step left the fused kernel"))
    use_kernel("numba")


def twin_of(storage, device="cpu", layout=LAYOUTS["contiguous"]):
    params = [layout(p.detach()).requires_grad_() for p in weights(storage.dtype, device, [SHAPE, SHAPE])]
    return Twin(ADAMW, params, **storage.settings)


@each("storage", STORAGES)
@each("layout", LAYOUTS)
def test_any_gradient_on_any_parameter(storage, layout, fast_kernel):
    twin = twin_of(storage, fast_kernel, layout)
    strides = [p.stride() for p in twin.params]
    for arrange in GRADIENTS.values():
        twin.fill()
        twin.params[0].grad = arrange(twin.params[0].grad)
        twin.step()
    assert [p.stride() for p in twin.params] == strides


@each("storage", STORAGES)
def test_a_square_weight_with_a_transposed_gradient(storage, kernel):
    twin = Twin(ADAMW, weights(storage.dtype, kernel, [(32, 32)]), **storage.settings)
    for _ in range(2):
        twin.fill()
        twin.params[0].grad = twin.params[0].grad.T
        twin.step()


@each("layout", {name: LAYOUTS[name] for name in ("channels_last", "transposed", "unaligned")})
def test_dense_layouts_stay_on_the_fused_kernel(layout, fused_only):
    twin = twin_of(FLOAT32, layout=layout).run(2)
    saved = twin.optimizer.state_dict()
    saved["state"] = {i: {key: t.contiguous() for key, t in state.items()} for i, state in saved["state"].items()}
    twin.optimizer.load_state_dict(saved)
    twin.run(2)


@each("storage", STORAGES)
@each("layout", LAYOUTS)
def test_weights_and_state_replaced_between_steps(storage, layout, fast_kernel):
    twin = twin_of(storage, fast_kernel).run(2)
    p = twin.params[0]
    state = twin.optimizer.state[p]
    old = [p.data, *state.values()]
    p.data = layout(p.data)
    before = bits(old[0])
    twin.run(2)
    assert bits(old[0]) == before
    for key in state.keys() - {"step"}:
        state[key] = layout(state[key])
        twin.run(1)
        state[key].data = LAYOUTS["transposed"](state[key])
        twin.run(1)


def test_a_square_weight_transposed_in_place(kernel):
    """Its address, shape and dtype all stay."""
    twin = Twin(ADAMW, weights(torch.float32, kernel, [(8, 8)])).run(1)
    (p,) = twin.params
    p.data = p.data.T
    twin.follow(p)
    twin.run(1)


def test_two_parameters_that_swap_their_memory(kernel):
    twin = twin_of(FLOAT32, kernel).run(1)
    p, q = twin.params
    p.data, q.data = q.data, p.data
    twin.follow(p), twin.follow(q)
    twin.run(1)


def test_memory_that_moves_is_followed(kernel):
    twin = twin_of(FLOAT32, kernel).run(1)
    old = []
    for p in twin.params:
        for tensor in p, *twin.optimizer.state[p].values():
            old.append(tensor.data)
            tensor.data = tensor.data.clone()
    before = list(map(bits, old))
    twin.run(1)
    assert list(map(bits, old)) == before


def test_moments_that_swap_places_in_their_dict(kernel):
    twin = twin_of(FLOAT32, kernel).run(1)
    state = twin.optimizer.state[twin.params[0]]
    state["exp_avg"] = state.pop("exp_avg")
    twin.run(1)


@sharing
def test_a_parameter_that_moves_onto_another(fast_kernel):
    runs = []
    for cls in (dwindle.AdamW, torch.optim.AdamW):
        flat = weights(torch.float64, fast_kernel, [(100,)])[0].detach()
        params = [flat[:40], flat[60:]]
        optimizer = train(cls(params, lr=0.1, weight_decay=0.5), 1)
        params[1].data = flat[20:60]
        train(optimizer, 1)
        runs.append((optimizer, flat))
    assert all(isinstance(kernel, TensorKernel) for kernel in kernels_of(runs[0][0]))
    if fast_kernel == "cpu":  # On a GPU, torch's own step races.
        assert_close(runs[0][1], runs[1][1])


@sharing
def test_parameters_that_stop_sharing_memory_return_to_the_fused_kernel(fast_kernel):
    a, b = weights(device=fast_kernel, shapes=[(4,)] * 2)
    b.data = a.data
    optimizer = train(dwindle.AdamW([a, b]), 1)
    b.data = b.data.clone()
    assert not any(isinstance(kernel, TensorKernel) for kernel in kernels_of(train(optimizer, 1)))


def test_a_broken_tie_is_warned_of_by_name_and_columns_of_one_matrix_are_not(kernel):
    a, b, c = weights(device=kernel, shapes=[(4, 4)] * 3)
    train(dwindle.AdamW([c.detach()[:, :2], c.detach()[:, 2:]]), 1)
    b.data = a.data
    with pytest.warns(UserWarning, match="'embedding' and parameter 'head' share"):
        train(dwindle.AdamW([("embedding", a), ("hidden", c), ("head", b)]), 1)


def tied_across_groups(cls, device, **second):
    a, b, c, d = weights(torch.float64, device, [(4,), (4,), (4,), (2,)])
    optimizer = cls([{"params": [a]}, {"params": [c, b, d], **second}], lr=0.1, foreach=False)
    optimizer.param_groups[1]["params"][0] = a
    return optimizer


def test_a_parameter_put_into_a_second_group(kernel):
    runs = [train(tied_across_groups(cls, kernel, maximize=True), 2) for cls in (dwindle.AdamW, torch.optim.AdamW)]
    assert_close(*map(params_of, runs))


def test_one_state_that_is_needed_in_two_forms_is_refused(kernel):
    tied, shared = tied_across_groups(dwindle.AdamW, kernel, moments="bfloat16"), dwindle.AdamW(weights(device=kernel))
    shared.state.update(dict.fromkeys(params_of(shared), {}))  # noqa: RUF024
    for optimizer in tied, shared:
        before = snapshot(optimizer)
        with pytest.raises(ValueError, match="one state"):
            train(optimizer, 1)
        assert snapshot(optimizer) == before


def test_an_empty_matrix_among_small_ones(kernel):
    Twin(ADAMW, weights(device=kernel, shapes=[(2, 3), (0, 3), (3,)])).run(2)


@each("stepped", [False, True])
def test_a_negated_view_among_parameters_that_look_alike(stepped, kernel):
    params = weights(device=kernel, shapes=[(4,)] * 3)
    optimizer = train(dwindle.AdamW(params), int(stepped))
    params[2] = optimizer.param_groups[0]["params"][2] = torch._neg_view(params[2].detach().clone())
    optimizer.state[params[2]] = {key: t.clone() for key, t in optimizer.state[params[0]].items()}
    fill(params, 0)
    params[2].grad = params[0].grad.clone()
    with pytest.raises(RuntimeError, match=r"parameter 2 .* negated"):
        optimizer.step()


def test_a_storage_that_is_freed_and_filled_again(kernel):
    twin = twin_of(FLOAT32, kernel).run(1)
    p = twin.params[0]
    values = p.detach().clone()
    p.untyped_storage().resize_(0)
    squatter = torch.zeros_like(values)
    p.untyped_storage().resize_(values.nbytes)
    p.data.copy_(values)
    twin.run(1)
    assert not squatter.any()


@each("case", CASES)
def test_a_model_cast_between_steps(case):
    model = torch.nn.ParameterList(weights())
    twin = Twin(case, list(model)).run(2)
    for dtype in (torch.float64, torch.bfloat16, torch.float16, torch.float32, torch.bfloat16, torch.float64):
        model.to(dtype)
        for p in model:
            twin.follow(p)
        twin.fill()
        twin.step(slack=2**-6)


def test_a_parameter_swapped_in_its_group(kernel):
    optimizer = train(ADAMW.build(weights(torch.float64, kernel)), 1)
    group, (new, _) = optimizer.param_groups[0]["params"], weights(torch.float64, kernel)
    old, group[0] = group[0], new
    before = bits(old)
    train(optimizer, 1)
    assert bits(old) == before
    assert_close(new, params_of(train(torch.optim.AdamW(weights(torch.float64), **ADAMW.keywords()), 1))[0])


@each("storage", [*STORAGES, STORAGE["float64"], STORAGE["float16"], STORAGE["complex64"]])
def test_nothing_is_written_beside_a_tensor(storage, kernel):
    sizes = [0, 1, 15, 17, 33, 64, 127] + ([65_537] if os.environ["DWINDLE_KERNEL"] == "numba" else [])
    fences = []

    def fenced(t):
        fences.append(t.new_full((t.numel() + 130,), 7))
        return fences[-1][65:-65].view(t.shape).copy_(t.detach())

    params = [fenced(p) for p in weights(storage.dtype, kernel, [(), (3, 0), *sizes])]
    twin = Twin(ADAMW, params, **storage.settings).run(1)
    for state in twin.optimizer.state.values():
        state.update({key: fenced(t) for key, t in state.items()})
    twin.run(1)
    assert all((fence[:65] == 7).all() and (fence[-65:] == 7).all() for fence in fences)


def test_a_lazily_conjugated_gradient(kernel):
    twin = Twin(ADAMW, weights(torch.complex128, kernel)).run(1)
    twin.fill()
    twin.params[0].grad = twin.params[0].grad.conj()
    twin.step()


@each(("dtype", "other"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_a_gradient_of_another_dtype(dtype, other, fast_kernel):
    twin = Twin(ADAMW, weights(dtype, fast_kernel))
    twin.params[0].grad_dtype = None
    for kind in (other, dtype, other):
        twin.fill()
        twin.params[0].grad = twin.params[0].grad.to(kind)
        twin.step()


@each("case", CASES)
def test_a_sparse_embedding_gets_the_result_of_a_dense_one(case):
    runs = []
    for sparse in (True, False):
        (table,) = weights(torch.float64, shapes=[(10, 4)])
        optimizer = case.build([table])
        for rows in ([1, 1, 3], [], [3, 9]):
            optimizer.zero_grad()
            torch.nn.functional.embedding(torch.tensor(rows).long(), table, sparse=sparse).square().sum().backward()
            optimizer.step()
        runs.append(table)
    assert_close(*runs)


@each(("case", "storage"), SOME_PAIRS)
def test_parameters_with_gradients_on_some_steps(case, storage):
    twin = Twin(case, weights(storage.dtype, shapes=[(40,)] * 3), **storage.settings)
    for resting in ([0, 1], [1], [1, 2], [], [0, 1, 2], [0]):
        twin.fill()
        for i in resting:
            twin.params[i].grad = None
        before = snapshot(twin.optimizer)
        twin.step()
        after = snapshot(twin.optimizer)
        assert all(after[part][i] == before[part][i] for part in ("weights", "state") for i in resting)


def test_a_lazy_layer_waits_until_it_has_run():
    used, lazy = torch.nn.Linear(2, 2), torch.nn.LazyLinear(2)
    optimizer = dwindle.SGD([*used.parameters(), *lazy.parameters()], lr=0.25)
    for layer, size in ((used, 6), (lazy, 12)):
        layer(torch.ones(2)).sum().backward()
        expected = layer.bias - 0.25
        optimizer.step()
        assert torch.equal(layer.bias, expected)
        assert optimizer.describe()[0]["parameters"] == size


@sharing
def test_overlapping_parameters_are_stepped_in_turn(kernel):
    runs = []
    for cls in (dwindle.AdamW, torch.optim.AdamW):
        flat = weights(torch.float64, kernel, [(100,)])[0].detach()
        groups = [{"params": [flat[:60], flat[40:80], flat[:60]]}, {"params": [flat[80:]]}]
        runs.append(params_of(train(cls(groups, lr=0.1, weight_decay=0.5, foreach=False), 2)))
    assert_close(*runs)


@sharing
def test_overlapping_parameters_on_different_kernels_are_stepped_in_turn():
    runs = []
    for cls in (dwindle.SGD, torch.optim.SGD):
        flat = weights(torch.float64, shapes=[(100,)])[0].detach()
        groups = [{"params": [flat[:60]]}, {"params": [flat[::2]], "momentum": 0.9}, {"params": [flat[30:]]}]
        runs.append(params_of(train(cls(groups, lr=0.1, weight_decay=0.5), 2)))
    assert_close(*runs)


def test_one_gradient_for_two_parameters_or_the_weight_as_its_own(kernel):
    twin = twin_of(FLOAT32, kernel)
    twin.fill()
    twin.params[1].grad = twin.params[0].grad
    twin.step()
    (p,) = weights(torch.float64, kernel, [(70,)])
    expected, p.grad = 0.75 * p.detach(), p.detach()
    dwindle.SGD([p], lr=0.25).step()
    assert_close(p, expected)


def _free(tensor):
    tensor.untyped_storage().resize_(0)


def _shrink(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes - 1)


def _set_data(tensor, change):
    tensor.data = change(tensor.data)


def _integer(p, state):
    p.requires_grad_(False).data = p.data.int()


DAMAGE = {
    "freed weight": lambda p, state: _free(p),
    "shrunk weight": lambda p, state: _shrink(p),
    "freed gradient": lambda p, state: _free(p.grad),
    "shrunk gradient": lambda p, state: _shrink(p.grad),
    "freed moment": lambda p, state: _free(state["exp_avg"]),
    "shrunk moment": lambda p, state: _shrink(state["exp_avg_sq"]),
    "freed count": lambda p, state: _free(state["step"]),
    "larger weight": lambda p, state: _set_data(p, lambda t: t.repeat(2, 1, 1, 1)),
    "smaller weight at the same address": lambda p, state: _set_data(p, lambda t: t[:1]),
    "expanded weight": lambda p, state: _set_data(p, lambda t: t[:1].expand(SHAPE)),
    "integer weight": _integer,
    "smaller gradient": lambda p, state: _set_data(p.grad, lambda t: t[:1].clone()),
    "reshaped gradient": lambda p, state: _set_data(p.grad, torch.flatten),
    "integer gradient": lambda p, state: _set_data(p.grad, torch.Tensor.int),
    "smaller moment": lambda p, state: state.update(exp_avg=state["exp_avg"][:1].clone()),
    "moment resized in place": lambda p, state: state["exp_avg"].resize_(3),
    "integer moment": lambda p, state: state.update(exp_avg=state["exp_avg"].view(torch.int32)),
    "sparse moment": lambda p, state: state.update(exp_avg=state["exp_avg"].to_sparse()),
    "meta moment": lambda p, state: state.update(exp_avg=state["exp_avg"].to("meta")),
    "list as a moment": lambda p, state: state.update(exp_avg=[0.0]),
    "empty count": lambda p, state: state.update(step=torch.empty(0)),
    "text as a count": lambda p, state: state.update(step="1"),
}


@each("damage", DAMAGE)
def test_an_unusable_last_parameter_is_named_and_nothing_changes(damage, kernel):
    first, last = weights(device=kernel, shapes=[SHAPE, SHAPE])
    optimizer = ADAMW.build([{"params": [("first", first)]}, {"params": [("last", last)]}])
    optimizer.state[last] = {"step": torch.tensor(1.0), "exp_avg": last.detach() / 9, "exp_avg_sq": last.detach() ** 2}
    train(optimizer, 1)
    before = [bits(t) for t in (first, *optimizer.state[first].values())]
    damage(last, optimizer.state[last])
    for _ in range(2):
        with pytest.raises((RuntimeError, TypeError, ValueError), match="'last'"):
            optimizer.step()
    assert [bits(t) for t in (first, *optimizer.state[first].values())] == before


def test_an_error_at_the_first_step_leaves_no_state(kernel):
    optimizer = ADAMW.build(weights(device=kernel))
    first, last = params_of(optimizer)
    fill([first, last], 0)
    _free(last.grad)
    with pytest.raises(RuntimeError, match="parameter 1 of group 0"):
        optimizer.step()
    assert not optimizer.state
    assert_close(first, weights()[0], 0)


def _reorder(state):
    state["exp_avg"] = state.pop("exp_avg")


def _swap(state):
    state["exp_avg"], state["exp_avg_sq"] = state["exp_avg_sq"].clone(), state["exp_avg"].abs()


EDITS = {
    "cleared": dict.clear,
    "zeroed": lambda state: [t.zero_() for t in state.values()],
    "reordered": _reorder,
    "swapped": _swap,
    "count replaced": lambda state: state.update(step=torch.tensor(50.0)),
    "count changed in place": lambda state: state["step"].add_(7),
    "a user's entries": lambda state: state.update(note="text", average=torch.ones(2), nothing=None, nested={}),
}


@each("edit", EDITS)
def test_edited_state_gives_torchs_result(edit, kernel):
    runs = []
    for cls in (dwindle.AdamW, torch.optim.AdamW):
        optimizer = train(cls(weights(torch.float64, kernel), foreach=False), 1)
        edit(optimizer.state[params_of(optimizer)[0]])
        runs.append(params_of(train(optimizer, 1, start=1)))
    assert_close(*runs)


@each("name", ["SGD-dampened", "NAdam", "RMSprop"])
def test_all_state_dropped_starts_afresh(name):
    optimizer = train(CASE[name].build(weights()), 3)
    fresh = CASE[name].build(clones(params_of(optimizer)))
    optimizer.state.clear()
    assert snapshot(train(optimizer, 2)) == snapshot(train(fresh, 2))


def test_a_step_between_forward_and_backward_is_autograds_error(kernel):
    optimizer = train(ADAMW.build(weights(device=kernel)), 1)
    loss = params_of(optimizer)[0].square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_first_step_in_inference_mode(kernel):
    twin = Twin(ADAMW, weights(torch.float64, kernel))
    twin.fill()
    with torch.inference_mode():
        twin.step()
    twin.run(1)
    for state in twin.optimizer.state.values():
        state["exp_avg"].zero_()  # An inference tensor would refuse this.


def test_an_optimizer_keeps_no_gradient_or_dropped_state_alive(kernel):
    optimizer = train(ADAMW.build(weights(device=kernel)), 2)
    p = params_of(optimizer)[0]
    watched = [weakref.ref(t) for t in (p.grad, optimizer.state[p]["exp_avg"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    assert [ref() for ref in watched] == [None, None]


def test_a_dropped_optimizer_frees_its_state_at_once():
    optimizer = train(CASE["AdamWR"].build(weights()), 2)
    moment = weakref.ref(optimizer.state[params_of(optimizer)[0]]["exp_avg"])
    gc.disable()
    try:
        del optimizer
        assert moment() is None
    finally:
        gc.enable()


@st.composite
def views(draw):
    """A few tensors over one storage, which may be too small for some."""
    base = torch.empty(64, dtype=torch.float32)
    sizes = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=2)
    dtypes = st.sampled_from([torch.float32, torch.int32, torch.bfloat16, torch.float64])
    specs = draw(st.lists(st.tuples(dtypes, sizes, st.sampled_from([0, 2])), min_size=8, max_size=8))
    tensors = [base.view(d).as_strided([n for n, _ in dims], [s for _, s in dims], at) for d, dims, at in specs]
    base.untyped_storage().resize_(draw(st.sampled_from([256, 0]) | st.integers(1, 40)))
    return tensors


@given(views())
def test_the_compiled_reader_tells_apart_what_the_python_one_does(tensors):
    plain = torch.ones(2, 2)
    others = [None, 3, "text", plain, torch.nn.Parameter(plain), plain.to_sparse(), plain.as_subclass(Tagged)]
    wavy = plain.cfloat()
    tensors = [*tensors, *others, plain.to("meta"), torch._neg_view(plain), wavy, wavy.conj(), torch._neg_view(wavy)]
    assert compiled.best_reader() is compiled.CompiledReader
    readers = compiled.CompiledReader(len(tensors)), fingerprints.Reader(len(tensors))
    for reader in readers:
        reader.read(tensors)
    fast, slow = (np.stack([reader.addresses, reader.prints]) for reader in readers)
    usable = [i for i, t in enumerate(tensors) if type(t) in fingerprints.PLAIN and t.is_cpu and not t.is_sparse]
    usable = [i for i in usable if tensors[i].numel() and fingerprints.is_backed(tensors[i])]
    for i in usable:
        a = tensors[i]
        assert fast[0, i] == slow[0, i] == a.data_ptr()
        for j, b in enumerate(tensors):
            alike = j in usable and (a.dtype, a.shape) == (b.dtype, b.shape)
            alike = alike and (a.is_neg(), a.is_conj()) == (b.is_neg(), b.is_conj())
            alike = alike and all(n == 1 or x == y for n, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))
            assert (fast[1, i] == fast[1, j]) == alike
            assert alike or slow[1, i] != slow[1, j]


@each("damage", DAMAGE)
def test_the_python_reader_finds_the_same_damage(damage, monkeypatch):
    monkeypatch.setattr(compiled, "best_reader", lambda: fingerprints.Reader)
    twin = twin_of(FLOAT32).run(2)
    damage(twin.params[1], twin.optimizer.state[twin.params[1]])
    with pytest.raises((RuntimeError, TypeError, ValueError), match="parameter 1"):
        twin.optimizer.step()


def mostly_mirrored(count, tail):
    """Zeros in bfloat16 that need little memory: before the last `tail`, the same few pages appear again and again."""
    if not hasattr(os, "memfd_create"):
        pytest.skip("this Python cannot map a page twice")
    window, map_fixed = 2**22, 0x10
    region, pages = mmap.mmap(-1, 2 * (count + tail)), os.memfd_create("window")
    os.ftruncate(pages, window)
    tensor, libc = torch.frombuffer(region, dtype=torch.bfloat16), ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    flags, access = mmap.MAP_SHARED | mmap.MAP_POPULATE | map_fixed, mmap.PROT_READ | mmap.PROT_WRITE
    for at in range(tensor.data_ptr(), tensor.data_ptr() + 2 * count, window):
        assert libc.mmap(ctypes.c_void_p(at), ctypes.c_size_t(window), access, flags, pages, ctypes.c_long(0)) == at
    os.close(pages)
    return tensor


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create")
def test_a_tensor_of_over_two_to_the_31_elements(fast_kernel):
    count, tail = 2**31, 100_003
    p, grad = (mostly_mirrored(count, tail).to(fast_kernel) for _ in range(2))
    grad[count:] = torch.arange(tail) % 7
    p.grad = grad
    dwindle.SGD([p], lr=0.5).step()
    assert torch.equal(p[count:], -0.5 * grad[count:])
    assert not p[: 2**22].any()


@each("storage", STORAGES)
@each("device", {name: name for name in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]})
def test_the_tensor_path_joins_any_mixture_of_shapes(storage, device, use_kernel):
    use_kernel("tensor")
    common = [(rows, 3, 2) for rows in range(20)] + [(30, 1000)] * 16  # The second form fills several batches.
    shapes = [(0,), (0, 2), (), (1,), (1, 1), (7,), (5, 4), (300, 300), *common]
    Twin(ADAMW, weights(storage.dtype, device, shapes), **storage.settings).run(2)
    Twin(ADAMW, weights(storage.dtype, device, [(0,), (0,)]), **storage.settings).run(1)


@each("storage", STORAGES)
@each("case", CASES)
def test_meta_parameters_get_meta_state(case, storage):
    params = [torch.empty(n, dtype=storage.dtype, device="meta", requires_grad=True) for n in (5, 7)]
    optimizer = case.build(params, **storage.settings)
    torch.cat(params).sum().backward()
    optimizer.step()
    assert all(t.is_meta for state in optimizer.state.values() for t in state.values() if t.dim())


def test_a_setting_beyond_float32_acts_as_infinite(fast_kernel):
    (p,) = weights(shapes=[(5,)])
    p.grad, before = torch.ones(5), p.detach().clone()
    dwindle.AdamW([p], eps=1e39, weight_decay=0).step()
    assert torch.equal(p, before)
