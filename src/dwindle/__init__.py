"""Optimizers with decoupled weight decay. A name loads its framework when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dwindle.embedding.layers import Embedding as Embedding
    from dwindle.embedding.layers import EmbeddingBag as EmbeddingBag
    from dwindle.hosts.trainer import for_trainer as for_trainer
    from dwindle.optim.adam import Adam as Adam
    from dwindle.optim.adam import AdamW as AdamW
    from dwindle.optim.adam import AdamWR as AdamWR
    from dwindle.optim.averaging import ema as ema
    from dwindle.optim.export import full_weights as full_weights
    from dwindle.optim.export import to_torch as to_torch
    from dwindle.optim.family import Adagrad as Adagrad
    from dwindle.optim.family import NAdam as NAdam
    from dwindle.optim.family import RAdam as RAdam
    from dwindle.optim.family import RMSprop as RMSprop
    from dwindle.optim.muon import Muon as Muon
    from dwindle.optim.sgd import SGD as SGD
    from dwindle.optim.sgd import SGDW as SGDW
    from dwindle.optim.sgd import SGDWR as SGDWR
    from dwindle.schedules import cosine as cosine
    from dwindle.schedules import linear as linear
    from dwindle.schedules import restarts as restarts
    from dwindle.schedules import step_drop as step_drop
    from dwindle.schedules import wsd as wsd
    from dwindle.study.tuning.tune import tune as tune
    from dwindle.tools.audit.report import audit as audit
    from dwindle.tools.convert import convert as convert
    from dwindle.tools.groups import param_groups as param_groups
    from dwindle.tools.muon_groups import muon_groups as muon_groups
    from dwindle.tools.watch.watcher import watch as watch

_PUBLIC = {
    "optim.adam": ("Adam", "AdamW", "AdamWR"),
    "optim.muon": ("Muon",),
    "tools.muon_groups": ("muon_groups",),
    "optim.sgd": ("SGD", "SGDW", "SGDWR"),
    "optim.family": ("Adagrad", "NAdam", "RAdam", "RMSprop"),
    "embedding.layers": ("Embedding", "EmbeddingBag"),
    "optim.averaging": ("ema",),
    "optim.export": ("full_weights", "to_torch"),
    "hosts.trainer": ("for_trainer",),
    "schedules": ("cosine", "linear", "restarts", "step_drop", "wsd"),
    "tools.convert": ("convert",),
    "tools.audit.report": ("audit",),
    "study.tuning.tune": ("tune",),
    "tools.groups": ("param_groups",),
    "tools.watch.watcher": ("watch",),
}
_HOMES = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "optax":
        return import_module("dwindle.optax")
    if name not in _HOMES:
        raise AttributeError(f"module 'dwindle' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"dwindle.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
