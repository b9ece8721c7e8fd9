"""The tables that drive the optimizers' tests. A row of `CASES` meets every storage format, kernel and shared check."""

import copy
import io
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import reference
import torch

import dwindle


@dataclass
class Case:
    id: str  # The class's name, and after a dash what sets this row apart.
    rule: Callable
    settings: dict = field(default_factory=dict)
    implied: dict = field(default_factory=dict)  # What the class does unasked, in the reference's keywords.

    @property
    def name(self):
        return self.id.partition("-")[0]

    @property
    def in_torch(self):
        return getattr(torch.optim, self.name, None)

    def keywords(self, **settings):
        decay = {} if settings.keys() & set(reference.UNITS) else {"weight_decay": 0.2}
        return {"lr": 0.05} | decay | self.settings | settings

    def build(self, params, **settings):
        return getattr(dwindle, self.name)(params, **self.keywords(**settings))


DECOUPLED = {"decoupled_weight_decay": True}
RESTARTING = DECOUPLED | {"schedule": reference.restarts(2)}
CASES = [
    Case("AdamW", reference.adam, {}, DECOUPLED),
    Case("AdamWR", reference.adam, {"first_cycle": 2}, RESTARTING),
    Case("Adam-amsgrad", reference.adam, {"betas": (0.8, 0.9), "eps": 1e-3, "amsgrad": True, "maximize": True}),
    Case("SGDW", reference.sgdw, {"momentum": 0.8}, DECOUPLED),
    Case("SGDWR", reference.sgdw, {"first_cycle": 2}, RESTARTING),
    Case("SGD", reference.sgd),
    Case("SGD-dampened", reference.sgd, {"momentum": 0.9, "dampening": 0.3}),
    Case("SGD-nesterov", reference.sgd, {"momentum": 0.8, "nesterov": True}),
    Case("NAdam", reference.nadam, {"betas": (0.9, 0.99), "eps": 1e-6, "momentum_decay": 0.5}),
    Case("RAdam", reference.radam, {"betas": (0.8, 0.9), "eps": 1e-3}),
    Case("Adagrad", reference.adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.125, "eps": 1e-4}),
    Case("RMSprop", reference.rmsprop, {"alpha": 0.95, "eps": 1e-6}),
    Case("RMSprop-centered", reference.rmsprop, {"alpha": 0.9, "eps": 1e-3, "momentum": 0.5, "centered": True}),
]


@dataclass
class Storage:
    id: str
    dtype: torch.dtype
    adam_bytes: int  # Of state, for each weight.
    settings: dict = field(default_factory=dict)


STORAGES = [
    Storage("float64", torch.float64, 16),
    Storage("float32", torch.float32, 8),
    Storage("float32-bfloat16", torch.float32, 4, {"moments": "bfloat16"}),
    Storage("float32-compact", torch.float32, 3, {"moments": "compact"}),
    Storage("bfloat16", torch.bfloat16, 4),
    Storage("bfloat16-24-compact", torch.bfloat16, 4, {"weight_bits": 24, "moments": "compact"}),
    Storage("bfloat16-32-float32", torch.bfloat16, 10, {"weight_bits": 32, "moments": "float32"}),
    Storage("float16", torch.float16, 4),
    Storage("float16-24", torch.float16, 5, {"weight_bits": 24}),
    Storage("float16-32-compact", torch.float16, 5, {"weight_bits": 32, "moments": "compact"}),
    Storage("complex64", torch.complex64, 16),
]

CASE, STORAGE = ({row.id: row for row in table} for table in (CASES, STORAGES))
ADAMW, FLOAT64, FLOAT32 = CASE["AdamW"], STORAGE["float64"], STORAGE["float32"]
IN_TORCH = [case for case in CASES if case.in_torch]
UNSCHEDULED = [case for case in CASES if "schedule" not in case.implied]
SHAPES = ((5, 15), (3,))  # Whole vectors of every width, with a remainder, and less than one vector.

# Every case and every format once or more, for checks that are too slow for all the pairs.
SOME_PAIRS = [(case, STORAGES[-i % len(STORAGES)]) for i, case in enumerate(CASES[1:], 1)]
SOME_PAIRS += [(ADAMW, storage) for storage in STORAGES]
ALL_PAIRS = [(case, storage) for case in CASES for storage in STORAGES]


def each(names, rows):
    """Parametrize by a list, or by a dict whose keys are the ids."""
    if isinstance(rows, dict):
        return pytest.mark.parametrize(names, rows.values(), ids=list(rows))
    return pytest.mark.parametrize(names, rows, ids=lambda value: getattr(value, "id", None))


