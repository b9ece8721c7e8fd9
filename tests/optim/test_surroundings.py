"""What goes on around a step does not change it."""

import math
import subprocess
import sys

import pytest
import torch
from cases import ADAMW, CASE, snapshot, train, weights
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import dwindle


def test_the_default_device_does_not_matter(kernel):
    plain, other = (train(ADAMW.build(weights(torch.float16, kernel), max_grad_norm=1.0), 1) for _ in range(2))
    plain.step()
    with torch.device("meta"):
        other.step()
        assert other.grad_norm == plain.grad_norm
    assert snapshot(other) == snapshot(plain)


def test_a_step_under_inference_mode_does_not_break_the_next(kernel):
    plain, other = (CASE["AdamWR"].build(weights(device=kernel), capturable=True) for _ in range(2))
    with torch.inference_mode():
        train(other, 1)
    assert snapshot(train(other, 1, start=1)) == snapshot(train(plain, 2))


def test_a_group_tagged_decay_true_is_refused():
    with pytest.raises(TypeError, match="rename the key"):
        dwindle.AdamW([{"params": weights(), "decay": True}])


def test_torchs_checkpoint_at_a_far_higher_rate_keeps_its_shrink():
    saved = train(torch.optim.AdamW(weights(), lr=0.1, weight_decay=0.1), 1).state_dict()
    optimizer = dwindle.AdamW(weights(), lr=1e-3, decay=0.01, corrected_decay=True)
    optimizer.load_state_dict(saved)
    assert optimizer.describe()[0]["shrink"] == pytest.approx(0.01)


@pytest.mark.parametrize("decay", [{"decay": 5}, {"timescale": 0.1}, {"normalized_decay": 3, "total_steps": 4}])
def test_a_decay_of_more_than_the_whole_weight_is_refused(decay):
    with pytest.raises(ValueError, match="check its unit"):
        dwindle.AdamW(weights(), **decay)


def test_a_checkpoint_with_no_count_warns_that_the_schedule_starts_again():
    saved = train(torch.optim.SGD(weights(), momentum=0.9), 2).state_dict()
    with pytest.warns(UserWarning, match="starts at 0"):
        dwindle.SGD(weights(), schedule=dwindle.cosine(9)).load_state_dict(saved)


def _faked(function):
    with FakeTensorMode(allow_non_fake_inputs=True):
        function()


@pytest.mark.parametrize("tracer", [lambda function: make_fx(function)(), _faked])
def test_a_traced_step_is_refused(tracer):
    optimizer = train(dwindle.AdamW(weights()), 1)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="cannot trace"):
        tracer(lambda: optimizer.step())
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("settings", [{}, {"max_grad_norm": 1.0}, {"schedule": dwindle.cosine(9)}])
def test_a_scaler_leaves_a_fused_step_to_unscale_and_to_skip(settings, kernel):
    runs = []
    for fused in (True, False):
        params, scaler = weights(device=kernel), torch.amp.GradScaler(kernel, init_scale=4.0)
        optimizer = dwindle.AdamW(params, fused=fused, **settings)
        for factor in (1.0, math.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in params) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        optimizer.step()
        runs.append((snapshot(optimizer)["weights"], snapshot(optimizer)["state"], optimizer.describe()))
    assert runs[0] == runs[1]


FORK = """
import os, signal, torch
torch.set_num_threads(2)
p = torch.ones(1 << 20).mul_(2)
p.grad = p.clone()
if not os.fork():
    signal.alarm(100)
    import dwindle
    dwindle.AdamW([p], lr=0.5, weight_decay=0).step()
    os._exit(0 if abs(p[-1].item() - 1.5) < 1e-6 else 1)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks after torch has started its threads")
def test_a_child_steps_though_its_parent_had_only_used_torchs_threads():
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORK], check=True)
