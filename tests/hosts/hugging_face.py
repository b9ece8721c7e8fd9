"""A short run of the Hugging Face Trainer on a tiny model."""

import torch
import transformers
from hosts.common import LR, assert_near, weights

import dwindle

STEPS, HALFWAY = 6, 3
TOKENS = torch.randint(32, (2 * STEPS, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
UNUSUAL = {"learning_rate": LR, "adam_beta1": 0.7, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "warmup_steps": 2}
CONSTANT = UNUSUAL | {"lr_scheduler_type": "constant", "warmup_steps": 0}


def tiny_gpt2(dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).to(dtype)


def arguments(folder, kind=transformers.TrainingArguments, **settings):
    defaults = {"max_steps": STEPS, "save_steps": HALFWAY, "logging_steps": 1, "per_device_train_batch_size": 2}
    return kind(str(folder), report_to="none", disable_tqdm=True, **defaults | {"use_cpu": True} | settings)


def logged(trainer, key):
    return torch.tensor([entry[key] for entry in trainer.state.log_history if "loss" in entry])


def fit(model, folder, resume=None, settings=(), **optimizer):
    """Train with the Trainer, and return its losses."""
    trainer = transformers.Trainer(model, arguments(folder, **dict(settings)), train_dataset=DATA, **optimizer)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return logged(trainer, "loss")


def assert_same_run(a, b):
    assert_near(a[0], b[0])
    # Adam scales up a gradient that is only rounding noise, such as that of the attention keys' bias.
    assert ((a[1] - b[1]).abs() > 2e-6).float().mean() < 0.01


def run(args, *optimizer, model=None, resume=False, theirs=False, **options):
    chosen = None if theirs else dwindle.for_trainer(args, *optimizer, **options)
    trainer = transformers.Trainer(model or tiny_gpt2(), args, train_dataset=DATA, optimizer_cls_and_kwargs=chosen)
    trainer.train(resume_from_checkpoint=f"{args.output_dir}/checkpoint-{HALFWAY}" if resume else None)
    inner = trainer.optimizer
    while hasattr(inner, "optimizer"):
        inner = inner.optimizer
    assert type(inner).__module__.startswith("torch" if theirs else "dwindle")
    return trainer


def outcome(trainer):
    return logged(trainer, "loss"), weights(trainer.model)
