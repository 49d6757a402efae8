"""The bits of Vocabulary.flags."""

cdef enum:
    SPECIAL = 1
    ADDED = 2
    LONE_SPACE = 4
    UNUSED = 8
