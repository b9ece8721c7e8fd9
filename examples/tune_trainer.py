"""Find the rate and decay for a LoRA fine-tune of distilgpt2 in the Hugging Face Trainer.

Needs the study extra, transformers, accelerate and peft. Run this file, or:
dwindle tune examples/tune_trainer.py:train --lr 1e-3 --weight-decay 0.1
"""

import tempfile
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments, set_seed

import dwindle

MODEL, STEPS, LENGTH = "distilbert/distilgpt2", 8, 24
# A few paragraphs of Python's language reference stand in for your data.
tokens = AutoTokenizer.from_pretrained(MODEL)(" ".join(topics["function"].split()[:400])).input_ids
windows = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH)]
examples = [{"input_ids": window, "labels": window} for window in windows]


def train(lr, weight_decay, seed):
    set_seed(seed)  # Before LoRA draws its weights.
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            learning_rate=lr,
            weight_decay=weight_decay,
            seed=seed,
            max_steps=STEPS,
            per_device_train_batch_size=2,
            dataloader_pin_memory=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(
            model, arguments, train_dataset=[*examples[1::3], *examples[2::3]], eval_dataset=examples[::3]
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        return trainer.evaluate()["eval_loss"]


if __name__ == "__main__":
    best = dwindle.tune(train, lr=1e-3, weight_decay=0.1, runs=10, steps=STEPS, out="runs/distilgpt2-lora")
    print(f"loss {train(1e-3, 0.1, seed=0):.3f} -> {best.loss:.3f}")
