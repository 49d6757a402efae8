"""The kernels against the definition, on plans of any kind."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.pooling import definition
from tests.pooling.definition import lengths, plan_from, random_rows, random_values, reducers, rngs
from tokmap._kernels.pool.jobs import CheckedPlan, Job, uses_vectors
from tokmap.groups.rules import components

GUARD = 0x5A
PATHS = ["on", "off"]
FORMATS = list(definition.TOLERANCES)


@pytest.fixture(params=PATHS)
def simd(request, monkeypatch):
    monkeypatch.setenv("TOKMAP_SIMD", request.param)
    if request.param != "off" and not uses_vectors():
        pytest.skip("this processor has neither AVX2 nor NEON")


def store(values, format):
    if format == "bfloat16":
        return (values.astype(np.float32).view(np.int32) >> 16).astype(np.int16)
    return values.astype(format)


def load(stored):
    if stored.dtype == np.int16:
        stored = (stored.astype(np.int32) << 16).view(np.float32)
    return stored.astype(np.float64)


def laid_out(rng, shape, dtype):
    """An array that is plain or else transposed, reversed, stepped or unaligned; and its memory."""
    is_plain = rng.random() < 0.5
    order = np.arange(len(shape)) if is_plain else rng.permutation(len(shape))
    steps = [1 if is_plain else rng.choice([1, 1, -1, 2]) for _ in shape]
    whole = [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    memory = np.full(np.prod(whole) * dtype.itemsize + 128, GUARD, np.uint8)
    array = np.ndarray(whole, dtype, memory, 64 if is_plain else 64 + rng.integers(2))
    return array[tuple(slice(None, None, step) for step in steps)].transpose(
        order.argsort()
    ), memory


def run(rng, values, shape, format, fill, *arguments):
    """Run a job on any layout, cut anywhere, and see that it writes nothing but its target."""
    stored = store(values, format)
    source, _ = laid_out(rng, stored.shape, stored.dtype)
    source[...] = stored
    target, memory = laid_out(rng, shape, stored.dtype)
    job = Job(source, target, format, fill, rng.random() < 0.5, *arguments)
    for start, stop in itertools.pairwise([0, *sorted(rng.integers(job.lines + 1, size=2)), None]):
        job.run(start, job.lines if stop is None else stop)
    result = load(target)
    target[...] = np.full(8, GUARD, np.uint8).view(stored.dtype)[0]
    assert (memory == GUARD).all()
    return result


@pytest.mark.usefixtures("simd")
@pytest.mark.parametrize("format", FORMATS)
@given(
    rng=rngs,
    reducer=reducers,
    length=lengths,
    before=st.sampled_from([(), (0,), (1,), (2, 5), (11,)]),
    after=st.sampled_from([(), (), (1,), (3,), (2, 4), (19,), (70,)]),
    fill=st.sampled_from([0, np.nan, -2]),
)
def test_pool_equals_the_definition(format, rng, reducer, length, before, after, fill):
    rows, axis = random_rows(rng, 2, length), 1 + len(before)
    values = random_values(rng, (2, *before, length, *after))
    expected = definition.pool(values, rows, reducer, axis, fill)
    plan = plan_from(rows, length).checked
    found = run(rng, values, expected.shape, format, fill, axis, plan, reducer)
    definition.assert_close(found, expected, format)


@pytest.mark.usefixtures("simd")
@pytest.mark.parametrize("format", FORMATS)
def test_attention_equals_the_definition_for_every_pair_of_reducers(format):
    rng = np.random.default_rng(0)
    for query, key in itertools.product(definition.REDUCERS, repeat=2):
        queries, keys = random_rows(rng, 2, 11), random_rows(rng, 2, rng.choice([19, 80]))
        attention = random_values(rng, (2, 3, 11, 80))
        expected = definition.pool_attention(attention, queries, keys, query, key, fill=-7)
        plans = plan_from(queries, 11).checked, query, plan_from(keys, 80).checked, key
        found = run(rng, attention, expected.shape, format, -7, 2, *plans)
        definition.assert_close(found, expected, format)


@pytest.mark.usefixtures("simd")
def test_an_empty_key_group_takes_no_share_of_a_renormalized_row():
    rng, attention = np.random.default_rng(0), np.array([[[0.25, 0.75], [0.5, 0.5]]])
    queries, keys = (plan_from([row], 2).checked for row in ([{0: 1, 1: 1}], [{0: 1}, {}, {1: 1}]))
    for query, key in itertools.product(definition.REDUCERS, repeat=2):
        found = run(rng, attention, (1, 1, 3), "float32", -7, 1, queries, query, keys, key, True)
        assert found[0, 0, 1] == -7
        assert found[0, 0, ::2].sum() == pytest.approx(1), (query, key)


def assert_close_but_for_ties(found, expected, format, query, key):
    # Rounding decides between x and -x.
    if query == "absmax" and key in ("sum", "mean", "logsumexp"):
        found, expected = abs(found), abs(expected)
    definition.assert_close(found, expected, format)


@pytest.mark.usefixtures("simd")
@settings(max_examples=3 * settings().max_examples // 2)
@given(
    rng=rngs,
    format=st.sampled_from(FORMATS),
    query=reducers,
    key=reducers,
    sizes=st.tuples(lengths, lengths),
    heads=st.sampled_from([(), (0,), (2,), (2, 3)]),
    renormalize=st.booleans(),
)
def test_attention_equals_the_definition(rng, format, query, key, sizes, heads, renormalize):
    queries, keys = (random_rows(rng, 2, size) for size in sizes)
    attention = random_values(rng, (2, *heads, *sizes), finite=renormalize)
    if renormalize:
        attention = np.abs(attention)
    expected = definition.pool_attention(attention, queries, keys, query, key, renormalize, np.nan)
    plans = plan_from(queries, sizes[0]).checked, query, plan_from(keys, sizes[1]).checked, key
    found = run(rng, attention, expected.shape, format, np.nan, 1 + len(heads), *plans, renormalize)
    assert_close_but_for_ties(found, expected, format, query, key)


@pytest.mark.usefixtures("simd")
@pytest.mark.parametrize("format", FORMATS)
def test_rows_wider_than_a_chunk(format):
    rng = np.random.default_rng(1)
    rows, values = random_rows(rng, 2, 9), random_values(rng, (2, 9, 2051))
    expected = definition.pool(values, rows, "mean", fill=3)
    for _ in range(4):
        found = run(rng, values, expected.shape, format, 3, 1, plan_from(rows, 9).checked, "mean")
        definition.assert_close(found, expected, format)


@pytest.mark.usefixtures("simd")
@pytest.mark.parametrize("format", ["float16", "bfloat16"])
def test_every_half_is_read_and_rounded_exactly(format):
    every = np.arange(1 << 16, dtype=np.uint16)
    rng = np.random.default_rng(2)
    others = np.concatenate([every, np.roll(every, 1), rng.permutation(every)])
    bits = np.stack([np.tile(every, 3), others])[None]
    source = bits.view(np.int16 if format == "bfloat16" else np.float16)
    target = np.empty_like(source[:, :1])
    plan = plan_from([[{0: 1, 1: 1}]], 2).checked
    for reducer, divisor in [("sum", 1), ("mean", 2)]:
        Job(source, target, format, 0, False, 1, plan, reducer).run(0, 1)
        with np.errstate(all="ignore"):
            exact = load(source).astype(np.float32).sum(1, keepdims=True) / np.float32(divisor)
            if format == "float16":
                expected = exact.astype(np.float16)
            else:
                expected = exact.astype(pytest.importorskip("ml_dtypes").bfloat16).astype(float)
            np.testing.assert_array_equal(load(target), expected)


@pytest.mark.usefixtures("simd")
@given(
    rng=rngs,
    format=st.sampled_from(FORMATS),
    query=reducers,
    key=reducers,
    length=st.sampled_from([15, 16, 17, 32, 33, 70, 150]),
)
def test_attention_between_words_equals_the_definition(rng, format, query, key, length):
    queries, keys = definition.word_rows(rng, 2, 12), definition.word_rows(rng, 2, length)
    attention = random_values(rng, (2, 2, 12, length))
    expected = definition.pool_attention(attention, queries, keys, query, key, fill=-7)
    plans = plan_from(queries, 12).checked, query, plan_from(keys, length).checked, key
    found = run(rng, attention, expected.shape, format, -7, 2, *plans)
    assert_close_but_for_ties(found, expected, format, query, key)


@pytest.mark.usefixtures("simd")
@pytest.mark.parametrize("reducer", ["max", "min", "absmax"])
def test_of_two_zeros_the_first_wins(reducer):
    """Processors' own instructions for a maximum differ in this."""
    source = np.zeros((1, 2, 16), np.float32)
    source[0, 0, ::2] = source[0, 1, 1::2] = -0.0
    target, plan = np.empty_like(source[:, :1]), plan_from([[{0: 1, 1: 1}]], 2).checked
    Job(source, target, "float32", 0, False, 1, plan, reducer).run(0, 1)
    assert target.tobytes() == source[:, :1].tobytes()


