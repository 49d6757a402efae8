"""RWKV, tiktoken and decoding, each beside its peer."""

import numpy as np
import pytest

from tests.backends.engines import RWKV_FILE, id_rows, other_engine, tiktoken_encoding
from tests.support import corpus, data_path, engine, needs_old_engine, reference


@pytest.mark.parametrize("threads", ["one", "all"])
@pytest.mark.parametrize("language", ["en", "multi"])
def test_rwkv_ids(race, language, threads):
    module = pytest.importorskip("pyrwkv_tokenizer")
    peer = module.RWKVTokenizer(vocab_filepath=str(data_path(RWKV_FILE)))
    texts, tokenizer = corpus(language), other_engine("rwkv")
    n_threads = 1 if threads == "one" else None

    def peer_ids():
        return list(map(peer.encode, texts)) if n_threads else peer.encode_batch(texts)

    assert id_rows(tokenizer.encode_batch(texts)) == peer_ids()
    race(
        lambda: tokenizer.encode_batch(texts, n_threads=n_threads).ids,
        {"pyrwkv-tokenizer": peer_ids},
        target=2,
    )


@pytest.mark.parametrize("language", ["en", "multi"])
@pytest.mark.parametrize("name", ["cl100k_base", "o200k_base"])
def test_tiktoken_spans_and_words(race, name, language):
    texts, tokenizer, own = corpus(language), other_engine(name), tiktoken_encoding(name)

    def ours(n_threads=None):
        batch = tokenizer.encode_batch(texts, n_threads=n_threads)
        return batch.char_spans, batch.word_ids

    race(
        ours,
        {"tiktoken": lambda: [own.decode_with_offsets(own.encode(text)) for text in texts]},
        beside={"tokmap on one thread": lambda: ours(1)},
        target=2.5,
        rounds=3,
    )


@needs_old_engine
@pytest.mark.parametrize("form", ["lists", "matrix"])
@pytest.mark.parametrize("name", ["gpt2", "bert", "phi3"])
def test_decode_batch(race, name, form):
    tokenizer, own = reference(name), engine(name)
    batch = tokenizer.encode_batch(corpus("en"))
    ids = lists = id_rows(batch)
    if form == "matrix":
        ids = batch.ids[: len(batch.ids) // 128 * 128].astype(np.int64).reshape(-1, 128)
        lists = ids.tolist()
    assert tokenizer.decode_batch(ids) == own.decode_batch(lists, skip_special_tokens=False)
    race(
        lambda: tokenizer.decode_batch(ids),
        {"tokenizers": lambda: own.decode_batch(lists, skip_special_tokens=False)},
        target=None if name == "phi3" else 5,
    )
