"""Tables stepped by rows, against torch's dense layer."""

import copy
import io
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from cases import ADAMW, CASE, CASES, IN_TORCH, STORAGES, bits, each, snapshot, through_a_file
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import dwindle
from dwindle import rules
from dwindle.embedding import ledger, watched
from dwindle.optim.spec import Algorithm

ROWS, WIDTH = 120, 5


@pytest.fixture(autouse=True)
def _small_tables_go_by_rows(monkeypatch):
    monkeypatch.setattr(watched, "FIXED_COST", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(ledger, "SHORTEST_LOG", 250)


def pair(kind="Embedding", dtype=torch.float64, device="cpu", rows=ROWS, width=WIDTH, **options):
    """Our layer and torch's, with equal weights."""
    ours, theirs = (getattr(home, kind)(rows, width, dtype=dtype, device=device, **options) for home in (dwindle, nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def loss_of(layer, seed):
    """Skewed, so that some rows come often and others after long gaps or never."""
    generator = torch.Generator().manual_seed(seed)
    index = (torch.rand(2, 3, generator=generator) ** 3 * len(layer.weight)).long().to(layer.weight.device)
    out = layer(index)
    return (out - torch.randn(out.shape, generator=generator).to(out)).square().sum() * 10.0 ** -(seed % 9)


def train(layer, optimizer, steps, start=0, scheduler=None):
    for seed in range(start, start + steps):
        optimizer.zero_grad()
        loss_of(layer, seed).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return optimizer


def is_behind(layer):
    return layer.weight.ledger.debt is not None


def assert_near(ours, theirs, start, tolerance=5e-5):
    error, moved = ((x.detach().double().cpu() - theirs.detach().double().cpu()).norm() for x in (ours, start))
    assert error <= tolerance * moved


@each("case", CASES)
def test_every_optimizer_gives_its_dense_result(case):
    ours, theirs = pair()
    start = theirs.weight.clone()
    optimizers = [train(layer, case.build(layer.parameters(), decay=0.002), 300) for layer in (ours, theirs)]
    assert is_behind(ours)
    assert_near(ours.weight, theirs.weight, start)
    torch.testing.assert_close(*(o.state_dict()["state"] for o in optimizers), rtol=1e-3, atol=1e-7)


SETTINGS = {
    "torch's defaults": {},
    "a fast second moment": {"betas": (0.9, 0.95)},
    "a slow first moment": {"betas": (0.99, 0.999)},
    "no first moment": {"betas": (0.0, 0.99)},
    "momentum that outlives its root": {"betas": (0.9, 0.5), "lr": 1e-5},
    "amsgrad": {"amsgrad": True},
    "a large eps": {"eps": 0.1},
}


@each("options", SETTINGS)
@each("cycle", [False, True])
def test_adamw_equals_torchs_under_a_scheduler_that_changes_the_betas(options, cycle):
    ours, theirs = pair()
    start = theirs.weight.clone()
    for layer, cls in ((ours, dwindle.AdamW), (theirs, torch.optim.AdamW)):
        optimizer = cls(layer.parameters(), **{"lr": 0.01} | options)
        lr = optimizer.defaults["lr"]
        train(layer, optimizer, 300, scheduler=cycle and torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, 301))
    assert_near(ours.weight, theirs.weight, start, 1e-4)


OURS = {
    "normalized": ({"normalized_decay": 0.05, "schedule": dwindle.restarts(20, warmup=5)}, True),
    "corrected": ({"timescale": 200, "corrected_decay": True, "schedule": dwindle.cosine(99)}, True),
    "clipped": ({"max_grad_norm": 0.01}, True),
    "l2": ({"l2": 0.01}, False),
    "cautious": ({"decay": 0.01, "cautious_decay": True}, False),
    "the whole weight": ({"decay": 1}, False),
}


@each(("options", "by_rows"), OURS)
def test_our_keywords_give_their_dense_result(options, by_rows):
    ours, theirs = pair()
    start = theirs.weight.clone()
    for layer in (ours, theirs):
        train(layer, dwindle.AdamW(layer.parameters(), lr=0.01, **options), 80)
    assert is_behind(ours) == by_rows
    assert_near(ours.weight, theirs.weight, start)


@each("storage", STORAGES[:-1])
def test_every_format_stays_within_the_noise_of_its_dense_step(storage, fast_kernel):
    ours, theirs = pair(dtype=storage.dtype, device=fast_kernel, width=43)
    exact, results = copy.deepcopy(theirs).double(), []
    for layer, options in ((ours, storage.settings), (theirs, storage.settings), (exact, {})):
        optimizer = dwindle.AdamW(layer.parameters(), lr=0.01, weight_decay=0.1, **options)
        for seed in range(0, 9 * 60, 9):
            train(layer, optimizer, 1, seed)
        results.append(dwindle.full_weights(layer, optimizer)["weight"].double())
    assert (results[0] - results[2]).norm() <= 1.5 * (results[1] - results[2]).norm() + 1e-5


@each(("name", "storage"), [("AdamW", STORAGES[1]), ("NAdam", STORAGES[5]), ("SGD-nesterov", STORAGES[7])])
@each("other", ["tensor", "triton"])
def test_the_other_kernels_agree_with_the_cpus(name, storage, other, use_kernel):
    results = []
    for kernel in ("numba", other):
        torch.manual_seed(0)
        layer = pair(dtype=storage.dtype, rows=32)[0].to(use_kernel(kernel))
        start, optimizer = layer.weight.clone(), CASE[name].build(layer.parameters(), decay=0.01, **storage.settings)
        train(layer, optimizer, 3)
        assert is_behind(layer)
        results.append(dwindle.full_weights(layer, optimizer)["weight"])
    assert_near(*results, start, 1e-5 if storage.dtype == torch.float32 else 0.01)


LAYERS = [
    ("Embedding", {"padding_idx": 0}),
    ("Embedding", {"padding_idx": -1, "scale_grad_by_freq": True}),
    ("Embedding", {"max_norm": 1.0}),
    ("EmbeddingBag", {"mode": "mean", "padding_idx": 0}),
    ("EmbeddingBag", {"mode": "max"}),
    ("EmbeddingBag", {"mode": "sum", "max_norm": 1.0, "norm_type": 1.0}),
]


@each(("kind", "options"), LAYERS)
def test_every_option_of_the_layers(kind, options):
    ours, theirs = pair(kind, **options)
    start = theirs.weight.clone()
    for layer, cls in ((ours, dwindle.AdamW), (theirs, torch.optim.AdamW)):
        train(layer, cls(layer.parameters(), lr=0.01), 40)
    assert is_behind(ours)
    assert_near(ours.weight, theirs.weight, start)


def test_bags_with_offsets_and_weights_that_learn():
    results = []
    for layer, cls in zip(
        pair("EmbeddingBag", mode="sum", include_last_offset=True), (dwindle.AdamW, torch.optim.AdamW), strict=True
    ):
        shares = torch.ones(4, dtype=torch.float64, requires_grad=True)
        optimizer = cls([layer.weight, shares], lr=0.1)
        for step in range(5):
            optimizer.zero_grad()
            index = torch.tensor([step, 2 * step, 9, 9], dtype=torch.int32)
            layer(index, torch.tensor([0, 1, 1, 4], dtype=torch.int32), shares).square().sum().backward()
            optimizer.step()
        results.append([layer.weight.clone(), shares])
    torch.testing.assert_close(*results)


def test_a_gradient_looks_as_torchs_does():
    for sparse in (False, True):
        ours, theirs = pair(sparse=sparse)
        dwindle.AdamW(ours.parameters())
        for layer in (ours, theirs):
            (loss_of(layer, 0) + loss_of(layer, 9)).backward()
        assert ours.weight.grad.is_sparse == sparse
        torch.testing.assert_close(ours.weight.grad.to_dense(), theirs.weight.grad.to_dense())
        found = [torch.autograd.grad(loss_of(layer, 0), layer.weight)[0] for layer in (ours, theirs)]
        assert found[0].is_sparse == sparse
        torch.testing.assert_close(found[0].to_dense(), found[1].to_dense())


@each("claimed", [False, True])
@each("options", [{}, {"foreach": True}, {"fused": True}])
def test_with_torchs_optimizer_it_is_torchs_layer(claimed, options):
    ours, theirs = pair()
    if claimed:
        dwindle.AdamW(ours.parameters())
    for layer in (ours, theirs):
        train(layer, torch.optim.AdamW(layer.parameters(), **options), 5)
    assert claimed or type(ours.weight) is nn.Parameter
    assert bits(ours.weight) == bits(theirs.weight)


class Side:
    """One of two runs that meet the same operations."""

    def __init__(self, layer, cls):
        self.layer, self.cls, self.seed, self.kept = layer, cls, 0, []
        self.optimizer = cls(layer.parameters(), lr=0.01, weight_decay=0.3)

    def steps(self, count=3, before=lambda: None):
        for _ in range(count):
            self.seed += 9
            loss_of(self.layer, self.seed).backward()
            before()
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=bool(self.seed % 2))

    @property
    def weight(self):
        return self.layer.weight

    def accumulate(self):
        self.steps(before=lambda: loss_of(self.layer, 1).backward())

    def clip(self):
        norms = []
        self.steps(before=lambda: norms.append(nn.utils.clip_grad_norm_(self.layer.parameters(), 0.5)))
        return norms

    def edit_the_gradient(self):
        self.steps(1, lambda: self.weight.grad[3].add_(1))

    def tied_head(self):
        self.steps(1, lambda: F.linear(self.weight[torch.tensor([1, -2])], self.weight).logsumexp(1).sum().backward())

    def index(self):
        self.steps(before=lambda: self.weight[torch.tensor([[50, -1, 50]])].square().sum().backward())

    def evaluate(self):
        with torch.inference_mode():
            return self.layer(torch.arange(0, ROWS, 7))

    def read(self):
        return self.weight.sum(), self.weight.T[0].clone(), torch.cat([self.weight]), self.weight.tolist()

    def write(self):
        with torch.no_grad():
            self.weight[5] = 1
        self.weight.data[6:9] *= 0.5

    def keep_a_view(self):
        self.kept = [self.weight.data[:50], self.weight.detach().numpy()]

    def keep_state_dicts(self):
        self.kept = [self.layer.state_dict(), self.optimizer.state_dict()["state"]]

    def read_what_was_kept(self):
        return copy.deepcopy(self.kept)

    def let_go(self):
        self.kept = []

    def halve_a_moment(self):
        if state := self.optimizer.state.get(self.weight):
            state["exp_avg"] = state["exp_avg"] / 2

    def change_the_settings(self):
        self.optimizer.param_groups[0].update(lr=0.02, betas=(0.8, 0.99), eps=1e-3, weight_decay=0.0)

    def clear_the_state(self):
        self.optimizer.state.clear()

    def new_optimizer(self):
        self.optimizer = self.cls(self.layer.parameters(), lr=0.01)

    def deep_copy(self):
        self.kept = []
        self.layer, self.optimizer = copy.deepcopy((self.layer, self.optimizer))

    def pickle(self):
        self.kept = []
        self.layer, self.optimizer = pickle.loads(pickle.dumps((self.layer, self.optimizer)))

    def move(self):
        self.kept = []
        self.weight.data = self.weight.data.clone()

    def through_a_file(self):
        self.kept = []
        weights, state = through_a_file([self.layer.state_dict(), self.optimizer.state_dict()])
        self.layer.load_state_dict(weights)
        self.optimizer.load_state_dict(state)


OPERATIONS = [name for name, value in vars(Side).items() if callable(value) and not name.startswith("_")]


@pytest.mark.filterwarnings("ignore:.*takes dense steps")
@settings(max_examples=60)
@given(st.lists(st.sampled_from(OPERATIONS), min_size=1, max_size=8))
def test_any_sequence_of_operations_meets_current_values(names):
    torch.manual_seed(0)
    sides = list(map(Side, pair(), (dwindle.AdamW, torch.optim.AdamW)))
    for name in [*names, "read_what_was_kept", "read"]:
        results = [(side.steps(), getattr(side, name)()) for side in sides]
        torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6, msg=lambda text, name=name: f"{name}: {text}")


