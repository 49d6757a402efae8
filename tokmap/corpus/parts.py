"""An input file is cut into parts, and each part becomes one shard."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tokmap._errors import InputError

# A part ends with the row that reaches either limit, so no later row can move its end.
PART_BYTES = 2 << 20
PART_ROWS = 1 << 15


class Part(NamedTuple):
    """`start` and `size` count decompressed bytes, or a Parquet file's rows."""

    start: int
    size: int
    first_line: int
    crc32: int


@dataclass(frozen=True)
class Input(ABC):
    """One file and how it is read."""

    path: Path
    part_bytes: int = field(default=PART_BYTES, kw_only=True)

    line_noun = "line"

    @abstractmethod
    def stream(self) -> Iterator[tuple[Part, Any]]:
        """Each part in turn, with its data. There is at least one."""

    @abstractmethod
    def can_seek(self, parts: Sequence[Part]) -> bool:
        """Whether a part can be read without reading all that comes before it."""

    @abstractmethod
    def read(self, part: Part) -> Any:
        """The data that is now in this part's place."""

    @abstractmethod
    def checksum(self, data: Any) -> int: ...

    @abstractmethod
    def rows(self, data: Any, first_line: int) -> tuple[list[str], Sequence[int]]:
        """A part's texts, and the line on which each starts."""

    def place(self, line: int) -> str:
        return f"{self.path}, {self.line_noun} {line}"

    def bad_row(self, line: int, cause: str) -> InputError:
        return InputError(f"{self.place(line)}: {cause}")


def find_column(names: Sequence[str], column: str) -> list[int]:
    """The columns of this name, in any letter case if none matches exactly."""
    exact = [index for index, name in enumerate(names) if name == column]
    return exact or [i for i, name in enumerate(names) if name.casefold() == column.casefold()]


def column_error(names: Sequence[str], column: str) -> str:
    if len(find_column(names, column)) > 1:
        return f"several columns are named {column!r}"
    shown = [repr(name if len(name) <= 40 else f"{name[:40]}...") for name in names[:50]]
    listed = ", ".join(shown) + ", ..." * (len(names) > 50)
    return f"there is no column {column!r}; the columns are {listed or 'none'}"
