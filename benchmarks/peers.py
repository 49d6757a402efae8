"""What users of `tokenizers` do to get the same arrays."""

from itertools import chain

import numpy as np

MAIN_TOKENIZERS = ["bert", "gpt2", "xlmr"]


def engine_ids(engine, texts):
    return np.fromiter(
        chain.from_iterable(each.ids for each in engine.encode_batch(texts)), np.int32
    )


def engine_columns(engine, texts):
    encodings = engine.encode_batch(texts)
    ids = np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int32)
    spans = chain.from_iterable(chain.from_iterable(each.offsets for each in encodings))
    words = [-1 if word is None else word for each in encodings for word in each.word_ids]
    return ids, np.fromiter(spans, np.int32).reshape(-1, 2), np.array(words, np.int32)


def read_columns(batch):
    return batch.ids, batch.char_spans, batch.word_ids, batch.word_token_offsets
