import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokmap
from tests.support import HUB_TOKENIZERS, model, reference
from tokmap.analysis.logits import Request, read_logits

GARDEN_PATH = "<|endoftext|>The old man the boats."
PLAIN = [3.278, 7.696, 3.394, 7.207, 18.000]
CORRECTED = [3.250, 7.755, 3.474, 7.065, 18.273]


def log_sum(values):
    return np.logaddexp.reduce(np.asarray(values, float), initial=-np.inf)


def by_definition(logits, batch, tok, correction):
    """Each row's surprisal per position, one token at a time."""
    names = [tok.id_to_token(id_) or "" for id_ in range(tok.vocab_size)]
    spaced = np.zeros(logits.shape[2], bool)
    markers = ("▁", "<0x20>") if "▁the" in names else "Ġ"
    spaced[: len(names)] = [name.startswith(markers) for name in names]
    bounding = spaced | (np.arange(len(spaced)) == tok.eos_id)
    values = np.zeros(logits.shape[:2])
    for row, encoding in enumerate(batch):
        real, is_opening = np.flatnonzero(encoding.attention_mask).tolist(), True
        values[row, real[:1]] = np.nan
        for here, after in zip(real, [*real[1:], None], strict=False):
            chances = np.exp(logits[row, here].astype(float))
            chances /= chances.sum()
            is_opening = encoding.ids[here] == tok.eos_id or (
                is_opening and encoding.special_mask[here]
            )
            if after is not None:
                values[row, after] -= math.log(chances[encoding.ids[after]])
            if not correction:
                continue
            if after is None or bounding[encoding.ids[after]]:
                boundary = -math.log(chances[bounding].sum())
                values[row, here] += boundary
                if after is not None:
                    values[row, after] -= boundary
            elif is_opening and not encoding.special_mask[after]:
                values[row, after] += math.log(chances[~spaced].sum())
    return values


def random_logits(batch, width, dtype=np.float32):
    shape = (*batch.matrix("ids").shape, width)
    return (3 * np.random.default_rng(0).standard_normal(shape, np.float32)).astype(dtype)


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_gpt2_gives_the_known_figures_however_it_is_padded(side):
    torch = pytest.importorskip("torch")
    tok, gpt2 = reference("gpt2"), model(HUB_TOKENIZERS["gpt2"], "AutoModelForCausalLM")
    texts = [GARDEN_PATH, "The horse raced past the barn fell, unbelievably."][: 2 if side else 1]
    batch = tok.encode_batch(texts, words="whitespace", padding=True, padding_side=side)
    with torch.no_grad():
        logits = gpt2(**batch.model_inputs("pt", position_ids=True)).logits
    for correction, expected in ((False, PLAIN), (True, CORRECTED)):
        result = tokmap.surprisal(logits, batch, tok, correction=correction)
        assert (type(result), result.dtype) == (torch.Tensor, torch.float32)
        assert result[0, :5].tolist() == pytest.approx(expected, abs=1e-3)
        if side:
            assert result.isnan().tolist() == [[False] * 5 + [True] * 3, [True] + [False] * 7]


@pytest.mark.parametrize("name", ["gpt2", "phi3", "roberta"])
@pytest.mark.parametrize("correction", [False, True])
def test_it_follows_the_definition(name, correction):
    tok = reference(name)
    end = tok.id_to_token(tok.eos_id)
    texts = [f'{end}"Unbelievable," he said.\n  Yes', "", f"No {end}start. Then{end}", "a"]
    batch = tok.encode_batch(texts, padding=True, padding_side="left")
    logits = random_logits(batch, tok.vocab_size + 7)
    expected = by_definition(logits, batch, tok, correction)
    logits[batch.matrix("attention_mask") == 0] = np.nan
    for groups in (batch.groups(), batch.groups("token"), batch.groups(rest="merge")):
        np.testing.assert_allclose(
            tokmap.surprisal(logits, groups, tok, correction=correction),
            tokmap.pool(expected, groups, "sum", fill=np.nan),
            atol=2e-5,
        )


ODD = st.sampled_from([-np.inf, np.nan, -300.0, 300.0, 0.0])


