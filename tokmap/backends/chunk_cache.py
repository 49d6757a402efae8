"""Sends the engine each distinct chunk of text once."""

import os
import threading
from collections.abc import Callable
from itertools import filterfalse, islice
from typing import NamedTuple

import numpy as np

from tokmap._kernels.chunk_table import ChunkTable
from tokmap._kernels.chunks import Cutter, split_at_signs
from tokmap._kernels.key_table import KeyTable
from tokmap._threads import run_over_rows, thread_count
from tokmap.backends.protocol import PUNCTUATION, ChunkRule, UnencodableText
from tokmap.text.ragged import Array, Ragged, gather_runs, offsets_of
from tokmap.text.texts import Texts

# The table is emptied when a block leaves it larger than this.
MAX_BYTES = 64 << 20
# Under this many bytes, one call to the engine is as quick as the cache.
MIN_CALL_BYTES = 1 << 10
# A long text is cut into parts, and texts go through the cache a block at a time.
PART_BYTES, MIN_BLOCK_BYTES, MAX_BLOCK_BYTES = 1 << 16, 1 << 16, 1 << 23
MIN_TASK_BYTES = 1 << 16
CHUNKS_PER_STRING = 64
INLINE_IDS = 3

# Costs, in bytes that the engine could have encoded instead: of one more chunk, and of looking
# one byte up. The cache may lose one byte in PATIENCE on text that does not repeat.
CHUNK_COST, LOOKUP_COST, PATIENCE = 8, 0.15, 30


class _Lookup(NamedTuple):
    ids: Ragged
    missing: KeyTable


