"""Connected components, by union-find."""

from libc.stdint cimport int64_t


def join(int64_t[::1] roots, const int64_t[::1] left, const int64_t[::1] right):
    """Join each `left[i]` to `right[i]`: `roots` goes from 0, 1, 2... to each set's least item."""
    cdef Py_ssize_t i
    cdef int64_t a, b
    with nogil:
        for i in range(left.shape[0]):
            a, b = left[i], right[i]
            while a != roots[a] or b != roots[b]:
                roots[a] = roots[roots[a]]
                roots[b] = roots[roots[b]]
                a, b = roots[a], roots[b]
            roots[max(a, b)] = min(a, b)
        for i in range(roots.shape[0]):
            roots[i] = roots[roots[i]]
