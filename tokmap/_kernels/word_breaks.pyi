from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]

def find_words(
    text_offsets: _Array,
    utf8: _Array,
    hole_offsets: _Array,
    holes: _Array,
    at_whitespace: bool,
    keep_blank: bool,
    marks: _Array,
    offsets: _Array,
    spans: _Array,
) -> None: ...
