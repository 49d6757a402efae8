"""A batch for ids that came from elsewhere."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tokmap._errors import AlignmentError, InputError
from tokmap._kernels.align.token_walk import ALIGNED
from tokmap._kernels.common.flags import SPECIAL
from tokmap._kernels.text.char_spans import trim_spans
from tokmap.align.alignment import align_own_ids
from tokmap.align.stretches import Unalignable
from tokmap.align.walking import (
    Placed,
    Walked,
    describe_misfit,
    must_trace,
    to_char_spans,
    walk_texts,
)
from tokmap.backends.protocol import Backend, UnencodableText
from tokmap.batch.column_sets import check_size, uncut_edges
from tokmap.batch.columns import Columns
from tokmap.batch.selection import PADDING, copy_runs
from tokmap.text.ragged import Array, Ragged, gather_runs, offsets_of, rows_of
from tokmap.text.texts import Texts, pack_texts
from tokmap.tokenizer.assembly import rows_with_spans
from tokmap.tokenizer.ids import checked_ids, checked_mask

# A row's byte spans, its special mask, and the byte at which it stops early or -1.
RowSpans = tuple[Array, Array, int]


def align_ids(backend: Backend, ids: Any, texts: Any, attention_mask: Any, trim: bool) -> Columns:
    given = checked_ids(ids, backend.vocabulary)
    check_size(len(given.values))
    is_real = None if attention_mask is None else checked_mask(attention_mask, given)
    if is_real is None or is_real.all():
        return _align_unpadded(backend, given, texts, trim, lambda row, token: token)

    def position_of(row: int, token: int) -> int:
        return int(np.flatnonzero(Ragged(given.offsets, is_real)[row])[token])

    real = Ragged(offsets_of(is_real)[given.offsets], given.values[is_real])
    columns = _align_unpadded(backend, real, texts, trim, position_of)
    runs = np.flatnonzero(np.diff(is_real, prepend=~is_real[0], append=~is_real[-1]))
    is_real_run = is_real[runs[:-1]]
    starts = np.where(is_real_run, offsets_of(np.diff(runs) * is_real_run)[:-1], PADDING)
    columns = copy_runs(columns, given.offsets, starts, runs, columns.origins)
    # The padding keeps the ids that it came with.
    columns.tokens.ids[:] = given.values
    return columns


def _align_unpadded(
    backend: Backend, ids: Ragged, texts: Any, trim: bool, position_of: Callable[[int, int], int]
) -> Columns:
    edges = uncut_edges(len(ids), 1)
    if texts is None:
        packed, byte_spans = _decode(backend, ids, skip_special_tokens=False, trim=trim)
        placed = Placed(packed, ids.values, ids.offsets[:-1], ids.lengths)
        special = backend.vocabulary.flags[ids.values] & SPECIAL != 0
    else:
        placed = Placed(pack_texts(texts), ids.values, ids.offsets[:-1], ids.lengths)
        if len(placed.texts) != len(ids):
            raise InputError(f"ids has {len(ids)} rows, but there are {len(placed.texts)} texts")
        byte_spans, special, _, stops = _align_strictly(backend, placed, trim, position_of)
        early = np.flatnonzero(stops >= 0)
        edges[early, 0, 2] = _characters_at(placed.texts.take(early), stops[early])

    return rows_with_spans(backend, placed, ids.offsets, (byte_spans, special, edges), trim)


def _decode(
    backend: Backend, ids: Ragged, skip_special_tokens: bool, trim: bool
) -> tuple[Texts, Array]:
    texts, spans = backend.decode_table.decode_with_spans(ids, skip_special_tokens, None)
    if trim:
        trim_spans(texts.utf8.offsets, texts.utf8.values, ids.offsets, spans)
    return texts, spans


def _characters_at(texts: Texts, places: Array) -> Array:
    spans, each = np.stack([places, places + 1], axis=1), np.arange(len(texts), dtype=np.int64)
    return to_char_spans(Placed(texts, places, each, np.ones_like(each)), spans)[:, 0]


def _align_strictly(
    backend: Backend, placed: Placed, trim: bool, position_of: Callable[[int, int], int]
) -> Walked:
    rules, slots = backend.match_rules, backend.template(False, True).slots
    found = walk_texts(rules, placed, trim=trim, is_given=True, opening_id=slots[0], n_threads=None)
    if rules.whole_word_unknown:
        _check_unknown_words(backend, placed, found)
    # Where the kernel's rules may mislead, the engine's own ids get the spans that encoding gives.
    is_unsure = must_trace(rules, placed) | _may_have_missed_typed(backend, placed, found, slots)
    for row in np.flatnonzero((found.outcomes != ALIGNED) | is_unsure).tolist():
        kept = placed.tokens_of(row)
        ids, text = placed.ids[kept], placed.texts.slice(row, row + 1)
        try:
            found_row = _as_encoded(backend, ids, text, trim)
        except Unalignable as refusal:
            if (found_row := _as_decoded(backend, ids, text, trim)) is None:
                raise refusal.error(f"row {row}", text[0]) from None
        if found_row is None and found.outcomes[row] == ALIGNED:
            continue
        if (found_row := found_row or _as_decoded(backend, ids, text, trim)) is None:
            position = position_of(row, int(found.outcomes[row]))
            misfit = describe_misfit(rules, placed, found, row)
            raise AlignmentError(f"token {position} of row {row}{misfit}")
        found.byte_spans[kept], found.special[kept], found.stops[row] = found_row
    return found


def _may_have_missed_typed(backend: Backend, placed: Placed, found: Walked, slots: Array) -> Array:
    """Rows that leave text out, where a token that counted as inserted may stand later in it."""
    is_unsure = np.zeros(len(placed.texts), bool)
    skips = (found.outcomes == ALIGNED) & ((found.stops >= 0) | backend.match_rules.drops_text)
    if skips.any():
        inserted = placed.ids[(found.byte_spans[:, 0] < 0) & np.repeat(skips, placed.counts)]
        ids = np.setdiff1d(inserted, slots).tolist()
        # Unigram fuses a run of its unknown piece into one token, even where that is typed.
        if (unknown := backend.vocabulary.roles.unk) is not None:
            ids.append(unknown)
        for id_ in ids:
            if placed.texts.contains(backend.vocabulary.tokens[id_]):
                is_unsure |= skips & placed.holds(id_)
    return is_unsure


def _check_unknown_words(backend: Backend, placed: Placed, found: Walked) -> None:
    """The aligner lets an unknown token take any word. Only the engine knows which it can spell."""
    unknown, utf8 = backend.match_rules.unknown_id, placed.texts.utf8
    tokens = np.flatnonzero(placed.ids == unknown)
    rows = rows_of(placed.starts, tokens)
    is_produced = (found.outcomes[rows] == ALIGNED) & ~found.special[tokens]
    tokens, rows = tokens[is_produced], rows[is_produced]
    if not len(tokens):
        return
    starts, ends = found.byte_spans[tokens].T
    offsets = offsets_of(ends - starts)
    words = Ragged(offsets, gather_runs(utf8.values, utf8.offsets[rows] + starts, offsets))
    again = backend.encode(Texts(words), False, None)
    is_spelled = np.diff(offsets_of(again.values == unknown)[again.offsets]) == 0
    # Backwards, so that each row is left with its first.
    found.outcomes[rows[is_spelled][::-1]] = (tokens - placed.starts[rows])[is_spelled][::-1]


def _as_decoded(backend: Backend, ids: Array, text: Texts, trim: bool) -> RowSpans | None:
    """Generated ids may spell what no encoder would: half a character, or unnormalized text."""
    for skip_special_tokens in (False, True):
        decoded, spans = _decode(
            backend, Ragged(offsets_of([len(ids)]), ids), skip_special_tokens, trim
        )
        if decoded[0] == text[0]:
            return spans, backend.vocabulary.flags[ids] & SPECIAL != 0, -1
    return None


def _as_encoded(backend: Backend, ids: Array, text: Texts, trim: bool) -> RowSpans | None:
    """The engine's own ids can be traced, where its pipeline does more than clusters show."""
    try:
        own = backend.encode(text, False, None).values
    except UnencodableText:
        return None
    slots = backend.template(False, True).slots
    before, after = slots[: slots.argmin()], slots[slots.argmin() + 1 :]
    start = len(before) * np.array_equal(ids[: len(before)], before)
    stop = len(ids) - len(after) * np.array_equal(
        ids[start:][len(ids) - start - len(after) :], after
    )
    count = stop - start
    if not np.array_equal(ids[start:stop], own[:count]):
        return None
    placed = Placed(text, own, np.zeros(1, np.int64), np.array([len(own)], np.int64))
    _, own_spans, own_special = align_own_ids(backend.match_rules, placed, trim, False, None)
    spans, special = np.full((len(ids), 2), -1, np.int32), np.ones(len(ids), bool)
    spans[start:stop], special[start:stop] = own_spans[:count], own_special[:count]
    return spans, special, own_spans[count, 0] if count < len(own) else -1
