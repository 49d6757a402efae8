"""Tokens to words and characters for any tokenizer, and attention pooled to words."""

from tokmap import decoders
from tokmap._errors import AlignmentError, TokmapError
from tokmap.analysis.generation import stack_generation
from tokmap.analysis.labels import spread_labels
from tokmap.analysis.rollout import rollout
from tokmap.analysis.statistics import WordStatistics
from tokmap.analysis.stitching import stitch
from tokmap.analysis.surprisal import surprisal
from tokmap.batch.batch import Batch
from tokmap.batch.encoding import Encoding
from tokmap.corpus.encoding import encode_corpus
from tokmap.corpus.reading import Corpus, open_corpus
from tokmap.display.page import attention_page
from tokmap.display.plot import plot_attention
from tokmap.display.shading import shade_words
from tokmap.pooling.groups import Groups
from tokmap.pooling.pool import pool, pool_attention, unpool
from tokmap.tokenizer.importing import from_hf
from tokmap.tokenizer.loading import load
from tokmap.tokenizer.tokenizer import Tokenizer

__all__ = [
    "AlignmentError",
    "Batch",
    "Corpus",
    "Encoding",
    "Groups",
    "Tokenizer",
    "TokmapError",
    "WordStatistics",
    "attention_page",
    "decoders",
    "encode_corpus",
    "from_hf",
    "load",
    "open_corpus",
    "plot_attention",
    "pool",
    "pool_attention",
    "rollout",
    "shade_words",
    "spread_labels",
    "stack_generation",
    "stitch",
    "surprisal",
    "unpool",
]
