"""Tokens to text, and where in the text each token went."""

from tokmap.decoders.base import Decoder
from tokmap.decoders.kinds import (
    BPE,
    CTC,
    ByteFallback,
    ByteLevel,
    Fuse,
    Metaspace,
    Replace,
    Sequence,
    Strip,
    WordPiece,
)
from tokmap.decoders.reading import from_json

__all__ = [
    "BPE",
    "CTC",
    "ByteFallback",
    "ByteLevel",
    "Decoder",
    "Fuse",
    "Metaspace",
    "Replace",
    "Sequence",
    "Strip",
    "WordPiece",
    "from_json",
]
