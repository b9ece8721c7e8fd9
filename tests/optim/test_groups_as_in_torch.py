"""Groups are taken in, refused and numbered exactly as torch does it."""

import warnings

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dwindle

LEAVES = [torch.nn.Parameter(torch.ones(2)) for _ in range(5)] + [torch.ones(2)]
RETAINING = LEAVES[0] * 2
RETAINING.retain_grad()

tensors = st.sampled_from(LEAVES)
named = st.tuples(st.sampled_from("abc"), tensors)
oddities = st.sampled_from([LEAVES[0] * 3, RETAINING, "text", None, ("a", LEAVES[1], 3), ("a", 3), ["a", LEAVES[1]]])
members = st.one_of(st.lists(items, max_size=3) for items in (tensors, named, tensors | named | oddities))
containers = st.sampled_from([list, list, tuple, iter, lambda items: {*LEAVES[:1]}, lambda items: LEAVES[2]])
groups = st.tuples(members, containers, st.sampled_from([{}, {}, {"lr": 0.5, "mine": 1}, {"param_names": ["x"]}]))


def outcome(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return call(), [str(warning.message) for warning in caught]
        except (TypeError, ValueError) as error:
            return None, repr(error)


def history(kind, specs, at_first):
    made = [{"params": container(items), **keys} for items, container, keys in specs]
    optimizer, said = outcome(lambda: kind(made[:at_first]))
    if optimizer is None:
        return said
    later = [outcome(lambda group=group: optimizer.add_param_group(group)) for group in made[at_first:]]
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for i, key in enumerate([*params[::-2], *["a host's own"] * (at_first == 2)]):
        optimizer.state[key] = {"mark": i}
    return said, later, [*map(id, params)], optimizer.state_dict()


@settings(max_examples=400)
@given(st.lists(groups, min_size=1, max_size=4), st.integers(1, 3))
def test_any_groups_have_torchs_outcome(specs, at_first):
    assert history(dwindle.AdamW, specs, at_first) == history(torch.optim.AdamW, specs, at_first)


def test_a_parameter_taken_out_by_hand_can_be_added_again():
    optimizer = dwindle.AdamW(LEAVES[:2])
    optimizer.add_param_group({"params": optimizer.param_groups[0]["params"].pop()})
    assert [group["params"] for group in optimizer.state_dict()["param_groups"]] == [[0], [1]]


def test_another_base_class_has_its_say():
    class Counting(torch.optim.AdamW):
        def add_param_group(self, group):
            super().add_param_group(group | {"counted": True})

        def state_dict(self):
            return super().state_dict() | {"mine": 1}

    class Both(dwindle.AdamW, Counting):
        pass

    saved = Both(LEAVES).state_dict()
    assert saved["mine"] == 1
    assert saved["param_groups"][0]["counted"]
