"""The paper's network: a ResNet with Shake-Shake regularization (Gastaldi, 2017)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Network(nn.Sequential):
    def draw(self, images: int, device: torch.device) -> Tensor:
        """A uniform number for each image: a row for each block in the forward pass, then in the backward pass."""
        return torch.rand(2 * sum(isinstance(layer, Block) for layer in self), images, device=device)

    def forward(self, x: Tensor, mixes: Tensor | None = None) -> Tensor:
        """`mixes` come from `draw`. A CUDA graph is given them, since runs that share a GPU share its generator."""
        if mixes is None and self.training:
            mixes = self.draw(len(x), x.device)
        rows = [] if mixes is None else list(mixes[..., None, None, None])
        for layer in self:
            x = layer(x, rows.pop(0), rows.pop()) if rows and isinstance(layer, Block) else layer(x)
        return x


class ShakeShake(Network):
    """The paper's "26 2x64d" by default: 26 layers deep, two branches, and a first stage 64 wide."""

    def __init__(self, depth: int = 26, width: int = 64, classes: int = 10) -> None:
        if depth < 8 or (depth - 2) % 6:
            raise ValueError(f"depth must be 8, 14, 20, 26 or another 6n + 2, not {depth}")
        if width < 2 or width % 2:
            raise ValueError(f"width must be even and at least 2, not {width}")
        layers: list[nn.Module] = [_convolution(3, 16, 3), nn.BatchNorm2d(16)]
        inputs = 16
        for stage in range(3):
            for index in range((depth - 2) // 6):
                outputs = width * 2**stage
                layers.append(Block(inputs, outputs, stride=2 if stage and not index else 1))
                inputs = outputs
        super().__init__(*layers, nn.ReLU(), Average(), nn.Flatten(), _classifier(inputs, classes))


class Block(nn.Module):
    """A skip connection plus a random mix of two branches."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _branch(inputs, outputs, stride), _branch(inputs, outputs, stride)
        self.skip = Projection(inputs, outputs, stride) if inputs != outputs or stride > 1 else None

    def forward(self, x: Tensor, *mixes: Tensor) -> Tensor:
        active = F.relu(x)  # Both branches and the projection begin with this ReLU.
        first, second = self.first(active), self.second(active)
        mixed = Shake.apply(first, second, *mixes) if mixes else torch.lerp(first, second, 0.5)
        return mixed + (x if self.skip is None else self.skip(active))


class Projection(nn.Module):
    """The skip where the width changes: half of it sees the input, and half the input shifted by a pixel."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.straight, self.shifted = (_convolution(inputs, outputs // 2, 1) for _ in range(2))
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        # A 1×1 convolution at a stride reads only these pixels. They are cut with the channels last, or their
        # gradient would come back in the other layout and slow every operation after it.
        pixels, s = x.permute(0, 2, 3, 1), self.stride
        straight = pixels[:, ::s, ::s] if s > 1 else pixels
        shifted = F.pad(pixels[:, s - 1 : -1 : s, s - 1 : -1 : s], (0, 0, 1, 0, 1, 0))
        halves = self.straight(straight.permute(0, 3, 1, 2)), self.shifted(shifted.permute(0, 3, 1, 2))
        return self.norm(torch.cat(halves, dim=1))


class Average(nn.Module):
    """Over all pixels. torch's pooling would hand back a gradient with the channels first."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).mean((1, 2))


class Shake(torch.autograd.Function):
    """Mixes two tensors with one coefficient for each image, and their gradients with another."""

    @staticmethod
    def forward(
        ctx: torch.autograd.function.FunctionCtx,
        first: Tensor,
        second: Tensor,
        forward_mix: Tensor,
        backward_mix: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(backward_mix)
        return torch.lerp(first, second, forward_mix.to(first.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        share = grad * ctx.saved_tensors[0].to(grad.dtype)
        return grad - share, share, None, None


def _branch(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        _convolution(inputs, outputs, 3, stride),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        _convolution(outputs, outputs, 3),
        nn.BatchNorm2d(outputs),
    )


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def _classifier(inputs: int, classes: int) -> nn.Linear:
    layer = nn.Linear(inputs, classes)
    nn.init.zeros_(layer.bias)  # As in the authors' code.
    return layer


class ConvNet(Network):
    """Four convolutions with BatchNorm. It is not the paper's, but a grid of it fits on a laptop."""

    def __init__(self, width: int = 16, classes: int = 10) -> None:
        layers: list[nn.Module] = []
        inputs = 3
        for outputs, stride in (width, 1), (2 * width, 2), (2 * width, 1), (4 * width, 2):
            layers += _convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
            inputs = outputs
        super().__init__(*layers, Average(), nn.Flatten(), _classifier(inputs, classes))
