"""Tokens to words and characters for any tokenizer, and attention pooled to words."""

from tokmap import decoders
from tokmap._errors import AlignmentError, TokmapError
from tokmap.batch.batch import Batch
from tokmap.batch.encoding import Encoding
from tokmap.tokenizer.loading import load
from tokmap.tokenizer.tokenizer import Tokenizer

__all__ = [
    "AlignmentError",
    "Batch",
    "Encoding",
    "Tokenizer",
    "TokmapError",
    "decoders",
    "load",
]
