"""The lists of parameters in the groups: adding one, and numbering them for a checkpoint.

torch's own ways take a Python call or two for each parameter, and time quadratic in the number of groups.
"""

from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor

from dwindle.optim.groups import Group


def identities(groups: list[Group]) -> list[int]:
    return [*map(id, chain.from_iterable(group["params"] for group in groups))]


def enrol(group: Group, others: list[Group], taken: set[int]) -> bool:
    """Sort a group's "params" into tensors and names. False if there is anything for torch to refuse or warn of."""
    if isinstance(given := group["params"], set):
        return False
    params = group["params"] = [given] if isinstance(given, Tensor) else list(given)
    names = {}
    if set(map(type, params)) == {tuple} and set(map(len, params)) == {2}:
        names["param_names"], params = map(list, zip(*params, strict=True))
    if not all(issubclass(kind, Tensor) for kind in set(map(type, params))):
        return False
    own, named = set(map(id, params)), bool(names) or "param_names" in group
    if len(own) < len(params) or not taken.isdisjoint(own) or not all(map(attrgetter("is_leaf"), params)):
        return False
    if others and named != ("param_names" in others[0]):
        return False
    group.update(names, params=params)
    return True


def numbered(groups: list[Group], state: dict[Any, Any]) -> dict[str, Any]:
    """torch's state dict: each parameter is replaced by its first place among all of them."""
    ids = identities(groups)
    place = dict(zip(ids, range(len(ids)), strict=True))
    if len(place) < len(ids):
        place = dict(reversed([*zip(ids, range(len(ids)), strict=True)]))
    try:
        keys = [*map(place.__getitem__, map(id, state))]
    except KeyError:  # Some hosts keep entries of their own in the state.
        keys = [place[id(key)] if isinstance(key, Tensor) else key for key in state]
    places, packed, start = [*map(place.__getitem__, ids)], [], 0
    for group in groups:
        params = (settings := dict(group)).pop("params")
        packed.append(settings | {"params": places[start : (start := start + len(params))]})
    return {"state": dict(zip(keys, state.values(), strict=True)), "param_groups": packed}
