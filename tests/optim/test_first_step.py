"""The first step of a process compiles the CPU kernel, or finds it in Numba's cache."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dwindle

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch")
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def launcher():
    command = [sys.executable, "-P", "-W", "error", HERE / "launcher.py"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("NUMBA_", "DWINDLE_"))}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        yield process


@pytest.fixture(scope="module")
def launch(launcher):
    def run(install, count=1, storages="float32", max_grad_norm=None, **environment):
        environment |= {"IMPORT_FROM": f"{install.parent}{os.pathsep}{HERE.parent}", "STORAGES": storages}
        environment["MAX_GRAD_NORM"] = json.dumps(max_grad_norm)
        print(json.dumps([environment] * count), file=launcher.stdin, flush=True)
        answers = json.loads(launcher.stdout.readline())
        assert {Path(answer["home"]).parent for answer in answers} == {install}
        return [answer["bits"] for answer in answers]

    return run


def install_in(folder):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(dwindle.__file__).parent, folder / "dwindle", ignore=ignore)


def cache_of(install):
    return {path: path.stat().st_mtime_ns for path in install.rglob("*.nb[ic]")}


@pytest.fixture(scope="module")
def crowded(launch, tmp_path_factory):
    """A new install, on which eight processes took their first step at once, and what each computed."""
    install = install_in(tmp_path_factory.mktemp("site"))
    return install, launch(install, count=8)


def test_eight_processes_at_once_agree_and_a_later_one_compiles_nothing(launch, crowded):
    install, results = crowded
    cache = cache_of(install)
    assert cache
    assert launch(install) * 8 == results
    assert cache_of(install) == cache


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_made_again(launch, crowded, tmp_path, pattern):
    install = shutil.copytree(crowded[0], tmp_path / "dwindle")
    damaged = {path: path.read_bytes()[: path.stat().st_size // 2] for path in install.rglob(pattern)}
    assert damaged
    for path, content in damaged.items():
        path.write_bytes(content)
    assert launch(install) == crowded[1][:1]
    assert all(path.read_bytes() != content for path, content in damaged.items())


def test_a_read_only_install_with_no_home(launch, crowded, tmp_path):
    """Permissions do not stop root. A file in the place of each folder that a cache needs does."""
    install, blocked = install_in(tmp_path), tmp_path / "blocked"
    for path in [blocked, *(init.with_name("__pycache__") for init in install.rglob("__init__.py"))]:
        path.touch()
    files = set(tmp_path.rglob("*"))
    assert launch(install, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == crowded[1][:1]
    assert set(tmp_path.rglob("*")) == files


def test_a_changed_rule_does_not_run_the_cached_kernel(launch, crowded, tmp_path):
    install = shutil.copytree(crowded[0], tmp_path / "dwindle")
    with (install / "rules.py").open("a") as rules:
        rules.write("\ndef debias(beta, step):\n    return 2 / (1 - beta**step)\n")
    assert launch(install) != crowded[1][:1]


@pytest.mark.skipif(
    platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="needs AVX2"
)
def test_avx2_gives_the_bits_of_this_processor(launch):
    install = Path(dwindle.__file__).parent
    work = {"storages": "float64 float32-compact bfloat16 float16-24", "max_grad_norm": 1.0}
    features = "+64bit,+sse2,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma,+f16c"
    assert launch(install, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features, **work) == launch(install, **work)
