"""Queries, aligning, cutting and memory on the English corpus, beside `tokenizers` 0.23."""

from functools import cache, partial

import numpy as np
import pytest
import tokenizers

from benchmarks.peers import MAIN_TOKENIZERS, engine_columns, read_columns
from tests.support import corpus, engine, needs_old_engine, reference, tokenizer_file
from tokmap.batch.token_columns import NAMES

pytestmark = needs_old_engine
QUERIES = 500_000


@cache
def encoded():
    texts = corpus("en")
    return reference("bert").encode_batch(texts), engine("bert").encode_batch(texts)


@pytest.mark.parametrize(
    ("query", "counts"),
    [
        ("char_to_token", "chars"),
        ("char_to_word", "chars"),
        ("token_to_word", "tokens"),
        ("token_to_chars", "tokens"),
        ("word_to_tokens", "words"),
        ("word_to_chars", "words"),
        ("span_to_tokens", "chars"),
    ],
)
def test_query(race, query, counts):
    batch, encodings = encoded()
    sizes = {
        "chars": np.array(list(map(len, batch.texts))),
        "tokens": batch.lengths,
        "words": np.diff(batch.row_word_offsets),
    }[counts]
    rng = np.random.default_rng(0)
    rows = rng.choice(np.flatnonzero(sizes), QUERIES)
    items = rng.integers(sizes[rows])
    asked = list(zip([encodings[row] for row in rows], items.tolist(), strict=True))
    if query == "span_to_tokens":
        items = np.stack([items // 2, items + 1], axis=1)

        def loop():
            return [(each.char_to_token(i // 2), each.char_to_token(i)) for each, i in asked]
    else:
        method = getattr(tokenizers.Encoding, query)

        def loop():
            return [method(each, item) for each, item in asked]

    ours = partial(getattr(batch, query), rows, items)
    ours()
    race(ours, {"loop over Encoding": loop}, target=10 if query == "char_to_token" else None)


@pytest.mark.parametrize("name", MAIN_TOKENIZERS)
def test_align(race, name):
    texts, tokenizer = corpus("en"), reference(name)
    ids = [encoding.ids.tolist() for encoding in tokenizer.encode_batch(texts)]
    race(
        lambda: read_columns(tokenizer.align(ids, texts)),
        {"0.23 with columns": partial(engine_columns, engine(name), texts)},
        target=30,
        rounds=3,
    )


@pytest.mark.parametrize("operation", ["windows", "pad"])
def test_instead_of_encoding_again(race, operation):
    """Their side only encodes; ours also reads every span and word of the result."""
    theirs = tokenizers.Tokenizer.from_file(tokenizer_file("bert"))
    theirs.enable_truncation(128, stride=32 * (operation == "windows"))
    batch = encoded()[0]
    if operation == "pad":
        theirs.enable_padding()
        batch = batch.truncate(128)
    read_columns(batch)
    race(
        lambda: read_columns(batch.pad() if operation == "pad" else batch.windows(128, 32)),
        {"0.23 encoding again": partial(theirs.encode_batch, batch.texts)},
        rounds=2,
    )


def test_memory_per_token(benchmark, record, traced):
    texts, tokenizer = corpus("en"), reference("bert")
    word_columns = ("word_spans", "word_is_cut", "word_token_offsets", "word_tokens")
    row_columns = ("row_offsets", "row_word_offsets", "lengths", "source_rows")

    def read_everything():
        batch = tokenizer.encode_batch(texts)
        for name in (*NAMES, *word_columns, *row_columns):
            getattr(batch, name)
        return batch

    batch = benchmark.pedantic(read_everything, rounds=1)
    held = traced(read_everything)[0] - sum(len(text.encode()) for text in texts)
    record(
        bytes_per_token=held / len(batch.ids), by_nbytes=batch.nbytes / len(batch.ids), target=48
    )
