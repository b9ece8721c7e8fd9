import json
import signal

import numpy as np
import pytest
import torch
from PIL import Image

from dwindle.cli import main


@pytest.fixture(autouse=True)
def _sandbox(tmp_path, monkeypatch, request):
    """Each test writes in a folder of its own, on one thread. It stays on the CPU, where runs repeat to the bit."""
    if request.path.name != "test_gpu.py":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DWINDLE_DATA", str(tmp_path / "home"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    yield
    signal.signal(signal.SIGINT, interrupt)
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Three classes of 20 noisy images, each class a little brighter in one colour."""
    root, random = tmp_path_factory.mktemp("data") / "pictures", np.random.default_rng(0)
    for colour, name in enumerate(("red", "green", "blue")):
        (root / name).mkdir(parents=True)
        for index in range(20):
            pixels = random.integers(200, size=(8, 8, 3), dtype=np.uint8)
            pixels[..., colour] += 55
            Image.fromarray(pixels).save(root / name / f"{index:02}.png")
    return root


@pytest.fixture
def ask(capsys):
    """Runs a command that must succeed, and returns its JSON."""

    def ask(*words):
        capsys.readouterr()
        code = main([*map(str, words), "--json"])
        printed = capsys.readouterr()
        assert code == 0, printed.err
        return json.loads(printed.out)

    return ask


@pytest.fixture
def refusal(capsys):
    """Runs a command that must be refused, and returns its message."""

    def refusal(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 2
        printed = capsys.readouterr()
        assert not printed.out
        return printed.err

    return refusal


@pytest.fixture
def study_file(tmp_path, pictures):
    """Writes a study of a tiny network on `pictures`."""

    def study_file(text):
        head = f"data = '{pictures}'\nimage_size = 8\nnetwork = 'convnet'\nwidth = 2\nvalidation = 0.25\n"
        (tmp_path / "tiny.toml").write_text(head + text, encoding="utf-8")
        return "tiny.toml"

    return study_file
