import os
import sys
import warnings
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
import torch
from hypothesis import HealthCheck, settings

GPU = torch.cuda.is_available()
if not GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported.

pytest.register_assert_rewrite("cases")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def use_kernel(monkeypatch):
    """A function that forces a kernel from now on, and returns the device to put tensors on."""

    def use(name):
        if name == "triton":
            pytest.importorskip("triton")
        monkeypatch.setenv("DWINDLE_KERNEL", name)
        return "cuda" if name == "triton" and GPU else "cpu"

    return use


@pytest.fixture(params=["numba", "tensor", "triton"])
def kernel(request, use_kernel):
    """The device for each kernel in turn. Without a GPU, Triton is interpreted: take few steps on small tensors."""
    return use_kernel(request.param)


@pytest.fixture(params=["numba", "triton"] if GPU else ["numba"])
def fast_kernel(request, use_kernel):
    """As `kernel`, for the kernels that can take thousands of steps."""
    return use_kernel(request.param)


@pytest.fixture(scope="session")
def timm():
    """The real timm. It imports torchvision, which its models and optimizers do not use.

    PyPI's torchvision does not load beside a CPU build of torch, and then breaks transformers too. So where
    it is not installed, a blank takes its place for the length of the import.
    """
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        if not find_spec("torchvision"):
            blank = MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (), {}))
            for part in ("", ".ops.misc", ".datasets", ".transforms", ".transforms.functional"):
                patch.setitem(sys.modules, f"torchvision{part}", blank)
        import timm.optim
        import timm.scheduler
    return timm
