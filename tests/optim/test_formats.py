"""Each storage format against torch's own casts or the reference, over every code."""

import math

import pytest
import reference
import torch
from cases import each, train, weights
from hypothesis import given
from hypothesis import strategies as st

import dwindle
from dwindle import formats
from dwindle.kernels.tensor.arrays import TORCH

CODES = torch.arange(-(2**15), 2**15, dtype=torch.int32)
NOISE = CODES + 2**15
HALVES = {"bfloat16": (formats.BFloat16(), torch.bfloat16), "float16": (formats.Float16(), torch.float16)}
SIXTEEN_BITS = {"bfloat16": formats.BFloat16(), "float16": formats.Float16(), "unsigned": formats.Unsigned16()}
NANS = torch.tensor([0x7FC00000, 0x7FFFFFFF, -1, 0x7F800001, -0x7FFFFF], dtype=torch.int32).view(torch.float32)


def stored(form, x, noise, anchor=None, bits=16):
    return form.decode(TORCH, form.encode(TORCH, x, noise, anchor) & -(1 << 32 - bits), anchor)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def spread(low, high, count=20_000):
    """Numbers of both signs, with exponents from `low` to `high`."""
    return 2 ** torch.empty(count).uniform_(low, high) * torch.randn(count).sign()


@each(("form", "dtype"), HALVES)
def test_every_code_decodes_as_in_torch(form, dtype):
    decoded, expected = form.decode(TORCH, CODES << 16), CODES.short().view(dtype)
    assert_same(decoded, expected)
    assert torch.equal(decoded.signbit(), CODES < 0)


@each("dtype", [torch.bfloat16, torch.float16])
def test_every_gradient_code_is_read_by_the_kernel(dtype, fast_kernel):
    p = torch.zeros(2**16, device=fast_kernel)
    p.grad_dtype = dtype
    p.grad = CODES.short().view(dtype).to(fast_kernel)
    dwindle.SGD([p], lr=1.0).step()
    usual = ~(p.grad.float().abs() < torch.finfo(torch.float32).smallest_normal)
    assert_same(p[usual], -p.grad[usual])


def test_every_unsigned_code_decodes_as_the_reference():
    finite = CODES[CODES % 2**16 < 255 * 256]
    assert_same(formats.Unsigned16().decode(TORCH, finite << 16), reference.unsigned16(finite))


@each("form", SIXTEEN_BITS)
@each("noise", [0, 0x8000, 0xFFFF])
def test_no_noise_moves_a_value_that_fits(form, noise):
    values = form.decode(TORCH, CODES << 16)
    assert_same(stored(form, values, noise), values)
    assert stored(form, NANS, noise).isnan().all()


@each(("form", "dtype"), HALVES)
def test_half_the_noise_rounds_to_the_nearest(form, dtype):
    x = torch.cat([spread(-140, 128), spread(-27, 17)])
    ours, theirs = stored(form, x, formats.HALFWAY), x.to(dtype).float()
    assert ((ours == theirs) | ((ours - x).abs() == (theirs - x).abs())).all()  # Ties may go either way.


@each("form", SIXTEEN_BITS)
def test_over_all_noise_a_value_goes_to_its_two_neighbours_and_is_right_on_average(form):
    grid = form.decode(TORCH, CODES << 16)
    grid = grid[grid.isfinite()].unique()
    for x in spread(-26, 15, 40):
        x = x.abs() if form == formats.Unsigned16() else x
        below, above = grid[grid <= x][-1], grid[grid >= x][0]
        results = stored(form, x.expand(2**16).contiguous(), NOISE)
        assert ((results == below) | (results == above)).all()
        assert (results.double().mean() - x).abs() <= (above - below) * 2**-15


