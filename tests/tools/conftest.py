import pytest


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """bitsandbytes looks for kernels on the Hub when it is imported."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
