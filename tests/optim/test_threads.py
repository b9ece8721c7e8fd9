"""The CPU kernel gives the same bits on any number of threads, of either kind."""

import threading

import pytest
import torch
from cases import ADAMW, CASE, FLOAT32, STORAGE, bits, each, snapshot, train, weights

from dwindle.kernels.cpu import threads

SHAPES = [(200_003,), (70, 1000), *[(900,)] * 40]


@pytest.fixture(autouse=True)
def _cpu_kernel(use_kernel):
    use_kernel("numba")
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


def run_on(count, case=ADAMW, storage=FLOAT32):
    torch.set_num_threads(count)
    optimizer = train(case.build(weights(storage.dtype, shapes=SHAPES), max_grad_norm=1.0, **storage.settings), 3)
    assert torch.get_num_threads() == count
    return snapshot(optimizer), bits(optimizer.grad_norm)


@each(("case", "storage"), [(ADAMW, FLOAT32), (ADAMW, STORAGE["bfloat16-24-compact"]), (CASE["NAdam"], FLOAT32)])
def test_equal_bits_on_any_number_of_threads(case, storage, monkeypatch):
    expected = run_on(1, case, storage)
    assert run_on(2, case, storage) == expected
    monkeypatch.setattr(threads, "openmp", None)  # As on macOS and Windows.
    assert run_on(2, case, storage) == run_on(5, case, storage) == expected
    assert any(thread.name.startswith("dwindle") for thread in threading.enumerate())


def test_every_thread_has_its_denormals_back_after_a_step():
    run_on(2)
    assert (torch.full((200_000,), 1e-38) / 4).view(torch.int32).all()


def test_torchs_own_setting_for_denormals_stays():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        run_on(1)
        assert not (torch.tensor(2e-38) / 4).view(torch.int32)
    finally:
        torch.set_flush_denormal(False)
