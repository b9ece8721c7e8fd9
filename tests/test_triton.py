"""What is particular to the Triton kernel. Its results are checked with every other kernel's, in tests/optim."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import CASES, STORAGES, kernels_of

import dwindle

pytest.importorskip("triton")

from dwindle.kernels.cuda import device as triton_device
from dwindle.kernels.cuda import kernel as cuda
from dwindle.kernels.cuda import queued, trial

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def model(device, dtype=torch.float32, sizes=(1100, 3)):
    params = [torch.linspace(-1, 1, size).to(device, dtype).requires_grad_() for size in sizes]
    for param in params:
        param.grad = param.detach().flip(0)
    return params


def assert_equal(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert torch.equal(a.cpu(), b.cpu())


@pytest.fixture
def device(use_kernel):
    return use_kernel("triton")


@pytest.fixture(scope="module")
def builds():
    """What the compiler made. The interpreter and the compiler cannot share a process."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_triton.py")
    return json.loads(
        subprocess.run([sys.executable, script], env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


def test_every_rule_and_format_compiles_for_three_generations(builds):

    for arch in (80, 90, 100):
        built = [build for build in builds if build["arch"] == arch and build["cubin_bytes"]]
        assert {build["case"] for build in built} == {case.id for case in CASES}
        assert {build["storage"] for build in built} == {storage.id for storage in STORAGES}


def test_the_aligned_path_moves_16_bytes_at_a_time(builds):
    for build in builds:
        loads, stores = (
            sum(bool(re.fullmatch(rf"{kind}\.global\.(v4\.b32|v2\.b64)", move)) for move in build["moves"])
            for kind in ("ld", "st")
        )
        assert loads >= build["widest_loads"] > 0, build
        assert stores >= build["widest_stores"], build


def test_nothing_is_approximated_or_fused_in_a_step(builds):
    assert [(b["case"], b["storage"], b["inexact"]) for b in builds if b["kernel"] == "step" and b["inexact"]] == []


def test_one_launch_for_each_kind_and_one_more_for_its_norm(device, monkeypatch):
    params = model(device) + model(device, torch.bfloat16)
    optimizer, launches = dwindle.AdamW([{"params": [p]} for p in params], max_grad_norm=1.0), []
    optimizer.step()
    launch = cuda.Launcher.launch
    monkeypatch.setattr(
        cuda.Launcher, "launch", lambda self, *args: (launches.append(self.kernel), launch(self, *args))
    )
    optimizer.step()
    assert launches == [triton_device.squares] * 2 + [triton_device.step] * 2


def test_a_table_is_sent_only_when_it_has_changed(device):
    params = model(device)
    optimizer = dwindle.AdamW(params)

    def copies():
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True, acc_events=True
        ) as profile:
            optimizer.step()
        words = [[kernels_of(optimizer)[0].changing.words.numel()]] * 2
        return sum(event.name == "aten::copy_" and event.input_shapes[:2] == words for event in profile.events())

    optimizer.step()
    assert copies() == 0
    optimizer.param_groups[0]["lr"] = 0.5
    assert (copies(), copies()) == (1, 0)
    params[0].grad = params[0].grad.clone()
    assert (copies(), copies()) == (1, 0)


def test_each_upload_has_a_buffer_of_its_own(device):
    """So a host that runs ahead cannot overwrite what the device has yet to read."""
    table = np.zeros(3, np.int64)
    mirror, staged = queued.Mirror([table], torch.device(device)), []
    mirror.refresh()
    for value in (1, 2, 3):
        table[:] = value
        staged.append(mirror.spare)
        mirror.refresh()
    assert [buffer[0].item() for buffer in staged] == [1, 2, 3]


def test_a_tensor_of_several_pieces_counts_its_step_once(use_kernel):
    results = []
    for name in ("triton", "numba"):
        results.append(model(use_kernel(name), torch.bfloat16, [2 * triton_device.PIECE.value + 5]))
        optimizer = dwindle.AdamW(results[-1], lr=0.1)
        optimizer.step()
        assert optimizer.state[results[-1][0]]["step"] == 1
    assert_equal(*results)


@pytest.mark.parametrize(
    "schedule",
    [
        dwindle.restarts(2, warmup=1),
        dwindle.restarts(2, 1),
        dwindle.restarts(2, peak_mult=0.5),
        dwindle.wsd(6, 4, shape="sqrt"),
        dwindle.cosine(6, 0.1),
        dwindle.step_drop([2]),
        lambda t: 0.5**t,
    ],
)
def test_a_capturable_schedule_runs_on_the_device(schedule, use_kernel):
    results = []
    for name in ("triton", "numba"):
        params = model(use_kernel(name), torch.float64, [5])
        steps = None if dwindle.schedules.cycle_at(schedule, 0) else 6
        optimizer = dwindle.AdamW(params, normalized_decay=0.1, total_steps=steps, schedule=schedule, capturable=True)
        for _ in range(5):
            optimizer.step()
        assert isinstance(optimizer.param_groups[0]["clock"], torch.Tensor) == (name == "triton")
        assert optimizer.state_dict()["param_groups"][0]["clock"] == 5
        results.append(params[0].cpu())
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


@pytest.fixture
def untried(monkeypatch):
    trial._passed.cache_clear()
    cuda.launchers.cache_clear()
    monkeypatch.setattr(trial, "_warned", [])
    yield
    trial._passed.cache_clear()
    cuda.launchers.cache_clear()


def variant_of(dtype):
    optimizer = dwindle.AdamW(model("cpu", dtype))
    optimizer.step()
    return kernels_of(optimizer)[0].variant


@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_failed_trial_says_so_once_and_takes_the_tensor_path(fault, untried, monkeypatch):
    variants = [variant_of(torch.float32), variant_of(torch.bfloat16)]
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if fault == "missing":
        monkeypatch.setitem(sys.modules, "triton.language", None)
        monkeypatch.delitem(sys.modules, "dwindle.kernels.cuda.kernel")
    else:  # As a miscompiled kernel would, it leaves the step counts alone.
        constants = cuda.step_constants
        monkeypatch.setattr(cuda, "step_constants", lambda variant: constants(variant) | {"SCALARS": 0})
    with pytest.warns(UserWarning, match="tensor operations") as caught:
        chosen = {trial.triton_kernel(variant, device, required=False) for variant in variants}
    assert (len(caught), chosen) == (1, {trial.TensorKernel})
    with pytest.raises(RuntimeError, match="unset DWINDLE_KERNEL"):
        trial.triton_kernel(variants[0], device, required=True)


def test_the_trial_leaves_torchs_generator_alone(device, untried):
    before = torch.get_rng_state()
    dwindle.AdamW(model(device)).step()
    assert torch.equal(torch.get_rng_state(), before)


def pair(**settings):
    sides = [model(device, torch.bfloat16, (100_000, 3)) for device in ("cuda", "cpu")]
    return [(params, dwindle.AdamWR(params, lr=0.01, first_cycle=4, **settings)) for params in sides]


@needs_gpu
def test_a_cuda_graph_replays_steps_and_their_schedule():
    (ours, optimizer), (theirs, reference) = pair(capturable=True, max_grad_norm=1e9)
    optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(9):
        graph.replay()
    for _ in range(10):
        reference.step()
    assert_equal(ours, theirs)
    assert optimizer.describe()[0]["lr"] == pytest.approx(reference.describe()[0]["lr"])


@needs_gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_step_waits_even_far_ahead_of_a_side_stream():
    (ours, optimizer), (theirs, reference) = pair(max_grad_norm=1e9)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        try:
            torch.cuda.set_sync_debug_mode("error")
            for step in range(50):
                optimizer.param_groups[0]["weight_decay"] = step / 10
                optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    reference.step()
    for step in range(50):
        reference.param_groups[0]["weight_decay"] = step / 10
        reference.step()
    assert_equal(ours, theirs)


@needs_gpu
def test_one_optimizer_over_every_device():
    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    ours, theirs = ([p for device in side for p in model(device)] for side in (devices, ["cpu"] * len(devices)))
    for params in (ours, theirs):
        dwindle.AdamW(params, max_grad_norm=1.0).step()
    torch.testing.assert_close(ours, theirs, check_device=False)
