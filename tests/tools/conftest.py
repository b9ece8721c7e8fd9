import sys
import warnings
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """bitsandbytes looks for kernels on the Hub when it is imported."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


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
    return timm
