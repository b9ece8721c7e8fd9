"""A step's memory does not grow with the model, nor with time."""

import gc
import sys
import tracemalloc

import psutil
import torch
from cases import ADAMW, FLOAT32, SOME_PAIRS, STORAGE, each, fill, train, weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dwindle

STORAGES = [FLOAT32, STORAGE["bfloat16"], STORAGE["bfloat16-24-compact"]]


class Allocations(TorchDispatchMode):
    """The size of each storage that a torch operation makes."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        old, new = (
            {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tree_leaves(x) if torch.is_tensor(t)}
            for x in ((args, kwargs), result)
        )
        self.sizes += [size for address, size in new.items() if address not in old]
        return result


def ready(storage, size, device="cpu", **settings):
    params = [torch.ones(size, dtype=storage.dtype, device=device) for _ in range(2)]
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer = ADAMW.build(params, **storage.settings, **settings)
    optimizer.step()
    return optimizer


@each("storage", STORAGES)
@each("settings", [{}, {"max_grad_norm": 1.0, "schedule": dwindle.cosine(9)}])
def test_a_fused_step_allocates_nothing_that_grows_with_the_model(storage, settings, fast_kernel):
    optimizer = ready(storage, 1_000_000, fast_kernel, **settings)
    with Allocations() as made:
        optimizer.step()
    assert sum(made.sizes) <= (0 if fast_kernel == "cpu" else 10_000)
    tracemalloc.start()
    optimizer.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000


@each("storage", STORAGES[::2])
def test_the_tensor_paths_temporaries_do_not_grow_with_the_model(storage, use_kernel):
    largest = []
    for size in (300_000, 600_000):
        optimizer = ready(storage, size, use_kernel("tensor"), max_grad_norm=1.0)
        with Allocations() as made:
            optimizer.step()
        largest.append(max(made.sizes))
    assert largest[0] == largest[1]


@each("storage", STORAGES)
def test_the_first_step_and_a_load_allocate_the_state_alone_and_saving_nothing(storage):
    size = 100_000
    params = weights(storage.dtype, shapes=[size])
    optimizer = ADAMW.build(params, **storage.settings)
    fill(params, 0)
    for action, arrays in [
        (optimizer.step, storage.adam_bytes),
        (optimizer.state_dict, 0),
        (lambda: optimizer.load_state_dict(optimizer.state_dict()), storage.adam_bytes),
    ]:
        with Allocations() as made:
            action()
        assert 0 <= sum(made.sizes) - arrays * size < 1000


class NoFloat64(TorchDispatchMode):
    """As on Apple's GPUs. Single numbers stay on the host."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert not any(torch.is_tensor(t) and t.dim() and t.dtype == torch.float64 for t in tree_leaves(result)), func
        assert (kwargs or {}).get("dtype") != torch.float64 or not any(torch.is_tensor(t) and t.dim() for t in args), (
            func
        )
        return result


@each(("case", "storage"), [(case, storage) for case, storage in SOME_PAIRS if storage.dtype != torch.float64])
def test_the_tensor_path_needs_no_float64_on_the_device(case, storage, use_kernel):
    optimizer = case.build(weights(storage.dtype, use_kernel("tensor")), max_grad_norm=1.0, **storage.settings)
    with NoFloat64():
        optimizer.load_state_dict(train(optimizer, 2).state_dict())
        assert train(optimizer, 1).grad_norm > 1


def test_memory_is_flat_over_100_000_steps():
    optimizer = dwindle.AdamWR(weights(torch.bfloat16), first_cycle=100, cycle_mult=1.1, max_grad_norm=1.0)
    params, process, marks = optimizer.param_groups[0]["params"], psutil.Process(), []
    for rounds in (5, 200):
        for i in range(rounds):
            optimizer.load_state_dict(optimizer.state_dict())  # Each round plans its steps anew.
            train(optimizer, 1, start=i)
            params[1].grad = params[1].grad if i % 2 else None
            for _ in range(499):
                optimizer.step()
        gc.collect()
        marks.append((sys.getallocatedblocks(), process.memory_info().rss))
    assert optimizer.param_groups[0]["clock"] == 102_500
    assert marks[1][0] - marks[0][0] < 1000
    assert marks[1][1] - marks[0][1] < 1_000_000
