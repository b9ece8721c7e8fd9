"""Which of a model's parameters Muon suits."""

import re
from collections.abc import Iterable, Iterator

from torch import nn

from dwindle.tools.groups import CONVOLUTIONS, Groups, param_groups, spared_role

_HEAD = re.compile(r"(^|[._])(head|classifier|score|qa_outputs)$")
_INSIDE_A_BLOCK = re.compile(r"(^|\.)\d+\.")
_LAYERS = (nn.Linear, *CONVOLUTIONS)
_MUON: dict[str, object] = {"use_muon": True, "adjust_lr_fn": "match_rms_adamw"}
_METHODS: dict[str, dict[str, object]] = {
    "Muon": _MUON,
    "Muon, stacked": _MUON | {"stacked": True},
    "AdamW": {"use_muon": False},
}


def muon_groups(model: nn.Module, *, decay_embeddings: bool = True, spare: Iterable[str] | None = None) -> Groups:
    """The groups of `param_groups`, split for `Muon`, so that AdamW's rate and decay carry over.

    Hidden matrices, convolutions and each expert of a stack take Muon. Embeddings, the output layer, routers, depthwise
    convolutions and vectors take AdamW. A tied parameter does if any of its uses does.

    Muon's groups have `adjust_lr_fn="match_rms_adamw"`, and a stack's also `stacked=True`. AdamW's take the
    constructor's `betas` and an `eps` of 1e-8.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
        >>> [(group["param_names"], group["use_muon"]) for group in dwindle.muon_groups(model)]
        [(['0.weight'], True), (['2.weight'], False), (['0.bias', '2.bias'], False)]
    """
    plain, groups = param_groups(model, decay_embeddings=decay_embeddings, spare=spare), Groups()
    outputs, methods = set(_outputs(model)), dict[nn.Parameter, str]()
    for name, p in model.named_parameters(remove_duplicate=False):
        if methods.get(p) != "AdamW":
            methods[p] = "AdamW" if p in outputs else _method(model, name, p)
    for group in plain:
        for method, settings in _METHODS.items():
            if members := {
                n: p for n, p in zip(group["param_names"], group["params"], strict=True) if methods[p] == method
            }:
                groups.append(group | {"params": list(members.values()), "param_names": list(members)} | settings)
    pairs = zip(plain.rows, model.parameters(), strict=True)
    groups.rows = [row | {"method": methods[p] if p.requires_grad else None} for row, p in pairs]
    return groups


def _method(model: nn.Module, name: str, p: nn.Parameter) -> str:
    path = re.sub(r"\.parametrizations\..*", "", name.rpartition(".")[0])
    owner = model.get_submodule(path)
    convolves = isinstance(owner, CONVOLUTIONS)
    if p.ndim < 2 or p.is_complex() or spared_role(model, name, p, decay_embeddings=False):
        return "AdamW"
    parent, _, own = path.rpartition(".")
    routes = own == "router" or (own == "gate" and hasattr(model.get_submodule(parent), "experts"))
    if routes or "embed" in ("".join(path.split(".")[-3:]) if convolves else own):  # A convolution embeds patches.
        return "AdamW"
    if p.ndim == 3 and not convolves:
        return "Muon, stacked" if min(p.shape[1:]) > 1 else "AdamW"
    return "Muon" if min(p.shape[:2]) > 1 else "AdamW"


def _outputs(model: nn.Module) -> Iterator[nn.Parameter]:
    """Those of the last layer of each head. A model that names none has one, unless it ends inside a numbered block."""
    getters = [getattr(m, name, None) for m in model.modules() for name in ("get_output_embeddings", "get_classifier")]
    heads = [head for getter in getters if getter and isinstance(head := getter(), nn.Module)]
    heads += [module for name, module in model.named_modules() if _HEAD.search(name)]
    for head in heads or [model]:
        layers = [pair for pair in head.named_modules() if isinstance(pair[1], _LAYERS) and "lora_" not in pair[0]]
        for name, layer in layers[-1:]:
            if heads or not _INSIDE_A_BLOCK.search(name):
                yield from layer.parameters()
