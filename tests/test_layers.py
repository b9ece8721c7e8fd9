"""Each part of the package imports only the layers below it, and a framework loads only when it is needed."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import dwindle

PACKAGE = Path(dwindle.__file__).parent
TORCH, JAX, COMPILERS = {"torch"}, {"jax", "optax"}, {"numba", "llvmlite", "triton"}
FRAMEWORKS = TORCH | JAX | COMPILERS | {"numpy"}
PLAIN = {"checks", "conversion", "formats", "ops", "rules", "schedules", "text", "units"}

# For each part: the other parts and the frameworks that it may import. "dwindle" stands for the public names.
ALLOWED = dict.fromkeys(PLAIN, PLAIN) | {
    "kernels": PLAIN | TORCH | COMPILERS | {"numpy"},
    "optim": PLAIN | TORCH | {"kernels", "numpy"},
    "optax": PLAIN | JAX | {"optim", "numpy"},  # Its own layer, as long as that loads no torch.
    "tools": PLAIN | TORCH | JAX | {"dwindle", "kernels", "optim", "numpy"},
    "study": PLAIN | TORCH | {"dwindle", "optim", "torch_compat", "numpy"},
    "torch_compat": TORCH,
    "cli": PLAIN | TORCH | {"dwindle", "optim", "tools", "study"},
    "__init__": PLAIN | {"optim", "optax", "tools"},
    "__main__": {"cli"},
}


def imports(path):
    """The parts and frameworks that a file imports anywhere, functions included."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            for alias in node.names:
                top, part, *_ = [*filter(None, [*getattr(node, "module", "").split("."), *alias.name.split(".")]), ""]
                if top == "dwindle":
                    yield part if part in ALLOWED else top
                elif top in FRAMEWORKS:
                    yield top


def test_each_part_imports_only_the_layers_below():
    wrong = {}
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert part in ALLOWED, f"give {part} its place in ALLOWED"
        if above := set(imports(path)) - ALLOWED[part] - {part}:
            wrong[str(path.relative_to(PACKAGE))] = above
    assert not wrong


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import dwindle; dir(dwindle)", FRAMEWORKS),
        (
            "import dwindle; dwindle.restarts(10)(35); dwindle.convert(0.1, source='torch', target='paper', lr=1)",
            FRAMEWORKS,
        ),
        (f"from dwindle import cli, {', '.join(sorted(PLAIN))}", FRAMEWORKS),
        ("from dwindle import AdamW, RMSprop, SGDW", JAX | COMPILERS),
        ("import dwindle; dwindle.optax.adamw(1e-3, decay=0.01)", TORCH | COMPILERS),
        (
            "import dwindle, torch; p = torch.ones(1, requires_grad=True); o = dwindle.AdamW([p]); p.sum().backward(); "
            "o.step(); o.zero_grad(); o.step_in_backward(p.sum()); o.load_state_dict(o.state_dict())",
            {"torch._dynamo"},
        ),
    ],
    ids=["the package", "schedules and convert", "the plain layer and the command", "optimizers", "optax", "training"],
)
def test_no_framework_loads_before_it_is_needed(code, absent):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()
    assert "dwindle" in loaded
    assert not absent & set(loaded)


def test_every_public_name_exists_and_no_other():
    assert all(callable(getattr(dwindle, name)) for name in dwindle.__all__)
    assert set(dwindle.__all__) <= set(dir(dwindle))
    assert not hasattr(dwindle, "Adamw")
