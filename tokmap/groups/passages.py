"""Groups by sentence, line and paragraph."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np

from tokmap.batch.sources import Sources
from tokmap.batch.word_rules import require_texts
from tokmap.groups.grouping import Grouping
from tokmap.groups.substrings import (
    SLOT,
    Cover,
    Substrings,
    held_parts,
    keys_of,
    link,
    sequence_count,
)
from tokmap.groups.within import Region, strings_at
from tokmap.text.passages import find_passages
from tokmap.text.ragged import Array, Ragged, offsets_of, owners
from tokmap.text.texts import numbered_spans, pack_texts

if TYPE_CHECKING:
    from tokmap.batch.batch import Batch

PASSAGES = "sentence", "line", "paragraph"
# These special tokens stand for a word, so they are part of their sentence. Others divide a text.
STANDS_FOR_A_WORD = re.compile("mask|unk|extra_id", re.IGNORECASE)


def by_passage(kind: str, batch: Batch, sequence: int | None, region: Region | None) -> Grouping:
    """The passages of the whole texts, of which a cut row has those that it has tokens of."""
    columns, sequences = batch._columns, sequence_count(batch)
    require_texts(columns, f"groups by {kind}")
    slots = np.arange(len(batch) * sequences)[sequence :: 1 if sequence is None else sequences]
    sources, text_ids = columns.sources, columns.origins.text_ids.ravel()
    held = held_parts(batch, columns.spans().chars, sources.texts.char_lengths[text_ids])[slots]
    used, text_ids = np.unique(text_ids[slots], return_inverse=True)

    def split() -> Ragged:
        own = sources.only(used, remember=False)
        return find_passages(own.texts, stretches_of(own), kind)

    # Slices of a long text's windows would each split the whole text again.
    passages = sources.remember((kind, used.tobytes()), split) if columns.is_excerpt else split()

    starts, stops = keys_of(passages).T
    first = np.searchsorted(stops, held[:, 0] + SLOT * text_ids)
    stop = np.searchsorted(starts, held[:, 1] + SLOT * text_ids, side="right")
    offsets = offsets_of(np.maximum(stop - first, 0))
    holders = owners(offsets)
    spans = passages.values.take(np.arange(len(holders)) + (first - offsets[:-1])[holders], axis=0)
    if region is not None:
        keys = cut_at_edges(kind, spans + SLOT * slots[holders, None], region)
        holders, spans = np.searchsorted(slots, keys[:, 0] // SLOT), keys % SLOT
        offsets = offsets_of(np.bincount(holders, minlength=len(slots)))
    numbers = np.arange(len(spans))
    substrings = Substrings(numbers, slots[holders], spans)
    grouping = Grouping(
        offsets[:: sequences if sequence is None else 1].copy(), substrings=substrings
    )

    # A passage that only touches the row's part is kept if it has a token, such as a lone space.
    is_kept = (spans[:, 1] > held[holders, 0]) & (spans[:, 0] < held[holders, 1])
    if is_kept.all():
        return grouping
    return grouping.only(is_kept | (link(batch, substrings, len(numbers), "split").lengths > 0))


def cut_at_edges(kind: str, passages: Array, region: Region) -> Array:
    """The parts of these passages that lie in the region, all as ranges of keys in order."""
    stretches = region.stretches()
    first = np.searchsorted(stretches[:, 1], passages[:, 0], side="right")
    offsets = offsets_of(np.searchsorted(stretches[:, 0], passages[:, 1]) - first)
    sources = owners(offsets)
    wholes, edges = (
        passages[sources],
        stretches[np.arange(len(sources)) + (first - offsets[:-1])[sources]],
    )
    parts = wholes.clip(edges[:, :1], edges[:, 1:])
    is_cut = (parts != wholes).any(axis=1)
    # A cut part is split again, since it may be a quoted document of several sentences.
    cut, texts = parts[is_cut], pack_texts(strings_at(region.batch, parts[is_cut]))
    found = find_passages(texts, Ragged(np.arange(len(cut) + 1), cut - cut[:, :1]), kind)
    keys = np.concatenate([parts[~is_cut], found.values + cut[owners(found.offsets), :1]])
    return keys[np.argsort(keys[:, 0], kind="stable")]


def stretches_of(sources: Sources) -> Ragged:
    """What no passage may cross the edge of: each message or plain text, cut at special tokens."""
    texts, typed, messages = sources.texts, sources.typed(), sources.messages
    bases = SLOT * np.arange(len(texts) + 1)
    contents = np.column_stack([bases[:-1], bases[:-1] + texts.char_lengths])
    if messages is not None:
        contents = np.concatenate([contents[messages.spans.lengths == 0], keys_of(messages.spans)])
    tokens, numbers = numbered_spans(texts, owners(typed.offsets), typed.values)
    divides = np.array([not STANDS_FOR_A_WORD.search(token) for token in tokens], bool)
    dividers = keys_of(typed)[divides[numbers]]

    contents = contents[contents[:, 0] < contents[:, 1]]
    edges = np.sort(np.append(contents, dividers), kind="stable")
    starts, stops = edges[:-1], edges[1:]
    is_text = Cover(contents).overlaps(starts, stops) & ~Cover(dividers).overlaps(starts, stops)
    keys = np.column_stack([starts, stops])[is_text & (starts < stops)]
    return Ragged(np.searchsorted(keys[:, 0], bases), keys % SLOT)
