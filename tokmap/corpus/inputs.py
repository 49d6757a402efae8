"""From a path to its reader, by the name's ending."""

import os
from pathlib import Path
from typing import Any

from tokmap._errors import InputError, MissingFileError
from tokmap._files import check_path, require_regular
from tokmap.corpus.delimited import open_delimited
from tokmap.corpus.line_files import CODECS, JsonLines, TextFile
from tokmap.corpus.parquet import Parquet
from tokmap.corpus.parts import Input
from tokmap.text.texts import list_rows

# Read as text, these would fail with a message about UTF-8 or give nonsense.
UNREADABLE = (".zip", ".tar", ".tgz", ".7z", ".xlsx", ".xls", ".docx", ".pdf", ".arrow")


def list_paths(given: Any) -> list[Path]:
    """Absolute, since a worker may run in another folder."""
    each = [given] if isinstance(given, str | os.PathLike) else list_rows(given, "paths")
    paths = [Path(os.path.abspath(check_path("each of paths", path))) for path in each]
    if not paths:
        raise InputError("paths names no file")
    for path in paths:
        require_regular("read", path)
        if not path.exists():
            raise MissingFileError(f"cannot read {path}: there is no such file")
    return paths


def open_input(path: Path, column: str) -> Input:
    name = path.with_suffix("") if path.suffix.lower() in CODECS else path
    match name.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return JsonLines(path, column)
        case ".csv":
            return open_delimited(path, ",", column)
        case ".tsv" | ".tab":
            return open_delimited(path, "\t", column)
        case ".parquet" | ".pq":
            return Parquet(path, column)
        case ending if ending in UNREADABLE:
            raise InputError(
                f"{path} is a {ending} file: unpack it, or save it as text, JSON Lines, CSV, TSV "
                "or Parquet"
            )
    return TextFile(path)
