"""`for_trainer`, against the same run with the Trainer's own AdamW."""

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl
from hosts.common import LR, THIRD_PARTY_WARNINGS, assert_near, assert_same, weights
from hosts.hugging_face import (
    CONSTANT,
    DATA,
    STEPS,
    TOKENS,
    UNUSUAL,
    arguments,
    assert_same_run,
    logged,
    outcome,
    run,
    tiny_gpt2,
)
from peft import LoraConfig, get_peft_model
from transformers import Trainer

import dwindle

pytestmark = THIRD_PARTY_WARNINGS


@pytest.mark.parametrize(
    "decay", [{}, {"decay": 0.5 * LR}, {"timescale": 2 / LR}, {"normalized_decay": 0.5 * LR * STEPS**0.5}], ids=str
)
def test_every_setting_carries_over_in_any_unit_and_resumes(tmp_path, decay):
    theirs = run(arguments(tmp_path, weight_decay=0.5, **UNUSUAL), theirs=True)
    args = arguments(tmp_path, weight_decay=0 if decay else 0.5, **UNUSUAL)
    assert_same_run(outcome(run(args, resume=True, **decay)), outcome(theirs))
    ours = run(args, **decay)
    assert_same_run(outcome(ours), outcome(theirs))
    assert_same(logged(ours, "learning_rate"), logged(theirs, "learning_rate"))
    assert_same(outcome(run(args, resume=True, **decay)), outcome(ours))


