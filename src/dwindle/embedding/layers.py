"""torch's embedding layers, with a mark on their weight that tells a dwindle optimizer to step it by rows."""

import torch
from torch import Tensor, nn

from dwindle.embedding.watched import MARK, settle_for
from dwindle.ops import Value


class _Marking(nn.Module):
    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._mark()

    def __setstate__(self, state: dict[str, Value]) -> None:
        super().__setstate__(state)
        self._mark()  # A deep copy of a parameter has no attributes.

    def _mark(self) -> None:
        if not torch.compiler.is_compiling() and type(weight := getattr(self, "weight", None)) is nn.Parameter:
            vars(weight)[MARK] = True


class Embedding(_Marking, nn.Embedding):
    """`torch.nn.Embedding`. Under a dwindle optimizer it trains as the dense layer does, at the cost of a batch's rows.

    The result is within 1e-4 of the dense one, relative to the distance moved, plus any 16-bit rounding noise. The
    bookkeeping takes under 8 bytes a row. A lookup, or `weight[indices]`, brings its own rows up to date, and any other
    use of the weight or its moments brings all. `weight.grad` looks dense. Norms, scaling and zeroing work on its rows,
    and anything else makes it dense.

    The step is also dense for a table under about 260,000 elements on a CPU or 67 million on a GPU, under
    `capturable=True`, with a hook on the weight's gradient, in memory shared between processes, and while you keep a
    plain view, which could be read unseen: `weight.data[:10]`, a NumPy array, or the argument of `from_pretrained`.
    A view gives a warning after 20 steps. A kept `state_dict()` or `weight.detach()` is fine.

    Examples:
        >>> table = dwindle.Embedding(100_000, 16)
        >>> optimizer = dwindle.AdamW(table.parameters(), decay=0.1)
        >>> idle = table.weight[7].clone()
        >>> table(torch.tensor([1, 2])).sum().backward()
        >>> optimizer.step()
        >>> torch.allclose(table.weight[7], 0.9 * idle)
        True
    """

    def forward(self, input: Tensor) -> Tensor:
        self._mark()  # `to_empty` makes a new parameter without registering it.
        settle_for(input, self.weight)
        return super().forward(input)


class EmbeddingBag(_Marking, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, which trains as `Embedding` does.

    Examples:
        >>> bag = dwindle.EmbeddingBag(100_000, 16, mode="sum")
        >>> bag(torch.tensor([[1, 2, 3], [4, 5, 6]])).shape
        torch.Size([2, 16])
    """

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        self._mark()
        settle_for(input, self.weight)
        return super().forward(input, offsets, per_sample_weights)