READS = {
    "float": lambda layer: layer.float().weight,
    "numpy": lambda layer: np.asarray(layer.weight.detach()),
    "a new parameter": lambda layer: nn.Parameter(layer.weight),
    "from_pretrained": lambda layer: nn.Embedding.from_pretrained(layer.state_dict()["weight"]).weight,
    "vector": lambda layer: nn.utils.parameters_to_vector(layer.parameters()),
    "nested": lambda layer: layer(torch.nested.nested_tensor([torch.arange(9, 99)], layout=torch.jagged)).values(),
    "vmap": lambda layer: torch.vmap(layer)(torch.arange(ROWS)),
    "as_subclass": lambda layer: layer.weight.as_subclass(torch.Tensor),
    "tensor": lambda layer: torch.as_tensor(layer.weight.detach(), dtype=torch.float32),
    "text": lambda layer: torch.tensor([float(repr(layer.weight).split(",")[0].split("[")[-1])]),
    "saved": lambda layer: torch.load(io.BytesIO(saved(layer.weight)), weights_only=True),
}


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@each("read", READS)
def test_a_read_of_any_kind_is_current(read):
    ours, theirs = pair()
    for layer in (ours, theirs):
        train(layer, dwindle.AdamW(layer.parameters(), decay=0.05), 5)
    assert is_behind(ours)
    torch.testing.assert_close(*(torch.as_tensor(read(layer)).data for layer in (ours, theirs)))


