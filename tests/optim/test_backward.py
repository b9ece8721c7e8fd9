"""`step_in_backward`, and what it refuses."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from cases import ADAMW, CASE, each, fill, snapshot
from torch import nn
from torch.utils.checkpoint import checkpoint

import dwindle


class Network(nn.Module):
    """With tied weights, a layer that runs twice, a frozen one and an unused one."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 6), nn.Linear(6, 9, bias=False)
        self.twice, self.frozen, self.unused = (nn.Linear(6, 6) for _ in range(3))
        self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False)

    def forward(self, reentrant=None):
        tokens = torch.arange(9, device=self.head.weight.device)
        x = self.embed(tokens)
        for _ in range(2):
            x = self.block(x) if reentrant is None else checkpoint(self.block, x, use_reentrant=reentrant)
        return nn.functional.cross_entropy(self.head(x), tokens.roll(1))

    def block(self, x):
        return self.frozen(self.twice(x).tanh())


def pair(device="cpu", case=ADAMW, **settings):
    first = Network().to(device)
    return [(model, case.build(model.parameters(), **settings)) for model in (first, copy.deepcopy(first))]


def usual_step(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@each("reentrant", [None, False])
def test_a_real_network_trains_as_with_two_calls(reentrant, kernel):
    (a, usual), (b, early) = pair(kernel, CASE["AdamWR"], moments="compact")
    for _ in range(2):
        usual_step(usual, a(reentrant))
        early.step_in_backward(b(reentrant))
    assert snapshot(early) == snapshot(usual)
    assert early.cycle_ended


@each("name", ["AdamWR", "SGD-dampened"])
def test_the_two_ways_can_alternate_and_accumulate(name):
    (a, usual), (b, early) = pair(case=CASE[name])
    for step in range(5):
        for model in (a, b):
            (model() * torch.tensor(0.5)).backward()
            fill(model.unused.parameters(), step)
        usual_step(usual, a() * torch.tensor(0.5))
        (usual_step if step % 2 else type(early).step_in_backward)(early, b() * torch.tensor(0.5))
    assert snapshot(early) == snapshot(usual)


def test_the_gradients_never_all_exist():
    model, alive = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6))), []
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(q.grad is not None for q in model.parameters()))
        )
    dwindle.AdamW(model.parameters()).step_in_backward(model(torch.ones(4)).sum())
    assert alive == [1] * 12


def test_other_parameters_keep_their_gradients():
    model = Network()
    dwindle.AdamW(model.twice.parameters()).step_in_backward(model())
    assert model.twice.weight.grad is None
    assert model.embed.weight.grad.any()


def test_schedulers_and_step_hooks_see_one_step():
    (model, optimizer), _ = pair()
    scheduler, calls = torch.optim.lr_scheduler.StepLR(optimizer, 1), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.step_in_backward(model())
    scheduler.step()  # It would warn if it had seen no step.
    assert calls == ["before", "after"]


def test_a_later_backward_pass_moves_nothing_even_after_a_failed_one():
    (model, optimizer), _ = pair()
    optimizer.step_in_backward(model())
    loss = model()
    loss.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step_in_backward(loss)
    before = snapshot(optimizer)
    model().backward()
    assert snapshot(optimizer) == before


def assert_refused(optimizer, loss, cause):
    before = snapshot(optimizer)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=cause):
        optimizer.step_in_backward(loss)
    assert snapshot(optimizer) == before


def test_a_global_norm_is_refused():
    (model, optimizer), _ = pair(max_grad_norm=1.0)
    assert_refused(optimizer, model(), "max_grad_norm")


@each("after", [lambda loss: loss, lambda loss: loss / 4, lambda loss: loss.double()])
@each("warmed", [False, True])
def test_a_loss_scaler_is_refused(after, warmed):
    (model, optimizer), _ = pair()
    if warmed:
        optimizer.step_in_backward(model() * torch.tensor(0.5))
    scaler = torch.amp.GradScaler("cpu")
    assert_refused(optimizer, after(scaler.scale(model())), "GradScaler")


def test_ddp_is_refused(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1))
        assert_refused(dwindle.AdamW(model.parameters()), model(torch.ones(3)).sum(), "DDP")
    finally:
        dist.destroy_process_group()


def test_reentrant_checkpointing_is_refused():
    (model, optimizer), _ = pair()
    assert_refused(optimizer, model(reentrant=True), "use_reentrant=False")


def test_parameters_that_share_memory_are_refused():
    model = Network()
    model.head.weight = nn.Parameter(model.embed.weight.detach())
    assert_refused(dwindle.AdamW(model.parameters()), model(), "share memory")


@each("spoil", [torch.Tensor.detach, torch.Tensor.item, lambda loss: loss.repeat(2)])
def test_what_is_not_a_loss_is_refused(spoil):
    (model, optimizer), _ = pair()
    assert_refused(optimizer, spoil(model()), "loss")


def test_bad_state_and_settings_are_refused_before_anything_moves():
    (model, optimizer), _ = pair()
    optimizer.step_in_backward(model())
    optimizer.state[model.embed.weight]["exp_avg"] = torch.zeros(2)  # Its gradient comes last.
    assert_refused(optimizer, model(), "shape")
    optimizer.param_groups[0]["lr"] = -1.0
    assert_refused(optimizer, model(), "lr")


@pytest.mark.parametrize("frozen", [False, True])
def test_a_loss_that_was_scaled_before_its_sum_is_refused(frozen):
    p, scaler = torch.ones(3, requires_grad=True), torch.amp.GradScaler("cpu")
    loss = scaler.scale(p * 0.1).sum()
    if frozen:
        gc.freeze()
    try:
        with pytest.raises(RuntimeError, match="GradScaler"):
            dwindle.SGD([p], lr=1).step_in_backward(loss)
    finally:
        gc.unfreeze()
    assert (p == 1).all()
