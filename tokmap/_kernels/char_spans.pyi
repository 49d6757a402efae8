from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]

def count_chars(offsets: _Array, text: _Array, out: _Array) -> None: ...
def bytes_to_chars(
    offsets: _Array, text: _Array, starts: _Array, counts: _Array, spans: _Array, out: _Array
) -> None: ...
def chars_to_bytes(
    offsets: _Array, text: _Array, starts: _Array, counts: _Array, spans: _Array, out: _Array
) -> int: ...
def trim_spans(offsets: _Array, text: _Array, row_offsets: _Array, spans: _Array) -> None: ...
