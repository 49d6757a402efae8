"""From running text, or a table with a word in each row, to the rows that get scores."""

import math
import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokmap._errors import InputError
from tokmap.batch.batch import Batch
from tokmap.batch.stored.tables import arrow
from tokmap.cli import spacing
from tokmap.cli.repeats import has_repeats, separates_readings
from tokmap.cli.table_files import TableFile, as_text, read_table
from tokmap.cli.wrapping import is_hard_wrapped, unwrapped
from tokmap.corpus.formats import ENDINGS, UNREADABLE, ending_of, open_input
from tokmap.corpus.line_files import TextFile
from tokmap.text.ragged import Array, offsets_of, owners
from tokmap.tokenizer.tokenizer import Tokenizer

# A text's words, and whether a space follows each.
SpacedText = tuple[tuple[str, ...], tuple[bool, ...]]
# In words. Fewer rows in a run may come from texts that take turns.
SHORTEST_PASSAGE = 3


class TableOptions(NamedTuple):
    """The flags that say how to read a table. None is a flag that was not given."""

    column: str
    id_columns: Sequence[str]
    quoting: bool | None
    unescape: bool | None
    spaces: bool | None
    join_marks: bool | None
    spaces_column: str | None
    repeats: bool


class Passage(NamedTuple):
    """`start` and `line_starts` count the characters of the whole file's unwrapped text."""

    name: str
    text: str
    start: int
    line_starts: Array


class WordRows(NamedTuple):
    """Row i of the table is word `words[i]` of the batch, counted through all its rows, or -1."""

    table: Any
    batch: Batch
    words: Array

    def check_free(self, names: Sequence[str]) -> None:
        if taken := [name for name in names if name in self.table.column_names]:
            raise InputError(f"the table has a column {taken[0]!r} already: pass --prefix")

    def with_scores(self, scores: dict[str, Any], prefix: str, in_bits: bool) -> Any:
        """The table with a column for each `(B, G)` matrix, null where that is NaN."""
        table, offsets = self.table, self.batch.row_word_offsets
        rows, has_word = owners(offsets)[self.words], self.words >= 0
        places = rows[has_word], (self.words - offsets[rows])[has_word]
        for name, matrix in scores.items():
            values = np.full(len(rows), np.nan, np.float32)
            values[has_word] = matrix.cpu().numpy()[places]
            values /= math.log(2) if in_bits and name != "rank" else 1
            column = arrow().array(values, from_pandas=True)
            table = table.append_column(
                prefix + name, column.cast("int32") if name == "rank" else column
            )
        return table


def rows_of_texts(
    paths: Sequence[Path], by_line: bool, unwrap: bool | None, tok: Tokenizer, **options: Any
) -> WordRows:
    passages = [each for path in paths for each in _read_passages(path, by_line, unwrap)]
    batch = tok.encode_batch([passage.text for passage in passages], **options)
    if not len(batch.word_spans):
        raise InputError(f"{paths[0]} has no words")
    lines = [
        np.searchsorted(passage.line_starts, passage.start + encoding.word_spans[:, 0], "right")
        for passage, encoding in zip(passages, batch, strict=True)
    ]
    rows = owners(batch.row_word_offsets)
    words = np.arange(len(rows))
    columns = {
        "file": arrow().array([passage.name for passage in passages]).take(rows),
        "line": np.concatenate(lines),
        "word": words - batch.row_word_offsets[rows],
        "text": [word for encoding in batch for word in encoding.words],
        "n_tokens": np.diff(batch.word_token_offsets),
    }
    return WordRows(arrow().table(columns), batch, words)


def rows_of_tables(
    paths: Sequence[Path], flags: TableOptions, tok: Tokenizer, **options: Any
) -> WordRows:
    """A text that recurs, as for each reader of a story, is one row of the batch."""
    starts: dict[SpacedText, int] = {}
    tables, places, count = [], [], 0
    for path in paths:
        file = read_table(path, flags.column, flags.quoting, flags.unescape)
        table = file.table
        if len(paths) > 1 and "file" not in table.column_names:
            table = table.append_column("file", arrow().repeat(_name(path), len(table)))
        tables.append(table)
        places.append(np.full(len(table), -1))
        for rows, text in _texts(file, flags):
            if text not in starts:
                starts[text], count = count, count + len(rows)
            places[-1][rows] = starts[text] + np.arange(len(rows))
    words, spaces = (list(map(list, each)) for each in zip(*starts, strict=True))
    batch = tok.encode_words(words, spaces=spaces, **options)
    return WordRows(_concatenated(tables), batch, np.concatenate(places))


