import mmap

import numpy as np
import pytest

import tokmap
from tests.support import reference
from tokmap import _memory

pytestmark = pytest.mark.skipif(
    not hasattr(mmap, "MADV_FREE"), reason="memory is reused on Linux and macOS"
)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_memory_is_reused_only_once_nothing_holds_it(library):
    convert = np.asarray if library == "numpy" else pytest.importorskip("torch").from_numpy
    batch = reference("bert").encode_batch(["a snowboarders", "b"], padding=True)

    def pooled(value):
        values = convert(np.full((2, 6, 1_100_000), value, np.float32))
        return tokmap.pool(values, batch, fill=-value)

    def address(result):
        return np.asarray(result).ctypes.data

    _memory._spares.clear()
    part = pooled(1)[1:, 1]
    second = pooled(2)
    assert (part == -1).all()
    place = address(second)
    del second
    third = pooled(3)
    assert address(third) == place
    assert (third[0] == 3).all()
    assert (third[1, 1] == -3).all()
    assert (part == -1).all()


def test_large_columns_outlive_their_batch_and_stay_read_only():
    tokenizer = reference("bert")

    def encoded(text):
        return tokenizer.encode_batch([text * 1000] * 600)

    spans, ids = encoded("é bb ").char_spans, encoded("a b ").ids
    assert min(spans.nbytes, ids.nbytes) > _memory.MIN_BYTES
    expected = spans.copy(), ids.copy()
    later = encoded("ccc ô ")
    assert later.word_spans[-2:].tolist() == [[5994, 5997], [5998, 5999]]
    assert (later.ids.reshape(600, -1) == later[0].ids).all()
    assert (later.char_spans.reshape(600, -1, 2)[:, [0, -1]] == -1).all()
    for column, copy in zip((spans, ids), expected, strict=True):
        np.testing.assert_array_equal(column, copy)
        with pytest.raises(ValueError, match="WRITEABLE"):
            column.flags.writeable = True


@pytest.mark.parametrize(("count", "size", "kept"), [(20, 5 << 20, 16), (3, 400 << 20, 2)])
def test_spare_memory_is_bounded(count, size, kept):
    _memory._spares.clear()
    arrays = [_memory.empty((size,), np.uint8) for _ in range(count)]
    arrays.clear()
    assert len(_memory._spares) == kept
