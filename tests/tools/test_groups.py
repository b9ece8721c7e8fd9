from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.nn.utils import parametrizations, prune

import dwindle
from dwindle import param_groups


class Gain(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.g = nn.Parameter(torch.ones(shape))


class Marking(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        self.table = nn.Parameter(torch.ones(2, 2))
        self.table_too = nn.Parameter(torch.ones(2, 2))
        self.a_log = nn.Parameter(torch.ones(2, 2))
        self.a_log._no_weight_decay = True

    def no_weight_decay(self):
        return {"table", "block.1"}


def decayed(model, **options):
    """The names that decay, after checking that the groups hold each trainable parameter once."""
    groups = param_groups(model, **options)
    named = [pair for g in groups for pair in zip(g["param_names"], map(id, g["params"]), strict=True)]
    assert sorted(named) == sorted((n, id(p)) for n, p in model.named_parameters() if p.requires_grad)
    assert [g.get("weight_decay") for g in groups] in ([None, 0], [None], [0])
    return {name for g in groups if "weight_decay" not in g for name in g["param_names"]}


def weights_of(model, *classes):
    names = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, classes)}
    return names & dict(model.named_parameters()).keys()


def test_gains_and_biases_are_found_whatever_their_name_or_shape():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 1),
        nn.BatchNorm2d(4),
        nn.LayerNorm((4, 3, 3)),
        Gain(4),
        Gain(1, 4, 1, 1),
        nn.MultiheadAttention(4, 2, add_bias_kv=True),
        nn.Linear(4, 1),
    )
    assert decayed(model) == {
        "0.weight",
        "5.in_proj_weight",
        "5.out_proj.weight",
        "6.weight",
    }


def test_reparametrized_layers():
    model = nn.Sequential(
        parametrizations.weight_norm(nn.Linear(4, 3)),
        parametrizations.spectral_norm(nn.Linear(3, 1)),
        prune.identity(nn.Linear(3, 1), "weight"),
    )
    assert decayed(model) == {
        "0.parametrizations.weight.original1",
        "1.parametrizations.weight.original",
        "2.weight_orig",
    }


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        nn.Sequential,
        nn.DataParallel,
        checkpoint_wrapper,
        lambda m: torch.compile(m, backend="eager"),
    ],
)
def test_marks_are_obeyed_through_wrappers(wrap):
    inner = Marking()
    expected = {id(inner.table_too), id(inner.block[0].weight)}
    inner.block = checkpoint_wrapper(inner.block)
    model = wrap(inner)
    assert {id(model.get_parameter(name)) for name in decayed(model)} == expected


def test_a_tied_embedding_follows_the_choice_whichever_use_comes_first():
    model = nn.Sequential(nn.Linear(4, 9, bias=False), nn.Embedding(9, 4))
    model[1].weight = model[0].weight
    assert decayed(model) == {"0.weight"}
    assert decayed(model, decay_embeddings=False) == set()


def test_spare_names_parameters_or_modules():
    assert decayed(Marking(), spare="table_*") == {"block.0.weight"}
    assert decayed(nn.Sequential(Marking()), spare=["block"]) == {"0.table_too"}
    assert decayed(Marking(), spare=None) == {"block.0.weight", "table_too"}


@pytest.mark.parametrize("bias", [True, False])
def test_the_groups_train_and_keep_their_names(bias):
    model = nn.Linear(2, 2, bias=bias)
    before = [p.detach().clone() for p in model.parameters()]
    optimizer = torch.optim.AdamW(param_groups(model), lr=0.1, weight_decay=1.0)
    (0 * model(torch.ones(2))).sum().backward()
    optimizer.step()
    for p, old, kept in zip(model.parameters(), before, (0.9, 1), strict=False):
        torch.testing.assert_close(p, kept * old)
    assert [g["param_names"] for g in optimizer.state_dict()["param_groups"]] == [["weight"], ["bias"]][: 1 + bias]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("flatten", [True, False])
@pytest.mark.parametrize("make", [torch.optim.AdamW, dwindle.AdamW])
@pytest.mark.parametrize("layer", [partial(nn.Linear, 3, 3, bias=False), partial(nn.LayerNorm, 3)])
def test_distributed_checkpoint_resumes_when_all_or_nothing_decays(layer, make, flatten, tmp_path):
    def train(model, optimizer):
        for _ in range(2):
            model(torch.arange(3.0)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, resumed = layer(), layer()
    optimizer, fresh = make(param_groups(model), lr=0.1), make(param_groups(resumed), lr=0.5)
    train(model, optimizer)
    dcp.save(get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(resumed, fresh, options=options)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(resumed, fresh, state, options=options)
    resumed.load_state_dict(model.state_dict())
    train(model, optimizer)
    train(resumed, fresh)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*the checkpoint")
@pytest.mark.parametrize(
    ("first", "second", "spared_now"),
    [(["weight", "A_log"], ["bias"], ["A_log", "bias"]), (["weight"], [], []), (["weight"], ["lora_embedding_A"], [])],
    ids=["a parameter moved", "an empty group", "a group emptied"],
)
def test_a_checkpoint_with_the_groups_of_version_0_1_loads_by_name(first, second, spared_now):
    model = nn.Module()
    for name in (*first, *second):
        model.register_parameter(name, nn.Parameter(torch.randn(1 if "lora" in name else 2, 3)))
    old = dwindle.AdamW(
        [
            {"params": [*map(model.get_parameter, names)], "param_names": names, "weight_decay": decay}
            for names, decay in ((first, 0.1), (second, 0.0))
        ]
    )
    sum(p.square().sum() for p in model.parameters()).backward()
    old.step()
    new = dwindle.AdamW(param_groups(model), weight_decay=0.1)
    new.load_state_dict(old.state_dict())
    for p in model.parameters():
        torch.testing.assert_close(new.state[p], old.state[p], rtol=0, atol=0)
    decays = {name: group["weight_decay"] for group in new.param_groups for name in group["param_names"]}
    assert decays == {name: 0 if name in spared_now else 0.1 for name in (*first, *second)}


@pytest.mark.parametrize("make", [torch.optim.AdamW, dwindle.AdamW])
def test_an_unfrozen_layer_joins_by_name(make):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    optimizer = make(param_groups(model))
    optimizer.add_param_group({"params": model[0].requires_grad_().named_parameters(prefix="0")})
    assert [g["param_names"] for g in optimizer.param_groups] == [["1.weight"], ["1.bias"], ["0.weight", "0.bias"]]


def test_printing_shows_what_went_where():
    model = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3))
    model[1].bias.requires_grad_(False)
    assert [" ".join(line.split()) for line in str(param_groups(model)).splitlines()[1:]] == [
        "0.weight (3, 2) decayed -",
        "0.bias (3,) spared bias",
        "1.weight (3,) spared normalization",
        "1.bias (3,) frozen -",
        "decayed: 1 tensors, 6 elements",
        "spared: 2 tensors, 6 elements",
    ]