def test_usual_bookkeeping_neither_settles_the_table_nor_makes_its_gradient_dense():
    layer, scaler = pair(dtype=torch.float32)[0], torch.amp.GradScaler("cpu")
    optimizer = dwindle.AdamW(layer.parameters())
    checkpoint = layer.state_dict(), train(layer, optimizer, 1).state_dict()
    for seed in range(5):
        layer.zero_grad(set_to_none=False)
        scaler.scale(loss_of(layer, seed)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        assert layer.weight.grad.norm() <= 1.001 and layer.weight.shape == (ROWS, WIDTH)  # noqa: PT018
        nn.utils.clip_grad_value_(layer.parameters(), 0.5)
        assert layer.weight.grad.data.norm(2) == layer.weight.grad.detach().norm() > 0
        layer.weight.register_hook(print).remove()
        scaler.step(optimizer)
        scaler.update()
        optimizer.describe(), layer.train(), layer.weight.device, layer(torch.tensor([3]))
    optimizer.step_in_backward(loss_of(layer, 0))
    assert layer.weight.ledger.debt.log.now == 7
    assert torch.equal(checkpoint[0]["weight"], layer.weight)


@each("storage", [STORAGES[1], STORAGES[5]])
def test_a_resume_equals_the_run_that_saved(storage):
    first, second = (pair(dtype=storage.dtype)[0] for _ in range(2))
    optimizers = [CASE["AdamWR"].build(layer.parameters(), **storage.settings) for layer in (first, second)]
    checkpoint = train(first, optimizers[0], 9).state_dict(), first.state_dict()
    for owner, state in zip((optimizers[1], second), through_a_file(checkpoint), strict=True):
        owner.load_state_dict(state)
    assert snapshot(train(first, optimizers[0], 9, 9)) == snapshot(train(second, optimizers[1], 9, 9))


@each("case", IN_TORCH)
def test_checkpoints_pass_both_ways_with_torchs_layer_and_optimizer(case):
    ours, theirs = pair()
    whole, start = copy.deepcopy(theirs), theirs.weight.clone()
    train(whole, case.in_torch(whole.parameters(), **case.keywords(weight_decay=0)), 15)
    runs = [(ours, case.build(ours.parameters(), weight_decay=0))]
    runs += [(theirs, case.in_torch(theirs.parameters(), **case.keywords(weight_decay=0))), runs[0]]
    for i, (layer, optimizer) in enumerate(runs):
        for owner, source in zip((layer, optimizer), runs[i - 1] if i else (), strict=False):
            with torch.optim.preserve_state_dtype_on_load(False):
                owner.load_state_dict(through_a_file(source.state_dict()))
        train(layer, optimizer, 5, 5 * i)
    assert_near(ours.weight, whole.weight, start)


@each("index", [ROWS, -1])
def test_an_index_out_of_range_is_refused_before_anything_moves(index):
    ours, theirs = pair()
    for layer in (ours, theirs):
        train(layer, ADAMW.build(layer.parameters()), 3)
    with pytest.raises(IndexError, match=f"{index} is out of range"):
        ours(torch.tensor([1, index]))
    torch.testing.assert_close(ours.weight.data, theirs.weight.data)


@each("name", ["SGD", "Adagrad"])
def test_a_sparse_gradient_on_an_ordinary_parameter_never_becomes_dense(name, monkeypatch):
    (_, ours), case = pair(sparse=True), CASE[name]
    theirs = nn.Embedding.from_pretrained(ours.weight.detach().clone(), freeze=False)
    train(theirs, case.in_torch(theirs.parameters(), **case.keywords(weight_decay=0)), 9)
    with monkeypatch.context() as patched:
        patched.setattr(torch.Tensor, "to_dense", lambda *_: pytest.fail("it was made dense"))
        train(ours, case.build(ours.parameters(), weight_decay=0), 9)
    torch.testing.assert_close(ours.weight, theirs.weight)


@each("tied", [False, True])
def test_a_compiled_model(tied):
    results = []
    for layer, cls in zip(pair(), (dwindle.AdamW, torch.optim.AdamW), strict=True):
        head = nn.Linear(WIDTH, ROWS, bias=False, dtype=torch.float64)
        head.weight = layer.weight if tied else nn.Parameter(layer.weight.detach().flip(0))
        model = nn.Sequential(layer, nn.Tanh(), head)
        optimizer, compiled = cls(model.parameters(), lr=0.1), torch.compile(model, backend="aot_eager")
        for step in range(4):
            optimizer.zero_grad()
            (compiled if cls is dwindle.AdamW else model)(torch.tensor([step, 9])).logsumexp(1).sum().backward()
            optimizer.step()
        assert cls is not dwindle.AdamW or is_behind(layer) != tied
        results.append(layer.weight.data)
    torch.testing.assert_close(*results)


def test_a_hook_from_before_the_optimizer_gets_a_dense_gradient():
    ours, theirs = pair()
    for layer, cls in ((ours, dwindle.AdamW), (theirs, torch.optim.AdamW)):
        layer.weight.register_hook(lambda grad: grad.clamp(max=0.01))
        train(layer, cls(layer.parameters()), 3)
    torch.testing.assert_close(ours.weight.data, theirs.weight.data)


def test_a_table_in_shared_memory_owes_nothing():
    layer = pair()[0].share_memory()
    train(layer, dwindle.AdamW(layer.parameters()), 2)
    assert not is_behind(layer)


def test_a_view_that_keeps_a_table_dense_is_warned_of_once():
    vectors = torch.randn(ROWS, WIDTH)
    layer = dwindle.Embedding.from_pretrained(vectors, freeze=False)
    optimizer = dwindle.AdamW(layer.parameters())
    with pytest.warns(UserWarning, match="dense steps") as caught:
        train(layer, optimizer, 45)
    assert len(caught) == 1
    del vectors
    train(layer, optimizer, 1)
    assert is_behind(layer)


def test_a_rule_that_is_linear_only_in_small_moments_takes_the_dense_step():
    @dataclass(frozen=True)
    class Clipped(rules.SGDW):
        def update(self, op, g, state, s):
            return op.maximum(-2.0, op.minimum(2.0, super().update(op, g, state, s)))

    class Optimizer(dwindle.SGDW):
        algorithm = Algorithm(lambda group: Clipped(), decouples=True)

    layer = pair()[0]
    train(layer, Optimizer(layer.parameters()), 2)
    assert not is_behind(layer)
