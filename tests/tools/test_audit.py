"""The expected kinds were read from each library's source."""

import inspect
import json
import random
import subprocess
import sys
from fnmatch import fnmatch
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dwindle
from dwindle import audit
from dwindle.cli import main

L2, NONE, OTHER = ("l2", None), ("none", None), ("other", None)
TORCH, PAPER, CORRECTED = (("decoupled", unit) for unit in ("torch", "paper", "corrected"))
PLAIN_SGD = ("equivalent", "torch")


def form(make):
    report = audit(make)
    return report.kind, report.convention


def classes(module):
    found = inspect.getmembers(module, lambda c: inspect.isclass(c) and issubclass(c, torch.optim.Optimizer))
    return {name: cls for name, cls in found if not name.endswith("Optimizer")}


def check(makers, expected):
    """`expected` maps patterns of names to forms, and the first that matches counts."""

    def wanted(name):
        return next((v for keys, v in expected.items() if any(fnmatch(name, k) for k in keys.split())), None)

    assert {name: form(make) for name, make in makers.items()} == {name: wanted(name) for name in makers}


def test_all_of_torch():
    check(
        classes(torch.optim),
        {
            "AdamW Adafactor Muon": TORCH,
            "Adadelta Adagrad Adam Adamax ASGD NAdam RAdam RMSprop": L2,
            "LBFGS Rprop SparseAdam": NONE,
            "SGD": PLAIN_SGD,
        },
    )


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (partial(torch.optim.SGD, momentum=0.9), L2),
        (partial(torch.optim.SGD, momentum=0.1, nesterov=True), L2),
        (partial(torch.optim.SGD, maximize=True), PLAIN_SGD),
        (partial(torch.optim.Adam, maximize=True), L2),
        (partial(torch.optim.Adam, decoupled_weight_decay=True), TORCH),
        (partial(torch.optim.AdamW, fused=True, amsgrad=True), TORCH),
        (
            lambda params, lr, weight_decay: torch.optim.AdamW(params, lr, weight_decay=weight_decay / lr),
            PAPER,
        ),
        (lambda params, learning_rate, wd: torch.optim.AdamW(params, learning_rate, weight_decay=wd), TORCH),
        (lambda params, lr, weight_decay: torch.optim.AdamW(params, lr), NONE),
        (lambda params, lr, weight_decay: torch.optim.LBFGS(params, lr), NONE),
        (lambda params, lr, weight_decay: torch.optim.SparseAdam(params, lr), NONE),
    ],
)
def test_torch_with_options(make, expected):
    assert form(make) == expected


def test_timm(timm):
    names = timm.optim.list_optimizers(exclude_filters=["bnb*", "fused*"])
    check(
        {name: partial(timm.optim.create_optimizer_v2, opt=name) for name in names},
        {
            # Inside a trust ratio, or after normalizing the gradient; scaled by a projection; undone later.
            "lamb clamb lambc *lars *larc novograd *adamp *sgdp madgradw": OTHER,
            "*c lambcd": CORRECTED,
            "*w *adafactor *adafactorbv *belief *adan *muon *lion *laprop *mars": TORCH,
            "adahessian kron adamwlegacy radamlegacy": TORCH,
            "adadelta adagrad adam adamax *adopt madgrad momentum nesterov sgd nadam* radam *rmsprop*": L2,
        },
    )


def test_torchao():
    import torchao.optim

    check(classes(torchao.optim), {"*AdamW*": TORCH, "Adam*": L2})
    stochastic = partial(torchao.optim._AdamW, bf16_stochastic_round=True)
    assert audit(stochastic).bfloat16 == pytest.approx(1, abs=0.03)


def test_bitsandbytes():
    import bitsandbytes

    makers = classes(bitsandbytes.optim)
    makers |= {n: partial(c, momentum=0.9) for n, c in makers.items() if "SGD" in n or "LARS" in n}
    check(makers, {"*Adam* *AdEMAMix* LAMB* *Lion*": TORCH, "Adagrad* RMSprop* SGD* *LARS*": L2})


def test_optimi():
    import optimi

    makers = {name: partial(cls, triton=False) for name, cls in classes(optimi).items()}
    # Ranger's lookahead takes back half of the decay, and StableAdamW clips it with the update.
    check(makers, {"AdamW Adan Lion": TORCH, "Adam RAdam": L2, "SGD": PLAIN_SGD, "Ranger StableAdamW": OTHER})
    assert form(partial(optimi.AdamW, decouple_lr=True, triton=False)) == PAPER
    assert audit(makers["AdamW"]).bfloat16 == 0  # Its Kahan summation covers the update, but not the decay.


