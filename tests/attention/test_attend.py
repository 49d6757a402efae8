"""`attend` and the CPU's kernels against whole attention matrices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokmap
from tests.pooling.definition import reducers, rngs
from tokmap.attention import blocks
from tokmap.attention.masks import Band
from tokmap.attention.pooling import Axis, BlockPooling
from tokmap.attention.scores import Scores


def new_groups(rng, length, side="right"):
    rows = [rng.integers(70, 90, size).tolist() for size in (length, rng.integers(1, length + 1))]
    batch = tokmap.load("chess:uci").align(rows).pad(side=side)
    return batch.groups(rng.integers(-1, rng.integers(1, 12), (2, length)))


def whole_attention(q, k, keys, causal=False, scale=None, mask=True, bias=0, softcap=None):
    scores = (
        q @ np.repeat(k, q.shape[1] // k.shape[1], 1).swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
    )
    scores = (np.tanh(scores / softcap) * softcap if softcap else scores) + bias
    allowed = (keys._batch.matrix("attention_mask")[:, None, None] != 0) & mask
    powers = np.exp(scores) * (allowed & (np.tri(*scores.shape[2:], dtype=bool) | (not causal)))
    return powers / np.maximum(powers.sum(3, keepdims=True), 1e-300)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@given(
    rngs,
    reducers,
    reducers,
    st.booleans(),
    st.sets(st.sampled_from(["scale", "mask", "bias", "softcap"])),
)
def test_it_equals_pooling_the_whole_matrix(library, rng, query, key, causal, used):
    convert = np.asarray if library == "numpy" else pytest.importorskip("torch").tensor
    queries = new_groups(rng, 13, rng.choice(["left", "right"]))
    keys, count = (queries, 13) if causal else (new_groups(rng, 9, "left"), 9)
    q, k = rng.normal(size=(2, 4, 13, 5)), rng.normal(size=(2, rng.choice([1, 2, 4]), count, 5))
    options = {
        "scale": 1.5,
        "softcap": 0.7,
        "mask": rng.random((13, count)) < 0.4,
        "bias": rng.normal(size=(4, 1, count)),
    }
    options = {name: options[name] for name in used}
    whole = whole_attention(q, k, keys, causal, **options)
    options = {name: convert(each) if np.ndim(each) else each for name, each in options.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "CPU_QUERIES", 4)
        found = tokmap.attend(
            convert(q), convert(k), queries, keys, causal=causal, query=query, key=key, **options
        )
    expected = tokmap.pool_attention(whole, queries, keys, query=query, key=key)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_causal_block_may_see_only_keys_long_before_it():
    torch = pytest.importorskip("torch")
    groups = tokmap.load("chess:uci").align([[70] * 300]).groups(np.arange(300)[None] // 150)
    q = torch.zeros(1, 1, 300, 4)
    found = tokmap.attend(q, q, groups, causal=True, mask=torch.arange(300) < 2, softcap=1.0)
    np.testing.assert_allclose(found[0, 0], [[1, 0], [1, 0]], atol=1e-6)


@given(
    rngs,
    st.sampled_from(["sum", "mean", "last"]),
    st.sampled_from(["sum", "mean", "first"]),
    st.sets(st.sampled_from(["causal", "mask", "head_weights", "threads", "spans"])),
)
def test_the_kernels_equal_pooling_the_whole_matrix(rng, query, key, used):
    torch = pytest.importorskip("torch")
    from tokmap.attention import cpu

    groups, key_heads = new_groups(rng, 21), rng.choice([1, 2, 6])
    if "spans" in used:  # runs of tokens, as words and sentences are
        groups = groups._batch.groups(np.sort(rng.integers(-1, 4, (2, 21))))
    q, k, v = (rng.normal(size=(2, heads, 21, 5)) for heads in (6, key_heads, key_heads))
    is_real, ages = groups._batch.matrix("attention_mask") != 0, np.arange(21)[:, None] - range(21)
    mask = is_real[:, None, None] & (abs(ages) < (6 if "mask" in used else 21))
    shares = rng.normal(size=6) if "head_weights" in used else None
    whole = whole_attention(q, k, groups, "causal" in used, 0.6, mask)
    expected = tokmap.pool_attention(whole, groups, query=query, key=key)
    output = whole @ np.repeat(v, 6 // key_heads, 1)

    q, k, v = (torch.tensor(each, dtype=torch.float32) for each in (q, k, v))
    scores = Scores(q, k, 0.6, Band.causal(21) if "causal" in used else None, [torch.tensor(mask)])
    pooling = BlockPooling(Axis(groups._plan, query), Axis(groups._plan, key))
    if shares is not None:
        pooling.head_weights = torch.tensor(shares, dtype=torch.float32)
        expected = np.einsum("bhqk,h->bqk", expected, shares)[:, None]
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "MAX_QUERIES", rng.integers(1, 22))
        patch.setattr(cpu, "MIN_ROWS", rng.integers(1, 100))
        patch.setattr(cpu, "BLOCK_ELEMENTS", 1)
        patch.setattr(cpu, "MIN_ELEMENTS_FOR_THREADS", 0 if "threads" in used else 1 << 30)
        assert cpu.can_use_cpu_kernel(scores, pooling, v)
        found = cpu.run_on_cores(scores, pooling, v)
    assert torch.get_num_threads() == threads
    np.testing.assert_allclose(pooling.result, expected, atol=2e-5)
    np.testing.assert_allclose(
        found.transpose(1, 2)[is_real], output.swapaxes(1, 2)[is_real], atol=1e-5
    )


def test_gradients_in_torch_and_jax():
    torch, jax, rng = (
        pytest.importorskip("torch"),
        pytest.importorskip("jax"),
        np.random.default_rng(0),
    )
    groups, q = new_groups(rng, 6, "left"), rng.normal(size=(2, 2, 6, 3))

    def total(q):
        return (tokmap.attend(q, q[:, :1] * 2, groups, causal=True, softcap=3) ** 2).sum()

    assert torch.autograd.gradcheck(total, torch.tensor(q, requires_grad=True))
    expected = torch.func.grad(total)(torch.tensor(q))
    np.testing.assert_allclose(jax.jit(jax.grad(total))(q.astype(np.float32)), expected, atol=1e-5)


@pytest.mark.parametrize("groups_by", [lambda places: places // 5, lambda places: places])
def test_nothing_is_read_back_from_a_device(groups_by):
    torch = pytest.importorskip("torch")
    batch = tokmap.load("chess:uci").align([[70] * 40])
    # A tensor on the meta device has no values, so whatever waited for one would fail.
    q, groups = (
        torch.empty(1, 4, 40, 2, device="meta"),
        batch.groups(groups_by(np.arange(40)[None])),
    )
    found = tokmap.attend(q, q[:, :2], groups, causal=True)
    assert (found.shape, found.device) == ((1, 4, *groups.counts, *groups.counts), q.device)
    with pytest.raises(ValueError, match="mask is on cpu, but q is on meta"):
        tokmap.attend(q, q, groups, causal=False, mask=torch.ones(40, 40, dtype=torch.bool))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": np.zeros((2, 3, 5, 3))}, "a divisor of it"),
        ({"q": np.zeros((2, 2, 4, 3))}, "q has shape .* tokens on axis 2"),
        ({"mask": np.zeros((5, 5))}, "mask takes booleans"),
        ({"mask": np.ones((2, 5, 5), bool)}, "give it four axes"),
        ({"bias": np.zeros((5, 4))}, "give it four axes"),
        ({"softcap": 0}, "softcap must be a positive number"),
    ],
)
def test_bad_arguments_are_named(options, message):
    q, groups = np.zeros((2, 2, 5, 3)), new_groups(np.random.default_rng(0), 5)
    with pytest.raises(tokmap.TokmapError, match=message):
        tokmap.attend(**{"q": q, "k": q, "groups": groups, "causal": True} | options)
