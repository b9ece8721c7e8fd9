"""torch's distributed engines. The reference is torch's own optimizer in one process, on the whole batch."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cases import kernels_of
from hosts.common import FORMATS, LR, assert_near, assert_same, batch, loss_of, network, train, weights, whole
from hosts.ranks import on_ranks, ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import dwindle
from dwindle.kernels.cpu.kernel import CpuKernel
from dwindle.optim import matrices, sharing

STEPS = range(6)
CLIP = 0.5  # Below every norm of these runs.


def my_share():
    return dist.get_rank(), dist.get_world_size()


def ddp(model):
    return DistributedDataParallel(model), my_share()


def fsdp2(model, mesh=None, **policies):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, **policies)
    return model, my_share()


def fsdp2_offloaded(model):
    return fsdp2(model, offload_policy=CPUOffloadPolicy(pin_memory=False))  # Pinning needs an accelerator.


def hsdp(model):
    return fsdp2(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def tensor_parallel(model, mesh=None):
    """Sharded, replicated and plain parameters at once."""
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}), (0, 1)


def fsdp2_and_tensor_parallel(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    fsdp2(tensor_parallel(model, mesh["tensor"])[0], mesh["data"])
    return model, (mesh["data"].get_local_rank(), 2)


ENGINES = {f.__name__: f for f in (ddp, fsdp2, fsdp2_offloaded, hsdp, tensor_parallel, fsdp2_and_tensor_parallel)}
ENGINES["zero"] = ddp


def build(engine, dtype=torch.float32, kind=dwindle.AdamW, **options):
    model, share = ENGINES[engine](network(dtype))
    if engine != "zero":
        return model, kind(model.parameters(), lr=LR, **options), share
    if "max_grad_norm" in options:
        options["norm_group"] = dist.group.WORLD
    return model, ZeroRedundancyOptimizer(model.parameters(), kind, lr=LR, **options), share


def reference(steps=STEPS, clip=None, schedule=None, weight_decay=0.5):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=weight_decay)
    scheduler = schedule and torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    return model, train(model, optimizer, steps, clip=clip, scheduler=scheduler)


def assert_equal_on_all_ranks(tensor):
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, tensor)
    for other in copies:
        assert_same(other, tensor)


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module .* returned a view tensor")
def equals_one_process(engine, clip):
    clipping = {"max_grad_norm": clip} if clip else {}
    model, optimizer, share = build(engine, decay=0.5 * LR, schedule=dwindle.cosine(8), **clipping)
    train(model, optimizer, STEPS, share)
    expected, norm = reference(clip=clip, schedule=dwindle.cosine(8))
    assert_near(weights(model), weights(expected))
    assert_equal_on_all_ranks(weights(model))
    ours = getattr(optimizer, "optim", optimizer)
    assert {type(kernel) for kernel in kernels_of(ours)} == {CpuKernel}
    if clip:
        assert norm > clip
        assert_near(ours.grad_norm, norm)


@pytest.mark.parametrize("clip", [None, CLIP])
@pytest.mark.parametrize("engine", ENGINES)
def test_equals_one_process_on_the_fused_kernel(engine, clip):
    ranks(4 if engine in ("hsdp", "fsdp2_and_tensor_parallel") else 2).run(equals_one_process, engine, clip)


@pytest.mark.parametrize("name", ["Adam", "SGD", "NAdam", "RAdam", "Adagrad", "RMSprop"])
@on_ranks(2)
def test_the_other_optimizers_under_fsdp2(name):
    options = {"weight_decay": 0.1} | ({"momentum": 0.9} if name == "SGD" else {})
    model, optimizer, share = build("fsdp2", kind=getattr(dwindle, name), **options)
    train(model, optimizer, STEPS, share)
    expected = network()
    train(expected, getattr(torch.optim, name)(expected.parameters(), lr=LR, **options), STEPS)
    assert_near(weights(model), weights(expected))


@pytest.mark.parametrize("storage", FORMATS)
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "tensor_parallel", "zero"])
@on_ranks(2)
def test_every_format_keeps_replicas_equal_and_stays_within_its_noise(engine, storage):
    dtype, options = FORMATS[storage]
    model, optimizer, share = build(engine, dtype, weight_decay=0.5, **options)
    torch.manual_seed(dist.get_rank())  # The rounding must not depend on it.
    train(model, optimizer, STEPS, share)
    assert_equal_on_all_ranks(weights(model))
    alone = network(dtype)
    train(alone, dwindle.AdamW(alone.parameters(), lr=LR, weight_decay=0.5, **options), STEPS)
    exact = weights(reference()[0])
    error, noise = ((weights(m) - exact).norm() for m in (model, alone))
    assert error < 2 * noise < 0.2 * (exact - weights(network())).norm()


@on_ranks(2)
def test_a_partial_gradient_is_summed_first():
    mesh = init_device_mesh("cpu", (2,))
    parts = torch.randn(2, 5, 3)
    for placement in (Replicate(), Shard(0), Shard(1)):
        param = nn.Parameter(distribute_tensor(torch.ones(5, 3), mesh, [placement]))
        param.grad = DTensor.from_local(parts[dist.get_rank()].clone(), mesh, [Partial()])
        optimizer = dwindle.SGD([param], lr=1, max_grad_norm=100)
        optimizer.step()
        assert_near(whole(param.detach()), 1 - parts.sum(0))
        assert_near(optimizer.grad_norm, parts.sum(0).norm())
        assert_same(param.grad.to_local(), parts[dist.get_rank()])


@pytest.mark.parametrize("engine", ["fsdp2", "zero"])
@on_ranks(2)
def test_a_nan_on_one_rank_skips_the_step_on_all(engine):
    model, optimizer, _ = build(engine, max_grad_norm=CLIP, schedule=dwindle.cosine(8))
    before = weights(model)
    loss_of(model, *batch(0)).backward()
    if dist.get_rank() == 1:
        grad = getattr(optimizer, "optim", optimizer).param_groups[0]["params"][0].grad
        (grad.to_local() if engine == "fsdp2" else grad)[0] = torch.nan
    with pytest.warns(UserWarning, match="skipped"):
        optimizer.step()
    assert_same(weights(model), before)
    assert optimizer.param_groups[0]["clock"] == 0


@on_ranks(2)
def test_state_stays_beside_a_parameter_that_is_off_its_meshs_device():
    mesh = copy.copy(init_device_mesh("cpu", (2,)))
    param = nn.Parameter(DTensor.from_local(torch.ones(3), mesh, [Shard(0)]))
    param.grad = DTensor.from_local(torch.ones(3), mesh, [Shard(0)])
    optimizer = dwindle.AdamW([param])
    with mock.patch.object(mesh, "_device_type", "cuda"):  # As when FSDP2 offloads from a GPU.
        optimizer.step()
    assert_near(optimizer.state[param]["exp_avg"].to_local(), torch.full((3,), 0.1))


@pytest.mark.parametrize("storage", ["float32", "24 bits"])
@on_ranks(2)
def test_an_offloaded_run_resumes_to_the_last_bit(storage, tmp_path):
    dtype, options = FORMATS.get(storage, (torch.float32, {}))
    (model, optimizer, share), (resumed, fresh, _) = (build("fsdp2_offloaded", dtype, **options) for _ in range(2))
    train(model, optimizer, STEPS[:3], share)
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
    dcp.load(saved := dict(enumerate(get_state_dict(resumed, fresh))), checkpoint_id=tmp_path)
    set_model_state_dict(resumed, saved[0])
    set_optimizer_state_dict(resumed, fresh, saved[1])
    train(model, optimizer, STEPS[3:], share)
    train(resumed, fresh, STEPS[3:], share)
    assert_same(weights(resumed), weights(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2)
def test_an_average_of_a_sharded_model_resumes(dtype, tmp_path):
    def sharded_average():
        averaged = AveragedModel(network(), multi_avg_fn=dwindle.ema(0.9)).to(dtype)
        fsdp2(averaged.module)
        return averaged

    model, optimizer, share = build("fsdp2", torch.bfloat16)
    averaged, resumed, exact = sharded_average(), sharded_average(), None
    for step in STEPS:
        if step == 3:
            dcp.save(averaged.state_dict(), checkpoint_id=tmp_path)
            dcp.load(resumed.state_dict(), checkpoint_id=tmp_path)
        train(model, optimizer, [step], share)
        averaged.update_parameters(model)
        resumed.update_parameters(model)
        exact = weights(model).double() if exact is None else 0.9 * exact + 0.1 * weights(model).double()
    torch.testing.assert_close(weights(averaged).double(), exact, rtol=0, atol=2 * torch.finfo(dtype).eps)
    assert_same(weights(resumed), weights(averaged))


@on_ranks(2)
def test_exports_from_shards():
    model, optimizer, share = build("fsdp2", torch.bfloat16, **FORMATS["24 bits"][1])
    train(model, optimizer, STEPS, share)
    full = torch.cat([whole(t).flatten() for t in dwindle.full_weights(model, optimizer).values()])
    assert 0 < ((full - weights(model)) / full).abs().max() <= 2**-8
    theirs = torch.optim.AdamW(model.parameters())
    theirs.load_state_dict(dwindle.to_torch(optimizer))
    train(model, theirs, [6], share)
    assert {int(state["step"]) for state in theirs.state.values()} == {7}
    assert optimizer.describe()[0]["parameters"] == len(full)


@on_ranks(2)
def test_fsdp2_with_mixed_precision_frozen_weights_and_a_change_of_format():
    def run(kind, second=None):
        model = network()
        model[0].requires_grad_(False)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        optimizer = kind(model.parameters(), LR)
        train(model, optimizer, range(3), my_share())
        if second:
            second = dwindle.AdamW(model.parameters(), **second)
            second.load_state_dict(optimizer.state_dict())
        train(model, second or optimizer, [3], my_share())
        return weights(model)

    expected = run(torch.optim.AdamW)
    assert_near(run(dwindle.AdamW), expected)
    torch.testing.assert_close(run(torch.optim.AdamW, {"moments": "compact"}), expected, rtol=0, atol=0.1 * LR)


@on_ranks(2)
def test_accelerate_on_two_ranks_counts_each_step_once():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), network()
    optimizer = dwindle.AdamW(model.parameters(), LR, decay=0.5 * LR, schedule=dwindle.cosine(8), max_grad_norm=CLIP)
    train(*accelerator.prepare(model, optimizer), STEPS, my_share())
    assert_near(weights(model), weights(reference(clip=CLIP, schedule=dwindle.cosine(8))[0]))


# ZeroRedundancyOptimizer


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def zero_checkpoint(optimizer):
    for rank in range(dist.get_world_size()):
        optimizer.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            state = through_a_file(optimizer.state_dict())
    return state


@pytest.mark.parametrize(
    "options",
    [
        {"decay": 1e-3, "schedule": dwindle.cosine(8), "max_grad_norm": CLIP},
        {"kind": dwindle.AdamWR, "first_cycle": 2, "dtype": torch.bfloat16, **FORMATS["24 bits"][1]},
    ],
)
@on_ranks(2)
def test_zero_resumes_to_the_last_bit(options):
    model, optimizer, share = build("zero", **options)
    train(model, optimizer, range(3), share)
    resumed, second, _ = build("zero", **options)
    resumed.load_state_dict(model.state_dict())
    second.load_state_dict(zero_checkpoint(optimizer))
    train(model, optimizer, range(3, 7), share)
    train(resumed, second, range(3, 7), share)
    assert_same(weights(resumed), weights(model))


@on_ranks(2)
def test_zero_resumes_torchs_run_at_its_place_in_the_schedule():
    model, theirs, share = build("zero", kind=torch.optim.AdamW, weight_decay=0.5)
    train(model, theirs, range(3), share)
    schedule = dwindle.step_drop([4])
    ours = ZeroRedundancyOptimizer(model.parameters(), dwindle.AdamW, lr=LR, weight_decay=0.5, schedule=schedule)
    ours.load_state_dict(zero_checkpoint(theirs))
    train(model, ours, range(3, 6), share)
    assert_near(weights(model), weights(reference(schedule=schedule)[0]))


@on_ranks(4)
def test_zero_with_groups_a_scheduler_a_late_group_and_an_idle_rank():
    def run(model, make, share, **clipping):
        first, *_, last = model.parameters()
        optimizer = make([{"params": [first]}, {"params": [last], "weight_decay": 0}])
        train(model, optimizer, range(3), share, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8))
        optimizer.add_param_group({"params": [list(model.parameters())[2]], "lr": LR / 4})
        train(model, optimizer, range(3, 6), share)
        return optimizer

    (model, share), expected = ddp(network()), network()
    options = {"lr": LR, "decay": 0.5 * LR, "max_grad_norm": 1e6, "norm_group": dist.group.WORLD}
    zero_checkpoint(run(model, lambda groups: ZeroRedundancyOptimizer(groups, dwindle.AdamW, **options), share))
    run(expected, lambda groups: torch.optim.AdamW(groups, lr=LR, weight_decay=0.5), (0, 1))
    assert_near(weights(model), weights(expected))


# Clipping where a rank's parameters are plain tensors


@on_ranks(2)
def test_zero_refuses_to_clip_by_one_shard():
    with pytest.raises(ValueError, match="norm_group"):
        ZeroRedundancyOptimizer(network().parameters(), dwindle.AdamW, max_grad_norm=CLIP)


@on_ranks(2)
def test_a_pipeline_clips_over_its_stages_or_is_refused():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank = dist.get_rank()
    layers = slice(2, None) if rank else slice(2)
    part = network()[layers]
    careless = dwindle.AdamW(part.parameters(), max_grad_norm=CLIP)
    optimizer = dwindle.AdamW(part.parameters(), LR, weight_decay=0.5, max_grad_norm=CLIP, norm_group=dist.group.WORLD)
    pipeline = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, loss_fn=nn.functional.mse_loss)
    for x, y in map(batch, STEPS):
        optimizer.zero_grad()
        pipeline.step(target=y) if rank else pipeline.step(x)
        with pytest.raises(RuntimeError, match=r"pipeline.*norm_group"):
            careless.step()
        optimizer.step()
    assert_near(weights(part), weights(reference(clip=CLIP)[0][layers]))


@on_ranks(4)
def test_sharded_stages_sum_over_their_shards_and_then_over_the_stages():
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data")), network()
    loss_of(model, *batch(0)).backward()
    params = []
    for full in (model[2:] if mesh["stage"].get_local_rank() else model[:2]).parameters():
        params.append(nn.Parameter(distribute_tensor(full.detach(), mesh["data"], [Shard(0)])))
        params[-1].grad = distribute_tensor(full.grad, mesh["data"], [Shard(0)])
    optimizer = dwindle.AdamW(params, max_grad_norm=CLIP, norm_group=mesh.get_group("stage"))
    optimizer.step()
    assert_near(optimizer.grad_norm, reference([0], CLIP)[1])


@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
@on_ranks(2)
@pytest.mark.filterwarnings("ignore:.*NO_SHARD")
def test_fsdp1_clips_over_its_shards_or_is_refused(sharded, original):
    strategy = ShardingStrategy.FULL_SHARD if sharded else ShardingStrategy.NO_SHARD
    cpu = torch.device("cpu")
    model = FullyShardedDataParallel(network(), sharding_strategy=strategy, device_id=cpu, use_orig_params=original)
    right, wrong = (dist.group.WORLD, None) if sharded else (None, dist.group.WORLD)
    with pytest.raises(RuntimeError, match=r"FullyShardedDataParallel.*norm_group"):
        train(model, dwindle.AdamW(model.parameters(), max_grad_norm=CLIP, norm_group=wrong), STEPS, my_share())
    optimizer = dwindle.AdamW(model.parameters(), LR, weight_decay=0.5, max_grad_norm=CLIP, norm_group=right)
    train(model, optimizer, STEPS, my_share())
    with FullyShardedDataParallel.summon_full_params(model):
        assert_near(weights(model), weights(reference(clip=CLIP)[0]))


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@on_ranks(2)
def test_a_norm_group_that_would_count_twice_is_refused(engine):
    model, optimizer, share = build(engine, max_grad_norm=CLIP, norm_group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="more than once"):
        train(model, optimizer, STEPS, share)
    assert_same(weights(model), weights(network()))


@on_ranks(2)
def test_an_unknown_engine_with_unequal_gradients_is_warned():
    def run(**options):
        model = network()
        optimizer = dwindle.AdamW(model.parameters(), max_grad_norm=CLIP, **options)
        for step in STEPS:
            train(model, optimizer, [step], my_share())
            dist.barrier()

    with pytest.warns(UserWarning, match="different gradients") as caught:
        run()
    assert len(caught) == 1
    run(norm_group=dist.new_subgroups(1)[0])


def clip_alone_and_out_of_step():
    def run():
        model = network()
        train(model, dwindle.AdamW(model.parameters(), LR, weight_decay=0.5, max_grad_norm=CLIP), STEPS)
        assert_near(weights(model), weights(reference(clip=CLIP)[0]))

    for turn in range(dist.get_world_size()):  # Each rank finishes before the next begins.
        if turn == dist.get_rank():
            run()
        dist.barrier()


def test_clipping_never_waits_for_a_rank_that_does_not_step():
    ranks(3).run(clip_alone_and_out_of_step)


@on_ranks(2)
def test_step_in_backward_is_refused():
    model, optimizer, _ = build("ddp")
    with pytest.raises(RuntimeError, match=r"loss\.backward\(\)"):
        optimizer.step_in_backward(loss_of(model, *batch(0)))


@on_ranks(2)
def test_fsdp1_is_refused_the_formats_that_it_cannot_save():
    for original in (False, True):
        model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=original)
        with pytest.raises(ValueError, match="fully_shard"):
            train(model, dwindle.AdamW(model.parameters(), moments="compact"), [0])


# Distributed Checkpoint


def leg(folder, storage, steps, kind=dwindle.AdamWR, flat=False):
    """Resume if `steps` start late, or else save halfway. Return the state at that point, and the last weights."""
    dtype, options = FORMATS.get(storage, (torch.float32, {}))
    options = options | ({"first_cycle": 2, "max_grad_norm": CLIP} if kind is dwindle.AdamWR else {})
    model, share = fsdp2(network(dtype)) if dist.is_initialized() else (network(dtype), (0, 1))
    optimizer = kind(dwindle.param_groups(model), lr=LR, **options)
    how = StateDictOptions(flatten_optimizer_state_dict=flat)
    train(model, optimizer, range(steps.start, 3), share)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=how), strict=True))
    if steps.start:
        dcp.load(state, checkpoint_id=folder)
        set_model_state_dict(model, state["model"])
        set_optimizer_state_dict(model, optimizer, state["optimizer"], options=how)
    else:
        dcp.save(state, checkpoint_id=folder)
    halfway = [{key: whole(t.double()) for key, t in optimizer.state[p].items()} for p in model.parameters()]
    train(model, optimizer, range(3, steps.stop), share)
    return halfway, weights(model)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("storage", "flat"), [("float32", False), ("float32", True), ("24 bits", False)])
def test_a_checkpoint_of_two_ranks_resumes_on_one_two_and_three(tmp_path, storage, flat):
    saved, unbroken = ranks(2).run(leg, tmp_path, storage, range(7), flat=flat)[0]
    for count in (1, 2, 3):
        job = tmp_path, storage, range(3, 7)
        loaded, resumed = ranks(count).run(leg, *job, flat=flat)[0] if count > 1 else leg(*job, flat=flat)
        assert_same(loaded, saved)
        if count == 2:
            assert_same(resumed, unbroken)
        elif storage == "float32":
            assert_near(resumed, unbroken)
        else:
            assert (resumed - unbroken).norm() < 0.1 * (unbroken - weights(network())).norm()


def test_a_checkpoint_of_torchs_optimizer_resumes_with_ours(tmp_path):
    _, unbroken = ranks(2).run(leg, tmp_path, "float32", range(7), torch.optim.AdamW)[0]
    _, resumed = ranks(3).run(leg, tmp_path, "float32", range(3, 7), dwindle.AdamW)[0]
    assert_near(resumed, unbroken)


@pytest.mark.parametrize("broadcast", [False, True])
@on_ranks(2)
def test_a_gathered_state_dict_is_sharded_again(broadcast):
    options = {"dtype": torch.bfloat16, "kind": dwindle.AdamWR, "first_cycle": 2, **FORMATS["24 bits"][1]}
    model, optimizer, share = build("fsdp2", **options)
    train(model, optimizer, range(3), share)
    gathered = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=broadcast))
    resumed, second, _ = build("fsdp2", **options)
    how = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    model_state, optimizer_state = through_a_file(gathered)
    set_model_state_dict(resumed, model_state, options=how)
    set_optimizer_state_dict(resumed, second, optimizer_state, options=how)
    train(model, optimizer, range(3, 7), share)
    train(resumed, second, range(3, 7), share)
    assert_same(weights(resumed), weights(model))


# Muon and tables


def muon(model, **options):
    return dwindle.Muon(dwindle.muon_groups(model), lr=LR, decay=0.5 * LR, **options)


def muon_equals_one_process(engine):
    counts, iterate = [], matrices.orthogonalize
    model, share = ENGINES[engine](deep_network())
    with mock.patch.object(matrices, "orthogonalize", lambda x, *rest: counts.append(len(x)) or iterate(x, *rest)):
        train(model, muon(model, max_grad_norm=CLIP), STEPS, share)
    assert_equal_on_all_ranks(weights(model))
    return weights(model), sum(counts)


def deep_network():
    """In float64, since the iteration magnifies rounding. Four of its matrices have one shape."""
    model = network(torch.float64)
    return nn.Sequential(*model[:3], *(nn.Linear(5, 5, dtype=torch.float64) for _ in range(4)), *model[3:])


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module .* returned a view tensor")
@pytest.mark.parametrize(
    ("engine", "count"), [("ddp", 2), ("fsdp2", 2), ("fsdp2", 3), ("hsdp", 4), ("tensor_parallel", 2)]
)
def test_muon_equals_one_process_and_the_ranks_share_its_work(engine, count):
    alone = deep_network()
    train(alone, muon(alone, max_grad_norm=CLIP), STEPS)
    results = ranks(count).run(muon_equals_one_process, engine)
    assert_near(results[0][0], weights(alone))
    assert sum(matrices for _, matrices in results) == 6 * len(STEPS)
    assert all(matrices for _, matrices in results)


@on_ranks(2)
def test_muon_shares_nothing_between_ranks_with_different_gradients():
    results = []
    with mock.patch.object(sharing, "WAIT", 0.2):
        for _ in range(1 + dist.get_rank()):
            model = deep_network()
            train(model, muon(model), STEPS, my_share())
            results.append(weights(model))
    assert_same(results[0], results[-1])
    dist.barrier()


@pytest.mark.parametrize("sparse", [False, True])
@on_ranks(2)
def test_a_table_under_ddp_keeps_its_replicas_equal(sparse):
    torch.manual_seed(0)
    ours, theirs = dwindle.Embedding(40_000, 8, sparse=sparse), nn.Embedding(40_000, 8)
    theirs.load_state_dict(ours.state_dict())
    for layer, kind in ((ours, dwindle.AdamW), (theirs, torch.optim.AdamW)):
        model, optimizer = DistributedDataParallel(layer), kind(layer.parameters(), LR)
        for step in STEPS:
            optimizer.zero_grad()
            model(torch.tensor([step, 7 + dist.get_rank()])).square().sum().backward()
            optimizer.step()
            if dist.get_rank():
                layer.weight.sum()
    assert_equal_on_all_ranks(weights(ours))
    assert_near(weights(ours), weights(theirs))
