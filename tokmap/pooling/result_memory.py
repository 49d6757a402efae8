"""Memory for large results. The last one that was dropped serves the next.

The system clears new pages before they are written, which costs half as much as the pooling.
"""

import math
import mmap
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from tokmap.text.ragged import Array

# Below this the allocator reuses memory by itself.
MIN_BYTES, MAX_BYTES = 16 << 20, 1 << 30
HUGE_PAGE = 2 << 20

_spare: deque[mmap.mmap] = deque(maxlen=1)


def empty_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, bool]:
    """An array to be written whole, and whether its memory was used before."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if not (MIN_BYTES < size <= MAX_BYTES and hasattr(mmap, "MADV_FREE")):
        return np.empty(shape, dtype), False
    pages = None
    with suppress(IndexError):
        pages = _spare.pop()
    is_reused = pages is not None and size <= len(pages) <= 2 * size
    if pages is None or not is_reused:
        try:
            # Room to spare, which costs nothing untouched, lets the next batch be a little wider.
            pages = mmap.mmap(-1, (size * 5 // 4 // HUGE_PAGE + 1) * HUGE_PAGE, mmap.MAP_PRIVATE)
        except OSError:
            return np.empty(shape, dtype), False
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    # Every view of the result, and every tensor on it, keeps this array alive.
    owner = np.frombuffer(pages, dtype, count)
    weakref.finalize(owner, _give_back, pages).atexit = False
    return owner.reshape(shape), is_reused


def _give_back(pages: mmap.mmap) -> None:
    # The system takes these pages whenever it runs short.
    with suppress(OSError):
        pages.madvise(mmap.MADV_FREE)
        _spare.append(pages)
