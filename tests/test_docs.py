"""The docs' examples run as written, and every public name is in the docs."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import pytest

import dwindle

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": __name__}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), scope)


@pytest.mark.parametrize(
    "module",
    [
        "schedules",
        "optim.adam",
        "optim.averaging",
        "optim.sgd",
        "optim.muon",
        "tools.muon_groups",
        "embedding.layers",
        "optax",
    ],
)
def test_docstrings_hold(module):
    failed, attempted = doctest.testmod(import_module(f"dwindle.{module}"))
    assert attempted
    assert not failed


def test_every_public_name_and_keyword_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    names = [*dwindle.__all__, *import_module("dwindle.optim.options").OURS]
    assert [name for name in names if not re.search(rf"`[^`\n]*\b{name}\b[^`\n]*`", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
