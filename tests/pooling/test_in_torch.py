"""The torch path against the definition, on the CPU and on CUDA where there is one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pooling import definition
from tests.pooling.definition import lengths, plan_from, random_rows, random_values, reducers, rngs

torch = pytest.importorskip("torch")
in_torch = pytest.importorskip("tokmap.pooling.in_torch")

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
formats = st.sampled_from(list(definition.TOLERANCES))


@on_each_device
@given(
    rng=rngs,
    format=formats,
    reducer=reducers,
    length=lengths,
    before=st.sampled_from([(), (0,), (2, 3)]),
    after=st.sampled_from([(), (3,)]),
)
def test_pool_equals_the_definition(device, rng, format, reducer, length, before, after):
    rows, axis = random_rows(rng, 3, length), 1 + len(before)
    values = random_values(rng, (3, *before, length, *after))
    tensor = torch.tensor(values, dtype=getattr(torch, format), device=device)
    found = in_torch.pool(tensor, plan_from(rows, length), reducer, axis, -7.0)
    assert (found.dtype, found.device) == (tensor.dtype, tensor.device)
    expected = definition.pool(values, rows, reducer, axis, -7)
    definition.assert_close(found.double().cpu().numpy(), expected, format)


@on_each_device
@settings(max_examples=150)
@given(rngs, formats, reducers, reducers, st.tuples(lengths, lengths), st.booleans())
def test_attention_equals_the_definition(device, rng, format, query, key, sizes, renormalize):
    queries, keys = (random_rows(rng, 2, size) for size in sizes)
    attention = random_values(rng, (2, 2, *sizes), finite=renormalize)
    if renormalize:
        attention = np.abs(attention)
    tensor = torch.tensor(attention, dtype=getattr(torch, format), device=device)
    plans = plan_from(queries, sizes[0]), query, plan_from(keys, sizes[1]), key
    found = in_torch.pool_attention(tensor, *plans, renormalize, np.nan)
    expected = definition.pool_attention(attention, queries, keys, query, key, renormalize, np.nan)
    definition.assert_close(found.double().cpu().numpy(), expected, format)


ROWS = [[{1: 0.5}, {1: 0.5, 2: 1.0, 4: 1.0}, {}, {3: 1.0}], [{}, {2: 1.0, 3: 1.0}]]


@on_each_device
@pytest.mark.parametrize("reducer", definition.REDUCERS)
def test_gradients_equal_finite_differences(device, reducer):
    plan = plan_from(ROWS, 5)
    values = torch.tensor(np.random.default_rng(0).random((2, 5, 5)), device=device)
    for function in [
        lambda x: in_torch.pool(x, plan, reducer, 1, 0.0),
        lambda x: in_torch.pool_attention(x, plan, reducer, plan, "sum", False, 0.0),
        lambda x: in_torch.pool_attention(x, plan, "mean", plan, reducer, True, 0.0),
    ]:
        assert torch.autograd.gradcheck(function, values.requires_grad_(), nondet_tol=1e-12)


@on_each_device
@pytest.mark.parametrize("reducer", definition.REDUCERS)
def test_values_outside_the_groups_never_reach_a_gradient(device, reducer):
    plan = plan_from(ROWS, 5)
    attention = torch.rand(2, 5, 5, device=device)
    attention[:, 0], attention[:, :, 0], attention[1, :, 4] = np.nan, np.inf, np.nan
    outside = ~attention.isfinite()
    attention.requires_grad_()
    pooled = in_torch.pool_attention(attention, plan, reducer, plan, reducer, True, 0.0)
    pooled.square().sum().backward()
    assert attention.grad.isfinite().all()
    assert (attention.grad[outside] == 0).all()


@pytest.mark.parametrize("reducer", definition.REDUCERS)
def test_no_value_is_read_on_the_host(reducer):
    # A tensor on the meta device has no values, so whatever waited for one would fail.
    plan = plan_from(ROWS, 5)
    attention = torch.empty(2, 3, 5, 5, device="meta")
    pooled = in_torch.pool_attention(attention, plan, reducer, plan, reducer, True, 0.0)
    assert pooled.shape == (2, 3, 4, 4)


@needs_cuda
@pytest.mark.parametrize("reducer", definition.REDUCERS)
def test_a_second_call_does_not_synchronise(reducer):
    arguments = plan_from(ROWS, 5), reducer, plan_from(ROWS, 5), reducer, True, 0.0
    attention = torch.rand(2, 3, 5, 5, device="cuda")
    first = in_torch.pool_attention(attention, *arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = in_torch.pool_attention(attention, *arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(first, second)


def test_a_plan_first_used_in_inference_mode_still_gives_gradients():
    plan, values = plan_from(ROWS, 5), torch.ones(2, 5, requires_grad=True)
    with torch.inference_mode():
        in_torch.pool(values, plan, "sum", 1, 0.0)
    in_torch.pool(values, plan, "sum", 1, 0.0).sum().backward()
    assert values.grad.tolist() == [[0, 1, 1, 1, 1], [0, 0, 1, 1, 0]]
