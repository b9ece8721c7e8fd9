"""What goes on around a step does not change it."""

import pytest
import torch
from cases import ADAMW, CASE, snapshot, train, weights

import dwindle
from dwindle.kernels import threads


def test_ctrl_c_leaves_a_whole_step(monkeypatch):
    broken, whole = (train(CASE["AdamWR"].build(weights() + weights(torch.bfloat16)), 1) for _ in range(2))
    run = threads.run

    def interrupted(*args):
        monkeypatch.undo()
        run(*args)
        raise KeyboardInterrupt  # Python delivers a signal when the compiled call returns.

    monkeypatch.setattr(threads, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        broken.step()
    whole.step()
    assert snapshot(broken) == snapshot(whole)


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