@given(
    width=st.sampled_from([1, 7, 8, 9, 2048, 2049, 4200]),
    dtype=st.sampled_from(["f2", "f4", "f8", ">f4"]),
    share=st.sampled_from([0, 0.5, 1]),
    offset=st.sampled_from([0, -200, -np.inf]),
    odd=st.lists(st.tuples(st.integers(0, 4199), ODD), max_size=3),
    step=st.sampled_from([1, -1]),
)
def test_the_kernel_matches_numpy_on_both_paths(width, dtype, share, offset, odd, step):
    random = np.random.default_rng(width)
    flags = random.random(width) < share
    line = random.normal(0, 8, width) + np.where(flags, offset, 0)
    for index, value in odd:
        line[index % width] = value
    logits = line[::step].astype(dtype)[None, None, ::step]
    request = Request(*np.zeros((2, 1), np.int64), flags, np.array([[width - 1]]))
    with np.errstate(invalid="ignore"):
        expected = [log_sum(logits[0, 0, kind]) for kind in (~flags, flags)] + [logits[0, 0, -1]]
    found = read_logits(logits, request, 1)
    np.testing.assert_allclose(found[0], np.array(expected, float), rtol=0, atol=2e-6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKMAP_SIMD", "off")
        np.testing.assert_array_equal(read_logits(logits, request, 1), found)


@pytest.fixture
def small():
    tok = reference("gpt2")
    batch = tok.encode_batch([GARDEN_PATH, "Unbelievable, no"] * 4, padding=True)
    return tok, batch, random_logits(batch, tok.vocab_size)


def test_layout_and_threads_change_nothing(small):
    tok, batch, logits = small
    expected = tokmap.surprisal(logits, batch, tok, n_threads=1)
    unaligned = np.frombuffer(b"." + logits.tobytes(), np.float32, offset=1).reshape(logits.shape)
    for same in (logits, np.asfortranarray(logits), unaligned, logits[::-1].copy()[::-1]):
        np.testing.assert_array_equal(tokmap.surprisal(same, batch, tok, n_threads=3), expected)
    assert tokmap.surprisal(logits[:0], batch[:0], tok).shape == (0, 0)
    assert tokmap.surprisal(logits[:1, :0], tok.encode_batch([""]), tok).shape == (1, 0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_torch_agrees_with_the_kernel(small, dtype, device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    tok, batch, logits = small
    batch, logits = batch[:2], torch.from_numpy(logits[:2]).to(getattr(torch, dtype))
    for correction in (False, True):
        expected = tokmap.surprisal(logits, batch, tok, correction=correction)
        tracked = logits.to(device, copy=True).requires_grad_()
        found = tokmap.surprisal(tracked, batch, tok, correction=correction)
        assert (found.requires_grad, found.device.type) == (True, device)
        torch.testing.assert_close(found.cpu(), expected, equal_nan=True, atol=2e-5, rtol=0)


@pytest.mark.parametrize("correction", [False, True])
def test_gradients_match_finite_differences(small, correction):
    torch = pytest.importorskip("torch")
    tok, batch, logits = small
    batch, logits = batch[:2], torch.from_numpy(logits[:2]).double()
    direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).double()
    weights = torch.arange(6.0) + 1

    def score(values):
        return (tokmap.surprisal(values, batch, tok, correction=correction) * weights).nansum()

    slope = (score(logits + 1e-5 * direction) - score(logits - 1e-5 * direction)) / 2e-5
    score(logits.requires_grad_()).backward()
    assert (logits.grad * direction).sum().item() == pytest.approx(slope.item(), rel=1e-6)


def test_errors_name_the_cause(small):
    tok, batch, logits = small
    for arguments, message in [
        ((logits[:, :-1], batch, tok), r"shape \(8, 6, 50257\).*shape \(8, 7\)"),
        ((logits[0], batch, tok), r"must be \(rows, tokens, vocabulary\)"),
        ((logits[..., :768], batch, tok), "vocabulary has 50257 ids"),
        ((logits[..., :-1], batch, tok), "row 0 has the id 50256"),
        ((logits, batch.unpad(), tok), r"pad\(\)"),
        ((logits, batch.groups().predicting(), tok), "without predicting"),
        ((logits, batch, reference("phi3")), "another tokenizer"),
        ((logits, batch, "gpt2"), "tokmap.load"),
        ((None, batch, tok), "NumPy array or a torch tensor"),
    ]:
        with pytest.raises(tokmap.TokmapError, match=message):
            tokmap.surprisal(*arguments)


@pytest.mark.parametrize(
    ("name", "message"),
    [("bert", "no leading space"), ("clip", "no leading space"), ("albert", "needs an end token")],
)
def test_the_correction_needs_leading_spaces_and_an_end_token(name, message):
    tok = reference(name)
    batch = tok.encode_batch(["two words"])
    logits = np.zeros((1, 4, tok.vocab_size), np.float32)
    with pytest.raises(ValueError, match=message):
        tokmap.surprisal(logits, batch, tok)
    plain = tokmap.surprisal(logits, batch, tok, correction=False)
    np.testing.assert_allclose(plain, [[math.log(tok.vocab_size)] * 2], rtol=1e-6)
