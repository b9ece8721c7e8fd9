"""The docs' examples run as written, and every public name is in the reference with an example."""

import doctest
import logging
import re
from importlib import import_module
from pathlib import Path

import griffe
import pytest

import dwindle
from dwindle.optim.options import OURS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs" / "reference.md"
ENTRIES = re.findall(r"^::: dwindle\.(\S+)", REFERENCE.read_text("utf-8"), re.MULTILINE)
# Read from the source, as for the site: Python drops the docstrings of the keywords.
PACKAGE = griffe.load("dwindle", search_paths=[ROOT / "src"], allow_inspection=False)
MEMBERS = [
    f"{owner}.{name}"
    for owner in ("optim.options.CommonOptions", "optim.options.Options", "optim.optimizer.Optimizer")
    for name, member in PACKAGE[owner].members.items()
    if name in OURS or (not name.startswith("_") and (member.is_function or "property" in member.labels))
]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page):
    scope = {"__name__": __name__}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), scope)


@pytest.mark.parametrize("name", ENTRIES + MEMBERS)
def test_docstring_has_an_example_that_holds(name, monkeypatch):
    monkeypatch.setattr(logging.getLogger("DeepSpeed"), "disabled", True)  # It logs to stdout.
    scope = {}
    exec(blocks(REFERENCE)[0], scope)
    example = doctest.DocTestParser().get_doctest(PACKAGE[name].docstring.value, scope, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted
    assert not failed


def test_every_public_name_and_keyword_is_in_the_reference():
    names = [*dwindle.__all__, *(f"optax.{name}" for name in import_module("dwindle.optax").__all__)]
    assert set(names) <= set(ENTRIES)
    assert set(OURS) <= {member.rpartition(".")[2] for member in MEMBERS}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
