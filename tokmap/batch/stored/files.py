"""A table as one Arrow IPC file, sealed with a checksum of all its other bytes."""

import re
import zlib
from pathlib import Path
from typing import Any

from tokmap._errors import InputError
from tokmap._files import PathLike, check_path, file_errors, replacing, require_regular
from tokmap.batch.columns import Columns
from tokmap.batch.stored.tables import VERSION, arrow, check_format, from_table, to_table

MAGIC = b"ARROW1"
CHECKSUM = b"tokmap.checksum"
# The schema is at the file's start and again in its footer. Arrow writes a string's length before
# it, and no other metadata holds the NULs of that length.
DIGITS = re.compile(rb"\x0e\0\0\0crc32:([0-9a-f]{8})")
BLOCK_BYTES = 1 << 24


def save(columns: Columns, path: PathLike) -> None:
    write_table(to_table(columns), check_path("path", path))


def load(path: PathLike) -> Columns:
    path = check_path("path", path)
    return from_table(read_table(path), str(path))


def write_table(table: Any, path: Path, *, durable: bool = True) -> str:
    """Returns the checksum."""
    pa = arrow()
    table = table.replace_schema_metadata({**table.schema.metadata, CHECKSUM: "crc32:00000000"})
    with replacing(path, durable=durable) as unfinished:
        with pa.OSFile(str(unfinished), "wb") as sink, pa.ipc.new_file(sink, table.schema) as file:
            file.write_table(table)
        return seal(unfinished)


def seal(path: Path) -> str:
    digits, places = _checksum(memoryview(_map(path)))
    with path.open("r+b") as file:
        for place in places:
            file.seek(place)
            file.write(digits)
    return f"crc32:{digits.decode()}"


def read_table(path: Path) -> Any:
    """The mapped table, once the file is known to be as it was written."""
    pa = arrow()
    with file_errors("read", path):
        require_regular("read", path)
        mapped = _map(path)
    data = memoryview(mapped)
    if bytes(data[: len(MAGIC)]) != MAGIC:
        raise InputError(f"{path} is not a stored batch: it is no Arrow IPC file")
    if bytes(data[-len(MAGIC) :]) != MAGIC:
        raise InputError(f"{path} is cut short: its end is missing")
    try:
        file = pa.ipc.open_file(mapped)
        _check_sealed(path, data, file.schema.metadata or {})
        return file.read_all()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _check_sealed(path: Path, data: memoryview, metadata: dict[bytes, bytes]) -> None:
    if VERSION not in metadata:
        raise InputError(f"{path} is an Arrow file, but not a stored batch")
    check_format(metadata, str(path))
    digits, places = _checksum(data)
    if [bytes(data[place : place + len(digits)]) for place in places] != [digits, digits]:
        raise InputError(
            f"{path} is damaged or was altered: its checksum does not match. If another program "
            "wrote it on purpose, read it with pyarrow and pass the table to Batch.from_arrow"
        )


def _map(path: Path) -> Any:
    # The mapping outlives the descriptor, so any number of files can stay loaded.
    with arrow().memory_map(str(path)) as file:
        return file.read_buffer()


def _checksum(data: memoryview) -> tuple[bytes, list[int]]:
    """The CRC-32 of the file less the two copies of its digits, and where those are."""
    footer_end = len(data) - len(MAGIC) - 4
    footer = footer_end - int.from_bytes(data[footer_end : footer_end + 4], "little")
    first, second = DIGITS.search(data, 0, max(footer, 0)), DIGITS.search(data, max(footer, 0))
    if first is None or second is None:
        return b"", []
    crc = 0
    for part in (
        data[: first.start(1)],
        data[first.end() : second.start(1)],
        data[second.end() :],
    ):
        for start in range(0, len(part), BLOCK_BYTES):
            crc = zlib.crc32(part[start : start + BLOCK_BYTES], crc)
    return b"%08x" % crc, [first.start(1), second.start(1)]
