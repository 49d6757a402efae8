"""The Triton kernel against whole matrices in float64, and its check at first use."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tokmap
from tests.attention.definition import FEATURES, HEADS, draw, mixed, new_groups
from tests.pooling.definition import rngs
from tokmap.attention import gpu, strips
from tokmap.attention.pooling import Axis, Backward, BlockPooling
from tokmap.pooling.operation import LINEAR

ROWS, LENGTH = 2, 35
RULES = [each for each in FEATURES if each not in ("rule", "bias")]
# Each example takes about half a second in the interpreter, and a compilation on a GPU.
few = settings(max_examples=settings().max_examples // 20)
rules = st.builds(lambda rng: {each for each in RULES if rng.random() < 0.4}, rngs)


@pytest.fixture
def small_tiles(monkeypatch):
    """So that short rows have several tiles, splits, strips and pieces of a group."""
    monkeypatch.setattr(gpu, "tiles_for", lambda *_: gpu.Tiles(64, 16, 2))
    monkeypatch.setattr(gpu, "FEWEST_SPLIT_KEYS", 16)
    monkeypatch.setattr(gpu, "ENOUGH_PROGRAMS", 12)
    monkeypatch.setattr(strips, "MOST_ENTRIES", 20)


def run(device, scores, pooling, values=None, first=0):
    """With the keys before `first` as a shared prefix."""
    scores = scores._mapped(lambda each: each.to(device))
    scores = replace(scores, sinks=None if scores.sinks is None else scores.sinks.to(device))
    work = gpu.Work(scores, pooling, None if values is None else values.to(device))
    if first:
        shared = scores.k[:1, :, :first], work.values[:1, :, :first]
        own = replace(scores, k=scores.k[:, :, first:])
        work = gpu.Work(own, None, work.values[:, :, first:], shared)
    assert gpu.can_use_gpu_kernel(work)
    return gpu.run_sweeps(work)


def any_groups(rng):
    """Scattered, in runs of any length, or one token alone; with tokens that two groups share."""
    groups, kind = new_groups(rng, ROWS, LENGTH), rng.integers(4)
    labels = [
        rng.integers(-1, 2, (ROWS, LENGTH)),
        np.sort(rng.integers(-1, rng.choice([2, 90]), (ROWS, LENGTH))),
        np.where(np.arange(LENGTH) == rng.integers(LENGTH, size=(ROWS, 1)), 0, -1),
    ]
    return groups + groups if kind == 3 else groups._batch.groups(labels[kind])


def assert_pooled(pooling, expected):
    torch.testing.assert_close(pooling.result.cpu(), expected, atol=2e-4, rtol=2e-4)


def assert_output(found, expected, dtype):
    tolerance = 5e-2 if dtype == torch.bfloat16 else 5e-3 if dtype == torch.float16 else 2e-4
    assert found.dtype == dtype
    torch.testing.assert_close(found.cpu().float(), expected, atol=tolerance, rtol=tolerance)


def check_pooling(device, rng, used, query="mean", key="sum", *, has_output=True, **layer):
    scores, v, weights = draw(rng, used, rows=ROWS, count=LENGTH, **layer)
    queries, keys, whole = any_groups(rng), any_groups(rng), weights(scores.q, scores.k)
    pooling, scaled = BlockPooling(Axis(queries._plan, query), Axis(keys._plan, key)), whole
    if "key_scales" in used:
        scales = torch.tensor(rng.random((ROWS, HEADS, 1, LENGTH)), dtype=torch.float32)
        pooling.key_scales, scaled = scales.to(device), whole * scales
    if "head_weights" in used:
        shares = torch.tensor(rng.normal(size=HEADS), dtype=torch.float32)
        pooling.head_weights = shares.to(device)
        scaled = (scaled * shares[:, None, None]).sum(1, keepdim=True)
    output = run(device, scores, pooling, v if has_output else None)
    assert_pooled(pooling, tokmap.pool_attention(scaled, queries, keys, query=query, key=key))
    if has_output:
        assert_output(output, mixed(whole, v), v.dtype)


@pytest.mark.parametrize("rule", [*RULES, "key_scales", "head_weights"])
def test_each_rule_alone(device, small_tiles, rule):
    check_pooling(device, np.random.default_rng(len(rule)), {rule})


@pytest.mark.parametrize(
    ("query", "key"), [*zip(sorted(LINEAR), sorted(LINEAR)[::-1], strict=True)]
)
def test_each_reducer(device, small_tiles, query, key):
    check_pooling(device, np.random.default_rng(len(query)), set(), query, key, has_output=False)


@pytest.mark.parametrize(
    ("size", "dtype"),
    [(64, torch.float16), (80, torch.bfloat16), (128, torch.float32), (256, torch.bfloat16)],
)
def test_head_sizes_in_their_own_tiles(device, size, dtype):
    check_pooling(device, np.random.default_rng(size), {"causal"}, size=size, dtype=dtype)


@few
@given(rngs, rules)
def test_pooled_weights(device, small_tiles, rng, used):
    used = used | {each for each in ("key_scales", "head_weights") if rng.random() < 0.3}
    layer = {"size": int(rng.integers(2, 33)), "dtype": gpu.DTYPES[rng.integers(3)]}
    reducers = rng.choice(sorted(LINEAR), 2).tolist()
    check_pooling(device, rng, used, *reducers, has_output=rng.random() < 0.5, **layer)


@few
@given(rngs, rules)
def test_the_output_after_a_shared_prefix(device, small_tiles, rng, used):
    first, dtype = int(rng.integers(1, LENGTH)), gpu.DTYPES[rng.integers(3)]
    scores, v, weights = draw(rng, used, first, rows=ROWS, count=LENGTH, dtype=dtype)
    found = run(device, scores, None, v, first)
    assert_output(found, mixed(weights(scores.q, scores.k), v), dtype)


@few
@given(rngs, rules)
def test_pooled_derivatives_equal_autograd_through_factors(device, small_tiles, rng, used):
    dtype, renormalize = gpu.DTYPES[rng.integers(3)], rng.random() < 0.5
    scores, v, weights = draw(rng, used, rows=ROWS, count=LENGTH, dtype=dtype)
    factors, groups = torch.ones(ROWS, HEADS, LENGTH, LENGTH, requires_grad=True), any_groups(rng)
    result = mixed(weights(scores.q, scores.k, *((factors, 1) if renormalize else (1, factors))), v)
    gradient = torch.tensor(rng.normal(size=result.shape)).to(dtype)
    result.backward(gradient.float())
    totals = (gradient * result.detach()).sum(3, keepdim=True).to(device) if renormalize else None
    axis, backward = Axis(groups._plan, "sum"), Backward(gradient.to(device), v.to(device), totals)
    run(device, scores, pooling := BlockPooling(axis, axis, backward=backward))
    assert_pooled(pooling, tokmap.pool_attention(factors.grad, groups, query="sum"))


def halves(length):
    return (
        tokmap.load("chess:uci")
        .align([[70] * length])
        .groups(np.arange(length)[None] * 2 // length)
    )


def test_large_scores_and_tiny_weights_keep_their_digits(device, launches):
    """Scores of 4096 and 4126 are the same number in bfloat16."""
    q, k = torch.zeros(2, 1, 1, 2, 16, dtype=torch.bfloat16, device=device)
    q[..., 0], q[..., 1], k[..., 0], k[..., 1, 1] = 64, 1, 64, 30
    found = tokmap.attend(q, k, halves(2), causal=False, scale=1)
    assert "second_sweep" in launches
    np.testing.assert_allclose(found[0, 0].cpu(), [[np.exp(-30), 1]] * 2, rtol=1e-3)


def test_many_strips_in_full_tiles_give_the_same_bits_twice(device):
    length = 5000 if device.type == "cuda" else 300
    labels = np.maximum(np.arange(length)[None] // 9 - length // 20, 0)  # the first group is long
    groups = tokmap.load("chess:uci").align([[70] * length]).groups(labels)
    q, k = torch.randn(2, 1, 1, length, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    found = [tokmap.attend(q.to(device), k.to(device), groups, causal=True) for _ in range(2)]
    expected = tokmap.attend(q.double().numpy(), k.double().numpy(), groups, causal=True)
    np.testing.assert_allclose(found[0].cpu(), expected, rtol=2e-4)
    assert torch.equal(*found)


@pytest.mark.parametrize("work", ["pooling", "prefix", "derivatives"])
def test_the_check_at_first_use_passes_and_is_not_repeated(device, launches, monkeypatch, work):
    rng, first = np.random.default_rng(1), 30 * (work == "prefix")
    scores, v, _ = draw(rng, set(RULES), first, rows=1, count=LENGTH)
    axis = Axis(halves(LENGTH)._plan, "sum")
    pooling = BlockPooling(axis, axis, head_weights=torch.ones(HEADS, device=device))
    if work == "derivatives":
        gradient = torch.ones(1, HEADS, LENGTH, v.shape[3], device=device)
        pooling.backward, v = Backward(gradient, v.to(device), gradient[..., :1]), None
    sweep, works = gpu.run_sweeps, []
    with monkeypatch.context() as patch:
        patch.setattr(gpu, "run_sweeps", works.append)
        run(device, scores, pooling, v, first)
    monkeypatch.setattr(gpu, "_checked", set())
    monkeypatch.setattr(gpu, "run_sweeps", lambda work: work is works[0] or sweep(work))
    for _ in range(2):
        gpu.run_on_gpu(works[0])
        assert launches.count("first_sweep") == 1


@pytest.mark.parametrize("fault", ["differs from the blocks", "no compiler"])
def test_a_faulty_kernel_gives_one_warning_and_the_blocks_values(device, monkeypatch, fault):
    launch = gpu.launch

    def faulty(*arguments, **named):
        if fault == "no compiler":
            raise RuntimeError(fault)
        launch(*arguments, **named | {"scale": named["scale"] * 1.05})

    monkeypatch.setattr(gpu, "launch", faulty)
    monkeypatch.setattr(gpu, "_checked", set())
    q, groups = torch.arange(24.0, device=device).view(1, 1, 6, 4) / 9, halves(6)
    expected = tokmap.attend(q.cpu().numpy(), q.cpu().numpy(), groups, causal=True)
    with pytest.warns(UserWarning, match=fault):
        first = tokmap.attend(q, q, groups, causal=True)
    for found in first, tokmap.attend(q, q, groups, causal=True):
        np.testing.assert_allclose(found.cpu(), expected, atol=1e-6)
