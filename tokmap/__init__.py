"""Tokens to words and characters for any tokenizer, and attention pooled to words."""

from tokmap import decoders
from tokmap._errors import AlignmentError, TokmapError

__all__ = [
    "AlignmentError",
    "TokmapError",
    "decoders",
]
