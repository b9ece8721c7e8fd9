"""Which of a model's parameters should decay."""

import math
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from dwindle.optim.wrappers import plain_name
from dwindle.text import table

_PEFT_WRAPPERS = re.compile(r"\b(base_layer|modules_to_save\.\w+)\.")
_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\.original(\d*)$")
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_MATRICES = (nn.Linear, nn.Bilinear, nn.Embedding, nn.EmbeddingBag, *CONVOLUTIONS)
# Patterns in names, where neither a parameter's shape nor its module's class tells its role.
_EMBEDDING = re.compile(r"emb(ed|_|$)")
_LOW_RANK_FACTOR = re.compile(r"^(lora|hada|lokr)_(embedding_|w\d_)?[ABab](_|$)")
_POSITION_BIAS = re.compile(r"(?<![^._])(pos|position|rel|relative)_(\w+_)?bias(?![^._])")
_POSITION_TABLE = re.compile(r"(^|_)pos(ition|itional)?_emb")


class Groups(list[dict[str, Any]]):
    """Parameter groups for any torch optimizer. `rows`, or printing it, says what went where and why."""

    rows: list[dict[str, Any]]

    def __repr__(self) -> str:
        lines = [table(self.rows)]
        for label in ("decayed", "spared"):
            sizes = [math.prod(row["shape"]) for row in self.rows if row["group"] == label]
            lines.append(f"{label}: {len(sizes)} tensors, {sum(sizes):,} elements")
        return "\n".join(lines)


def param_groups(model: nn.Module, *, decay_embeddings: bool = True, spare: Iterable[str] | None = None) -> Groups:
    """One group that takes the optimizer's decay, and one with `weight_decay=0`. An empty one is left out.

    Both have `param_names`. Print the result, or read its `rows`, to see why each parameter is where it is. Spared are:

    - biases, position biases, normalization gains and other vectors, and Mamba's `A_log` and `D`;
    - bare position tables, as in ViT, and with `decay_embeddings=False` embeddings, which include GPT-2's positions;
    - what a module's `no_weight_decay()` or `no_weight_decay_keywords()` names, and parameters with
      `_no_weight_decay = True` or `_optim = {"weight_decay": 0}`;
    - the parameters or modules that `spare` names, with `*` as a wildcard. A pattern that matches nothing is an error.

    An adapter's factors decay, even at rank 1. A tied parameter appears once, and is spared if any of its uses is.
    Frozen parameters are left out. `torch.compile`, DDP, PEFT and parametrizations do not change the choice. FSDP2
    replaces the parameters and drops their attributes: call this after it, and name marked ones in `spare`.

    Examples:
        >>> [(group["param_names"], group.get("weight_decay")) for group in dwindle.param_groups(model)]
        [(['weight'], None), (['bias'], 0.0)]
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
        if role := spared_role(model, name, p, decay_embeddings):
            reasons.setdefault(p, role)

    groups = Groups()
    for spared, settings in ((False, {}), (True, {"weight_decay": 0.0})):
        # Distributed Checkpoint keeps a group's settings under its parameters, so it cannot restore an empty one.
        if members := {n: p for n, p in model.named_parameters() if p.requires_grad and (p in reasons) == spared}:
            groups.append({"params": list(members.values()), "param_names": list(members), **settings})
    if not groups:
        raise ValueError("the model has no parameter with requires_grad=True, so there is nothing to train")
    groups.rows = [_row(name, p, reasons.get(p)) for name, p in model.named_parameters()]
    return groups


def _row(name: str, p: nn.Parameter, why: str | None) -> dict[str, object]:
    group, why = ("spared" if why else "decayed", why) if p.requires_grad else ("frozen", None)
    return {"parameter": name, "shape": tuple(p.shape), "group": group, "why": why}


def spared_role(model: nn.Module, name: str, p: nn.Parameter, decay_embeddings: bool) -> str | None:
    """What `p` is to its module, if that is a reason to spare it."""
    # weight_norm keeps its gain as original0; the other originals stand for the tensor itself.
    path, _, leaf = _PARAMETRIZED.sub(lambda m: m[1] + "_g" * (m[2] == "0"), name).rpartition(".")
    leaf = re.sub(r"_(orig|v)$", "", leaf)  # From prune, and the older spectral_norm and weight_norm.
    owner = model.get_submodule(path)
    if isinstance(owner, nn.ParameterDict | nn.ParameterList):
        leaf = path.rpartition(".")[2] + "_" + leaf
    words = leaf.split("_")
    if not decay_embeddings and (isinstance(owner, nn.Embedding | nn.EmbeddingBag) or _EMBEDDING.search(leaf)):
        return "embedding"
    if _POSITION_BIAS.search(path):  # T5 keeps it in an embedding, and SwinV2 computes it with linear layers.
        return "bias"
    if (leaf == "weight" and isinstance(owner, _MATRICES)) or _LOW_RANK_FACTOR.search(leaf):
        return None  # Whatever its shape: it may have one output or rank 1, or have been flattened for sharding.
    if "bias" in words and "weight" not in words:
        return "bias"
    if _POSITION_TABLE.search(leaf):
        return "position table"
    if leaf in ("A_log", "D") and hasattr(owner, "A_log"):  # Mamba marks these, and its ports drop the marks.
        return "state space"
    if any(re.search(r"Norm(\dd)?$", cls.__name__) for cls in type(owner).__mro__):
        return "normalization"
    # A gain often has axes of length 1 to broadcast over, but a weight of shape (1, n) is a matrix.
    if sum(size > 1 for size in p.shape) <= 1 and not (leaf == "weight" and p.ndim == 2):
        return "vector"
    return None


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
        for spelling in {name, _PEFT_WRAPPERS.sub("", plain_name(_PARAMETRIZED.sub(r"\1", name)))}:
            yield spelling, p


def _matches(name: str, pattern: str, anywhere: bool = False) -> bool:
    """Whether `pattern` names this parameter or a module that holds it."""
    return fnmatchcase(f".{name}.", f"{'*' * anywhere}.{pattern}.*")
