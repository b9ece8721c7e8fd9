"""Fine-tune distilgpt2 with LoRA in the Hugging Face Trainer. Needs transformers, accelerate and peft."""

import tempfile

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import dwindle

STEPS = 6
tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")("Weight decay is not L2 regularization.").input_ids
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, max_steps=STEPS, learning_rate=1e-2, logging_steps=1, report_to="none", use_cpu=True
    )
    optimizer = dwindle.for_trainer(arguments, timescale=1000, moments="compact")
    data = [{"input_ids": tokens, "labels": tokens}]
    trainer = Trainer(model, arguments, train_dataset=data, optimizer_cls_and_kwargs=optimizer)
    trainer.train()

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