@pytest.mark.parametrize("rows", [random_rows, definition.word_rows])
@pytest.mark.parametrize("key", ["sum", "mean"])
@pytest.mark.parametrize("format", ["float16", "bfloat16", "float32"])
def test_every_path_gives_the_same_bits(monkeypatch, rows, key, format):
    monkeypatch.delenv("TOKMAP_SIMD", raising=False)
    if not uses_vectors():
        pytest.skip("this processor has only the portable path, so there is nothing to compare")
    rng = np.random.default_rng(3)
    plan = plan_from(rows(rng, 9, 90), 90)
    attention = store(rng.random((9, 2, 90, 90)), format)
    results = np.empty((len(PATHS), 9, 2, plan.shape[1], plan.shape[1]), attention.dtype)
    for result, setting in zip(results, PATHS, strict=True):
        monkeypatch.setenv("TOKMAP_SIMD", setting)
        assert uses_vectors() == (setting != "off")
        arguments = plan.checked, "mean", plan.checked, key, key == "mean"
        job = Job(attention, result, format, 0, True, 2, *arguments)
        job.run(0, job.lines)
    assert (results == results[0]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_l2_and_logsumexp_neither_overflow_nor_vanish(dtype):
    scales = np.array([np.finfo(dtype).max / 8, np.finfo(dtype).tiny * 8], dtype)
    plan, result = plan_from([[{0: 1, 1: 1}]], 2).checked, np.empty((1, 1, 2), dtype)
    for reducer, values, expected in [
        ("l2", [3 * scales, -4 * scales], 5 * scales),
        ("logsumexp", [[1000, -1000]] * 2, np.log(2) + np.array([1000, -1000])),
    ]:
        Job(np.array([values], dtype), result, dtype.__name__, 0, False, 1, plan, reducer).run(0, 1)
        np.testing.assert_allclose(result[0, 0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "arrays",
    [
        ([], [0], [], []),
        ([0], [], [], []),
        ([1, 1], [0, 1], [0], [1]),
        ([0, 2], [0, 1], [0], [1]),
        ([0, 5, 1], [0, 1], [0], [1]),
        ([0, 2], [0, 9, 1], [0], [1]),
        ([0, 1], [0, 2], [0], [1]),
        ([0, 1], [0, 1], [-1], [1]),
        ([0, 1], [0, 1], [4], [1]),
        ([0, 1], [0, 1], [0], []),
    ],
)
def test_a_broken_plan_is_refused(arrays):
    with pytest.raises(ValueError, match=r"offsets|position"):
        CheckedPlan(*arrays, 4)


@pytest.mark.parametrize(
    ("source", "target", "format"),
    [
        ((1, 2, 4), (1, 1, 4), "float32"),
        ((2, 3, 4), (2, 1, 4), "float32"),
        ((1, 3, 4), (1, 2, 4), "float32"),
        ((1, 3, 4), (1, 1, 5), "float32"),
        ((1, 3, 4), (1, 1), "float32"),
        ((1, 3, 4), (1, 1, 4), "float64"),
    ],
)
def test_arrays_that_do_not_fit_the_plan_are_refused(source, target, format):
    arrays = np.zeros(source, np.float32), np.zeros(target, np.float32)
    with pytest.raises(ValueError, match="do not fit"):
        Job(*arrays, format, 0, False, 1, plan_from([[{2: 1}]], 3).checked, "sum")


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11))))
def test_join_finds_the_least_item_of_each_component(edges):
    expected = list(range(12))
    for edge in edges:
        low, high = sorted(expected[item] for item in edge)
        expected = [low if root == high else root for root in expected]
    roots = components(12, *np.array(edges, np.int64).reshape(-1, 2).T.copy())
    assert roots.tolist() == expected
