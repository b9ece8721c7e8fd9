import copy
import json
import math
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import dwindle
from dwindle import param_groups, watch

ADAMW = partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.1)
OURS = partial(dwindle.AdamW, lr=1e-3, weight_decay=0.1)


def network(dtype=torch.float32):
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Dropout(0.1), nn.Linear(32, 2)).to(dtype)


def loss_of(model):
    return model(torch.randn(8, 16, dtype=model[0].weight.dtype)).square().mean()


def plain_step(model, optimizer):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()


def closure_step(model, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        return loss

    optimizer.step(closure)


def backward_step(model, optimizer):
    optimizer.step_in_backward(loss_of(model))


def noise(make, steps, *, every=1, size=1.0, shape=(64, 64), std=0.02, dtype=torch.float32):
    """A watch of one matrix whose gradients are pure noise."""
    model = nn.ParameterDict({"w": (std * torch.randn(shape)).to(dtype)})
    optimizer = make(model.parameters())
    watcher = watch(model, optimizer, every=every)
    for _ in range(steps):
        model.w.grad = (size * torch.randn(shape)).to(dtype)
        optimizer.step()
    return watcher


class Restless(torch.optim.SGD):
    """Draws random numbers, keeps state outside `state`, and calls its parent's step."""

    def __init__(self, params):
        super().__init__(params, lr=0.01, weight_decay=0.1)
        self.seen = []

    def step(self):
        self.seen.append(random.random() + float(torch.rand(())))
        self.param_groups[0]["lr"] = 0.01 * sum(self.seen) / len(self.seen)
        super().step()


@pytest.mark.parametrize(
    ("make", "step", "dtype"),
    [
        (ADAMW, plain_step, torch.float32),
        (partial(ADAMW, lr=torch.tensor(1e-3), fused=True), closure_step, torch.bfloat16),
        (partial(torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.1), plain_step, torch.float64),
        (partial(torch.optim.Adafactor, weight_decay=0.1), plain_step, torch.float32),
        (lambda groups: torch.optim.LBFGS(groups[0]["params"], max_iter=2), closure_step, torch.float32),
        (Restless, plain_step, torch.float32),
        (partial(OURS, schedule=dwindle.cosine(9), max_grad_norm=0.1), plain_step, torch.float32),
        (OURS, backward_step, torch.bfloat16),
    ],
)
def test_training_is_unchanged_to_the_last_bit(make, step, dtype):
    def run(watched):
        torch.manual_seed(0)
        random.seed(0)
        model = network(dtype)
        optimizer = make(param_groups(model))
        watcher = watch(model, optimizer, every=2) if watched else None
        for _ in range(5):
            step(model, optimizer)
        gradients = [p.grad for p in model.parameters()]
        rates = [group["lr"] for group in optimizer.param_groups]
        return watcher, (model.state_dict(), gradients, rates, torch.rand(1), random.random())

    torch.optim.SGD([torch.ones(1)])  # From now on SGD.step fires hooks too, also for a subclass.
    watcher, outcome = run(True)
    torch.testing.assert_close(outcome, run(False)[1], rtol=0, atol=0)
    assert sorted({row["step"] for row in watcher.history}) == [1, 2, 4]


@pytest.mark.parametrize(
    ("make", "step"), [(ADAMW, plain_step), (ADAMW, closure_step), (OURS, plain_step), (OURS, backward_step)]
)
def test_a_reading_against_the_weights_themselves(make, step):
    model = network()
    optimizer = make(param_groups(model))
    watcher = watch(model, optimizer)
    old = model[0].weight.detach().double()
    step(model, optimizer)
    new = model[0].weight.detach().double()
    weight, bias, *_ = watcher.latest
    assert weight["layer"] == "0.weight"
    assert weight["norm"] == pytest.approx(float(new.norm()))
    assert weight["turn"] == pytest.approx(float(torch.cosine_similarity(old, new).acos().mean()), rel=1e-4)
    assert (weight["asked"], weight["applied"], weight["mean_ratio"]) == pytest.approx((1e-4, 1e-4, 1), rel=1e-3)
    assert (bias["asked"], bias["applied"], bias["mean_ratio"], bias["equilibrium_turn"]) == (0, 0, None, None)


@pytest.mark.parametrize(("lr", "ratio"), [(2e-5, 0.95), (1e-5, 1.15), (5e-6, 1.72), (2e-6, 0)])
def test_rounding_at_small_rates(lr, ratio):
    def seen(make):
        row = noise(partial(make, lr=lr, weight_decay=0.01), 10, every=10, shape=(256, 256)).latest[0]
        return row["applied"] / row["asked"]

    assert seen(ADAMW) == pytest.approx(ratio, abs=0.04)
    assert seen(OURS) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(("make", "ratio"), [(ADAMW, 0), (OURS, 1)])
def test_rounding_in_bfloat16(make, ratio):
    watcher = noise(make, 20, shape=(128, 128), std=1, dtype=torch.bfloat16)
    assert watcher.latest[0]["mean_ratio"] == pytest.approx(ratio, abs=0.1)


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.Adam, lr=1e-3),
        partial(dwindle.Adam, lr=1e-3),
        partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
        partial(torch.optim.SGD, lr=1e-3, momentum=0.8, nesterov=True),
    ],
)
def test_l2_is_what_two_whole_trainings_differ_by(make):
    def norm_and_applied(weight_decay, steps):
        torch.manual_seed(0)
        row = noise(partial(make, weight_decay=weight_decay), steps, every=steps, size=0.1, std=1).latest[0]
        return row["norm"], row["applied"]

    (early, _), (late, applied) = norm_and_applied(0.005, 100), norm_and_applied(0.005, 300)
    undecayed = norm_and_applied(0, 300)[0] / norm_and_applied(0, 100)[0]
    assert applied == pytest.approx(-math.log(late / early / undecayed) / 200, rel=0.05)


