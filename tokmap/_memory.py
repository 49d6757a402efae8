"""Memory for large arrays. Those that were dropped last serve the next.

The system clears new pages before they are written, which costs half as much as the work on them.
"""

import math
import mmap
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Below this the allocator reuses memory by itself.
MIN_BYTES = 4 << 20
MAX_SPARE_BYTES, MAX_SPARES = 1 << 30, 16
HUGE_PAGE = 2 << 20

# A finalizer may change this at any moment, even in a thread that held a lock, so there is none.
_spares: list[mmap.mmap] = []


class _Lease:
    """Every view of an array, and every tensor on it, keeps this alive.

    It is no buffer, so NumPy lets nobody make a read-only column writable again.
    """

    def __init__(self, pages: mmap.mmap, size: int) -> None:
        self._pages = pages
        self.__array_interface__ = np.frombuffer(pages, np.uint8, size).__array_interface__
        weakref.finalize(self, _give_back, pages).atexit = False


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    return allocate(shape, np.dtype(dtype))[0]


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[NDArray[Any], bool]:
    """An array to be written whole, and whether its memory was used before."""
    size = math.prod(map(int, shape)) * dtype.itemsize
    if not (MIN_BYTES < size <= MAX_SPARE_BYTES and hasattr(mmap, "MADV_FREE")):
        return np.empty(shape, dtype), False
    pages = _take_spare(size)
    is_reused = pages is not None
    if pages is None:
        try:
            # Room to spare, which costs nothing untouched, lets the next batch be a little larger.
            pages = mmap.mmap(-1, (size * 5 // 4 // HUGE_PAGE + 1) * HUGE_PAGE, mmap.MAP_PRIVATE)
        except OSError:
            _spares.clear()
            return np.empty(shape, dtype), False
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE, 0, size // HUGE_PAGE * HUGE_PAGE)
    return np.asarray(_Lease(pages, size)).view(dtype).reshape(shape), is_reused


def _take_spare(size: int) -> mmap.mmap | None:
    for pages in sorted(_spares, key=len):
        if size <= len(pages) <= 2 * size:
            with suppress(ValueError):  # another thread was quicker
                _spares.remove(pages)
                return pages
    return None


def _give_back(pages: mmap.mmap) -> None:
    with suppress(OSError, IndexError):
        # The system takes these pages whenever it runs short.
        pages.madvise(mmap.MADV_FREE)
        _spares.append(pages)
        while len(_spares) > MAX_SPARES or (
            len(_spares) > 1 and sum(map(len, _spares)) > MAX_SPARE_BYTES
        ):
            del _spares[0]