def _texts(file: TableFile, flags: TableOptions) -> Iterator[tuple[list[int], SpacedText]]:
    """Each text and its rows, which are those that agree in the id columns."""
    names = flags.column, *flags.id_columns
    words, *ids = ([cell.strip() for cell in file.cells(name)] for name in names)
    texts: dict[tuple[str, ...], list[int]] = {}
    for row, (word, *key) in enumerate(zip(words, *ids, strict=True)):
        if word and not all(key):
            empty = flags.id_columns[key.index("")]
            raise file.bad_row(row, f"{empty!r} is empty, so the word is in no text")
        if word:
            texts.setdefault(tuple(key), []).append(row)
    if not texts:
        raise InputError(f"{file.file.path} has no words in the column {flags.column!r}")
    if not flags.repeats:
        _check_repeats(file, words, list(texts.values()))
        _check_ids_do_not_restart(file, texts)
    if flags.spaces_column is None:
        _check_spacing(file, words, flags)
        spaces = dict.fromkeys(range(len(words)), flags.spaces is not False)
    else:
        cells, rows = file.cells(flags.spaces_column), [r for r, word in enumerate(words) if word]
        given = spacing.spaces_in_column([cells[row] for row in rows], flags.spaces_column)
        spaces = dict(zip(rows, given, strict=True))
    for rows in texts.values():
        text = tuple(words[row] for row in rows)
        for at in spacing.unclear_marks(text) if flags.join_marks else ():
            raise file.bad_row(
                rows[at],
                f"only the original text shows which word {text[at]!r} touches: add a column that "
                "says whether a space follows each word, and pass --spaces-column",
            )
        after = (
            spacing.spaces_beside_marks(text) if flags.join_marks else map(spaces.__getitem__, rows)
        )
        yield rows, (text, tuple(after))


def _check_repeats(file: TableFile, words: list[str], texts: list[list[int]]) -> None:
    """A model predicts a second reading from the first, so its scores would be far too low."""
    distinct = {tuple(words[row] for row in rows): rows for rows in reversed(texts)}
    found = [(rows[0], "") for text, rows in distinct.items() if has_repeats(text)]
    for name, values in zip(file.table.column_names, file.table.columns, strict=True):
        cells = as_text(values)
        for text, rows in distinct.items():
            if separates_readings(text, [cells[row] for row in rows]):
                found.append((rows[0], f", perhaps {name!r}"))
    if found:
        row, hint = min(found, key=lambda each: (not each[1], each[0]))
        raise file.bad_row(
            row,
            "the text that starts here repeats its words, as when several readers share one "
            f"--text-id. Add a --text-id for the column that tells them apart{hint}, or pass "
            "--repeats if the text really repeats",
        )


def _check_ids_do_not_restart(file: TableFile, texts: dict[tuple[str, ...], list[int]]) -> None:
    """Texts may take turns word by word, but a later passage with the same id is another text."""
    keys, seen = {row: key for key, rows in texts.items() for row in rows}, set()
    for key, run in groupby(sorted(keys), keys.__getitem__):
        if len(rows := list(run)) >= SHORTEST_PASSAGE:
            if key in seen:
                raise file.bad_row(
                    rows[0],
                    "this --text-id was an earlier passage's too. If the ids start again, as for "
                    "each story, add a --text-id for that column. For one text, sort the table",
                )
            seen.add(key)


def _check_spacing(file: TableFile, words: list[str], flags: TableOptions) -> None:
    if flags.spaces is None and spacing.is_unspaced([word for word in words if word]):
        raise InputError(
            f"{file.file.path} has words of a script that is written without spaces: pass "
            "--no-spaces, --spaces or --spaces-column"
        )
    if flags.spaces is not False and flags.join_marks is None:
        for row, word in enumerate(words):
            if spacing.is_mark(word):
                raise file.bad_row(
                    row,
                    f"{word!r} has a row of its own. Pass --join-marks if such marks touch the "
                    "word beside them, --no-join-marks if they stand between spaces, or "
                    "--spaces-column if a column says where the spaces are",
                )


def _concatenated(tables: list[Any]) -> Any:
    """A column that a file lacks is null in its rows."""
    pa = arrow()
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"the files' columns do not fit one table: {error}") from None


def _name(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def _read_passages(path: Path, by_line: bool, unwrap: bool | None) -> Iterator[Passage]:
    """The file's text, or each of its lines, without the whitespace around it."""
    ending = ending_of(path)
    if ending in ENDINGS:
        raise InputError(f"{path} is a table by its name: pass --column to say where its words are")
    file = open_input(path, "", None if ending in UNREADABLE else "text", None)
    assert isinstance(file, TextFile)
    if not (text := file.text()).strip():
        raise InputError(f"{path} has no words")
    if unwrap is None and not by_line and is_hard_wrapped(text):
        raise InputError(
            f"{path} seems to be hard-wrapped, and a model is surprised by a line break inside a "
            "sentence. Pass --unwrap to join each paragraph's lines, or --no-unwrap to keep them"
        )
    # Spaces at a line's end are invisible, yet the next word would be charged for them.
    lines = [f"{line if unwrap is False else line.rstrip()}\n" for line in text.split("\n")]
    if unwrap:
        lines = unwrapped(lines)
    text, start, line_starts = "".join(lines), 0, offsets_of(list(map(len, lines)))
    for part in text.split("\n") if by_line else [text]:
        if part.strip():
            indent = len(part) - len(part.lstrip())
            yield Passage(_name(path), part.strip(), start + indent, line_starts)
        start += len(part) + 1