@each(("form", "dtype"), HALVES)
@each("extra", [torch.int8, torch.int16])
def test_extra_bits(form, dtype, extra):
    pair, shift = formats.Weights(form, str(extra).removeprefix("torch.")), 32 - 8 * extra.itemsize
    seen, info = CODES.short().view(dtype), torch.iinfo(extra)
    left_over = torch.randint(info.min, info.max + 1, (2**16,), dtype=extra)
    decoded = pair.decode(TORCH, [CODES << 16, left_over.int() << shift])
    assert_same(decoded[~seen.isfinite()], seen[~seen.isfinite()])
    inner = seen.abs() < torch.finfo(dtype).max
    expected = reference.stored_weight(seen, {"weight_extra": left_over})[0]
    torch.testing.assert_close(decoded[inner].double(), expected[inner], rtol=2**-23, atol=0)

    x = spread(-14, 15)
    high, low = pair.encode(TORCH, x, torch.randint(2**16, x.shape, dtype=torch.int32))
    error = (pair.decode(TORCH, [high & -(2**16), low & -(1 << shift)]) - x).abs()
    assert (error <= (x.abs() * torch.finfo(dtype).eps / 256 if extra == torch.int8 else 0)).all()


ANCHORS = torch.arange(256, 255 * 256, dtype=torch.int32)  # Every normal second moment.


def test_every_ratio_code_decodes_as_the_reference_and_encodes_back():
    anchor, code = torch.cartesian_prod(ANCHORS[::31], torch.arange(-128, 128, dtype=torch.int32)).T
    values = formats.Ratio8().decode(TORCH, code << 24, anchor << 16)
    assert_same(values, reference.ratio8(code, anchor))
    for noise in (0, 0xFFFF):
        assert torch.equal(formats.Ratio8().encode(TORCH, values, noise, anchor << 16) >> 24, code)


def test_the_ratios_limit_is_the_least_that_any_second_moment_allows():
    largest = formats.Ratio8().decode(TORCH, torch.full_like(ANCHORS, 127) << 24, ANCHORS << 16)
    root = reference.unsigned16(ANCHORS + 1).sqrt()  # v may have been rounded down.
    assert formats.Ratio8.limit <= (largest / root).min() < formats.Ratio8.limit + 0.5


def test_a_ratio_saturates_and_is_right_on_average_below_that():
    anchor = torch.tensor(0x7F37 << 16, dtype=torch.int32)
    top = reference.ratio8(torch.tensor(127), anchor >> 16)
    for m in [*spread(-12, 3.9, 30), *torch.tensor([17, -1e6, 3e38, -math.inf])]:
        results = stored(formats.Ratio8(), m.expand(2**16).contiguous(), NOISE, anchor, bits=8)
        assert len(results.unique()) <= 2
        assert results.double().mean().item() == pytest.approx(m.clamp(-top, top).item(), rel=1e-5, abs=1e-7)


@given(st.floats(0.1, 0.9), st.floats(0.92, 0.999))
def test_the_worst_gradients_reach_the_largest_ratio(beta1, beta2):
    m = v = 0.0
    for age in reversed(range(300)):
        g = (beta1 / beta2) ** age
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    assert formats.largest_ratio(beta1, beta2) == pytest.approx(m / math.sqrt(v))


def test_compact_holds_the_worst_gradients_at_the_edge_of_its_limit():
    beta1, beta2 = 0.9, 1 - 0.1**2 / (1 - 0.9**2) / (formats.Ratio8.limit - 0.05) ** 2
    assert formats.Ratio8.limit - 0.1 < formats.largest_ratio(beta1, beta2) < formats.Ratio8.limit
    p, scales = torch.zeros(20_000), 2 ** torch.linspace(0, 2, 20_000)
    optimizer, moments = dwindle.AdamW([p], betas=(beta1, beta2), moments="compact"), 0.0
    for step in range(60):
        p.grad = scales * (beta2 / beta1) ** step
        moments = beta1 * moments + (1 - beta1) * p.grad
        optimizer.step()
    ratio = reference.stored_moment(optimizer.state[p], "exp_avg")[0] / moments
    assert ratio.mean() == pytest.approx(1, abs=0.002)


@each("betas", [(0.9, 0.8), (0.9, 0.9999), (0.0, 0.999)])
def test_compact_is_refused_where_it_does_not_fit(betas):
    with pytest.raises(ValueError, match=r"betas.*bfloat16"):
        dwindle.AdamW(weights(), betas=betas, moments="compact")
    optimizer = train(dwindle.AdamW(weights(), moments="compact"), 1)
    optimizer.param_groups[0]["betas"] = betas
    with pytest.raises(ValueError, match=r"betas.*bfloat16"):
        optimizer.step()
