"""Every notebook runs, on a small slice, and prints what it is about."""

import os
import re
from pathlib import Path

import pytest

from tests.support import data_path

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("transformers")

ROOT = Path(__file__).parents[1]
# Each notebook's slice, and a pattern that it must print.
RUNS = {
    "1-word-attention": (2, r"special tokens take [345]\d%"),
    "2-what-does-bert-look-at": (40, r"det +\d+ +8-11 +to the parent"),
    "3-garden-paths": (2, r"\nran +\d\.\d+ +\d\.\d+"),
    "4-long-context-answers": (1, r"lens\? 'Augustin Fresnel', characters"),
    "5-chat-attention": (10, r"system +user +assistant +user +\[rest\](?s:.*)\nBiscuit +0\."),
    "6-words-over-a-book": (4, r"label +layer +head +count +mean +variance\n +\S+ +\d"),
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path, monkeypatch):
    limit, expected = RUNS[path.stem]
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "clear the outputs"
    monkeypatch.setenv("TOKMAP_NOTEBOOK_LIMIT", str(limit))
    monkeypatch.setenv("TOKMAP_NOTEBOOK_TREEBANK", str(data_path("treebank/en_ewt-ud-test.conllu")))
    monkeypatch.setenv("TOKMAP_NOTEBOOK_BOOK", str(data_path("text/en/sherlock-holmes.txt")))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    print(printed)
    assert re.search(expected, printed)
