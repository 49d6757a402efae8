"""Word spans of UTF-8 texts, by the automata of scripts/make_unicode_tables.py."""

from libc.stdint cimport int8_t, int32_t, int64_t, uint8_t, uint32_t
from libc.string cimport memset

from tokmap._kernels.utf8 cimport char_width, code_point


cdef extern from "word_breaks_tables.h" nogil:
    enum:
        RUNS
        CLASSES
        STATES
    const int32_t* RUN_STARTS
    const uint8_t* RUN_CLASSES
    const int8_t* STEPS

# Most code points are of class 0, so most of these pages are never touched.
cdef uint8_t CLASS_OF[0x110000]
# Each class's row of each automaton. Through a pointer, only one load waits for the last state.
cdef const int8_t* ROWS[2][CLASSES]


cdef void expand_tables() noexcept nogil:
    cdef int row, run
    for row in range(2 * CLASSES):
        ROWS[row // CLASSES][row % CLASSES] = &STEPS[row * 2 * STATES]
    for run in range(RUNS):
        if RUN_CLASSES[run]:
            memset(
                &CLASS_OF[RUN_STARTS[run]], RUN_CLASSES[run], RUN_STARTS[run + 1] - RUN_STARTS[run]
            )


expand_tables()


cdef struct Cursor:
    const uint8_t* at
    int32_t index


cdef void advance(Cursor* cursor, int32_t index, const uint8_t* end) noexcept nogil:
    while cursor.index < index and cursor.at < end:
        cursor.at += char_width(cursor.at[0])
        cursor.index += 1


cdef Py_ssize_t mark_boundaries(
    Cursor* cursor, const uint8_t* end, Py_ssize_t automaton, uint32_t* marks
) noexcept nogil:
    # A mark is twice a boundary's character, plus 1 if a word ends there. Every character writes
    # one and its action decides whether it stays, since a branch would miss at each word.
    cdef const int8_t** rows = ROWS[automaton]
    cdef const int8_t* row
    cdef const uint8_t* at = cursor.at
    cdef uint32_t twice_char = 2 * cursor.index
    cdef size_t state = 0
    cdef Py_ssize_t count = 0
    while at < end:
        if at[0] < 0x80:
            row = rows[CLASS_OF[at[0]]]
            at += 1
        else:
            row = rows[CLASS_OF[code_point(at)]]
            at += char_width(at[0])
        marks[count] = twice_char | (state & 1)
        count += row[STATES + state]
        state = <uint8_t>row[state]
        twice_char += 2
    marks[count] = twice_char | (state & 1)
    cursor.at = at
    cursor.index = twice_char // 2
    return count


cdef Py_ssize_t write_spans(
    const uint32_t* marks, Py_ssize_t segments, bint keep_blank, int32_t* spans
) noexcept nogil:
    cdef Py_ssize_t i, count = 0
    for i in range(segments):
        spans[2 * count] = marks[i] >> 1
        spans[2 * count + 1] = marks[i + 1] >> 1
        count += (marks[i + 1] | keep_blank) & 1
    return count


def find_words(
    const int64_t[::1] text_offsets,
    const uint8_t[::1] utf8,
    const int64_t[::1] hole_offsets,
    const int32_t[:, ::1] holes,
    bint at_whitespace,
    bint keep_blank,
    uint32_t[::1] marks,
    int64_t[::1] offsets,
    int32_t[:, ::1] spans,
):
    """Fill the CSR `offsets` and `spans`. `marks` and `spans` hold an item per byte, and one more.

    With `keep_blank`, the segments between words are written too.
    """
    cdef const uint8_t* data = &utf8[0] if utf8.shape[0] else <const uint8_t*>b""
    cdef const uint8_t* end
    cdef Cursor cursor, hole_start
    cdef Py_ssize_t row, hole, segments, count = 0
    with nogil:
        offsets[0] = 0
        for row in range(text_offsets.shape[0] - 1):
            cursor.at = data + text_offsets[row]
            cursor.index = 0
            end = data + text_offsets[row + 1]
            for hole in range(hole_offsets[row], hole_offsets[row + 1]):
                hole_start = cursor
                advance(&hole_start, holes[hole, 0], end)
                segments = mark_boundaries(&cursor, hole_start.at, at_whitespace, &marks[0])
                count += write_spans(&marks[0], segments, keep_blank, &spans[count, 0])
                advance(&cursor, holes[hole, 1], end)
            segments = mark_boundaries(&cursor, end, at_whitespace, &marks[0])
            count += write_spans(&marks[0], segments, keep_blank, &spans[count, 0])
            offsets[row + 1] = count
