"""Hugging Face's own encodings as a batch."""

from itertools import pairwise
from typing import Any

import numpy as np

from tokmap._errors import AlignmentError, InputError, InputTypeError
from tokmap._kernels.text.char_spans import chars_to_bytes
from tokmap.batch.batch import Batch
from tokmap.batch.column_sets import UNCUT, Origins, Spans, Tokens, uncut_edges
from tokmap.batch.columns import Columns
from tokmap.batch.lazy import Lazy
from tokmap.batch.sources import Sources
from tokmap.text.ragged import Array, Ragged, no_spans, offsets_of, rows_of
from tokmap.text.texts import Texts, list_rows, pack_texts
from tokmap.text.vocabulary import Roles, Vocabulary, partial_vocabulary
from tokmap.text.words import TextWords, pack_spans

# An encoding is read into one table, a token a line, with these columns.
ID, TYPE, MASK, SEQUENCE, WORD, START, END = range(7)


def from_hf(encoded: Any, texts: Any = None) -> Batch:
    """Import encodings with Hugging Face's own spans and word ids, and -1 on inserted tokens.

    Args:
        encoded: A `BatchEncoding` from a fast tokenizer, or a list of `tokenizers` 0.2x encodings.
        texts: What was encoded, one item per sample: a string or, for pairs, two. Words as strings
            and byte spans need them. After `is_split_into_words=True` give the lists of words:
            spans then count in those words joined by spaces.

    Notes:
        The batch knows only the tokens that it holds. A special token typed in the text is an
        ordinary one, and a word is known to be cut only from overflowing windows. Unless the rows
        came padded, `pad()` uses the id 0. RoBERTa's kind finds positions by the pad id, so padding
        its rows on the left is an error: pad before importing.

    Example:
        >>> hf = transformers.AutoTokenizer.from_pretrained("distilbert/distilbert-base-uncased")
        >>> texts = ["Don't sail"]
        >>> tokmap.from_hf(hf(texts), texts).words(0)
        ['Don', "'", 't', 'sail']
    """
    encodings, samples = _list_encodings(encoded)
    tables = [_read(encoding) for encoding in encodings]
    _check_unedited(encoded, tables)
    sequences = max((encoding.n_sequences for encoding in encodings), default=1)
    _, first_rows, owners = np.unique(samples, return_index=True, return_inverse=True)
    packed, word_starts = _pack(texts, samples, first_rows, sequences)
    text_ids = owners[:, None].astype(np.int64) * sequences + np.arange(sequences)
    origins = Origins.of(samples, text_ids)
    edges, found = uncut_edges(len(tables), sequences), []

    members = Ragged(offsets_of(np.bincount(owners)), np.argsort(owners, kind="stable"))
    for text_id in range(len(packed)):
        sample, sequence = divmod(text_id, sequences)
        rows = members[sample].tolist()
        related = [tables[row] for row in rows]
        if len(rows) == 1:
            related += map(_read, encodings[rows[0]].overflowing[:1])
        if text_id in word_starts:
            for table in related:
                _shift(table, sequence, word_starts[text_id], rows[0])
        windows = [table[table[:, SEQUENCE] == sequence] for table in related]
        whole, starts = _join_windows(windows)
        if _offsets_restart_in_words(whole, packed[text_id]):
            raise InputError(
                f"the offsets of row {rows[0]} start again in each word, as after "
                "is_split_into_words=True: give each text as its list of words"
            )
        for row, start, window in zip(rows, starts, windows, strict=False):
            origins.skipped[row, sequence] = start
            edges[row, sequence] = _edges_of(whole, start, start + len(window))
        found.append(_words_of(whole))

    table = np.concatenate([np.empty((0, END + 1), np.int32), *tables])
    types, mask, sequence_ids = (
        table[:, column].astype(np.int8) for column in (TYPE, MASK, SEQUENCE)
    )
    row_offsets, chars = offsets_of(list(map(len, tables))), table[:, START:].copy()
    tokens = Tokens(row_offsets, table[:, ID].copy(), types, mask, sequence_ids, sequences)
    in_bytes = chars if texts is None else _byte_spans(packed, tokens, text_ids, chars)
    words = TextWords(
        pack_spans([spans for spans, _ in found]),
        pack_spans([ranks for _, ranks in found]),
        np.ones(len(found), bool),
    )
    sources = Sources(
        packed, Lazy.of(no_spans(len(packed))), Lazy.of(words), has_texts=texts is not None
    )
    vocabulary = _vocabulary(encoded, encodings, tokens)
    special, spans = Lazy.of(sequence_ids < 0), Lazy.of(Spans(chars, in_bytes, edges))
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


def _check_unedited(encoded: Any, tables: list[Array]) -> None:
    given = encoded.get("input_ids") if hasattr(encoded, "encodings") else None
    if given is None or not tables:
        return
    given = given.tolist() if hasattr(given, "tolist") else given
    rows = given if len(given) and np.ndim(given[0]) else [given]
    for row, (ids, table) in enumerate(zip(rows, tables, strict=False)):
        if not np.array_equal(ids, table[:, ID]):
            raise InputError(
                f"row {row} of input_ids was changed after encoding, so its offsets no longer "
                "belong to it: import it first, or use Tokenizer.align"
            )


