"""The parts of torch that drive, wrap or copy an optimizer."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hosts.common import LR, assert_near, assert_same, batch, loss_of, network, train, weights
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import SWALR

import dwindle

STEPS = range(8)


def pair(optimizer):
    return [schedulers.LinearLR(optimizer, total_iters=3), schedulers.ExponentialLR(optimizer, 0.8)]


SCHEDULERS = {
    "ChainedScheduler": lambda o: schedulers.ChainedScheduler(pair(o)),
    "ConstantLR": lambda o: schedulers.ConstantLR(o, total_iters=3),
    "CosineAnnealingLR": lambda o: schedulers.CosineAnnealingLR(o, 3),
    "CosineAnnealingWarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, LR / 10, LR, step_size_up=2),
    "ExponentialLR": lambda o: schedulers.ExponentialLR(o, 0.8),
    "LambdaLR": lambda o: schedulers.LambdaLR(o, dwindle.cosine(8, warmup=2)),
    "LinearLR": lambda o: schedulers.LinearLR(o, 1, 0, total_iters=6),
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [2, 5]),
    "MultiplicativeLR": lambda o: schedulers.MultiplicativeLR(o, lambda _: 0.8),
    "OneCycleLR": lambda o: schedulers.OneCycleLR(o, LR, total_steps=10),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 6, 2),
    "ReduceLROnPlateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: schedulers.SequentialLR(o, pair(o), [3]),
    "StepLR": lambda o: schedulers.StepLR(o, 3),
    "SWALR": lambda o: SWALR(o, LR / 5, 4),
}


def test_no_scheduler_is_left_out():
    assert set(schedulers.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_drives_us_as_it_drives_torch(name):
    def run(kind, lr=LR, **options):
        model = network()
        optimizer = kind(model.parameters(), lr=lr, **options)
        scheduler = SCHEDULERS[name](optimizer)
        for step in STEPS:
            train(model, optimizer, [step])
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        return weights(model)

    expected = run(torch.optim.AdamW, weight_decay=0.5)
    assert_near(run(dwindle.AdamW, weight_decay=0.5), expected)
    assert_near(run(dwindle.AdamW, decay=0.5 * LR), expected)
    assert_near(run(dwindle.AdamW, torch.tensor(LR, dtype=torch.float64), timescale=2 / LR), expected)
    assert_near(*(run(kind, momentum=0.9, weight_decay=0.1) for kind in (dwindle.SGD, torch.optim.SGD)))


def test_one_cycle_moves_sgdws_momentum():
    theta, expected, m = torch.ones((), dtype=torch.float64), 1.0, 0.0
    optimizer = dwindle.SGDW([theta], lr=LR, decay=0.1)
    scheduler, group = SCHEDULERS["OneCycleLR"](optimizer), optimizer.param_groups[0]
    theta.grad = torch.ones_like(theta)
    for _ in STEPS:
        m = group["momentum"] * m + group["lr"]
        expected -= m + group["lr"] / LR * 0.1 * expected
        optimizer.step()
        scheduler.step()
    assert theta.item() == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_skips_an_overflow_and_the_schedule_waits(fused):
    def run(optimizer_of, after):
        model, scaler, taken = network(), torch.amp.GradScaler("cpu", init_scale=2.0**17), 0
        optimizer = optimizer_of(model.parameters())
        for step in STEPS:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, *batch(step))
            scale = scaler.get_scale()
            scaler.scale(loss).backward()
            after(optimizer, taken, scaler)
            scaler.step(optimizer)
            scaler.update()
            taken += scaler.get_scale() == scale
        assert 1 < taken < len(STEPS)
        return weights(model)

    def by_hand(optimizer, taken, scaler):
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
        optimizer.param_groups[0]["lr"] = LR * schedule(taken)

    schedule = dwindle.cosine(8)
    ours = run(lambda p: dwindle.AdamW(p, LR, schedule=schedule, max_grad_norm=0.5, fused=fused), lambda *_: None)
    torch.testing.assert_close(ours, run(lambda p: torch.optim.AdamW(p, LR), by_hand), rtol=0, atol=2e-5)


@pytest.mark.parametrize("kernel", ["numba", "tensor"])
def test_a_step_inside_autocast_keeps_its_precision(monkeypatch, kernel):
    monkeypatch.setenv("DWINDLE_KERNEL", kernel)

    def run(inside):
        model = network()
        optimizer = dwindle.AdamW(model.parameters(), LR, max_grad_norm=0.5)
        with torch.autocast("cpu"):
            loss = loss_of(model, *batch(0))
        loss.backward()
        with torch.autocast("cpu", enabled=inside):
            optimizer.step()
        return weights(model), optimizer.grad_norm

    assert_same(run(True), run(False))


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is ")
@pytest.mark.parametrize(("backend", "in_backward"), [("aot_eager", False), ("eager", True), ("inductor", False)])
def test_a_compiled_training_step(backend, in_backward):
    def run(compiled):
        model = network()
        optimizer = dwindle.AdamWR(model.parameters(), LR, first_cycle=3)

        def step(x, y):
            if in_backward:
                return optimizer.step_in_backward(loss_of(model, x, y))
            optimizer.zero_grad()
            loss_of(model, x, y).backward()
            return optimizer.step()

        step = compiled(step)
        for t in STEPS:
            with torch.compiler.set_stance("fail_on_recompile" if t else "default"):
                step(*batch(t))
        return weights(model)

    torch.compiler.reset()
    # Probing the processor and precompiling headers would take most of a minute.
    quick = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
    options = quick if backend == "inductor" else None
    assert_near(run(lambda f: torch.compile(f, backend=backend, options=options)), run(lambda f: f))


def test_a_compiled_step_alone_follows_a_scheduler():
    def run(kind, compiled):
        model = network()
        optimizer = kind(model.parameters(), torch.tensor(LR))
        scheduler = SCHEDULERS["StepLR"](optimizer)
        optimizer.step = compiled(optimizer.step)
        optimizer.step._wrapped_by_lr_sched = True
        train(model, optimizer, STEPS, scheduler=scheduler)
        return weights(model)

    assert_near(run(dwindle.AdamW, lambda f: torch.compile(f, backend="eager")), run(torch.optim.AdamW, lambda f: f))


@pytest.mark.parametrize("subclass", [False, True])
def test_hooks_and_the_closure_fire_as_in_torch(subclass):
    def events(base):
        class Subclass(base):
            def step(self, closure=None):
                return super().step(closure)

        def closure():
            seen.append(("closure", torch.is_grad_enabled()))
            loss_of(model, *batch(0)).backward()
            return 7

        def note(name):
            return lambda *args: seen.append((name, len(args), len(optimizer.state)))

        model, seen = network(), []
        optimizer = (Subclass if subclass else base)(model.parameters())
        for name in ("step", "state_dict", "load_state_dict"):
            for when in ("pre", "post"):
                getattr(optimizer, f"register_{name}_{when}_hook")(note(f"{name} {when}"))
        with register_optimizer_step_post_hook(note("global")), torch.no_grad():
            seen.append(optimizer.step(closure))
        optimizer.load_state_dict(optimizer.state_dict())
        return list(dict.fromkeys(seen)) if base is torch.optim.AdamW else seen  # torch's fire twice in a subclass.

    assert events(dwindle.AdamW) == events(torch.optim.AdamW)


def test_one_call_for_each_group_as_deepspeed_makes_them():
    model, expected = network(), network()
    optimizer, together = (dwindle.AdamWR(dwindle.param_groups(m), LR, first_cycle=3) for m in (model, expected))
    groups = optimizer.param_groups
    for step in STEPS:
        model.zero_grad()
        loss_of(model, *batch(step)).backward()
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
    train(expected, together, STEPS)
    assert_same(weights(model), weights(expected))


def test_the_profiler_sees_the_step():
    model = network()
    with torch.autograd.profiler.profile() as profile:
        train(model, dwindle.AdamW(model.parameters()), [0])
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.function_events}


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch_save])
@pytest.mark.parametrize(
    "options", [{"l2": 0.1}, {"moments": "compact", "weight_bits": 24, "max_grad_norm": 0.5, "timescale": 50}]
)
def test_a_copy_goes_on_alone_with_the_same_steps(clone, options):
    model = network(torch.bfloat16)
    optimizer = dwindle.AdamWR(model.parameters(), LR, first_cycle=2, **options)
    train(model, optimizer, range(3))
    before, (twin, second) = weights(model), clone((model, optimizer))
    train(twin, second, range(3, 8))
    assert_same(weights(model), before)
    train(model, optimizer, range(3, 8))
    assert_same(weights(twin), weights(model))


def long_run(seed):
    """Large enough for the kernel to use all of torch's threads."""
    generator = torch.Generator().manual_seed(seed)
    theta = torch.randn(200_000, generator=generator).bfloat16()
    theta.grad = torch.randn(200_000, generator=generator).bfloat16()
    optimizer = dwindle.AdamWR([theta], first_cycle=3, max_grad_norm=1)
    for _ in range(10):
        optimizer.step()
    return theta


@pytest.fixture
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("_two_threads")
def test_optimizers_in_several_threads_do_not_disturb_each_other():
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(long_run, range(4)))
    assert_same(together, list(map(long_run, range(4))))


@pytest.mark.usefixtures("_two_threads")
@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_forked_loader_workers_live_and_can_step_too():
    expected = [long_run(seed) for seed in range(2)]
    loader = torch.utils.data.DataLoader(
        range(2), None, collate_fn=long_run, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    for seed, from_worker in enumerate(loader):
        assert_same(from_worker, expected[seed])
        assert_same(long_run(seed), expected[seed])
    assert (seed, torch.get_num_threads()) == (1, 2)
