"""The manual's examples run, its links lead somewhere, and its reference is the docstrings'."""

import re
import sys
import types
from pathlib import Path

import pytest

from scripts import make_reference
from tests.support import data_path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.M | re.S)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks run in order, in one namespace and an empty folder."""
    pytest.importorskip("transformers")
    if "tiktoken:" in "".join(BLOCK.findall(page.read_text("utf-8"))):
        data_path("tiktoken")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    module, text = types.ModuleType("example"), page.read_text("utf-8")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for block in BLOCK.finditer(text):
        # Leading line ends make a traceback point at the page's own lines.
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(code, page, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_reference_is_up_to_date():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.page(), "run `make reference`"
