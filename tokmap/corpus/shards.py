"""The task that turns one part of an input into one shard, wherever it runs."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokmap._errors import InputError, TokmapError
from tokmap.batch.batch import Batch
from tokmap.batch.columns import Columns
from tokmap.batch.stored.files import CHECKSUM, read_table, write_table
from tokmap.batch.stored.tables import from_table, to_numbers
from tokmap.corpus.parts import Input, Part
from tokmap.corpus.recipes import Recipe
from tokmap.text.ragged import Array, offsets_of

# What a shard adds to a stored batch: a column, and a mark of the part and recipe behind it.
LINE, MADE_FROM = "line", b"tokmap.made_from"
ROW_IN_MESSAGE = re.compile(r"\brow (\d+)( of texts)?")


@dataclass(frozen=True, eq=False)
class ShardTask:
    recipe: Recipe
    source: Input
    part: Part
    # None where the task reads the part itself.
    data: Any
    path: Path
    made_from: bytes

    def run(self) -> dict[str, Any]:
        """Write the shard unless it is there and whole. Returns its entry in the manifest."""
        with suppress(TokmapError):
            table = read_table(self.path)
            if table.schema.metadata.get(MADE_FROM) == self.made_from:
                checksum = table.schema.metadata[CHECKSUM].decode()
                return self._entry(from_table(table), checksum)

        data = self.source.read(self.part) if self.data is None else self.data
        if self.source.checksum(data) != self.part.crc32:
            raise InputError(
                f"{self.source.path} changed while it was being encoded, or a worker has another "
                "file at that path"
            )
        texts, lines = self.source.rows(data, self.part.first_line)
        batch = self._encode(texts, lines)
        table = batch.to_arrow().append_column(LINE, to_numbers(np.array(lines, np.int64)))
        table = table.replace_schema_metadata({**table.schema.metadata, MADE_FROM: self.made_from})
        # A shard that a power cut left incomplete fails its checksum, and is made again.
        return self._entry(batch._columns, write_table(table, self.path, durable=False))

    def _encode(self, texts: list[str], lines: Sequence[int]) -> Batch:
        def place(row: re.Match[str]) -> str:
            return self.source.place(lines[int(row[1])])

        try:
            return self.recipe.encode(texts)
        except InputError as error:
            raise InputError(ROW_IN_MESSAGE.sub(place, str(error), count=1)) from None

    def _entry(self, columns: Columns, checksum: str) -> dict[str, Any]:
        lengths = unpadded_lengths(columns)
        return {
            "rows": len(columns),
            "tokens": int(lengths.sum()),
            "words": len(columns.words().spans),
            "longest": int(lengths.max(initial=0)),
            "bytes": self.path.stat().st_size,
            "checksum": checksum,
        }


def unpadded_lengths(columns: Columns) -> Array:
    tokens = columns.tokens
    if not tokens.has_padding:
        return tokens.lengths
    return np.diff(offsets_of(tokens.attention_mask)[tokens.row_offsets])
