"""Every operation that a rule may use means on each back end what it means in NumPy."""

import operator
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from dwindle import rules
from dwindle.kernels import record
from dwindle.kernels.cpu import vectors
from dwindle.kernels.record import Op
from dwindle.kernels.tensor import program
from dwindle.optim.optimizer import NotInTorch, Optimizer
from dwindle.optim.spec import Algorithm

X = np.array([-2.5, -1, 0, 0.5, 1, 2, 3, np.nan], np.float32)


class NumPy:
    sqrt, cos, where, maximum, minimum = map(staticmethod, (np.sqrt, np.cos, np.where, np.maximum, np.minimum))
    cast = staticmethod(lambda x, dtype: np.asarray(x).astype(dtype))
    bits = staticmethod(lambda x: np.asarray(x, np.float32).view(np.int32))
    from_bits = staticmethod(lambda x: np.asarray(x).view(np.float32))


def comparing(name):
    return lambda op, x: op.where(getattr(operator, name)(x, 1.0), 3.0, 4.0)


def on_bits(function):
    return lambda op, x: op.cast(function(op.bits(op.where(x == x, x, 7.0))), "float32")


EXPRESSIONS = {
    **{name: comparing(name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "arithmetic": lambda op, x: (1 - x) * (x + 2) / 3 + -abs(x) + 1 / (x - 5),
    "powers": lambda op, x: x**2 + x**3 + x**5 + 2**x,
    "roots": lambda op, x: op.sqrt(abs(x)) + abs(x) ** 0.5 + abs(x) ** 1.5,
    "a root of a negative": lambda op, x: x**1.5,
    "cos": lambda op, x: op.cos(x),
    "bounds": lambda op, x: op.maximum(0.25, x) + op.minimum(1.5, x) + op.maximum(x, 2 * x),
    "conditions": lambda op, x: op.where(((x > 0) & (x < 3) | (x == -1)) ^ (x == 2), x, 9.0),
    "integers": on_bits(lambda i: (((i >> 20) & 0x7FF | 1) ^ 5) * 3 - (-(i >> 29) << 2) + 1),
    "bits": lambda op, x: op.from_bits(op.bits(x) & 0x7FF0_0000),
}


@dataclass(frozen=True)
class Expression(rules.Rule):
    """Its slots take each expression of the gradient, and of a setting, which is the same for a whole tensor."""

    function: object = None
    settings = ("number",)

    @property
    def slots(self):
        return {f"{name} {of}": rules.Slot.SIGNED for name in self.expressions for of in ("array", "scalar")}

    @property
    def expressions(self):
        return {"own": self.function} if self.function else EXPRESSIONS

    def update(self, op, g, state, s):
        for name, function in self.expressions.items():
            for of, x in (("array", g), ("scalar", op.cast(s.number, "float32"))):
                state[f"{name} {of}"] = state[f"{name} {of}"] + function(op, x)
        return s.lr * g


def stepped(device, number=2.0, function=None):
    class Computing(Optimizer, NotInTorch):
        algorithm = Algorithm(lambda group: Expression(function))

    p = torch.zeros(len(X), device=device)
    p.grad = torch.tensor(X, device=device)
    optimizer = Computing([p], {}, lr=0.0, number=number)
    optimizer.step()
    return optimizer, optimizer.state[p]


@pytest.mark.parametrize("number", [0.0, 1.0, 2.0])
def test_every_expression_has_numpys_value(number, kernel):
    _, state = stepped(kernel, number)
    for name, function in EXPRESSIONS.items():
        for of, x in (("array", X), ("scalar", np.full_like(X, number))):
            with np.errstate(invalid="ignore"):
                np.testing.assert_allclose(state[f"{name} {of}"].cpu(), function(NumPy, x), 1e-5, 1e-6, err_msg=name)


def test_the_expressions_use_every_operation_and_each_back_end_has_them_all():
    source = pytest.importorskip("dwindle.kernels.cuda.source")
    (batch,) = stepped("cpu")[0]._plans[None].batches.values()
    assert {node.op for node in record.of_step(batch.kernels[0].variant).nodes} >= set(Op)
    assert vectors.CODE.keys() & source.CODE.keys() & (program.CODE.keys() | {Op.SPREAD}) >= set(Op)


@pytest.mark.parametrize(
    "function",
    [lambda op, x: x % 2, lambda op, x: x & 1, lambda op, x: (x > 0) * 0.5, lambda op, x: x if x > 0 else -x],
)
def test_what_a_back_end_could_misread_is_refused_when_the_rule_is_recorded(function, kernel):
    with pytest.raises((TypeError, RuntimeError), match=r"cannot|unsupported"):
        stepped(kernel, function=function)


@dataclass(frozen=True)
class Sign(rules.Rule):
    @property
    def slots(self):
        return {}

    def update(self, op, g, state, s):
        return op.where(g > 0, s.lr, -s.lr) + op.where(op.bits(g) < 0, s.lr / 2, 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
def test_a_choice_between_two_settings_stays_a_float(dtype, kernel):
    class Signed(Optimizer, NotInTorch):
        algorithm = Algorithm(lambda group: Sign())

    p = torch.ones(2, dtype=dtype, device=kernel)
    p.grad = torch.tensor([3, -3]).to(p)
    Signed([p], {}, lr=0.25).step()
    assert p.tolist() == [0.75, 1.125]
