"""A pickled batch is one call of `unpickle_batch` on plain data. Never move or rename it."""

from typing import Any

from tokmap._errors import InputError
from tokmap.batch.batch import Batch
from tokmap.batch.columns import Columns
from tokmap.batch.stored.flattening import flatten
from tokmap.batch.stored.layout import FORMAT_VERSION, check_version, read_contents
from tokmap.batch.stored.restoring import restore
from tokmap.batch.stored.vocabularies import read_vocabulary, vocabulary_json


def reduce_batch(columns: Columns) -> tuple[Any, ...]:
    contents, stored = flatten(columns, with_links=False)
    state = {
        "format_version": FORMAT_VERSION,
        "contents": contents._asdict(),
        "vocabulary": vocabulary_json(columns.vocabulary),
        "columns": stored,
    }
    return unpickle_batch, (state,)


def unpickle_batch(state: dict[str, Any]) -> Batch:
    check_version(state.get("format_version"), "this pickled batch")
    try:
        vocabulary = read_vocabulary(state.get("vocabulary"))
        contents = read_contents(state.get("contents"))
        return Batch(restore(vocabulary, contents, state.get("columns", {}), with_links=False))
    except InputError as error:
        raise InputError(f"this pickled batch cannot be used: {error}") from None
