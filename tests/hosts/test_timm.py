"""timm's factory, layer decay and schedulers, against the same run with its own AdamW."""

import copy

import pytest
import torch
from hosts.common import LR, assert_same, weights

import dwindle

SETTINGS = {"lr": LR, "weight_decay": 0.5, "betas": (0.9, 0.95), "eps": 1e-4}


@pytest.fixture
def create(timm):
    registry = timm.optim.OptimizerRegistry()
    registry.register(timm.optim.OptimInfo("dwindle", dwindle.AdamW, has_betas=True))
    return lambda model, **settings: registry.create_optimizer(model, "dwindle", **SETTINGS | settings)


def vit(timm):
    torch.manual_seed(0)
    return timm.models.VisionTransformer(8, 4, num_classes=3, embed_dim=8, depth=2, num_heads=1)


def train(model, optimizer, scheduler, steps):
    for step in steps:
        images = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), torch.arange(3)).backward()
        optimizer.step()
        scheduler.step(step + 1)


@pytest.mark.parametrize("layer_decay", [None, 0.5])
@pytest.mark.parametrize("sched", ["cosine", "tanh", "step", "poly"])
def test_layer_decay_and_schedulers_match_and_resume(timm, create, sched, layer_decay):
    def scheduled(optimizer):
        settings = {"num_epochs": 6, "warmup_epochs": 2, "decay_epochs": 2}
        return optimizer, timm.scheduler.create_scheduler_v2(optimizer, sched, **settings)[0]

    theirs, ours = vit(timm), vit(timm)
    train(
        theirs,
        *scheduled(timm.optim.create_optimizer_v2(theirs, "adamw", layer_decay=layer_decay, **SETTINGS)),
        range(6),
    )
    first = scheduled(create(ours, layer_decay=layer_decay))
    assert isinstance(first[0], dwindle.AdamW)
    assert len(first[0].param_groups) == (8 if layer_decay else 2)
    train(ours, *first, range(3))
    resumed = copy.deepcopy(ours)
    second = scheduled(create(resumed, layer_decay=layer_decay))
    for new, old in zip(second, first, strict=True):
        new.load_state_dict(old.state_dict())
    train(ours, *first, range(3, 6))
    train(resumed, *second, range(3, 6))
    torch.testing.assert_close(weights(ours), weights(theirs))
    assert_same(weights(resumed), weights(ours))


def test_timms_groups_cannot_hide_a_decay_in_another_unit(timm, create):
    with pytest.raises(ValueError, match=r"reaches no parameter.*weight_decay=0\.5"):
        create(vit(timm), weight_decay=0.05, timescale=200)
