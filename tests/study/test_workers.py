import os

import pytest
import torch

from dwindle.study.runs import workers


@pytest.mark.parametrize(
    ("hip", "given", "expected"),
    [
        (None, {}, {"CUDA": "1"}),
        (None, {"CUDA": "4,6", "HIP": "2,3"}, {"CUDA": "6"}),
        ("7.0", {"CUDA": "4,6", "HIP": "2,3"}, {"CUDA": "3", "HIP": "3"}),
        ("7.0", {"CUDA": "4,6"}, {"CUDA": "6", "HIP": "6"}),
    ],
)
def test_the_second_worker_sees_the_second_gpu(monkeypatch, hip, given, expected):
    monkeypatch.setattr(os, "environ", {f"{name}_VISIBLE_DEVICES": value for name, value in given.items()})
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(workers, "devices", lambda: [torch.device("cuda", index) for index in range(2)])
    pool = workers.local_pool(None, runs=5)
    pool.close()
    assert {
        name.partition("_")[0]: value for name, value in pool.environments[1].items() if "VISIBLE" in name
    } == expected