def test_lora_keeps_the_trainers_default_of_no_decay_and_its_empty_group(tmp_path):
    def lora():
        return get_peft_model(tiny_gpt2(), LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

    args = arguments(tmp_path, **UNUSUAL)
    theirs = run(args, model=lora(), theirs=True)
    assert_same_run(outcome(run(args, model=lora(), resume=True)), outcome(theirs))
    assert_same_run(outcome(run(args, model=lora())), outcome(theirs))


def test_a_schedule_is_logged_as_it_is_used_and_resumes(tmp_path):
    theirs = run(arguments(tmp_path / "a", weight_decay=0.5, lr_scheduler_type="cosine", **UNUSUAL), theirs=True)
    args, options = arguments(tmp_path, **CONSTANT), {"decay": 0.5 * LR, "schedule": dwindle.cosine(STEPS, warmup=2)}
    ours, resumed = run(args, **options), run(args, resume=True, **options)
    assert_same_run(outcome(ours), outcome(theirs))
    assert_same(outcome(resumed), outcome(ours))
    for trainer in (ours, resumed):
        assert_near(logged(trainer, "learning_rate"), logged(theirs, "learning_rate"))


def test_restarts_are_logged_described_and_saved(tmp_path):
    trainer = run(arguments(tmp_path, max_steps=4, **CONSTANT), dwindle.AdamWR, first_cycle=2, normalized_decay=0.02)
    assert_near(logged(trainer, "learning_rate"), LR * torch.tensor([1, 0.5, 1, 0.85355339]))
    assert trainer.optimizer.optimizer.describe()[0]["lr"] == pytest.approx(LR / 2)
    assert trainer.optimizer.state_dict()["param_groups"][0]["lr"] == LR


class TorchsMuonAndAdamW(torch.optim.AdamW):
    """AdamW, which leaves the blocks' matrices to torch's Muon at the same rate."""

    def __init__(self, model):
        matrices = [p for p in model.transformer.h.parameters() if p.ndim == 2]
        self.muon = torch.optim.Muon(matrices, weight_decay=0.5, adjust_lr_fn="match_rms_adamw")
        tables = [model.transformer.wte.weight, model.transformer.wpe.weight]
        vectors = [p for p in model.parameters() if p.ndim == 1]
        super().__init__([{"params": tables, "weight_decay": 0.5}, {"params": vectors}], LR, (0.7, 0.9), 1e-4, 0)

    def step(self, closure=None):
        self.muon.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self.muon.step()
        super().step()


def test_muon_takes_the_whole_model_and_resumes(tmp_path):
    model, args = tiny_gpt2(), arguments(tmp_path, **UNUSUAL)
    Trainer(model, args, train_dataset=DATA, optimizers=(TorchsMuonAndAdamW(model), None)).train()
    ours = run(args, dwindle.Muon, timescale=2 / LR)
    moved = weights(model) - weights(tiny_gpt2())
    assert (weights(ours.model) - weights(model)).norm() < 0.03 * moved.norm()  # torch iterates in bfloat16.
    assert [(g["eps"], g.get("betas")) for g in ours.optimizer.param_groups] == [
        (1e-7, None),
        *[(1e-4, (0.7, 0.9))] * 2,
    ]
    assert_same(outcome(run(args, dwindle.Muon, timescale=2 / LR, resume=True)), outcome(ours))


def test_other_classes_groups_and_late_changes(tmp_path):
    args, model = arguments(tmp_path, weight_decay=0.5), tiny_gpt2()
    chosen = dwindle.for_trainer(args, dwindle.SGDW, groups=dwindle.param_groups, momentum=0.5)
    args.learning_rate = 0.25  # As hyperparameter_search does.
    optimizer = Trainer(model, args, optimizer_cls_and_kwargs=chosen).create_optimizer()
    found = [(g["lr"], g["momentum"], g["weight_decay"], g["param_names"]) for g in optimizer.param_groups]
    assert found == [(0.25, 0.5, g.get("weight_decay", 0.5), g["param_names"]) for g in dwindle.param_groups(model)]


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"schedule": dwindle.cosine(9)}, "'linear' one would multiply.*constant"),
        ({}, {"optimizer": dwindle.AdamWR, "first_cycle": 9}, "would multiply"),
        ({"lr_scheduler_type": "constant_with_warmup"}, {"schedule": dwindle.cosine(9)}, "give any warmup="),
        ({"weight_decay": 0.1}, {"timescale": 100}, "timescale=100 and the Trainer's weight_decay=0.1"),
        ({"max_steps": -1}, {"normalized_decay": 0.05}, "total_steps="),
        ({}, {"moment": "compact"}, "did you mean 'moments'"),
        ({}, {"groups": [{}]}, "a function of the model"),
        ({}, {"optimizer": "AdamW"}, "pass a class"),
    ],
)
def test_mistakes_show_at_once(tmp_path, settings, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dwindle.for_trainer(arguments(tmp_path, **settings), **options)


def test_the_arguments_come_first():
    with pytest.raises(TypeError, match="TrainingArguments first"):
        dwindle.for_trainer(dwindle.AdamW)


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl(tmp_path, method):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")
    rows = [
        dict(zip(("prompt", "chosen", "rejected"), [f"{a} {b} " for a, b in row[:6].view(3, 2).tolist()], strict=True))
        for row in TOKENS
    ]
    data = datasets.Dataset.from_list(
        rows if method == "DPO" else [{"text": row["prompt"] + row["chosen"]} for row in rows]
    )

    def train(ours):
        settings = {"bf16": False, "save_strategy": "no", **UNUSUAL}
        args = arguments(tmp_path, getattr(trl, f"{method}Config"), weight_decay=0 if ours else 0.5, **settings)
        chosen = dwindle.for_trainer(args, timescale=2 / LR) if ours else None
        common = {"args": args, "train_dataset": data, "processing_class": tokenizer}
        if method == "SFT":
            trainer = trl.SFTTrainer(tiny_gpt2(), **common, optimizer_cls_and_kwargs=chosen)
        else:
            trainer = trl.DPOTrainer(tiny_gpt2(), tiny_gpt2(), **common)
            trainer.optimizer_cls_and_kwargs = chosen  # Its constructor lacks the keyword.
        trainer.train()
        assert isinstance(trainer.optimizer.optimizer, dwindle.AdamW) == ours
        return outcome(trainer)

    assert_same_run(train(ours=True), train(ours=False))
