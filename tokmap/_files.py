"""Files that are replaced whole or not at all, and failures that name the file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokmap._errors import FileError, InputError, InputTypeError, MissingFileError, TokmapError

PathLike = str | os.PathLike[str]
# What a killed process may leave behind.
UNFINISHED = ".tokmap-*.tmp"


def check_path(name: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"{name} must be a path, not {type(path).__name__}")
    return Path(os.path.expanduser(os.fsdecode(path)))


@contextmanager
def file_errors(verb: str, path: PathLike) -> Iterator[None]:
    try:
        yield
    except TokmapError:
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        failure = kind(
            f"cannot {verb} {path}: {os.strerror(error.errno) if error.errno else error}"
        )
        failure.errno = error.errno
        raise failure from None


def read_text(path: Path) -> str:
    try:
        with file_errors("read", path):
            return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from None


def require_regular(verb: str, path: Path) -> None:
    if path.exists() and not path.is_file():
        raise FileError(f"cannot {verb} {path}: it is a folder, a pipe or a device, not a file")


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a path to write, which then takes this one's place.

    Unless `durable`, a power cut may leave the new file incomplete.
    """
    with file_errors("write", path):
        require_regular("write", path)
        target = Path(os.path.realpath(path))
        unfinished = target.with_name(UNFINISHED.replace("*", os.urandom(8).hex()))
        try:
            yield unfinished
            if durable:
                with unfinished.open("r+b") as file:
                    os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(target, unfinished)
            os.replace(unfinished, target)
        finally:
            unfinished.unlink(missing_ok=True)
