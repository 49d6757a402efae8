"""Substrings that make up groups, and the tokens that lie in them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from tokmap._errors import InputError
from tokmap._kernels.batch import span_tokens
from tokmap.batch.column_sets import UNCUT
from tokmap.text.ragged import Array, Ragged, offsets_of, owners

if TYPE_CHECKING:
    from tokmap.batch.batch import Batch

# Characters are compared across a whole batch as the key `slot * SLOT + character`.
SLOT = 1 << 32
# Spans that overlap list a token once for each. This many more than the batch's tokens take 2 GB.
MAX_EXTRA_PAIRS = 1 << 26


@dataclass(frozen=True, eq=False)
class Substrings:
    """Group `groups[i]` has the characters `spans[i]` of the text `slots[i]`; all are int64.

    A slot is `row * sequences + sequence`. Groups are in order, and no span is empty.
    """

    groups: Array
    slots: Array
    spans: Array

    @staticmethod
    def of(groups: Array, slots: Array, spans: Array) -> Substrings:
        """These substrings, less the empty ones."""
        return Substrings(groups, slots, spans.astype(np.int64)).take(spans[:, 0] < spans[:, 1])

    def take(self, chosen: Array) -> Substrings:
        return Substrings(self.groups[chosen], self.slots[chosen], self.spans[chosen])

    @cached_property
    def keys(self) -> Array:
        keys: Array = self.spans + SLOT * self.slots[:, None]
        return keys


class Cover:
    """The characters that some substrings hold."""

    def __init__(self, keys: Array) -> None:
        starts, stops = keys[np.argsort(keys[:, 0], kind="stable")].T
        self._starts, self._reach = starts, np.maximum.accumulate(np.append(-1, stops))

    def overlaps(self, starts: Array, stops: Array) -> Array:
        """Whether it has one of the keys from each start to its stop."""
        overlaps: Array = self._reach[np.searchsorted(self._starts, stops)] > starts
        return overlaps

    def runs(self) -> Array:
        """(n, 2): its keys as ranges that are in order and do not touch."""
        firsts = np.flatnonzero(self._starts > self._reach[:-1])
        stops = np.append(self._reach[firsts], self._reach[-1])[1:]
        return np.column_stack([self._starts[firsts], stops])


def keys_of(spans: Ragged) -> Array:
    keys: Array = spans.values + SLOT * owners(spans.offsets)[:, None]
    return keys


def sequence_count(batch: Batch) -> int:
    return batch._columns.tokens.sequences


def slot_bounds(batch: Batch) -> Array:
    """(slots, 2): the half-open tokens of each text of each row, in the flat columns."""
    tokens = batch._columns.tokens
    starts = np.repeat(tokens.row_offsets[:-1], 2 * tokens.sequences)
    bounds: Array = (tokens.bounds.ravel() + starts).reshape(-1, 2)
    return bounds


def cut_slots(batch: Batch) -> Array:
    _, before, after = batch._columns.spans().edges.reshape(-1, 3).T
    return np.flatnonzero((before != UNCUT[1]) | (after != UNCUT[2]))


def held_parts(batch: Batch, token_spans: Array, sizes: Array) -> Array:
    """(slots, 2): the part of each text, of these sizes, that its row was not cut off from."""
    held = np.zeros((len(sizes), 2), np.int64)
    held[:, 1] = sizes
    cut = cut_slots(batch)
    if len(cut):
        _, before, after = batch._columns.spans().edges.reshape(-1, 3).T
        first, stop = slot_bounds(batch)[cut].T
        held[cut[first == stop]] = 0
        cut, first, stop = cut[first < stop], first[first < stop], stop[first < stop]
        held[cut, 0] = np.where(before[cut] == UNCUT[1], 0, token_spans[first, 0])
        held[cut, 1] = np.where(after[cut] == UNCUT[2], sizes[cut], token_spans[stop - 1, 1])
        held[cut] = held[cut].clip(0, sizes[cut, None])
    return held


def token_ranges(batch: Batch, substrings: Substrings) -> Array:
    """(n, 3): each substring's half-open tokens, and the lone space just before it or -1."""
    return span_tokens.find_ranges(batch._columns, substrings.slots, substrings.spans)


def link(
    batch: Batch, substrings: Substrings, count: int, shared: str, are_independent: bool = False
) -> Ragged:
    """The tokens that overlap each of `count` groups, in order, as indices into the flat columns.

    As with words, a lone space that overlaps no substring joins those that start where it ends. If
    the groups `are_independent`, it does so whatever it overlaps. Unless `shared` is "split", a
    token's further groups are listed only as far as that rule needs them.
    """
    if shared == "merge":
        substrings = substrings.take(np.argsort(substrings.keys[:, 0], kind="stable"))
    chars, ranges = batch._columns.spans().chars, token_ranges(batch, substrings)
    spaced = np.flatnonzero(ranges[:, 2] >= 0)
    if len(spaced) and not are_independent:
        spaces = chars[ranges[spaced, 2]] + SLOT * substrings.slots[spaced, None]
        ranges[spaced[Cover(substrings.keys).overlaps(*spaces.T)], 2] = -1

    offsets = np.empty(len(ranges) + 1, np.int64)
    if shared == "split":
        tokens = np.empty(_count_pairs(batch, substrings, ranges) + len(spaced), np.int32)
        span_tokens.list_tokens(chars, ranges, offsets, tokens)
    else:
        tokens = np.empty(len(chars) + 2 * len(ranges), np.int32)
        span_tokens.claim_tokens(chars, ranges, shared == "merge", offsets, tokens)
    tokens = tokens[: offsets[-1]]
    if shared == "merge" or (substrings.groups[1:] == substrings.groups[:-1]).any():
        return from_pairs(substrings.groups[owners(offsets)], tokens, count)
    if len(ranges) < count:
        offsets = offsets[np.searchsorted(substrings.groups, np.arange(count + 1))]
    return Ragged(offsets, tokens)


def _count_pairs(batch: Batch, substrings: Substrings, ranges: Array) -> int:
    sizes = ranges[:, 1] - ranges[:, 0]
    total = int(sizes.sum())
    if total > len(batch._columns.tokens.ids) + MAX_EXTRA_PAIRS:
        row = np.bincount(substrings.slots // sequence_count(batch), sizes).argmax()
        raise InputError(
            f"these spans overlap so much, most of all in row {row}, that they make {total:,} "
            f"pairs of a span and a token, and the limit is {MAX_EXTRA_PAIRS:,} more than the "
            "batch has tokens: use fewer at a time, or groups() with shared='first' or 'merge'"
        )
    return total


def from_pairs(groups: Array, tokens: Array, count: int) -> Ragged:
    """Each of `count` groups' tokens, in order and each once, from pairs in any order."""
    keys = np.sort(groups * SLOT + tokens, kind="stable")  # linear on runs that are in order
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return Ragged(offsets_of(np.bincount(keys // SLOT, minlength=count)), keys % SLOT)


def cut_substrings(batch: Batch, substrings: Substrings, are_independent: bool) -> Array:
    """Whether some of each substring's tokens were cut from its row."""
    space_start, before, after = batch._columns.spans().edges.reshape(-1, 3)[substrings.slots].T
    starts, stops = substrings.spans.T
    lost_space = (space_start >= 0) & (starts == before)
    if lost_space.any() and not are_independent:
        base = SLOT * substrings.slots
        is_covered = Cover(substrings.keys).overlaps(base + space_start, base + before)
        lost_space &= ~is_covered | (space_start == before)
    is_cut: Array = (starts < before) | (stops > after) | lost_space
    return is_cut
