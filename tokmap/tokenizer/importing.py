"""Hugging Face's own encodings as a batch."""

from typing import Any

import numpy as np

from tokmap._errors import AlignmentError, InputError, InputTypeError
from tokmap._kernels.char_spans import chars_to_bytes
from tokmap.batch.batch import Batch
from tokmap.batch.columns import Columns
from tokmap.batch.lazy import Lazy
from tokmap.batch.parts import Origins, Spans, Tokens, uncut_edges
from tokmap.batch.sources import Sources
from tokmap.text.ragged import Array, Ragged, no_spans, offsets_of
from tokmap.text.texts import Texts, list_rows, pack_texts
from tokmap.text.vocabulary import Roles, partial_vocabulary
from tokmap.text.words import TextWords

# An encoding is read into one table, a token a line, with these columns.
ID, TYPE, MASK, SEQUENCE, WORD, START, END = range(7)


def from_hf(encoded: Any, texts: Any = None) -> Batch:
    """Import encodings with Hugging Face's own spans and word ids, and -1 on inserted tokens.

    Args:
        encoded: A `BatchEncoding` from a fast tokenizer, or a list of `tokenizers` 0.2x encodings.
        texts: What was encoded: per row, or per sample where rows overflowed, a string or a
            `(text, pair)` tuple. Words as strings and byte spans need them.
    """
    encodings, samples = _list_encodings(encoded)
    tables = [_read(encoding) for encoding in encodings]
    table = np.concatenate([np.empty((0, 7), np.int32), *tables])
    sequences = max((encoding.n_sequences for encoding in encodings), default=1)
    tokens = Tokens(
        offsets_of(list(map(len, tables))),
        table[:, ID].copy(),
        table[:, TYPE].astype(np.int8),
        table[:, MASK].astype(np.int8),
        table[:, SEQUENCE].astype(np.int8),
        sequences,
    )
    origins = Origins.fresh(len(tables), sequences)
    origins.source_rows[:] = samples
    edges = uncut_edges(len(tables), sequences)
    words = _import_words(encodings, tables, origins, edges)

    chars = table[:, START:].copy()
    packed = _pack(texts, samples, sequences)
    in_bytes = chars if texts is None else _byte_spans(packed, tokens, chars)
    typed = Lazy.of(no_spans(len(packed)))
    sources = Sources(packed, typed, Lazy.of(words), has_texts=texts is not None)

    seen: dict[int, str] = {}
    for encoding in encodings:
        seen.update(zip(encoding.ids, encoding.tokens, strict=True))
    pad_ids = table[table[:, MASK] == 0, ID]
    roles = Roles(pad=int(pad_ids[0]) if len(pad_ids) else None)
    lists_type_ids = hasattr(encoded, "keys") and "token_type_ids" in encoded
    rule = "always" if lists_type_ids else "never" if hasattr(encoded, "keys") else "if_nonzero"
    vocabulary = partial_vocabulary(seen, roles, rule)
    special, spans = Lazy.of(tokens.sequence_ids < 0), Lazy.of(Spans(chars, in_bytes, edges))
    return Batch(Columns.linked(vocabulary, sources, origins, tokens, special, spans, None))


def _list_encodings(encoded: Any) -> tuple[list[Any], Array]:
    mapping = None
    if hasattr(encoded, "encodings"):
        if encoded.encodings is None:
            raise InputError(
                "this BatchEncoding has no offsets or word ids, as after pad() or from a slow "
                "tokenizer: use Tokenizer.align on its input_ids"
            )
        encodings, mapping = encoded.encodings, encoded.get("overflow_to_sample_mapping")
    else:
        encodings = [encoded] if hasattr(encoded, "ids") else list_rows(encoded, "encoded")
    for row, encoding in enumerate(encodings):
        if not hasattr(encoding, "offsets"):
            raise InputTypeError(
                f"row {row} is of type {type(encoding).__name__} and has no offsets. Only "
                "tokenizers 0.2x gives them; for ids from elsewhere, use Tokenizer.align"
            )
    samples = range(len(encodings)) if mapping is None else map(int, mapping)
    return encodings, np.fromiter(samples, np.int32, len(encodings))


def _read(encoding: Any) -> Array:
    names = ("ids", "type_ids", "attention_mask", "sequence_ids", "word_ids")
    # None becomes NaN.
    lines = np.array([getattr(encoding, name) for name in names], float).T
    lines = np.hstack([np.nan_to_num(lines, nan=-1), np.reshape(encoding.offsets, (-1, 2))])
    table = lines.astype(np.int32)
    table[np.array(encoding.special_tokens_mask, bool) | (table[:, MASK] == 0), SEQUENCE:] = -1
    return table