@pytest.mark.parametrize(
    "make",
    [
        partial(ADAMW, lr=0.01, weight_decay=0.5, betas=(0.8, 0.95)),
        partial(torch.optim.SGD, lr=0.01, momentum=0.5, weight_decay=0.3),
        partial(torch.optim.SGD, lr=0.01, momentum=0.5, weight_decay=0.3, nesterov=True),
        partial(dwindle.SGDW, lr=0.01, momentum=0.8, decay=0.005),
        partial(dwindle.RMSprop, lr=0.01, decay=0.005),
    ],
)
def test_noisy_training_settles_where_theory_says(make):
    row = noise(make, 600, every=600).latest[0]
    assert row["turn"] == pytest.approx(row["equilibrium_turn"], rel=0.05)
    if make.func is torch.optim.AdamW:
        assert row["norm"] == pytest.approx(row["equilibrium_norm"], rel=0.05)


def test_our_schedule_is_followed():
    watcher = noise(partial(dwindle.AdamW, decay=0.01, schedule=dwindle.restarts(4, 1)), 6)
    expected = [0.005 * (1 + math.cos(math.pi * (t % 4) / 4)) for t in range(6)]
    for key in ("asked", "applied"):
        assert [row[key] for row in watcher.history] == pytest.approx(expected, rel=1e-3)


def test_torchs_scheduler_is_followed():
    model = network()
    optimizer = ADAMW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)
    watcher = watch(model, optimizer, every=1)
    for _ in range(3):
        plain_step(model, optimizer)
        scheduler.step()
    applied = [row["applied"] for row in watcher.history if row["layer"] == "0.weight"]
    assert applied == pytest.approx([0, 5e-5, 1e-4], rel=1e-3)


