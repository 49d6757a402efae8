from typing import Any

from numpy.typing import NDArray

from tokmap._kernels.pieces import Pieces
from tokmap._kernels.stream import Stream

_Array = NDArray[Any]

def align(
    table: Pieces,
    stream: Stream,
    text_offsets: _Array,
    text: _Array,
    joined_offsets: _Array,
    joined: _Array,
    ids: _Array,
    starts: _Array,
    counts: _Array,
    chosen: _Array,
    trim: bool,
    strict: bool,
    split_special: bool,
    opening_id: int,
    spans: _Array,
    special: _Array,
    outcomes: _Array,
    stops: _Array,
) -> None: ...
