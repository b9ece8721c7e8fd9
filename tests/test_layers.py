"""Each part of the package imports only the layers below it, and a framework loads only when it is needed."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import dwindle

PACKAGE = Path(dwindle.__file__).parent
TORCH, JAX, COMPILERS = {"torch"}, {"jax", "optax"}, {"numba", "llvmlite", "triton"}
FRAMEWORKS = TORCH | JAX | COMPILERS | {"numpy"}
PLAIN = {"checks", "formats", "ops", "rules", "schedules", "text", "units"}
DOCUMENTED = ("_asdict", "_exit", "_fields", "_make", "_replace")

# For each part: the other parts and the frameworks that it may import. "dwindle" stands for the public names.
ALLOWED = dict.fromkeys(PLAIN, PLAIN) | {
    "torch_compat": TORCH,
    "kernels": PLAIN | TORCH | COMPILERS | {"torch_compat", "numpy"},
    "embedding": PLAIN | TORCH | {"kernels", "torch_compat", "numpy"},
    "optim": PLAIN | TORCH | {"embedding", "kernels", "torch_compat", "numpy"},
    "optax": PLAIN | JAX | {"numpy"},
    "tools": PLAIN | TORCH | JAX | {"optim", "torch_compat", "numpy"},
    "hosts": PLAIN | TORCH | {"optim", "tools"},
    "study": PLAIN | TORCH | {"dwindle", "optim", "torch_compat", "numpy"},
    "cli": PLAIN | TORCH | {"dwindle", "optim", "tools", "study"},
    "__init__": PLAIN | {"embedding", "hosts", "optim", "optax", "study", "tools"},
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


def modules():
    for path in PACKAGE.rglob("*.py"):
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        yield name, ast.parse(path.read_text("utf-8"))


def test_no_imports_form_a_circle():
    trees, graph = dict(modules()), {}
    for name, tree in trees.items():
        froms = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        found = {sub if (sub := f"{n.module}.{a.name}") in trees else n.module for n in froms for a in n.names}
        graph[name] = found & trees.keys() - {"dwindle"}  # The package loads its names when they are first used.
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(trees)


def test_only_torch_compat_reads_another_objects_private_names():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED

    wrong = set()
    for name, tree in modules():
        for node in ast.walk(tree) if name != "dwindle.torch_compat" else ():
            if isinstance(node, ast.Attribute) and is_private(node.attr):
                own = {n.name for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)}
                if getattr(node.value, "id", None) not in ("self", "cls") and node.attr not in own:
                    wrong.add((name, node.attr))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                parts = [*getattr(node, "module", "").split("."), *(p for a in node.names for p in a.name.split("."))]
                wrong |= {(name, part) for part in parts if is_private(part)}
    assert not wrong


WITHOUT_PRIVATE_NAMES = """
import torch, torch._dynamo
del torch._C._dynamo.eval_frame._FrameAction, torch._C._len_torch_dispatch_stack, torch._foreach_copy_
del torch._C._dispatch_keys
import dwindle
for kernel in "numba", "tensor":
    __import__("os").environ["DWINDLE_KERNEL"] = kernel
    p = torch.ones(3, requires_grad=True)
    optimizer = dwindle.AdamW([p], lr=0.125, decay=0.25)
    p.sum().backward()
    optimizer.step()
    assert (p - 0.625).abs().max() < 1e-6
"""


def test_a_step_finds_a_public_way_when_private_names_have_gone():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True)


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
    ],
    ids=["the package", "schedules and convert", "the plain layer and the command", "optimizers", "optax"],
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
