"""`for_trainer` on two ranks: our schedule and unit against the Trainer's own, under the same engine."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from hosts.common import LR, assert_near, assert_same
from hosts.hugging_face import CONSTANT, STEPS, UNUSUAL, arguments, assert_same_run, logged, outcome, run, tiny_gpt2
from hosts.ranks import on_ranks
from hosts.test_deepspeed import load_deepspeed, zero
from torch.distributed.tensor import DTensor

import dwindle

THEIRS = UNUSUAL | {"weight_decay": 0.5, "lr_scheduler_type": "cosine"}
OPTIONS = {"decay": 0.5 * LR, "schedule": dwindle.cosine(STEPS, warmup=2)}


@contextlib.contextmanager
def fresh_accelerate():
    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def assert_matches(ours, theirs):
    assert_same_run(outcome(ours), outcome(theirs))
    assert_near(logged(ours, "learning_rate"), logged(theirs, "learning_rate"))


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
def test_fsdp2_by_accelerate(tmp_path):
    def sharded(folder, settings, **options):
        with fresh_accelerate():
            config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
            args = arguments(folder, fsdp=True, fsdp_config=config, **settings)
            PartialState().distributed_type = DistributedType.MULTI_GPU  # Accelerate shards only if it believes this.
            return run(args, **options)

    ours = sharded(tmp_path, CONSTANT, **OPTIONS)
    assert {type(p) for p in ours.optimizer.state} == {DTensor}
    assert_matches(ours, sharded(tmp_path / "torch", THEIRS, theirs=True))
    assert_same(outcome(sharded(tmp_path, CONSTANT, resume=True, **OPTIONS)), outcome(ours))

    muon = sharded(tmp_path / "muon", THEIRS, optimizer=dwindle.Muon)
    with fresh_accelerate():
        unsharded = run(arguments(tmp_path / "ddp", **THEIRS), dwindle.Muon)
    torch.testing.assert_close(outcome(muon), outcome(unsharded), rtol=0, atol=LR / 10)
    assert_same(outcome(sharded(tmp_path / "muon", THEIRS, resume=True, optimizer=dwindle.Muon)), outcome(muon))


@on_ranks(2)
def test_fsdp2_by_transformers(tmp_path):
    def sharded(settings, **options):
        with fresh_accelerate():
            config = transformers.distributed.DistributedConfig(fsdp_size=2)
            model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, distributed_config=config)
            return run(arguments(tmp_path, save_strategy="no", **settings), model=model, **options)

    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **size)).save_pretrained(tmp_path)
    dist.barrier()
    ours = sharded(CONSTANT, **OPTIONS)
    assert {type(p) for p in ours.optimizer.state} == {DTensor}
    assert_matches(ours, sharded(THEIRS, theirs=True))


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
def test_deepspeed_offloads_ours_and_does_not_replace_it(tmp_path):
    def with_deepspeed(folder, settings, offload=True, extra=(), **options):
        config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero(2, offload), **dict(extra)}
        with fresh_accelerate():
            return run(arguments(folder, use_cpu=False, deepspeed=config, **settings), model=tiny_gpt2(), **options)

    load_deepspeed()
    ours = with_deepspeed(tmp_path, CONSTANT, **OPTIONS)
    assert ours.model_wrapped.zero_use_cpu_optimizer()
    assert_matches(ours, with_deepspeed(tmp_path / "torch", THEIRS, offload=False, theirs=True))
    assert_same(outcome(with_deepspeed(tmp_path, CONSTANT, resume=True, **OPTIONS)), outcome(ours))
    with pytest.raises(ValueError, match='has an "optimizer"'):
        with_deepspeed(tmp_path, CONSTANT, extra={"optimizer": {"type": "AdamW", "params": {}}})
