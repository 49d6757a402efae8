"""Texts cut into chunks that an engine encodes independently, and rows put together from them."""

import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

from .buffers cimport first_byte, prefetch
from .key_table cimport Key, KeyTable, hash_of, key_of, load8, short_key, slot_for
from .utf8 cimport code_point, is_continuation, is_whitespace


cdef enum:
    # An entry is a count and that many ids or, for more, a count and where they are.
    INLINE_IDS = 3
    # Spaces are listed a stretch at a time, which takes no branch per byte.
    STRETCH = 1024


cdef struct Chunk:
    Key key
    uint64_t hash
    const uint8_t* text


cdef struct Spaces:
    uint16_t places[8]
    int64_t count

# The spaces among eight bytes, by their `space_bits`.
cdef Spaces SPACES[256]


cdef inline uint64_t space_bits(const uint8_t* text) noexcept nogil:
    cdef uint64_t low = 0x7F7F7F7F7F7F7F7FULL, other = load8(text) ^ 0x2020202020202020ULL
    return ~((other & low) + low | other | low) * 0x0002040810204081ULL >> 56


cdef void tabulate_spaces():
    cdef bytes text
    cdef Spaces* spaces
    for pattern in range(256):
        text = bytes([0x20 * (pattern >> at & 1) for at in range(8)])
        spaces = &SPACES[space_bits(text)]
        for at in range(8):
            if text[at]:
                spaces.places[spaces.count] = at
                spaces.count += 1


tabulate_spaces()


cdef inline int64_t list_spaces(
    const uint8_t* text, int64_t start, int64_t stop, uint16_t* places
) noexcept nogil:
    # `places` has room for one per byte.
    cdef Spaces spaces
    cdef int64_t count = 0, k
    while start + 8 <= stop:
        spaces = SPACES[space_bits(text + start)]
        for k in range(8):
            places[count + k] = spaces.places[k] + <uint16_t>start
        count += spaces.count
        start += 8
    for k in range(start, stop):
        places[count] = <uint16_t>k
        count += text[k] == 0x20
    return count


cdef inline bint is_inert(uint32_t code, uint32_t marker) noexcept nogil:
    # No blank, and none of the signs that form one grapheme with a space after them.
    return 0xA0 < code < 0x10000 and code != marker and not (
        is_whitespace(code) or 0x600 <= code <= 0x605 or 0x890 <= code <= 0x891
        or code in (0x6DD, 0x70F, 0x8E2, 0xD4E, 0x180E)
    )


cdef bint are_inert(const uint8_t* space, uint32_t marker) noexcept nogil:
    cdef const uint8_t* before = space - 1
    while is_continuation(before[0]):
        before -= 1
    return (before[0] < 0x80 or is_inert(code_point(before), marker)) and (
        space[1] < 0x80 or is_inert(code_point(space + 1), marker)
    )


