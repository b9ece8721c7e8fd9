"""Long random sequences of everything that can happen to an optimizer, against the float64 reference."""

import copy
import warnings

import pytest
import torch
from cases import CASE, Twin, clones, each, snapshot, through_a_file, weights
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from reference import UNITS

INDEX = st.integers(0, 11)
EDITS = st.one_of(
    st.tuples(st.just("lr"), st.floats(0, 0.05)),
    st.tuples(st.just("betas"), st.tuples(st.floats(0.5, 0.9), st.floats(0.9, 0.99))),
    st.tuples(st.just("eps"), st.floats(1e-6, 0.1)),
    st.tuples(st.just("momentum"), st.floats(0.1, 0.9)),
    st.tuples(st.just("weight_decay"), st.sampled_from([0, 0.1, 0.5])),
    st.tuples(st.just("decay"), st.sampled_from([0, 0.01, 0.02])),
    st.tuples(st.just("timescale"), st.sampled_from([20, 100])),
    st.tuples(st.just("moments"), st.sampled_from([None, "compact"])),
)


class Life(RuleBasedStateMachine):
    def __init__(self, case, device):
        super().__init__()
        self.case, self.device, self.saved = case, device, None
        self.slack = 0.0  # A change of format rounds the moments once more.

    @initialize(decay=st.sampled_from([{"weight_decay": 0.2}, {"decay": 0.01}]))
    def start(self, decay):
        self.decay, self.twin = decay, Twin(self.case, weights(torch.float64, self.device), **decay)

    def pick(self, index):
        return self.twin.params[index % len(self.twin.params)]

    @rule(resting=st.lists(INDEX, max_size=2), count=st.integers(1, 3))
    def step(self, resting, count):
        for _ in range(count):
            self.twin.fill()
            for index in () if self.slack else resting:
                self.pick(index).grad = None
            if any(group.get("moments") for group in self.twin.optimizer.param_groups):
                self.slack = max(self.slack, 1e-5)  # Compact moments are float32 at most.
            self.twin.step(self.slack)
            self.slack = 0.0

    @rule(index=INDEX, edit=EDITS)
    def edit(self, index, edit):
        (key, value), groups = edit, self.twin.optimizer.param_groups
        if key in self.twin.optimizer.defaults or key in ("decay", "timescale", "moments"):
            if key in UNITS:
                self.twin.optimizer.describe()  # Takes in the last edit, since two decays at once are an error.
            self.twin.set(index % len(groups), key, value)
            self.slack = 0.1 if key == "moments" else self.slack

    @rule(index=INDEX, dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16]))
    def cast(self, index, dtype):
        p = self.pick(index)
        p.grad, p.data = None, p.data.to(dtype)
        self.twin.follow(p)
        self.slack = max(self.slack, 2**-6 if dtype == torch.bfloat16 else 1e-5)

    @rule(index=INDEX)
    def move(self, index):
        p = self.pick(index)
        p.data = p.data.t().contiguous().t() if p.is_contiguous() and p.dim() == 2 else p.data.contiguous().clone()

    @precondition(lambda self: len(self.twin.params) < 6)
    @rule(own=st.sampled_from([{}, {"lr": 0.01}, {"weight_decay": 0}, {"timescale": 50}]))
    def add_group(self, own):
        self.twin.add_group({"params": weights(torch.float64, self.device), **own})

    @rule()
    def save(self):
        params = self.twin.params
        memo = {id(p): p for p in params}  # The copy of the reference follows the same parameters.
        moments = [group.get("moments") for group in self.twin.optimizer.param_groups]
        state_dict, model = through_a_file(self.twin.optimizer.state_dict()), clones(params)
        self.saved = params, model, state_dict, moments, self.slack, copy.deepcopy(self.twin.reference, memo)

    @precondition(lambda self: self.saved)
    @rule(fresh=st.booleans())
    def load(self, fresh):
        params, model, state_dict, moments, self.slack, exact = self.saved
        for p, value in zip(params, model, strict=True):
            p.grad, p.data = None, value.detach().clone()
        if fresh or len(params) != len(self.twin.params):
            groups = [{"params": list(group["params"])} for group in exact.groups]
            self.twin.optimizer = self.case.build(groups, **self.decay)
        for group, value in zip(self.twin.optimizer.param_groups, moments, strict=True):
            group["moments"] = value
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*changes the decay")
            self.twin.optimizer.load_state_dict(state_dict)
        self.twin.reference = copy.deepcopy(exact, {id(p): p for p in params})

    @rule(index=INDEX)
    def fail_to_load(self, index):
        optimizer = self.twin.optimizer
        damaged = through_a_file(optimizer.state_dict())
        before = snapshot(optimizer)
        damaged["param_groups"][index % len(optimizer.param_groups)]["lr"] = -1.0
        with pytest.raises(ValueError, match="lr"):
            optimizer.load_state_dict(damaged)
        assert snapshot(optimizer) == before


@pytest.mark.filterwarnings("ignore:.*two schedules are multiplying")
@each("name", ["AdamW", "AdamWR", "SGDW"])
def test_random_lives(name, fast_kernel):
    unshrunk = settings(max_examples=15, stateful_step_count=50, phases=[Phase.generate])  # Shrinking takes minutes.
    run_state_machine_as_test(lambda: Life(CASE[name], fast_kernel), settings=unshrunk)