def _pack(
    texts: Any, samples: Array, first_rows: Array, sequences: int
) -> tuple[Texts, dict[int, Array]]:
    """Each sample's texts, and where the words start in those that were given as words."""
    if texts is None:
        return pack_texts([""] * (len(first_rows) * sequences)), {}
    given = [texts] if isinstance(texts, str) else list_rows(texts, "texts")
    if len(given) not in (len(samples), samples.max(initial=-1) + 1):
        raise InputError(f"there are {len(samples)} encodings, but {len(given)} texts")
    strings: list[Any] = []
    word_starts = {}
    for row in first_rows if len(given) == len(samples) else samples[first_rows]:
        sample = [given[row]] if sequences == 1 else given[row]
        if not isinstance(sample, tuple | list) or len(sample) != sequences:
            raise InputTypeError(f"these are pairs, so row {row} of texts must be (text, pair)")
        for text in sample:
            if isinstance(text, tuple | list) and all(map(str.__instancecheck__, text)):
                word_starts[len(strings)] = offsets_of([len(word) + 1 for word in text])[:-1]
                text = " ".join(text)
            strings.append(text)
    return pack_texts(strings, *["texts"] * sequences), word_starts


def _shift(table: Array, sequence: int, word_starts: Array, row: int) -> None:
    tokens = np.flatnonzero(table[:, SEQUENCE] == sequence)
    if table[tokens, WORD].max(initial=-1) >= len(word_starts):
        raise AlignmentError(f"row {row} has more words than the {len(word_starts)} given for it")
    table[tokens, START:] += word_starts[table[tokens, WORD], None]


def _byte_spans(texts: Texts, tokens: Tokens, text_ids: Array, chars: Array) -> Array:
    """Text by text, so that a long one is read once for all its windows."""
    in_text = np.flatnonzero(tokens.sequence_ids >= 0)
    owners = text_ids[rows_of(tokens.row_offsets, in_text), tokens.sequence_ids[in_text]]
    in_text, counts = (
        in_text[np.argsort(owners, kind="stable")],
        np.bincount(owners, minlength=len(texts)),
    )
    utf8, found = texts.utf8, np.empty((len(in_text), 2), np.int32)
    runs = offsets_of(counts)[:-1], counts.astype(np.int64)
    failed = chars_to_bytes(utf8.offsets, utf8.values, *runs, chars[in_text], found)
    if failed >= 0:
        raise AlignmentError(
            f"the offsets of row {np.argwhere(text_ids == failed)[0, 0]} run past the end of its "
            "text: these are not the texts that were encoded"
        )
    spans = np.full_like(chars, -1)
    spans[in_text] = found
    return spans


def _vocabulary(encoded: Any, encodings: list[Any], tokens: Tokens) -> Vocabulary:
    seen: dict[int, str] = {}
    for encoding in encodings:
        seen.update(zip(encoding.ids, encoding.tokens, strict=True))
    pad_ids = tokens.ids[tokens.attention_mask == 0]
    rule = "if_nonzero"
    if hasattr(encoded, "encodings"):
        rule = "always" if "token_type_ids" in encoded else "never"
    return partial_vocabulary(seen, Roles(pad=int(pad_ids[0]) if len(pad_ids) else None), rule)


def _join_windows(windows: list[Array]) -> tuple[Array, list[int]]:
    """One text's tokens from its windows, in any order, and where each window starts in them."""
    keys = [window[:1, WORD:].tolist() for window in windows]
    # Windows that start in one character tie. Cutting on the left lists them backwards.
    order = sorted(range(len(windows))[:: -1 if keys[0] > keys[-1] else 1], key=keys.__getitem__)
    starts = [0] * len(windows)
    for earlier, later in pairwise(order):
        starts[later] = starts[earlier] + _tokens_ahead(windows[earlier], windows[later])
    size = max(start + len(window) for start, window in zip(starts, windows, strict=True))
    whole = np.empty((size, END + 1), np.int32)
    for start, window in zip(starts, windows, strict=True):
        whole[start : start + len(window)] = window
    return whole, starts


def _tokens_ahead(first: Array, second: Array) -> int:
    first, second = (window[:, [ID, WORD, START, END]] for window in (first, second))
    for start in np.flatnonzero((first == second[:1]).all(axis=1)).tolist():
        shared = min(len(first) - start, len(second))
        if np.array_equal(first[start : start + shared], second[:shared]):
            return int(start)
    return len(first)


def _edges_of(whole: Array, start: int, stop: int) -> tuple[int, int, int]:
    """As in `Spans.edges`. A first word other than 0 shows a cut even with no window before."""
    space, before, after = UNCUT
    if start:
        before = whole[start - 1, END]
    elif len(whole) and whole[0, WORD] > 0:
        before = whole[0, START]
    return space, before, whole[stop, START] if stop < len(whole) else after


def _words_of(whole: Array) -> tuple[Array, Array]:
    """Each word's characters, and its range among the tokens."""
    numbers = np.maximum.accumulate(whole[:, WORD])
    every = np.arange(numbers.max(initial=-1) + 1)
    first, stop = np.searchsorted(numbers, every), np.searchsorted(numbers, every + 1)
    ends = np.append([0], whole[:, END])[stop]
    starts = np.where(first < stop, whole[first, START], ends)
    return np.stack([starts, ends], 1, dtype=np.int32), np.stack([first, stop], 1, dtype=np.int32)


def _offsets_restart_in_words(whole: Array, text: str) -> bool:
    """Whether offsets start again in each word, as with `is_split_into_words=True`."""
    firsts = np.flatnonzero(np.diff(whole[:, WORD])) + 1
    restarts = len(firsts) > 0 and (whole[firsts, START] < whole[firsts - 1, END]).all()
    return bool(restarts and len(text[whole[:, END].max() :].split()) > 0)
