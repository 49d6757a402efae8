"""Python strings and lists to flat arrays, and back."""

from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport (
    PyUnicode_DATA,
    PyUnicode_DecodeUTF8,
    PyUnicode_GET_LENGTH,
    PyUnicode_KIND,
)
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy


cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)

ctypedef fused unit:
    uint8_t
    uint16_t
    uint32_t


cdef int64_t utf8_size(const unit* codes, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    cdef int64_t size = count
    cdef uint32_t code, surrogates = 0
    for i in range(count):
        code = codes[i]
        size += (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
        surrogates |= (code >> 11) == 0x1B
    return -1 if surrogates else size


cdef void write_utf8(const unit* codes, Py_ssize_t count, uint8_t* out) noexcept nogil:
    cdef Py_ssize_t i = 0
    cdef int k
    cdef uint32_t code
    while i < count:
        # Prose is mostly ASCII even where a curly quote widens the whole string.
        if i + 8 <= count:
            code = 0
            for k in range(8):
                code |= codes[i + k]
            if code < 0x80:
                for k in range(8):
                    out[k] = <uint8_t>codes[i + k]
                out += 8
                i += 8
                continue
        code = codes[i]
        i += 1
        if code < 0x80:
            out[0] = <uint8_t>code
            out += 1
            continue
        if code < 0x800:
            out[0] = <uint8_t>(0xC0 | code >> 6)
            out += 1
        elif code < 0x10000:
            out[0] = <uint8_t>(0xE0 | code >> 12)
            out[1] = 0x80 | (code >> 6 & 0x3F)
            out += 2
        else:
            out[0] = <uint8_t>(0xF0 | code >> 18)
            out[1] = 0x80 | (code >> 12 & 0x3F)
            out[2] = 0x80 | (code >> 6 & 0x3F)
            out += 3
        out[0] = 0x80 | (code & 0x3F)
        out += 1


def measure_strings(list strings, int64_t limit, int64_t[::1] offsets):
    """Fill UTF-8 offsets. Return the first item that is no valid string within `limit`, or -1."""
    cdef Py_ssize_t i, count
    cdef int64_t size
    offsets[0] = 0
    for i in range(len(strings)):
        text = strings[i]
        if not isinstance(text, str):
            return i
        size = count = PyUnicode_GET_LENGTH(text)
        if count <= limit and not PyUnicode_IS_ASCII(text):
            if PyUnicode_KIND(text) == 1:
                size = utf8_size(<const uint8_t*>PyUnicode_DATA(text), count)
            elif PyUnicode_KIND(text) == 2:
                size = utf8_size(<const uint16_t*>PyUnicode_DATA(text), count)
            else:
                size = utf8_size(<const uint32_t*>PyUnicode_DATA(text), count)
        if not 0 <= size <= limit:
            return i
        offsets[i + 1] = offsets[i] + size
    return -1


def write_strings(list strings, const int64_t[::1] offsets, uint8_t[::1] data):
    """Write measured strings. CPython's own encoder would leave a copy on each of them."""
    cdef Py_ssize_t i, count
    for i in range(len(strings)):
        text = strings[i]
        count = PyUnicode_GET_LENGTH(text)
        if count == 0:
            continue
        if PyUnicode_IS_ASCII(text):
            memcpy(&data[offsets[i]], PyUnicode_DATA(text), count)
        elif PyUnicode_KIND(text) == 1:
            write_utf8(<const uint8_t*>PyUnicode_DATA(text), count, &data[offsets[i]])
        elif PyUnicode_KIND(text) == 2:
            write_utf8(<const uint16_t*>PyUnicode_DATA(text), count, &data[offsets[i]])
        else:
            write_utf8(<const uint32_t*>PyUnicode_DATA(text), count, &data[offsets[i]])


def read_strings(const int64_t[::1] offsets, const uint8_t[::1] data):
    """One `str` per CSR row of UTF-8."""
    cdef Py_ssize_t i
    return [
        PyUnicode_DecodeUTF8(<const char*>&data[offsets[i]], offsets[i + 1] - offsets[i], NULL)
        if offsets[i + 1] > offsets[i] else ""
        for i in range(offsets.shape[0] - 1)
    ]


def write_id_lists(list encodings, int32_t[::1] out):
    """Write the `ids` of each engine encoding one after another, holding one list at a time."""
    cdef Py_ssize_t at = 0
    cdef list ids
    for encoding in encodings:
        ids = encoding.ids
        if len(ids) > out.shape[0] - at:
            raise ValueError("an encoding has more ids than its length says")
        for token in ids:
            out[at] = token
            at += 1


def write_int_lists(list rows, int32_t[::1] out):
    """Write lists of plain ints one after another. False if anything else is among them."""
    cdef Py_ssize_t at = 0
    cdef long long number
    cdef int overflow
    cdef list row
    for row in rows:
        if len(row) > out.shape[0] - at:
            return False
        for item in row:
            if type(item) is not int:
                return False
            number = PyLong_AsLongLongAndOverflow(item, &overflow)
            if overflow or number != <int32_t>number:
                return False
            out[at] = <int32_t>number
            at += 1
    return at == out.shape[0]
