"""Words of a text, found without a tokenizer.

Each function gives one CSR row per text of int32 `(n, 2)` half-open code-point spans. `holes` has
one row per text of sorted, disjoint spans that are in no word (special tokens typed in the text);
each stretch between them is segmented as a text of its own.
"""

import numpy as np

from tokmap._kernels import word_breaks
from tokmap._threads import run_over_rows, thread_count
from tokmap.text.ragged import Ragged
from tokmap.text.texts import Texts

MIN_TASK_BYTES, MAX_TASK_BYTES = 1 << 17, 1 << 22
# Few enough that NumPy asks for huge pages for their results, but the threads still end together.
TASKS_PER_THREAD = 4


def unicode_words(texts: Texts, holes: Ragged, n_threads: int | None) -> Ragged:
    """UAX #29 word segments, less those of only whitespace, control or format characters."""
    return find_segments(texts, holes, n_threads)


def whitespace_words(texts: Texts, holes: Ragged, n_threads: int | None) -> Ragged:
    """Runs of characters that are not Unicode's White_Space."""
    return find_segments(texts, holes, n_threads, at_whitespace=True)


def find_segments(
    texts: Texts,
    holes: Ragged,
    n_threads: int | None,
    *,
    at_whitespace: bool = False,
    keep_blank: bool = False,
) -> Ragged:
    """The words, and with `keep_blank` also the segments between them."""
    utf8 = texts.utf8
    assert len(holes) == len(utf8)

    def segment(start: int, stop: int) -> Ragged:
        text_offsets = utf8.offsets[start : stop + 1]
        # Room for a word per byte costs nothing: pages that are not written are never mapped.
        room = int(text_offsets[-1] - text_offsets[0]) + 1
        offsets = np.empty(stop - start + 1, np.int64)
        spans = np.empty((room, 2), np.int32)
        word_breaks.find_words(
            text_offsets,
            utf8.values,
            holes.offsets[start : stop + 1],
            holes.values,
            at_whitespace,
            keep_blank,
            np.empty(room, np.uint32),
            offsets,
            spans,
        )
        spans.resize((offsets[-1], 2), refcheck=False)
        return Ragged(offsets, spans)

    if len(utf8.values) < 2 * MIN_TASK_BYTES:
        return segment(0, len(utf8))
    share = len(utf8.values) // (TASKS_PER_THREAD * thread_count(n_threads))
    grain = min(max(share, MIN_TASK_BYTES), MAX_TASK_BYTES)
    return Ragged.concat(run_over_rows(segment, utf8.offsets, grain, n_threads), n_threads)
