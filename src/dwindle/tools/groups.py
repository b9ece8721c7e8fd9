"""Which of a model's parameters should decay."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from dwindle.text import table

# What torch.compile, activation checkpointing, FSDP and PEFT insert into a parameter's name.
_WRAPPERS = re.compile(
    r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|base_layer|modules_to_save\.\w+)\."
)
_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\.original(\d*)$")
_MATRICES = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.Embedding, nn.EmbeddingBag)


class Groups(list[dict[str, Any]]):
    """Two parameter groups for any torch optimizer. `rows`, or printing it, says what went where and why."""

    rows: list[dict[str, Any]]

    def __repr__(self) -> str:
        totals = (
            f"{label}: {len(group['params'])} tensors, {sum(p.numel() for p in group['params']):,} elements"
            for label, group in zip(("decayed", "spared"), self, strict=False)
        )
        return "\n".join((table(self.rows), *totals))


def param_groups(model: nn.Module, *, decay_embeddings: bool = True, spare: Iterable[str] | None = None) -> Groups:
    """One group that takes the optimizer's decay, and one with `weight_decay=0`.

    Spared are biases, normalization gains and other vectors, whatever the model marks, and the parameters
    or modules that `spare` names (with `*` as a wildcard). A tied parameter appears once, and is spared if
    any of its uses is. Frozen parameters are left out.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"param_groups takes the model itself, a torch.nn.Module, not a {type(model).__name__}")
    reasons = dict.fromkeys(_marked(model), "marked by the model")
    for pattern in [spare] if isinstance(spare, str) else spare or ():
        if not isinstance(pattern, str):
            raise TypeError(f"spare takes names as in model.named_parameters(), not a {type(pattern).__name__}")
        named = [p for name, p in _plain_names(model) if _matches(name, pattern, anywhere=True)]
        if not named:
            raise ValueError(f"spare={pattern!r} matches no name in model.named_parameters()")
        reasons |= dict.fromkeys(named, "named in spare")
    for name, p in model.named_parameters(remove_duplicate=False):
        if isinstance(p, nn.UninitializedParameter):
            raise ValueError(f"{name} has no shape yet: run one forward pass before param_groups")
        if role := _spared_role(model, name, p, decay_embeddings):
            reasons.setdefault(p, role)

    decayed: dict[str, Any] = {"params": [], "param_names": []}
    spared: dict[str, Any] = {"params": [], "param_names": [], "weight_decay": 0.0}
    groups = Groups([decayed, spared])
    groups.rows = []
    for name, p in model.named_parameters():
        place = "frozen" if not p.requires_grad else "spared" if p in reasons else "decayed"
        why = reasons[p] if place == "spared" else None
        groups.rows.append({"parameter": name, "shape": tuple(p.shape), "group": place, "why": why})
        if p.requires_grad:
            group = spared if why else decayed
            group["params"].append(p)
            group["param_names"].append(name)
    if not decayed["params"] and not spared["params"]:
        raise ValueError("the model has no parameter with requires_grad=True, so there is nothing to train")
    return groups


def _spared_role(model: nn.Module, name: str, p: nn.Parameter, decay_embeddings: bool) -> str | None:
    """What `p` is to its module, if that is a reason to spare it."""
    # weight_norm keeps its gain as original0; the other originals stand for the tensor itself.
    path, _, leaf = _PARAMETRIZED.sub(lambda m: m[1] + "_g" * (m[2] == "0"), name).rpartition(".")
    leaf = re.sub(r"_(orig|v)$", "", leaf)  # From prune, and the older spectral_norm and weight_norm.
    owner = _class_at(model, path)
    if issubclass(owner, nn.ParameterDict | nn.ParameterList):
        leaf = path.rpartition(".")[2] + "_" + leaf
    words = leaf.split("_")
    embedding = issubclass(owner, nn.Embedding | nn.EmbeddingBag) or re.search(r"emb(ed|_|$)", leaf)
    if embedding and not decay_embeddings:
        return "embedding"
    if leaf == "weight" and issubclass(owner, _MATRICES):
        return None  # Whatever its shape: it may have one output, or have been flattened for sharding.
    if "bias" in words and "weight" not in words:
        return "bias"
    if any(re.search(r"Norm(\dd)?$", cls.__name__) for cls in owner.__mro__):
        return "normalization"
    # A gain often has axes of length 1 to broadcast over, but a weight of shape (1, n) is a matrix.
    if sum(size > 1 for size in p.shape) <= 1 and not (leaf == "weight" and p.ndim == 2):
        return "vector"
    return None


def _class_at(model: nn.Module, path: str) -> type:
    module = attrgetter(path)(model) if path else model  # A scripted model has no get_submodule.
    if isinstance(module, torch.jit.ScriptModule):  # Scripting keeps only the class's name.
        return getattr(nn, module.original_name, None) or type(module.original_name, (), {})
    return type(module)


def _marked(model: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters that the model, or any module in it, asks to have spared."""
    for p in model.parameters():
        if getattr(p, "_no_weight_decay", False) or getattr(p, "_optim", {}).get("weight_decay") == 0:
            yield p
    for module in model.modules():
        marks = [*_listed(module, "no_weight_decay")]
        marks += (f"*{word}*" for word in _listed(module, "no_weight_decay_keywords"))
        if marks:
            yield from (p for name, p in _plain_names(module) if any(_matches(name, mark) for mark in marks))


def _listed(module: nn.Module, method: str) -> Iterable[str]:
    names = getattr(module, method, None)
    names = names() if callable(names) else names
    return [names] if isinstance(names, str) else names if isinstance(names, Iterable) else ()


def _plain_names(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Each parameter under its name, and under the name that it had before it was wrapped."""
    for name, p in module.named_parameters(remove_duplicate=False):
        for spelling in {name, _WRAPPERS.sub("", _PARAMETRIZED.sub(r"\1", name))}:
            yield spelling, p


def _matches(name: str, pattern: str, anywhere: bool = False) -> bool:
    """Whether `pattern` names this parameter or a module that holds it."""
    return fnmatchcase(f".{name}.", f"{'*' * anywhere}.{pattern}.*")