def test_refusals():
    with pytest.raises(TypeError, match="the model itself"):
        param_groups(nn.Linear(2, 2).parameters())
    with pytest.raises(ValueError, match="forward pass"):
        param_groups(nn.LazyLinear(2))
    with pytest.raises(ValueError, match="nothing to train"):
        param_groups(nn.Linear(2, 2).requires_grad_(False))
    with pytest.raises(ValueError, match="'wieght' matches no name"):
        param_groups(nn.Linear(2, 2), spare=["wieght"])
    with pytest.raises(TypeError, match=r"takes names.*not a Parameter$"):
        param_groups(model := nn.Linear(2, 2), spare=model.parameters())


def language_model(name, **settings):
    import transformers

    size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(name, **size, **settings)
        )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {}),  # Tied embeddings, and matrices in a class of its own.
        ("llama", {}),  # Its own RMSNorm.
        ("cohere", {"use_qk_norm": True}),  # Gains with two axes.
    ],
)
def test_transformers(name, settings):
    from transformers.pytorch_utils import Conv1D

    model = language_model(name, **settings)
    assert decayed(model) == weights_of(model, nn.Linear, Conv1D, nn.Embedding)
    assert decayed(model, decay_embeddings=False) == weights_of(model, nn.Linear, Conv1D)


@pytest.mark.parametrize(
    ("name", "settings", "spared"),
    [
        # Mamba's own code sets _no_weight_decay on A_log and D.
        ("mamba", {}, ("A_log",)),
        ("falcon_mamba", {}, ("A_log",)),
        ("jamba", {"num_hidden_layers": 5}, ("A_log",)),
        ("zamba", {}, ("A_log", ".D")),
        # Swin's own code lists cpb_mlp, logit_scale and its tables, and timm's ViT lists pos_embed.
        ("swinv2", {"use_absolute_embeddings": True}, ("position_bias_mlp", "position_embeddings")),
        ("swin", {}, ("relative_position_bias_table",)),
        ("vit", {}, ("position_embeddings",)),
        # The Trainer spares this bias, and decays BERT's embedding of positions as its authors do.
        ("t5", {}, ("relative_attention_bias",)),
        ("bert", {}, ()),
    ],
)
def test_ports_that_lost_their_authors_marks(name, settings, spared):
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))
    vectors = ("bias", "cls_token", "logit_scale")
    matrices = {n for n, p in model.named_parameters() if p.ndim > 1 and not n.endswith(vectors)}
    assert all(any(word in n for n in matrices) for word in spared)
    assert decayed(model) == {n for n in matrices if not any(word in n for word in spared)}


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(
    ("method", "target"), [("LoraConfig", "embed_tokens"), ("LoHaConfig", "q_proj"), ("LoKrConfig", "q_proj")]
)
def test_an_adapters_factors_decay_at_any_rank(method, target, rank):
    import peft

    model = peft.get_peft_model(language_model("llama"), getattr(peft, method)(r=rank, target_modules=[target]))
    assert decayed(model) == {name for name, p in model.named_parameters() if p.requires_grad}


def test_lora_of_rank_one():
    import peft

    config = peft.LoraConfig(r=1, target_modules=["q_proj"], modules_to_save=["norm"])
    model = peft.get_peft_model(language_model("llama"), config)
    assert {name.split(".")[-3] for name in decayed(model)} == {"lora_A", "lora_B"}
    assert param_groups(model)[1]["params"]


@pytest.mark.parametrize("name", ["resnet10t", "test_vit", "test_convnext", "test_nfnet", "swinv2_tiny_window8_256"])
def test_timm(timm, name):
    with torch.device("meta"):
        model = timm.create_model(name)
    theirs = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.1).param_groups[1]["params"]
    expected = {name for name, p in model.named_parameters() if any(p is q for q in theirs)}
    # timm decays gains that have axes to broadcast over, and does not look inside the modules that Swin marks.
    expected = {n for n in expected if not n.endswith((".gain", ".logit_scale")) and "cpb_mlp" not in n}
    assert decayed(model) == expected
