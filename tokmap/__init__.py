"""Tokens to words and characters for any tokenizer, and attention pooled to words."""

from tokmap import decoders
from tokmap._errors import AlignmentError, TokmapError
from tokmap.batch.batch import Batch
from tokmap.batch.encoding import Encoding
from tokmap.pooling.groups import Groups
from tokmap.pooling.pool import pool, pool_attention, unpool
from tokmap.tokenizer.loading import load
from tokmap.tokenizer.tokenizer import Tokenizer

__all__ = [
    "AlignmentError",
    "Batch",
    "Encoding",
    "Groups",
    "Tokenizer",
    "TokmapError",
    "decoders",
    "load",
    "pool",
    "pool_attention",
    "unpool",
]
