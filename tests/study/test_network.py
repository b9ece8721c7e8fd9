import pytest
import torch
from torch.nn import functional as F

from dwindle.study.network import Block, ConvNet, Network, ShakeShake


@pytest.mark.parametrize(("width", "count"), [(32, 2_923_162), (64, 11_653_978), (96, 26_192_922)])
def test_the_papers_networks_have_their_parameter_counts(width, count):
    parameters = list(ShakeShake(26, width).parameters())
    assert (sum(parameter.numel() for parameter in parameters), len(parameters)) == (count, 161)


def test_a_block_in_evaluation_is_its_description():
    block, x = Block(4, 6, stride=2).eval(), torch.randn(3, 4, 7, 7)
    shifted = torch.zeros_like(x)
    shifted[..., 1:, 1:] = x.relu()[..., :-1, :-1]
    skip = block.skip
    halves = F.conv2d(x.relu(), skip.straight.weight, stride=2), F.conv2d(shifted, skip.shifted.weight, stride=2)
    expected = 0.5 * block.first(x.relu()) + 0.5 * block.second(x.relu()) + skip.norm(torch.cat(halves, 1))
    torch.testing.assert_close(block(x), expected)


def test_shaking_is_uniform_for_each_image_and_drawn_again_backward():
    zeros, ones = torch.zeros(4000, 2, 1, 1, requires_grad=True), torch.ones(4000, 2, 1, 1, requires_grad=True)
    block = Block(2, 2, stride=1)
    block.first.forward, block.second.forward = (lambda x: zeros), (lambda x: ones)
    mixed = Network(block)(torch.zeros(4000, 2, 1, 1))
    mixed.sum().backward()
    torch.testing.assert_close(zeros.grad + ones.grad, torch.ones_like(ones))
    for drawn in mixed.detach(), ones.grad:
        assert torch.equal(drawn[:, 0], drawn[:, 1])
        torch.testing.assert_close(drawn[:, 0].flatten().sort().values, torch.linspace(0, 1, 4000), atol=0.04, rtol=0)
    assert torch.corrcoef(torch.stack([mixed.detach().flatten(), ones.grad.flatten()]))[0, 1].abs() < 0.06


@pytest.mark.parametrize(("keywords", "message"), [({"depth": 10}, "6n \\+ 2"), ({"width": 3}, "even")])
def test_impossible_shapes_are_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        ShakeShake(**keywords)


@pytest.mark.parametrize("network", [ConvNet, ShakeShake])
def test_the_classifiers_bias_starts_at_zero(network):
    assert not network(width=2)[-1].bias.any()