class ChunkCache:
    """Gives exactly the engine's ids. It steps aside for text on which it would be slower."""

    def __init__(self, engine: Callable[[Texts], Ragged], rule: ChunkRule) -> None:
        self._engine, self._rule, self._cutter = engine, rule, Cutter(rule)
        self._table, self._lock, self._process = ChunkTable(), threading.Lock(), os.getpid()
        # A block that would be a loss is refused, and the next is tried once that much is saved.
        self._credit = self._price = 0.0

    def encode(self, texts: Texts, n_threads: int | None) -> Ragged:
        if len(texts.utf8.values) < MIN_CALL_BYTES:
            return self._engine(texts)
        if self._process != os.getpid():
            # A thread that held the lock at the fork is gone, and may have left its work half done.
            if self._lock.locked():
                self._table, self._lock = ChunkTable(), threading.Lock()
            self._process = os.getpid()
        parts, first_parts = self._split_long(texts)
        try:
            ids = self._encode_blocks(parts, n_threads)
        except UnencodableText:
            # Only the engine on the whole texts can say which of them it was.
            return self._engine(texts)
        return ids if first_parts is None else Ragged(ids.offsets[first_parts], ids.values)

    def _split_long(self, texts: Texts) -> tuple[Texts, Array | None]:
        """Parts keep the table, the engine's memory and the wait for Ctrl-C small."""
        utf8 = texts.utf8
        cuts = self._cutter.split_long(utf8.offsets, utf8.values, PART_BYTES)
        if not len(cuts):
            return texts, None
        first_parts = np.arange(len(utf8.offsets)) + np.searchsorted(cuts, utf8.offsets)
        bounds = np.sort(np.concatenate([utf8.offsets, cuts]))
        parts = Ragged(bounds, utf8.values)
        if self._rule.drops_space:
            starts = bounds + 1
            starts[first_parts] -= 1
            offsets = offsets_of(bounds[1:] - starts[:-1])
            parts = Ragged(offsets, gather_runs(utf8.values, starts[:-1], offsets))
        return texts.cut_into(parts, first_parts), first_parts

    def _encode_blocks(self, texts: Texts, n_threads: int | None) -> Ragged:
        offsets, start, done = texts.utf8.offsets, 0, []
        trial_bytes = min(max(int(offsets[-1]) // 8, MIN_BLOCK_BYTES), MAX_BLOCK_BYTES)
        if trial_bytes > MIN_BLOCK_BYTES:
            # A large call can afford a trial, whatever earlier texts were like.
            self._credit, self._price = max(self._credit, 0), 0
        ids = None
        while start < len(texts):
            debt = self._price - self._credit
            # In debt, the engine gets as much as pays it off.
            size = MAX_BLOCK_BYTES if ids else max(trial_bytes, int(debt * PATIENCE))
            stop = min(int(np.searchsorted(offsets, offsets[start] + size)), len(texts))
            ids = None
            if debt <= 0:
                with self._lock:
                    ids = self._encode_cached(texts.utf8.slice(start, stop), n_threads)
                if ids is None:
                    continue  # now in debt, so this block and the next go in one call
            done += ids or [self._engine(texts.slice(start, stop))]
            earned = int(offsets[stop] - offsets[start]) / PATIENCE
            self._credit = min(self._credit + earned, MIN_BLOCK_BYTES)
            start = stop
        return Ragged.concat(done, n_threads)

    def _encode_cached(self, block: Ragged, n_threads: int | None) -> list[Ragged] | None:
        found = self._look_up(block, n_threads)
        self._price = 0
        if any(part.missing.count for part in found):
            missing = found[0].missing
            for part in found[1:]:
                missing.add_all(*part.missing.keys())
            size = len(block.values)
            loss = missing.text_size + CHUNK_COST * missing.count + (2 * LOOKUP_COST - 1) * size
            if loss > self._credit:
                self._credit -= LOOKUP_COST * size
                self._price = min(loss, MIN_BLOCK_BYTES)
                return None
            self._credit -= max(loss, 0)
            chunks = Ragged(*missing.keys())
            ids = self._encode_new(chunks)
            self._table.add(chunks.offsets, chunks.values, ids.offsets, ids.values)
            found = self._look_up(block, n_threads)
            if self._table.nbytes > MAX_BYTES:
                self._table = ChunkTable()
        return [part.ids for part in found]

    def _look_up(self, block: Ragged, n_threads: int | None) -> list[_Lookup]:
        table = self._table

        def look_up(start: int, stop: int) -> _Lookup:
            offsets, id_offsets = (
                block.offsets[start : stop + 1],
                np.empty(stop - start + 1, np.int64),
            )
            # Pages of this that are not written cost nothing.
            room = int(offsets[-1] - offsets[0]) + stop - start
            while True:
                ids, missing = np.empty(room + INLINE_IDS, np.int32), KeyTable()
                self._cutter.assemble(table, offsets, block.values, missing, id_offsets, ids)
                if id_offsets[-1] <= room or missing.count:
                    return _Lookup(Ragged(id_offsets, ids[: id_offsets[-1]]), missing)
                room = int(id_offsets[-1])

        grain = max(len(block.values) // (4 * thread_count(n_threads)), MIN_TASK_BYTES)
        return run_over_rows(look_up, block.offsets, grain, n_threads)

    def _encode_new(self, chunks: Ragged) -> Ragged:
        """Of new chunks such as `whale,` and `whale.`, the engine need see the word only once."""
        if not self._rule.cuts_at_punctuation:
            return self._encode_chunks(chunks)
        bounds, firsts = split_at_signs(chunks.offsets, chunks.values, PUNCTUATION)
        distinct = KeyTable()
        numbers = distinct.add_all(bounds, chunks.values)
        ids = self._encode_chunks(Ragged(*distinct.keys())).take(numbers)
        return Ragged(ids.offsets[firsts], ids.values)

    def _encode_chunks(self, chunks: Ragged) -> Ragged:
        texts = Texts(chunks)
        if not self._rule.marks_only_first:
            return self._encode_together(texts)
        is_later = chunks.values[chunks.offsets[:-1]] == ord(" ")
        later, first = np.flatnonzero(is_later), np.flatnonzero(~is_later)
        ids = [
            self._encode_together(texts.take(later)),
            self._engine(texts.take(first)),
        ]
        return Ragged.concat(ids).take(np.argsort(np.concatenate([later, first])))

    def _encode_together(self, chunks: Texts) -> Ragged:
        """Many to a string, an added token after each: the engine's cost per string is high."""
        separators = self._rule.separators
        separator = next(filterfalse(chunks.contains, islice(separators, 4)), None)
        if separator is not None and len(chunks):
            ids = self._engine(_join(chunks.utf8, separator)).values
            is_end = ids == separators[separator]
            ends = np.flatnonzero(is_end)
            if len(ends) == len(chunks):
                return Ragged(np.append(0, ends - np.arange(len(ends))), ids[~is_end])
        return self._engine(chunks)


def _join(chunks: Ragged, separator: str) -> Texts:
    ending = np.frombuffer(separator.encode(), np.uint8)
    starts, lengths = np.empty((2, len(chunks), 2), np.int64)
    starts[:, 0], lengths[:, 0] = chunks.offsets[:-1], chunks.lengths
    starts[:, 1], lengths[:, 1] = len(chunks.values), len(ending)
    offsets = offsets_of(lengths.ravel())
    joined = gather_runs(np.concatenate([chunks.values, ending]), starts.ravel(), offsets)
    return Texts(Ragged(np.append(offsets[: -1 : 2 * CHUNKS_PER_STRING], offsets[-1]), joined))