def test_other_libraries(timm):
    import bitsandbytes
    import optimi

    for make, asked, predicted in [
        (partial(bitsandbytes.optim.Adam8bit, lr=1e-3, weight_decay=0.1), 1e-4, True),
        (partial(optimi.AdamW, lr=1e-4, weight_decay=5e-4, decouple_lr=True, triton=False), 5e-4, True),
        (partial(timm.optim.AdamWLegacy, lr=1e-3, weight_decay=0.1, corrected_weight_decay=True), 1e-4, True),
        (partial(timm.optim.Lion, lr=1e-3, weight_decay=0.1), 1e-4, False),
        (partial(torch.optim.Muon, lr=1e-3, weight_decay=0.1), 1e-4, False),
    ]:
        row = noise(make, 2).latest[0]
        assert (row["asked"], row["applied"]) == pytest.approx((asked, asked), rel=1e-3)
        assert (row["equilibrium_turn"] is not None) == predicted


def test_quantized_state_in_a_tensor_subclass():
    import torchao.optim

    with torch.compiler.set_stance("force_eager"):
        row = noise(partial(torchao.optim.AdamW8bit, lr=1e-3, weight_decay=0.1), 2).latest[0]
    assert row["applied"] == pytest.approx(1e-4, rel=1e-3)


def test_an_optimizer_that_overwrites_its_gradients():
    import optimi

    def applied(make):
        torch.manual_seed(0)
        return noise(partial(make, lr=1e-3, weight_decay=0.1, betas=(0.9, 0.99)), 50, every=50).latest[0]["applied"]

    assert applied(partial(optimi.Adam, triton=False)) == pytest.approx(applied(torch.optim.Adam), rel=0.01)


def test_the_optimizer_inside_lightnings_and_timms_wrappers(timm):
    from lightning.pytorch.core.optimizer import LightningOptimizer

    model = nn.Linear(2, 2, bias=False)
    optimizer = timm.optim.Lookahead(torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.5))
    watcher = watch(model, LightningOptimizer(optimizer))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    assert watcher.latest[0]["applied"] == pytest.approx(0.05, rel=1e-3)


def test_the_optimizer_inside_accelerates_wrapper():
    from accelerate import Accelerator

    model = network()
    model, optimizer = Accelerator(cpu=True).prepare(model, ADAMW(model.parameters()))
    watcher = watch(model, optimizer)
    plain_step(model, optimizer)
    assert watcher.metrics()["mean_ratio/0.weight"] == pytest.approx(1, rel=1e-3)


def scaled_training(make, overflows=()):
    """The metrics of one matrix, read at every step under a GradScaler."""
    torch.manual_seed(0)
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = make(model.parameters(), lr=1e-3, weight_decay=0.1)
    watch(model, optimizer, every=1, log=(logged := []).append)
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * (math.inf if step in overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    return [{key: x for key, x in metrics.items() if key.endswith(("step", "/0.weight"))} for metrics in logged]


@pytest.mark.parametrize("overflows", [(), (1, 2)])
@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)])
def test_a_fused_step_that_unscales_and_skips_for_itself(make, overflows):
    expected = scaled_training(make, overflows)
    assert len(expected) == 4 - len(overflows)
    assert scaled_training(partial(make, fused=True), overflows) == [pytest.approx(x, rel=2e-3) for x in expected]


@pytest.mark.filterwarnings("ignore:.*skip")
def test_a_step_that_our_clipping_skips_passes_its_reading_on():
    model = network()
    optimizer = OURS(model.parameters(), max_grad_norm=1.0)
    watcher = watch(model, optimizer)
    (math.inf * loss_of(model)).backward()
    optimizer.step()
    assert not watcher.history
    plain_step(model, optimizer)
    assert watcher.metrics()["mean_ratio/0.weight"] == pytest.approx(1, rel=1e-3)


def test_an_optimizer_that_chooses_its_own_rate():
    from transformers import Adafactor

    row = noise(partial(Adafactor, weight_decay=0.1), 1, std=0.5).latest[0]
    assert (row["asked"], row["mean_ratio"]) == (None, None)
    assert row["applied"] == pytest.approx(0.01 * 0.5 * 0.1, rel=0.05)  # Its rate is 0.01 of the weights' RMS.


