import os
import warnings

import pytest
import torch

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # bitsandbytes looks for kernels on the Hub when imported.


@pytest.fixture(scope="session")
def timm():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Whatever its imports have to say.
        try:
            import torchvision  # noqa: F401
        except RuntimeError:
            # PyPI's torchvision is built for CUDA. Beside a CPU torch its operators do not load, and it then
            # fails on these two, which timm does not use.
            for name in ("nms", "qnms"):
                torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
        import timm.optim
    return timm
