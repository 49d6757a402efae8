"""The files in version_1/ are as release 0.1 wrote them. Never write them again."""

import pickle
import shutil
from pathlib import Path

import pytest

import tokmap

STORED = Path(__file__).with_name("version_1")


def check_windows(batch):
    assert batch.texts == ["The boat?"] * 2
    assert batch.pairs == ["Old café."] * 2
    assert batch.tokens(1) == ["[CLS]", "the", "boat", "[UNK]", "[SEP]", "##f", "##e", ".", "[SEP]"]
    assert batch.words(0) == ["The", "boat", "?", "Old", "café"]
    assert batch[1].char_spans[5:8].tolist() == [[6, 7], [7, 8], [8, 9]]
    assert batch[1].byte_spans[5:8].tolist() == [[6, 7], [7, 9], [9, 10]]
    assert batch[1].word_ids.tolist() == [-1, 0, 1, 2, -1, 1, 1, 2, -1]
    assert batch.truncate(8)[1].word_is_cut.tolist() == [False, False, True, False]
    assert batch.pad(10).model_inputs()["token_type_ids"][0].tolist() == [0] * 5 + [1] * 4 + [0]


def test_the_arrow_file():
    pytest.importorskip("pyarrow")
    check_windows(tokmap.Batch.load(STORED / "batch.arrow"))


def test_the_pickled_batch_and_tokenizer():
    batch, tokenizer = pickle.loads((STORED / "batch_and_tokenizer.pickle").read_bytes())
    check_windows(batch)
    check_windows(tokenizer.encode_batch(["The boat?"], ["Old café."]).windows(9))


def test_the_corpus(tmp_path):
    pytest.importorskip("pyarrow")
    corpus = tokmap.open_corpus(shutil.copytree(STORED / "corpus", tmp_path / "moved"))
    assert [row.words for row in corpus] == [["The", "boat", "?"], ["Old", "café", "."]]
    assert corpus.locate(1) == (Path("/tmp/book.txt"), 3)