@cython.final
cdef class Cutter:
    """A `ChunkRule` at work."""

    cdef uint8_t may_end[256]
    cdef uint8_t may_start[256]
    cdef uint32_t marker
    cdef int64_t dropped

    def __init__(self, rule):
        cdef const uint8_t[::1] may_end = rule.may_end, may_start = rule.may_start
        memcpy(self.may_end, &may_end[0], 256)
        memcpy(self.may_start, &may_start[0], 256)
        self.marker = ord(rule.marker) if rule.marker else 0
        self.dropped = rule.drops_space

    cdef inline bint cuts_at(self, const uint8_t* text, int64_t space) noexcept nogil:
        # The space has a byte on either side.
        if not self.may_end[text[space - 1]] & self.may_start[text[space + 1]]:
            return False
        return (text[space - 1] | text[space + 1]) < 0x80 or are_inert(text + space, self.marker)

    def split_long(self, const int64_t[::1] offsets, const uint8_t[::1] text, int64_t size):
        """The flat positions of spaces that cut the texts into parts of about `size` bytes."""
        cdef const uint8_t* data = first_byte(text)
        cdef int64_t row, at, count = 0
        found = np.empty(text.shape[0] // size + 1, np.int64)
        cdef int64_t[::1] cuts = found
        with nogil:
            for row in range(offsets.shape[0] - 1):
                at = offsets[row] + size
                while at < offsets[row + 1] - 1:
                    if data[at] == 0x20 and self.cuts_at(data, at):
                        cuts[count] = at
                        count += 1
                        at += size
                    else:
                        at += 1
        return found[:count]

    def assemble(
        self,
        KeyTable known,
        const int32_t[:, ::1] entries,
        const int32_t[::1] long_ids,
        const int64_t[::1] offsets,
        const uint8_t[::1] text,
        KeyTable missing,
        int64_t[::1] id_offsets,
        int32_t[::1] ids,
    ):
        """Write each text's ids, and collect the chunks that are not known.

        The ids are whole only if none is missing and `id_offsets` stays `INLINE_IDS` short of the
        room in `ids`.
        """
        cdef const uint8_t* data = first_byte(text)
        cdef const uint8_t* row_text
        cdef const int32_t* entry
        cdef uint16_t places[STRETCH]
        cdef Chunk chunks[STRETCH + 1]
        cdef Chunk* chunk
        cdef const Key* slot
        cdef int64_t row, size, readable, start, stretch, at, spaces, count, i, written = 0
        cdef int64_t room = ids.shape[0] - INLINE_IDS
        id_offsets[0] = 0
        with nogil:
            for row in range(offsets.shape[0] - 1):
                row_text, size = data + offsets[row], offsets[row + 1] - offsets[row]
                readable = text.shape[0] - offsets[row]
                start = stretch = 0
                while stretch < size:
                    spaces = list_spaces(
                        row_text + stretch, stretch == 0, min(STRETCH, size - 1 - stretch), places
                    )
                    count = 0
                    # Three passes, so that the memory of each is on its way before it is read.
                    for i in range(spaces + (stretch + STRETCH >= size)):
                        at = stretch + places[i] if i < spaces else size
                        if i < spaces and not self.cuts_at(row_text, at):
                            continue
                        chunk = &chunks[count]
                        chunk.text = row_text + start
                        if at - start <= 16 <= readable - start:
                            chunk.key = short_key(chunk.text, <int32_t>(at - start))
                        else:
                            chunk.key = key_of(chunk.text, <int32_t>(at - start))
                        chunk.hash = hash_of(&chunk.key)
                        prefetch(&known.slots[chunk.hash & known.mask])
                        start = at + self.dropped
                        count += 1
                    for i in range(count):
                        chunk = &chunks[i]
                        slot = slot_for(known, &chunk.key, chunk.hash, chunk.text)
                        chunk.key.number = slot.number
                        if chunk.key.number < 0:
                            missing.add(chunk.text, chunk.key.size)
                        else:
                            prefetch(&entries[chunk.key.number, 0])
                    for i in range(0 if missing.count else count):
                        entry = &entries[chunks[i].key.number, 0]
                        if written + entry[0] > room:
                            pass
                        elif entry[0] <= INLINE_IDS:
                            memcpy(&ids[written], entry + 1, INLINE_IDS * 4)
                        else:
                            memcpy(&ids[written], &long_ids[entry[1]], entry[0] * <size_t>4)
                        written += entry[0]
                    stretch += STRETCH
                id_offsets[row + 1] = written


def split_at_signs(const int64_t[::1] offsets, const uint8_t[::1] text, str signs):
    """Cut CSR rows before each of these signs that follows an ASCII letter.

    Returns the offsets of the parts, and those of each row's parts among them.
    """
    cdef uint8_t[::1] is_sign = np.zeros(ord(max(signs)) + 1, np.uint8)
    found = np.empty(text.shape[0] // 2 + offsets.shape[0], np.int64), np.empty_like(offsets)
    cdef int64_t[::1] bounds = found[0], firsts = found[1]
    cdef const uint8_t* data = first_byte(text)
    cdef int64_t row, at, count = 0
    cdef uint32_t code
    for sign in signs:
        is_sign[ord(sign)] = True
    with nogil:
        for row in range(offsets.shape[0] - 1):
            firsts[row], bounds[count] = count, offsets[row]
            count += 1
            for at in range(offsets[row] + 1, offsets[row + 1]):
                if c"a" <= (data[at - 1] | 0x20) <= c"z":
                    code = code_point(data + at)
                    if code < is_sign.shape[0] and is_sign[code]:
                        bounds[count] = at
                        count += 1
    firsts[offsets.shape[0] - 1], bounds[count] = count, offsets[offsets.shape[0] - 1]
    return found[0][:count + 1], found[1]
