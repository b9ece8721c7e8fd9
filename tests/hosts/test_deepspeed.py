"""DeepSpeed's ZeRO on two CPU ranks. The reference is torch's AdamW in one process, on the whole batch."""

import logging
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hosts.common import LR, ROWS, assert_near, assert_same, batch, loss_of, network, train, weights
from hosts.ranks import on_ranks

import dwindle

STEPS, CLIP = range(6), 0.5
COSINE = dwindle.cosine(6)
OURS = partial(dwindle.AdamW, lr=LR, decay=0.5 * LR)
STAGES = pytest.mark.parametrize("stage", [1, 2, 3])


def zero(stage, offload=False):
    # Tiny buckets and sub-groups: the defaults take gigabytes, and stage 3 steps each sub-group by itself.
    sizes = {"reduce_bucket_size": 64, "allgather_bucket_size": 64, "sub_group_size": 64}
    return {"stage": stage, **sizes, **({"offload_optimizer": {"device": "cpu"}} if offload else {})}


def load_deepspeed():
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Over a minute to compile, where gloo will do.
    return deepspeed


def start(stage, make, dtype=torch.float32, offload=False, scheduler=None, clip=0.0):
    config = {
        "train_micro_batch_size_per_gpu": ROWS // 2,
        "gradient_clipping": clip,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": zero(stage, offload),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    model = network(dtype)
    optimizer = make(dwindle.param_groups(model))
    return load_deepspeed().initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def advance(engine, steps):
    """Take these steps, and return the float32 weights."""
    for step in steps:
        engine.backward(loss_of(engine, *(t.chunk(2)[dist.get_rank()] for t in batch(step))))
        engine.step()
    return torch.cat([load_deepspeed().utils.safe_get_full_fp32_param(p).flatten() for p in engine.parameters()])


def one_process(dtype, clip=None):
    """As DeepSpeed trains: float32 master weights, and the mean of two ranks' gradients in `dtype`."""
    model, master = network(dtype), network(dtype).float()
    optimizer = torch.optim.AdamW(dwindle.param_groups(master), lr=LR, weight_decay=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, COSINE)
    for step in STEPS:
        model.load_state_dict(master.state_dict())
        model.zero_grad()
        for half in zip(*(t.chunk(2) for t in batch(step)), strict=True):
            (loss_of(model, *half) / 2).backward()
        for p, narrow in zip(master.parameters(), model.parameters(), strict=True):
            p.grad = narrow.grad.float()
        if clip:
            torch.nn.utils.clip_grad_norm_(master.parameters(), clip)
        optimizer.step()
        scheduler.step()
    return weights(master)


@STAGES
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2)
def test_zero_equals_one_process_and_resumes(stage, offload, dtype, tmp_path):
    fresh = partial(start, stage, partial(OURS, schedule=COSINE), dtype, offload)
    engine, resumed = fresh(), fresh()
    advance(engine, STEPS[:3])
    engine.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    unbroken = advance(engine, STEPS[3:])
    assert type(engine.basic_optimizer) is dwindle.AdamW
    assert_near(unbroken, one_process(dtype))
    assert_same(advance(resumed, STEPS[3:]), unbroken)


@STAGES
@on_ranks(2)
def test_deepspeeds_clipping_and_a_scheduler(stage):
    engine = start(stage, OURS, scheduler=partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=COSINE), clip=CLIP)
    assert_near(advance(engine, STEPS), one_process(torch.float32, CLIP))


@STAGES
@on_ranks(2)
def test_restarts_with_a_rate_for_each_group(stage):
    def make(groups):
        return dwindle.AdamWR([groups[0], groups[1] | {"lr": LR / 3}], lr=LR, first_cycle=2, normalized_decay=0.02)

    engine, alone = start(stage, make), network()
    train(alone, make(dwindle.param_groups(alone)), STEPS)
    assert_near(advance(engine, STEPS), weights(alone))
    assert engine.basic_optimizer.cycle_ended


@STAGES
@on_ranks(2)
def test_compact_moments_resume(stage, tmp_path):
    fresh = partial(start, stage, partial(OURS, moments="compact"), offload=True)
    engine, resumed = fresh(), fresh()
    advance(engine, STEPS[:3])
    engine.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    unbroken, expected = advance(engine, STEPS[3:]), network()
    train(expected, OURS(dwindle.param_groups(expected)), STEPS)
    torch.testing.assert_close(unbroken, weights(expected), rtol=0, atol=LR / 2)
    assert_same(advance(resumed, STEPS[3:]), unbroken)


@STAGES
@on_ranks(2)
def test_our_clipping_is_refused_since_a_step_sees_one_shard(stage):
    with pytest.raises(ValueError, match="gradient_clipping"):
        advance(start(stage, partial(OURS, max_grad_norm=CLIP)), STEPS)


@STAGES
@on_ranks(2)
def test_muon_is_refused_since_a_shard_is_no_matrix(stage):
    with pytest.raises(ValueError, match="DeepSpeed"):
        advance(start(stage, lambda groups: dwindle.Muon([groups[0], groups[1] | {"use_muon": False}])), STEPS)
