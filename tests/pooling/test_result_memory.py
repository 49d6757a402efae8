import mmap
import pickle

import numpy as np
import pytest

import tokmap
from tests.support import reference


@pytest.mark.skipif(not hasattr(mmap, "MADV_FREE"), reason="results are reused on Linux and macOS")
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_memory_is_reused_only_once_nothing_holds_it(library):
    convert = np.asarray if library == "numpy" else pytest.importorskip("torch").from_numpy
    batch = reference("bert").encode_batch(["a snowboarders", "b"], padding=True)

    def pooled(value):
        values = convert(np.full((2, 6, 1_100_000), value, np.float32))
        return tokmap.pool(values, batch, fill=-value)

    def address(result):
        return np.asarray(result).ctypes.data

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


def test_groups_pickle():
    groups = reference("bert").encode_batch(["a snowboarders"]).groups(rest="keep")
    restored, values = pickle.loads(pickle.dumps(groups)), np.arange(6.0)[None]
    assert restored.labels(0) == ["[CLS]", "a", "snowboarders", "[SEP]"]
    assert tokmap.pool(values, restored).tolist() == [[0, 1, 3, 5]]