def test_odd_parameters():
    values = {"scalar": torch.tensor(2.0), "complex": torch.ones(3, 3) * 1j, "zero": torch.zeros(2, 2)}
    model = nn.ParameterDict({**values, "idle": torch.ones(2), "empty": torch.ones(0), "frozen": torch.ones(2)})
    model.frozen.requires_grad_(False)
    optimizer = ADAMW(model.parameters(), weight_decay=10)
    watcher = watch(model, optimizer)
    for name in values:
        model[name].grad = torch.zeros_like(model[name])
    optimizer.step()
    applied = {row["layer"]: row["applied"] for row in watcher.latest}
    assert applied.pop("zero") is None
    assert applied == pytest.approx({"scalar": 0.01, "complex": 0.01, "idle": 0}, rel=1e-3)


@pytest.mark.filterwarnings("ignore:`torch.jit.:DeprecationWarning")
def test_a_copy_never_talks_to_other_ranks(tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class Averaging(torch.optim.SGD):
        def step(self):
            torch.distributed.all_reduce(self.param_groups[0]["params"][0].grad)
            super().step()

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.warns(UserWarning, match="talks to other ranks") as caught:
            row = noise(partial(Averaging, weight_decay=0.1), 2).latest[0]
        ours = partial(OURS, max_grad_norm=0.1, norm_group=torch.distributed.group.WORLD)
        sharded = partial(ZeroRedundancyOptimizer, optimizer_class=ours.func, **ours.keywords)
        assert noise(lambda params: sharded(list(params)), 1).latest[0]["mean_ratio"] == pytest.approx(1, rel=1e-3)
    finally:
        torch.distributed.destroy_process_group()
    assert len(caught) == 1
    assert row["applied"] is None
    assert row["turn"] > 0


def test_global_hooks_see_only_the_real_steps():
    seen = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: seen.append(optimizer)):
        noise(ADAMW, 2)
    assert len(seen) == 2


def test_outputs(tmp_path):
    model, logged = network(), []
    optimizer = ADAMW(param_groups(model))
    with watch(model, optimizer, every=np.int64(2), log=logged.append) as watcher:
        assert watcher.metrics() == {}
        with pytest.raises(ValueError, match="no reading"):
            watcher.plot()
        for _ in range(3):
            plain_step(model, optimizer)
        copy.deepcopy(optimizer).step()
    plain_step(model, optimizer)

    assert [metrics["step"] for metrics in logged] == [1, 2]
    assert json.loads(json.dumps(watcher.metrics(), allow_nan=False)) == logged[-1]
    assert [line.split()[0] for line in str(watcher).splitlines()[2:]] == list(dict(model.named_parameters()))
    figure = watcher.plot(tmp_path / "watch.png")
    assert [text.get_text() for text in figure.legends[0].texts] == ["0.weight", "3.weight"]
    assert list(figure.axes[0].lines[0].get_ydata()) == [metrics["norm/0.weight"] for metrics in logged]
    assert (tmp_path / "watch.png").read_bytes().startswith(b"\x89PNG")
    legend = watcher.plot(layers=["3.*", "0.bias"]).legends[0]
    assert [text.get_text() for text in legend.texts] == ["0.bias", "3.weight", "3.bias"]
    with pytest.raises(ValueError, match="matches no watched layer"):
        watcher.plot(layers="head*")


def test_refusals():
    model = network()
    optimizer = ADAMW(model.parameters())
    with pytest.raises(TypeError, match="Module and then"):
        watch(optimizer, model)
    with pytest.raises(ValueError, match="none of this model's"):
        watch(network(), optimizer)
    with pytest.raises(ValueError, match="at least 1"):
        watch(model, optimizer, every=0)
    with pytest.raises(TypeError, match="log is 'wandb'"):
        watch(model, optimizer, log="wandb")
