"""The split between Muon and AdamW on real architectures, and Muon under the other tools."""

import re

import pytest
import torch
import transformers
from torch import nn

import dwindle

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 40}
SMALL |= {"num_key_value_heads": 2}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))


def lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj", "embed_tokens"]))


def gpt2():
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=40, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    return transformers.ResNetForImageClassification(config)


def vit():
    return transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, image_size=8, patch_size=4))


# For each model, the names of all that Muon steps, and of those among them that are stacks.
MODELS = {
    "Llama": (llama, r"_proj\.weight", None),
    "GPT-2": (gpt2, r"\.c_\w+\.weight", None),
    "Mixtral": (lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL)), r"_proj", "experts"),
    "ViT": (vit, r"layers?\.0\.(?!layernorm).*weight", None),
    "ResNet": (resnet, r"stages.*convolution\.weight", None),
    "LoRA": (lora, r"lora_[AB]\.", None),
}


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(("make", "matrices", "stacks"), MODELS.values(), ids=MODELS)
def test_the_split_of_a_real_model(make, matrices, stacks):
    model = make()
    groups, names = dwindle.muon_groups(model), [n for n, p in model.named_parameters() if p.requires_grad]
    found = {name: group for group in groups for name in group["param_names"]}
    assert sorted(name for group in groups for name in group["param_names"]) == sorted(names)
    assert {n for n in names if found[n]["use_muon"]} == {n for n in names if re.search(matrices, n)} != set()
    assert {n for n in names if found[n].get("stacked")} == {n for n in names if stacks and stacks in n}
    spared = {n for group in dwindle.param_groups(model) if "weight_decay" in group for n in group["param_names"]}
    assert {n for n in names if "weight_decay" in found[n]} == spared

    optimizer = dwindle.Muon(groups, lr=0.01, timescale=100)
    sum(p.square().sum() for p in model.parameters()).backward()
    optimizer.step()
    assert {row["kind"] for row in optimizer.describe()} <= {"decoupled", "none"}
    assert all(p.isfinite().all() for p in model.parameters())


def test_a_depthwise_convolution_and_a_tied_output_take_adamw():
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Conv1d(4, 4, 3), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[3].weight
    assert [g["param_names"] for g in dwindle.muon_groups(model) if g["use_muon"]] == [["1.weight"]]
    assert "Muon" in repr(dwindle.muon_groups(model))


def test_audit_and_watch_read_muons_decay():
    assert re.search(r"kind +decoupled.*bfloat16 +100%", str(dwindle.audit(dwindle.Muon)), re.DOTALL)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    optimizer = dwindle.Muon(dwindle.muon_groups(model), lr=0.01, decay=0.02)
    watcher = dwindle.watch(model, optimizer, every=1)
    for _ in range(3):
        model(torch.randn(4, 8)).square().sum().backward()
        optimizer.step()
    assert [row["applied"] for row in watcher.latest] == pytest.approx([0.02, 0, 0.02, 0], rel=1e-3)


def test_names_that_only_resemble_an_embedding_or_a_router_and_several_heads():
    body = transformers.LlamaModel(transformers.LlamaConfig(**SMALL))
    assert [row["method"] for row in dwindle.muon_groups(body).rows].count("Muon") == 7
    heads = {"value_head": nn.Linear(4, 2), "classifier": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))}
    model = nn.ModuleDict(heads | {"embedder": nn.ModuleDict({"gate": nn.Linear(4, 4)})})
    assert dwindle.muon_groups(model)[0]["param_names"] == ["classifier.0.weight", "embedder.gate.weight"]