def test_optax():
    import optax

    makers = {
        name: make
        for name, make in inspect.getmembers(optax, inspect.isfunction)
        if "learning_rate" in (keys := inspect.signature(make).parameters) and "weight_decay" in str(list(keys))
    }
    check(
        makers | {"adam": optax.adam, "rmsprop": optax.rmsprop},
        {
            "adabelief adamaxw adamw adan lion": TORCH,
            "adafactor": ("decoupled", "constant"),
            "adadelta lars": L2,
            "lamb novograd": OTHER,
            "adam rmsprop": NONE,
        },
    )
    assert audit(optax.adamw).default == 1e-4


def test_optax_chains():
    import optax

    def chained(order, rule):
        return lambda params, lr, weight_decay: optax.chain(
            *[optax.add_decayed_weights(weight_decay), rule(lr)][::order]
        )

    assert form(chained(1, optax.adam)) == L2
    assert form(chained(1, optax.sgd)) == PLAIN_SGD
    assert form(chained(1, lambda lr: optax.scale(-lr))) == PLAIN_SGD  # Takes no schedule.
    backwards = audit(chained(-1, optax.sgd))
    assert (backwards.kind, backwards.call) == OTHER
    assert "grow" in str(backwards)


class Custom(torch.optim.Adam):
    """Adam, and then whatever `removed(θ, α, η, w)` says."""

    def __init__(self, params, lr, weight_decay, removed):
        super().__init__(params, lr)
        self.removed = lambda p: removed(p, lr, self.param_groups[0]["lr"] / lr, weight_decay)

    @torch.no_grad()
    def step(self):
        (p,) = self.param_groups[0]["params"]
        removed = self.removed(p)
        super().step()
        p -= removed


@given(
    st.sampled_from([(1, 1, "torch"), (0, 1, "paper"), (0, 0, "constant"), (1, 2, "corrected"), (0, 2, None)]),
    st.sampled_from([1, 1, 0.1, 0.98, 2]),
)
def test_a_convention_is_named_only_when_it_is_exact(scaling, factor):
    a, b, convention = scaling
    make = partial(Custom, removed=lambda p, alpha, eta, w: factor * alpha**a * eta**b * w * p)
    assert form(make) == ("decoupled", convention if factor == 1 else None)


@pytest.mark.parametrize(
    "removed",
    [
        lambda p, alpha, eta, w: alpha * eta * w * p.sign(),
        lambda p, alpha, eta, w: alpha * eta * w * p * (p * p.grad > 0),
        lambda p, alpha, eta, w: alpha * eta * w * p * (1 + p**2),
        lambda p, alpha, eta, w: (alpha * eta) ** 0.5 * w * p,
        lambda p, alpha, eta, w: alpha * eta * w**2 * p,
        lambda p, alpha, eta, w: alpha * eta * w * p * random.random(),
        lambda p, alpha, eta, w: p * torch.nan,
    ],
)
def test_unknown_forms_are_other(removed):
    report = audit(partial(Custom, removed=removed))
    assert (report.kind, report.convention, report.call) == ("other", None, None)


def test_what_rounding_does_to_torchs_adamw():
    report = audit(torch.optim.AdamW)
    assert report.default == 0.01
    assert report.bfloat16 == 0
    assert report.small_rates == pytest.approx({2e-5: 0.95, 1e-5: 1.15, 5e-6: 1.72, 2e-6: 0}, abs=0.02)


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        partial(torch.optim.Adam, betas=(0.8, 0.9)),
        partial(torch.optim.Adam, betas=(torch.tensor(0.8), torch.tensor(0.9)), eps=np.float32(0.5)),
        partial(torch.optim.NAdam, betas=(np.float64(0.8), 0.9)),
        partial(torch.optim.SGD, momentum=0.9),
        torch.optim.SGD,
        partial(dwindle.SGDW, momentum=0.5),
        partial(torch.optim.RAdam, decoupled_weight_decay=True),
        partial(Custom, removed=lambda p, alpha, eta, w: eta * w * p),
        partial(Custom, removed=lambda p, alpha, eta, w: 2 * alpha * eta**2 * w * p),
    ],
)
def test_the_suggested_call_takes_the_same_steps(make):
    def train(build):
        torch.manual_seed(0)
        p = torch.randn(5, requires_grad=True)
        optimizer = build([p])
        for lr in (0.1, 0.05, 0.02):
            optimizer.param_groups[0]["lr"], p.grad = lr, torch.randn(5)
            optimizer.step()
        return p

    call = audit(make).call
    ours = train(lambda params: eval(call, {"dwindle": dwindle, "params": params, "lr": 0.1, "w": 0.3}))
    torch.testing.assert_close(ours, train(lambda params: make(params, lr=0.1, weight_decay=0.3)))


