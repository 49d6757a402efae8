"""bfloat16 on a CPU: no score and no sum is rounded to it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

import tokmap
from tests.attention.definition import draw, mixed, new_groups
from tests.pooling.definition import rngs
from tokmap.attention import cpu
from tokmap.attention.pooling import Axis, Backward, BlockPooling
from tokmap.attention.products import PANEL, Factor


@given(rngs)
def test_any_part_of_a_factor_gives_the_product_in_float64(rng):
    top, left = PANEL * rng.integers(2, size=2)
    lines, inner, columns = rng.integers(1, rng.choice([4, 20, 300], 3))
    shape = 2, 3, top + inner + rng.integers(3), left + columns + rng.integers(3)
    first, second = (
        torch.tensor(rng.normal(size=x)).bfloat16() for x in ((2, lines, inner), shape)
    )
    part = slice(top, top + inner), slice(left, left + columns)
    out = torch.full((2, lines, columns), torch.nan)
    Factor(second, first.dtype).multiply(first, (1, slice(1, 3)), out, *part, scale=0.5)
    expected = first.double() @ second[1, 1:, *part].double() / 2
    torch.testing.assert_close(out, expected.float(), atol=5e-5, rtol=1e-5)


@settings(max_examples=settings().max_examples // 7)
@given(rngs, st.sets(st.sampled_from(["causal", "window", "padding"])), st.booleans())
def test_a_layer_equals_the_whole_matrix(rng, used, is_backward):
    count, size = int(rng.integers(130, 200)), int(rng.integers(2, 20))
    scores, v, weights = draw(rng, used, rows=2, count=count, size=size, dtype=torch.bfloat16)
    groups, whole = new_groups(rng, 2, count), weights(scores.q, scores.k)
    pooling, expected = BlockPooling(*(Axis(groups._plan, x) for x in ("mean", "sum"))), whole
    if is_backward:
        gradient = torch.tensor(rng.normal(size=(*whole.shape[:3], v.shape[3]))).bfloat16()
        pooling.backward = Backward(gradient, v, None)
        expected = whole * mixed(gradient.float(), v.mT)
    assert cpu.can_use_cpu_kernel(scores, pooling, v)
    output = cpu.run_on_cores(scores, pooling, None if is_backward else v)
    np.testing.assert_allclose(pooling.result, tokmap.pool_attention(expected, groups), atol=2e-6)
    if not is_backward:
        torch.testing.assert_close(output.float(), mixed(whole, v), atol=2e-2, rtol=1e-2)