def weights(dtype=torch.float32, device="cpu", shapes=SHAPES):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, dtype=dtype, generator=generator).to(device).requires_grad_() for shape in shapes]


def clones(params, dtype=None):
    return [p.detach().to(dtype or p.dtype, copy=True).requires_grad_() for p in params]


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def kernels_of(optimizer):
    """Those that were built last."""
    return [*optimizer._plans[None].batches.values()][-1].kernels


def fill(params, seed):
    """Give gradients that depend on the seed alone, and that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    for p in params:
        grad = torch.randn(2, *p.shape, generator=generator).bfloat16().half().float()
        p.grad = torch.empty_like(p).copy_(torch.complex(*grad) if p.is_complex() else grad[0])


def train(optimizer, steps, start=0):
    for seed in range(start, start + steps):
        fill(params_of(optimizer), seed)
        optimizer.step()
    return optimizer


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def snapshot(optimizer):
    """The weights, state and settings, in a form that `==` compares to the last bit."""
    params = params_of(optimizer)
    return {
        "weights": [bits(p) for p in params],
        "state": [{key: bits(value) for key, value in optimizer.state.get(p, {}).items()} for p in params],
        "groups": [{key: bits(g[key]) for key in g if key != "params"} for g in optimizer.param_groups],
    }


def bits(value):
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    flat = torch.empty(value.numel(), dtype=value.dtype).copy_(value.detach().to_dense().flatten())
    return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()


def assert_close(ours, theirs, tolerance=1e-12):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_device=False)


class Twin:
    """One of our optimizers beside the reference, checked at every step.

    In float64 the two run freely and agree to 1e-12. In other formats each stored number must be a neighbour of
    the exact result, and the reference goes on from what was stored. `schedule` is a name and its arguments.
    """

    def __init__(self, case, params, schedule=None, **settings):
        groups = params if isinstance(params[0], dict) else [{"params": params}]
        ours, theirs = (
            {"schedule": getattr(home, schedule[0])(*schedule[1:])} if schedule else {} for home in (dwindle, reference)
        )
        self.reference = reference.Optimizer(case.rule, groups, **case.implied | case.keywords(**settings) | theirs)
        self.optimizer = case.build([dict(group) for group in groups], **settings, **ours)
        self.seed = 0

    @property
    def params(self):
        return params_of(self.optimizer)

    def add_group(self, group):
        self.reference.add_group(group)
        self.optimizer.add_param_group(dict(group))

    def set(self, index, key, value):
        self.optimizer.param_groups[index][key] = value
        self.reference.groups[index].update({"given": (key, value)} if key in reference.UNITS else {key: value})

    def follow(self, param):
        """Take in a weight that was changed from outside."""
        self.reference.weights[param] = reference.stored_weight(param, self.optimizer.state.get(param, {}))[0]

    def fill(self):
        self.seed += 1
        fill(self.params, self.seed)

    def run(self, steps):
        for _ in range(steps):
            self.fill()
            self.step()
        return self

    def step(self, slack=0.0):
        """`slack` is the relative error of moments that have been converted since the last step."""
        grads, before = [bits(p.grad) for p in self.params], dict(self.reference.weights)
        self.optimizer.step()
        self.reference.step()
        assert [bits(p.grad) for p in self.params] == grads
        for p in self.params:
            state, moments = self.optimizer.state.get(p, {}), self.reference.moments[p]
            double = p.dtype in (torch.float64, torch.complex128) and not slack
            arithmetic = 1e-12 if double else max(slack, 1e-5)
            weight, gap = reference.stored_weight(p, state)
            expected = self.reference.weights[p]
            allowed = 1e-12 * (1 + expected.abs()) if double else gap + 2.0**-23 * expected.abs()
            _assert_within("weight", weight, expected, allowed + arithmetic * _largest(expected - before[p]))
            if not double:
                self.reference.weights[p] = weight
            for key in [key for key, value in moments.items() if torch.is_tensor(value) and p.grad is not None]:
                moment, gap = reference.stored_moment(state, key)
                _assert_within(key, moment, moments[key], gap + arithmetic * max(_largest(moments[key]), 1e-3))
                if not double:
                    moments[key] = moment


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def _assert_within(name, actual, expected, allowed):
    wrong = ~((actual - expected).abs() <= allowed)
    assert not wrong.any(), f"{name}: {wrong.sum()} are off, such as {actual[wrong][0]} for {expected[wrong][0]}"
