"""The shortcut for small arrays against the general way, which `out=` takes."""

import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokmap
from tests.pooling.definition import reducers, rngs
from tests.support import reference
from tokmap._kernels.pooling import FORMATS
from tokmap._kernels.small_pooling import pool_small

LENGTH = 6


@pytest.fixture(scope="module")
def groups():
    return reference("bert").encode_batch(["a snowboarders", "b"], padding=True).groups()


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("library", ["numpy", "torch"])
@given(
    rng=rngs,
    format=st.sampled_from(FORMATS),
    reducer=reducers,
    key=st.none() | reducers,
    axis=st.sampled_from([2, 3, -1, -2]),
    step=st.integers(1, 2),
)
def test_small_calls_give_the_bits_of_the_general_way(
    groups, library, rng, format, reducer, key, axis, step
):
    values = rng.normal(size=(3, 2, LENGTH, LENGTH * step))
    if library == "torch":
        torch = pytest.importorskip("torch")
        values, like = torch.from_numpy(values).to(getattr(torch, format)), torch.zeros_like
    else:
        values, like = values.astype(format.lstrip("b")), np.zeros_like
    values, plan = values[1:, ..., ::step].swapaxes(2, 1 + step), groups._plan
    if key is None:
        found = pool_small(values, -3, axis, plan, reducer)
        expected = tokmap.pool(values, groups, reducer, axis=axis, fill=-3, out=like(found))
    else:
        found = pool_small(values, -3, -2, plan, reducer, plan, key, step == 2)
        options = {"query": reducer, "key": key, "renormalize": step == 2, "fill": -3}
        expected = tokmap.pool_attention(values, groups, **options, out=like(found))
    assert (found == expected).all()


UNUSUAL = {
    "negated view": lambda torch, x: torch.complex(x, -x).conj().imag,
    "parameter": lambda torch, x: torch.nn.Parameter(x, requires_grad=False),
    "nine axes": lambda torch, x: x[(..., *[None] * 6)],
    "large": lambda torch, x: x[..., None].expand(-1, -1, -1, 10_000),
}


@pytest.mark.parametrize("kind", UNUSUAL)
def test_unusual_tensors_take_the_general_way(torch, groups, kind):
    plain = torch.rand(2, LENGTH, 3)
    values = UNUSUAL[kind](torch, plain)
    assert pool_small(values, 0, 1, groups._plan, "mean") is None
    found = tokmap.pool(values, groups).reshape(2, 2, 3, -1)[..., 0]
    torch.testing.assert_close(found, tokmap.pool(plain, groups))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_tensors_without_plain_memory_are_not_read(torch, groups):
    plain = torch.rand(2, LENGTH, 3)
    freed = plain.clone()
    freed.untyped_storage().resize_(0)
    others = plain.to_sparse(), torch.nested.as_nested_tensor(plain), plain.to("meta"), freed
    for values in (*others, plain.int(), plain.to(torch.float8_e5m2), plain.cfloat()):
        assert pool_small(values, 0, 1, groups._plan, "mean") is None


def test_the_result_owns_its_memory(torch, groups):
    results = [tokmap.pool(torch.full((2, LENGTH, 50), i + 0.5), groups)[0] for i in range(50)]
    gc.collect()
    assert [result.unique().tolist() for result in results] == [[i + 0.5] for i in range(50)]
