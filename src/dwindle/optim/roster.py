"""The lists of parameters in the groups: adding one, and numbering them for a checkpoint.

torch's own ways take a Python call or two for each parameter, and time quadratic in the number of groups.
"""

from itertools import count
from operator import attrgetter
from typing import Any

from torch import Tensor

from dwindle.optim.groups import Group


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
    """torch's state dict, in which each parameter is replaced by its place among all of them."""
    packed, end = [dict(group) for group in groups], sum([len(group["params"]) for group in groups])
    place: dict[int, int] = {}
    for group in reversed(groups):  # Of two groups that list one parameter, the first numbers it.
        end -= len(group["params"])
        place.update(zip(map(id, group["params"]), count(end)))
    for group in packed:
        group["params"] = [*map(place.__getitem__, map(id, group.pop("params")))]
    try:
        keys = [*map(place.__getitem__, map(id, state))]
    except KeyError:  # Some hosts keep entries of their own in the state.
        keys = [place[id(key)] if isinstance(key, Tensor) else key for key in state]
    return {"state": dict(zip(keys, state.values(), strict=True)), "param_groups": packed}
