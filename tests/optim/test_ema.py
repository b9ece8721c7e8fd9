"""`ema` in torch's AveragedModel, against the same average in float64."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import dwindle

BF16 = torch.bfloat16


def network(dtype=torch.float32):
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(5, 7)).to(dtype)


def wander(model, averaged, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for tensor in model.state_dict().values():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) if tensor.is_floating_point() else step)
        averaged.update_parameters(model)
    return averaged.module.state_dict()


@pytest.mark.parametrize("decay", [0, 0.9, 1])
@pytest.mark.parametrize(
    ("ours", "theirs"), [(torch.float32,) * 2, (torch.float64,) * 2, (torch.float32, BF16)], ids=str
)
def test_it_is_the_formula_for_weights_and_buffers(kernel, decay, ours, theirs):
    model = network(theirs).to(kernel, memory_format=torch.channels_last)
    averaged = AveragedModel(model, multi_avg_fn=dwindle.ema(decay), use_buffers=True).to(ours)
    exact = None
    for step in range(4):
        found = wander(model, averaged, [step])
        now = {key: t.double().clone() for key, t in model.state_dict().items()}
        exact = now if exact is None else {key: decay * exact[key] + (1 - decay) * now[key] for key in now}
    assert found.pop("1.num_batches_tracked") == (0 if decay == 1 else 3)
    torch.testing.assert_close(
        found, {key: exact[key].to(ours) for key in found}, rtol=0, atol=4 * torch.finfo(ours).eps
    )


@pytest.mark.parametrize("decay", [0.999, 0.9999])
@pytest.mark.parametrize(("ours", "theirs"), [(BF16, BF16), (BF16, torch.float32), (torch.float16,) * 2], ids=str)
def test_a_16_bit_average_keeps_the_movement_that_torchs_loses(fast_kernel, decay, ours, theirs):
    def moved(function, dtype):
        model = nn.Linear(128, 128, bias=False, device=fast_kernel, dtype=dtype)
        nn.init.ones_(model.weight)
        averaged = AveragedModel(model, multi_avg_fn=function).to(ours)
        for _ in range(1001):
            averaged.update_parameters(model)
            nn.init.constant_(model.weight, 1.25)
        return (averaged.module.weight.detach().double().mean().item() - 1) / (0.25 * (1 - decay**1000))

    assert moved(dwindle.ema(decay), theirs) == pytest.approx(1, abs=0.02)
    assert moved(get_ema_multi_avg_fn(decay), ours) < 0.25


def test_it_follows_a_model_that_is_itself_rounded_stochastically(fast_kernel):
    """With the optimizer's noise, an average would round up exactly when its weight does."""
    model = nn.Linear(256, 256, bias=False, device=fast_kernel, dtype=BF16)
    nn.init.constant_(model.weight, 1.25)
    model.weight.grad = -torch.ones_like(model.weight)
    optimizer, function = dwindle.SGD(model.parameters(), lr=2**-8), dwindle.ema(0.5)
    average = model.weight.detach() - 2**-7
    function([average], [model.weight], 0)
    optimizer.step()
    pair = torch.stack([average, model.weight.detach()]).flatten(1).double()
    assert pair.corrcoef()[0, 1].abs() < 0.02


@pytest.mark.parametrize("count", [None, 7])
def test_a_caller_that_does_not_count(fast_kernel, count):
    average, function = torch.ones(10_000, dtype=BF16, device=fast_kernel), dwindle.ema(0.999)
    for _ in range(300):
        function([average], [torch.full_like(average, 1.25)], count)
    error = average.double() - (1.25 - 0.25 * 0.999**300)
    assert error.mean().abs() < 1e-3
    assert error.std() < 0.03  # It would be 0.1 if every call drew the same noise.


@pytest.mark.parametrize("way", ["state dict", "rewound", "deepcopy", "pickle"])
def test_it_resumes_to_the_last_bit(kernel, way):
    model = network(BF16).to(kernel)
    model[1].float()  # So that torch calls it for each of three dtypes.
    averaged, file = AveragedModel(model, multi_avg_fn=dwindle.ema(0.9), use_buffers=True), io.BytesIO()
    wander(model, averaged, range(3))
    torch.save(averaged.state_dict(), file)
    resumed = {
        "state dict": AveragedModel(model, multi_avg_fn=dwindle.ema(0.9), use_buffers=True),
        "rewound": averaged,
        "deepcopy": copy.deepcopy(averaged),
        "pickle": pickle.loads(pickle.dumps(averaged)),
    }[way]
    unbroken = copy.deepcopy(wander(model, averaged, range(3, 6)))
    if way in ("state dict", "rewound"):
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    torch.testing.assert_close(wander(model, resumed, range(3, 6)), unbroken, rtol=0, atol=0)


def test_tensors_may_be_odd_and_may_move(kernel):
    function = dwindle.ema(0.75)
    for dtype in (torch.float32, torch.complex64, torch.float32):
        averages = [torch.randn(shape, dtype=dtype, device=kernel) for shape in ((), (0, 3), (4, 4), (4, 4))]
        averages[3] = averages[3][:, ::2]
        for _ in range(2):
            weights = [torch.randn_like(average) for average in averages]
            weights[2] = weights[2].T
            expected, before = [a.lerp(w, 0.25) for a, w in zip(averages, weights, strict=True)], copy.deepcopy(weights)
            function(averages, weights)
            torch.testing.assert_close((averages, weights), (expected, before))


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_an_infinite_mask_stays(kernel, dtype):
    mask = torch.tensor([-math.inf, 0, math.inf], dtype=dtype, device=kernel)
    average = mask.clone()
    dwindle.ema(0.9)([average], [mask])
    assert average.equal(mask)


def test_autograd_sees_the_write():
    average = torch.ones(2, requires_grad=True)
    loss = average.square().sum()
    dwindle.ema(0.5)([average], [torch.zeros(2)])
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("decay", [-0.1, 1.001, math.nan, "0.9", None])
def test_a_factor_outside_0_to_1_is_refused(decay):
    with pytest.raises((ValueError, TypeError), match="decay"):
        dwindle.ema(decay)


@pytest.mark.parametrize("weights", [[], [torch.ones(3)]])
def test_another_model_is_refused(weights):
    with pytest.raises(ValueError, match="use the same model"):
        dwindle.ema(0.9)([torch.ones(2)], weights)
