"""Every error is a TokmapError and the fitting built-in."""

import importlib
from typing import Any


class TokmapError(Exception):
    """Base of every error that tokmap raises."""


class AlignmentError(TokmapError, ValueError):
    """Ids or words do not fit the text they were given with."""


class InputError(TokmapError, ValueError):
    """An argument or a file holds a value that cannot be used."""


class InputTypeError(TokmapError, TypeError):
    """An argument is of the wrong kind."""


class OutOfRangeError(TokmapError, IndexError):
    """An index points past what it counts."""


class UnknownIdError(InputError, OutOfRangeError):
    """An id is outside the vocabulary: a bad value, and an index out of range."""


class FileError(TokmapError, OSError):
    """A file or a download cannot be read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A path or a Hub name leads nowhere."""


class MissingExtraError(TokmapError, ImportError):
    """An optional package is not installed."""


def import_extra(module: str, extra: str) -> Any:
    """Import an optional module, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module.partition('.')[0]}, which tokmap's '{extra}' extra brings: "
            f"run pip install '.[{extra}]' in tokmap's folder ({error})"
        ) from error