@pytest.mark.parametrize(
    ("decay", "unit"),
    [
        (lambda lr, w: {"weight_decay": 2 * w}, "weight_decay=2 * w"),
        (lambda lr, w: {"weight_decay": w / lr(0)}, "decay=w"),
        (lambda lr, w: {"weight_decay": lambda t: w * lr(t) / lr(0)}, "weight_decay=w, corrected_decay=True"),
    ],
)
def test_the_suggested_optax_call_takes_the_same_steps(decay, unit):
    import jax.numpy as jnp
    import optax

    def make(lr, weight_decay):
        return optax.adamw(lr, **decay(lr, weight_decay))

    def train(optimizer):
        theta = jnp.array([1.0, -2.0])
        state = optimizer.init(theta)
        for gradient in (0.3, -0.1, 0.2):
            update, state = optimizer.update(jnp.full(2, gradient), state, theta)
            theta = optax.apply_updates(theta, update)
        return theta.tolist()

    def halving(t):
        return 0.5**t

    call = audit(make).call
    assert call == f"dwindle.optax.adamw(lr, {unit})"
    ours = eval(f"{call[:-1]}, schedule=halving)", {"dwindle": dwindle, "lr": 0.1, "w": 0.3, "halving": halving})
    assert train(ours) == pytest.approx(train(make(lambda t: 0.1 * halving(t), 0.3)), rel=1e-5)


def test_sgd_is_never_pointed_to_adamw():
    import optax

    def nesterov(lr, weight_decay):
        return optax.chain(
            optax.trace(0.5, True), optax.add_decayed_weights(weight_decay), optax.scale_by_learning_rate(lr)
        )

    class Halved(dwindle.SGDW):
        def __init__(self, params, lr, weight_decay):
            super().__init__(params, lr, 0.8, weight_decay=weight_decay)

        def step(self):
            self.param_groups[0]["params"][0].grad /= 2  # So that no rule of ours takes the same steps.
            super().step()

    assert audit(dwindle.SGDW, argument="decay").call == "dwindle.SGDW(params, lr=lr, decay=w)"
    assert audit(Halved).call == "dwindle.SGDW(params, lr=lr, momentum=0.8, decay=lr * w)"
    assert audit(dwindle.optax.sgdw, argument="decay").call == "dwindle.optax.sgdw(lr, momentum=0.9, decay=w)"
    assert audit(nesterov).call == "dwindle.optax.sgdw(lr, momentum=0.5, weight_decay=w)"


def test_our_optax_decay_is_the_papers():
    report = audit(dwindle.optax.adamw, argument="decay")
    assert (report.kind, report.convention) == PAPER


def test_our_own_decay_survives():
    report = audit(dwindle.AdamW, argument="decay")
    assert (report.kind, report.convention) == PAPER
    assert [report.bfloat16, *report.small_rates.values()] == pytest.approx([1] * 5, abs=0.02)


def test_a_default_is_reported_only_if_it_acts_as_one():
    def hidden(params, lr, weight_decay=None):
        return torch.optim.AdamW(params, lr, weight_decay=0.3 if weight_decay is None else weight_decay)

    assert audit(hidden).default == 0.3
    assert audit(partial(Custom, removed=lambda p, alpha, eta, w: w * p)).default is None


def test_the_generators_are_left_alone():
    before = torch.get_rng_state(), random.getstate()
    audit(partial(Custom, removed=lambda p, *_: torch.rand_like(p) * random.random()))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_an_instance_is_refused():
    with pytest.raises(TypeError, match="a class or a function"):
        audit(torch.optim.SGD([torch.ones(1)]))


def test_a_function_must_return_the_optimizer_alone():
    with pytest.raises(ValueError, match="returned a tuple"):
        audit(lambda params, lr, weight_decay: (torch.optim.SGD(params, lr), "a scheduler"))
    with pytest.raises(ValueError, match="must return an optax optimizer"):
        audit(lambda lr, weight_decay: torch.optim.SGD([torch.ones(1)]))


def test_command(capsys):
    line = "audit torch.optim:Adam --set decoupled_weight_decay=false --set betas=(0.8,0.9)"
    assert main(line.split()) == 0
    assert capsys.readouterr().out.endswith("dwindle.Adam(params, lr=lr, betas=(0.8, 0.9), l2=w)\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("torch.optim:Adamw", "cannot import"),
        ("AdamW", "cannot import*as in torch.optim:AdamW"),
        ("torch.optim", "not a class or a function"),
        ("torch.optim:Adam --set lr=1", "varies lr itself"),
        ("torch.optim:Adam --set momentum=1", "could not run Adam*momentum"),
        ("torch.optim:Adam --argument wd", "could not run Adam*wd"),
    ],
)
def test_command_refusals(capsys, line, message):
    assert main(["audit", *line.split()]) == 2
    assert fnmatch(capsys.readouterr().err, f"*{message}*")


def test_command_as_json(capsys):
    assert main(["audit", "torch.optim.AdamW", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["kind"], report["convention"], report["default"], report["bfloat16"]) == (*TORCH, 0.01, 0)


def test_auditing_optax_does_not_load_torch():
    code = "import sys, dwindle, optax; a = dwindle.audit(optax.lion); print(a.bfloat16, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["0.0", "False"]
