"""CUDA graphs of a training step. Launching its hundreds of kernels one by one takes longer than running them."""

from collections.abc import Callable

import torch
from torch import Tensor

import dwindle


def can_capture(device: torch.device) -> bool:
    """A graph can hold only the Triton kernel's step. Without that kernel, the step count stays on the CPU."""
    if device.type != "cuda":
        return False
    weight = torch.ones(1, device=device)
    weight.grad = torch.ones_like(weight)
    optimizer = dwindle.AdamW([weight], capturable=True)
    optimizer.step()
    return optimizer.state[weight]["step"].is_cuda


class Replayer:
    """Calls one function, always the same, which returns nothing and never waits for the GPU."""

    def __init__(self) -> None:
        self.inputs: dict[tuple[torch.Size, ...], list[Tensor]] = {}
        self.graphs: dict[tuple[torch.Size, ...], torch.cuda.CUDAGraph] = {}
        self.memory = torch.cuda.graph_pool_handle()

    def call(self, function: Callable[..., None], *inputs: Tensor) -> None:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self.inputs:  # A first call makes state and chooses algorithms, which a capture forbids.
            self.inputs[shapes] = [tensor.clone() for tensor in inputs]
            function(*self.inputs[shapes])
            return
        for held, tensor in zip(self.inputs[shapes], inputs, strict=True):
            held.copy_(tensor)
        if shapes not in self.graphs:
            # cuBLAS has a workspace for each stream, so graphs that run at once must be captured on their own.
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
            with torch.cuda.graph(graph, self.memory, None if stream == torch.cuda.default_stream() else stream):
                function(*self.inputs[shapes])
            self.graphs[shapes] = graph
        self.graphs[shapes].replay()
