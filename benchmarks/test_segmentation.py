"""Word spans of whole corpora on one thread, beside regular expressions that find them."""

import re

import pytest
import regex

from tests.support import corpus
from tokmap.text.ragged import no_spans
from tokmap.text.segmentation import unicode_words, whitespace_words
from tokmap.text.texts import pack_texts


@pytest.mark.parametrize("language", ["en", "multi"])
@pytest.mark.parametrize(
    ("find", "pattern"),
    [(unicode_words, regex.compile(r"(?sw)\S.*?\b")), (whitespace_words, re.compile(r"\S+"))],
    ids=["unicode", "whitespace"],
)
def test_words(race, record, language, find, pattern):
    texts = corpus(language)
    packed, holes = pack_texts(texts), no_spans(len(texts))
    seconds = race(
        lambda: find(packed, holes, 1),
        {"finditer": lambda: [[match.span() for match in pattern.finditer(t)] for t in texts]},
        rounds=3,
    )
    record(megabytes_per_second=packed.utf8.values.nbytes / seconds["tokmap"] / 1e6)