def _import_words(
    encodings: list[Any], tables: list[Array], origins: Origins, edges: Array
) -> TextWords:
    """Each sequence's words, with what is known of its cuts written to `origins` and `edges`."""
    spans, ranks, samples = [], [], origins.source_rows
    for row, sequence in np.ndindex(origins.skipped.shape):
        near = [each for each in (row - 1, row + 1) if 0 <= each < len(tables)]
        windows = {each: tables[each] for each in near if samples[each] == samples[row]}
        windows.update((-1, _read(each)) for each in encodings[row].overflowing[:1])
        own = tables[row][tables[row][:, SEQUENCE] == sequence]
        skipped, before, after = 0, None, None
        for other_row, window in windows.items():
            other = window[window[:, SEQUENCE] == sequence]
            if ahead := _tokens_ahead(other, own):
                before = other[ahead - 1]
                skipped = ahead + (origins.skipped[other_row, sequence] if other_row >= 0 else 0)
            elif _tokens_ahead(own, other) and len(other) > _overlap(own, other):
                after = other[_overlap(own, other)]
        if before is not None or (len(own) and own[0, WORD] > 0):
            edges[row, sequence, 1] = own[0, START] if before is None else before[END]
        if after is not None:
            edges[row, sequence, 2] = after[START]
        origins.skipped[row, sequence] = skipped

        numbers = np.maximum.accumulate(own[:, WORD])
        every = np.arange(numbers.max(initial=-1) + 1)
        found = np.stack([np.searchsorted(numbers, every + side) for side in (0, 1)], axis=1)
        ends = np.append(0, own[:, END])[found[:, 1]]
        starts = np.where(found[:, 0] < found[:, 1], own[found[:, 0], START], ends)
        spans.append(np.stack([starts, ends], axis=1))
        # A word that goes on in another window reaches one rank past the row.
        found += skipped
        if before is not None and before[WORD] == numbers[0] >= 0:
            found[numbers[0], 0] -= 1
            found[: numbers[0]] -= 1
        if after is not None and after[WORD] == numbers[-1] >= 0:
            found[-1, 1] += 1
        ranks.append(found)
    offsets = offsets_of(list(map(len, spans)))
    spans_of, ranks_of = (
        Ragged(offsets, np.concatenate([np.empty((0, 2), np.int32), *rows], dtype=np.int32))
        for rows in (spans, ranks)
    )
    return TextWords(spans_of, ranks_of, np.ones(len(spans), bool))


def _overlap(first: Array, second: Array) -> int:
    """How many tokens end one window and start the next."""
    for start in np.flatnonzero((first[:, WORD:] == second[0, WORD:]).all(axis=1)):
        if np.array_equal(first[start:, WORD:], second[: len(first) - start, WORD:]):
            return int(len(first) - start)
    return 0


def _tokens_ahead(first: Array, second: Array) -> int:
    """How many tokens of one window come before the other starts."""
    if not len(first) or not len(second) or first[0, WORD:].tolist() > second[0, WORD:].tolist():
        return 0
    return len(first) - _overlap(first, second)


def _pack(texts: Any, samples: Array, sequences: int) -> Texts:
    if texts is None:
        return pack_texts([""] * (len(samples) * sequences))
    given = [texts] if isinstance(texts, str) else list_rows(texts, "texts")
    if len(given) != len(samples):
        if len(given) != samples.max(initial=-1) + 1:
            raise InputError(f"there are {len(samples)} encodings, but {len(given)} texts")
        given = [given[sample] for sample in samples]
    if sequences == 1:
        return pack_texts(given)
    for row, pair in enumerate(given):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputTypeError(f"these are pairs, so row {row} of texts must be (text, pair)")
    return pack_texts([text for pair in given for text in pair], "texts", "texts")


def _byte_spans(texts: Texts, tokens: Tokens, chars: Array) -> Array:
    starts, ends = (tokens.bounds + tokens.row_offsets[:-1, None, None]).reshape(-1, 2).T.copy()
    spans = np.full_like(chars, -1)
    failed = chars_to_bytes(
        texts.utf8.offsets, texts.utf8.values, starts, ends - starts, chars, spans
    )
    if failed >= 0:
        raise AlignmentError(
            f"the offsets of row {failed // tokens.sequences} run past the end of its text: "
            "these are not the texts that were encoded"
        )
    return spans
