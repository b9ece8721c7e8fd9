"""The Hugging Face Trainer, and those built on it."""

import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from dwindle import units
from dwindle.optim.adam import AdamW
from dwindle.tools.muon_groups import muon_groups

if TYPE_CHECKING:
    from transformers import TrainingArguments

type Group = dict[str, Any]
type Grouping = Callable[[nn.Module], Iterable[Group]]


def for_trainer(
    args: "TrainingArguments",
    optimizer: Callable[..., Optimizer] = AdamW,
    *,
    groups: Grouping | None = None,
    **options: object,
) -> tuple[Any, dict[str, object]]:
    """What the Trainer's `optimizer_cls_and_kwargs=` takes: `optimizer`, with the settings of `args` and `options`.

    The rate, betas, eps and weight decay come from `args`, unless `options` has them. `groups` is a function of the
    model, such as `dwindle.param_groups`. The default is the Trainer's own choice, or for Muon `muon_groups`.

    - The Trainer's `weight_decay` of 0 replaces a class's default decay. Leave it at 0 to give another unit.
      `normalized_decay` takes its length from `max_steps`, or else needs `total_steps`.
    - A schedule of ours needs `lr_scheduler_type="constant"`. The Trainer then logs the rate in use, which it does not
      for an instance in `optimizers=`.
    - To clip in our step, set the Trainer's `max_grad_norm=0` and give ours.
    - Under Muon, the betas and eps go to its AdamW part. A subclass's `get_decay_parameter_names` is not consulted.
    - On resuming, peft casts 16-bit adapters to float32, so such a run goes on, but not to the last bit.

    Examples:
        >>> from transformers import Trainer, TrainingArguments
        >>> args = TrainingArguments("out", learning_rate=1e-4, use_cpu=True)
        >>> trainer = Trainer(model, args, optimizer_cls_and_kwargs=dwindle.for_trainer(args, timescale=1000))
        >>> trainer.create_optimizer().describe()[0]["shrink"]
        0.001
    """
    if not hasattr(args, "adam_beta1"):
        raise TypeError(f"for_trainer takes the Trainer's TrainingArguments first, not a {type(args).__name__}")
    if not callable(optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}: pass a class, such as dwindle.AdamW")
    if groups is not None and not callable(groups):
        raise TypeError("groups must be a function of the model, as in groups=dwindle.param_groups")
    _keep_under_deepspeed(args)
    # A trial, so that a mistake shows on this line, and not after the data has loaded.
    _build(args, optimizer, [{"params": [torch.zeros(1, 1)]}], options)
    groups = groups or (muon_groups if _is_muon(optimizer) else _trainers_groups)
    return _Factory, {"args": args, "optimizer": optimizer, "groups": groups, **options}


class _Factory:
    """The Trainer calls an instance when training starts. By then a search of settings may have changed `args`."""

    def __call__(
        self,
        model: nn.Module,
        args: "TrainingArguments",
        optimizer: Callable[..., Optimizer],
        groups: Grouping,
        **options: object,
    ) -> Optimizer:
        return _build(args, optimizer, list(groups(model)), options)


def _build(
    args: "TrainingArguments", make: Callable[..., Optimizer], groups: list[Group], options: dict[str, object]
) -> Optimizer:
    if _is_muon(make):  # Its own eps belongs to the iteration.
        groups = [group if group.get("use_muon", True) else {"eps": args.adam_epsilon} | group for group in groups]
    optimizer = make(groups, **_settings(args, make, options))
    if schedule := getattr(optimizer, "schedule", None):
        if (kind := getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)) != "constant":
            raise ValueError(
                f"the optimizer has a schedule, and the Trainer's {kind!r} one would multiply "
                'it. Set lr_scheduler_type="constant", and give any warmup= to the optimizer\'s schedule.'
            )
        optimizer.param_groups[:] = [_LoggedGroup(group, schedule) for group in optimizer.param_groups]
    return optimizer


def _settings(args: "TrainingArguments", make: Callable[..., Optimizer], options: dict[str, object]) -> Group:
    settings: Group = {"lr": args.learning_rate}
    if "betas" in inspect.signature(make).parameters:
        settings["betas"] = args.adam_beta1, args.adam_beta2
        settings |= {} if _is_muon(make) else {"eps": args.adam_epsilon}
    decay = next((key for key in (*units.KEYWORDS, "l2") if options.get(key) is not None), None)
    if decay is None:
        settings["weight_decay"] = args.weight_decay
    elif args.weight_decay and (decay, options[decay]) != ("weight_decay", args.weight_decay):
        raise ValueError(
            f"{decay}={options[decay]} and the Trainer's weight_decay={args.weight_decay} both give the decay: keep one"
        )
    if decay == "normalized_decay" and args.max_steps > 0 and options.keys().isdisjoint({"schedule", "first_cycle"}):
        settings["total_steps"] = args.max_steps
    return settings | options


def _is_muon(make: Callable[..., Optimizer]) -> bool:
    return "ns_steps" in inspect.signature(make).parameters


def _trainers_groups(model: nn.Module) -> list[Group]:
    """Two groups in the Trainer's order, even if one is empty, so that a run begun with torch's AdamW resumes."""
    from transformers import Trainer

    decayed = set(Trainer.get_decay_parameter_names(None, model))
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return [
        {"params": [p for name, p in trained if name in decayed]},
        {"params": [p for name, p in trained if name not in decayed], "weight_decay": 0.0},
    ]


def _keep_under_deepspeed(args: "TrainingArguments") -> None:
    if plugin := args.deepspeed_plugin:
        if "optimizer" in plugin.deepspeed_config:
            raise ValueError('DeepSpeed\'s configuration has an "optimizer", which would replace this one: remove it')
        # With offloading, Accelerate would swap in DeepSpeed's Adam.
        plugin.deepspeed_config["zero_force_ds_cpu_optimizer"] = False


class _LoggedGroup(dict[str, Any]):
    """A group whose `["lr"]` reads as the rate of the next step. What it holds, and saves, is the rate as set.

    The Trainer has no hook for the rate that it logs. It logs what its scheduler last read back from the group.
    """

    def __init__(self, group: Group, schedule: Callable[[int], float]) -> None:
        super().__init__(group, initial_lr=group["lr"])
        self.schedule = schedule

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return value * self.schedule(int(self["clock"])) if key == "lr" else value
