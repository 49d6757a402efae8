"""The manual's recipes give what plain torch gives, with token positions counted piece by piece."""

import functools
import math
import re
from pathlib import Path

import numpy as np
import pytest

from tests import support

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("recipes")]

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
NAME = "distilbert/distilgpt2"


def run(section, names):
    for block in re.findall(r"^```python\n(.*?)^```$", section, flags=re.M | re.S):
        exec(block, names)
    return names


@functools.cache
def start():
    return run(PAGE.read_text("utf-8").split("\n## ")[0], {})


def recipe(heading):
    """The names that the page's own code leaves, after nothing but the page's start."""
    (section,) = (x for x in PAGE.read_text("utf-8").split("\n## ") if x.startswith(heading))
    return run(section, dict(start()))


@pytest.fixture(scope="module")
def eager():
    return support.model(NAME, "AutoModelForCausalLM")


def encode(*pieces):
    """A row of ids after a start token, and each piece's slice of it."""
    ids, slices = [50256], []
    for piece in pieces:
        own = support.engine("gpt2").encode(piece).ids
        slices.append(slice(len(ids), len(ids) + len(own)))
        ids += own
    return torch.tensor([ids]), slices


@torch.no_grad()
def attention(eager, ids):
    return torch.cat(eager.transformer(ids, output_attentions=True).attentions)


def causal_mask(ids, keys, bias):
    """With `bias` on the scores from all later positions to `keys`."""
    mask = torch.full((ids.shape[1],) * 2, -math.inf).triu(1)
    mask[keys.stop :, keys] = bias
    return mask[None, None]


def log_probabilities(logits, ids):
    """Of each token, at its own position."""
    found = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    return torch.cat([torch.zeros(1), found])


def assert_close(found, expected, atol=1e-4):
    torch.testing.assert_close(found, expected, atol=atol, rtol=1e-3)


def test_reranking(eager):
    got = recipe("Reranking")
    lines = [piece for passage in got["passages"] for piece in (passage, "\n")]

    @functools.cache
    def shares(query):
        ids, (*context, _, asked) = encode(*lines, "Query:", f" {query}")
        weights = attention(eager, ids)[:, :, asked].mean(2).flatten(0, 1)
        return torch.stack([weights[:, passage].sum(1) for passage in context[::2]], 1)

    merit = sum((shares(query) - shares("N/A"))[:, right] for query, right in got["known"].items())
    best = merit.argsort()[-8:]
    assert set(got["best"].tolist()) == set(best.tolist())
    assert_close(got["scores"], (shares("Who sailed to Oslo?") - shares("N/A"))[best].sum(0))


def test_lookback_ratios(eager):
    got = recipe("Features")
    ids, (prompt, _, *claims) = encode(
        "Ada sailed to Oslo in May.", " Summary:", " Ada went to Oslo.", " She has two dogs."
    )
    weights = attention(eager, ids)

    def ratio(at):
        context = weights[:, :, at - 1, : prompt.stop].mean(-1)
        return context / (context + weights[:, :, at - 1, prompt.stop : at].mean(-1))

    for features, claim in zip(got["features"], claims, strict=True):
        ratios = [ratio(at) for at in range(claim.start, claim.stop)]
        assert_close(features, torch.stack(ratios).mean(0).ravel())


@torch.no_grad()
def test_reasoning_steps(eager):
    got = recipe("Which step")
    ids, steps = encode(*re.findall(r"[^.]+\.", got["trace"]))
    clean = log_probabilities(eager(ids).logits, ids)
    for index, step in enumerate(steps[:-1]):
        logits = eager(ids, attention_mask=causal_mask(ids, step, -math.inf)).logits
        falls = clean - log_probabilities(logits, ids)
        expected = torch.stack([falls[later].sum() for later in steps[index + 1 :]])
        assert_close(got["nats"][index + 1 :, index], expected, atol=1e-3)
        assert_close(got["importance"][index], expected.mean(), atol=1e-3)


@torch.no_grad()
def test_steering(eager):
    got = recipe("Steering")

    def greedy(factor):
        ids, (instruction, _) = encode("Write about the ocean.", " Yesterday I went to the")
        for _ in range(4):
            mask = causal_mask(ids, instruction, math.log(factor))
            logits = eager(ids, attention_mask=mask, logits_to_keep=1).logits
            ids = torch.cat([ids, logits.argmax(-1)], 1)
        return ids.tolist()

    assert got["steered"].tolist() == greedy(3)
    assert "ocean" not in got["tok"].decode(greedy(1)[0][-4:])


@torch.no_grad()
def test_heads_off(eager):
    got = recipe("Switching")
    ids, (_, word) = encode("Vexil Quorn met Zandor. Then Vexil", " Quorn")
    kept = torch.ones(6, 12)
    kept[[3, 4, 4], [10, 6, 9]] = 0
    hooks = [
        block.attn.c_proj.register_forward_pre_hook(lambda _, given, own=own: given[0] * own)
        for block, own in zip(eager.transformer.h, kept.repeat_interleave(64, 1), strict=True)
    ]
    try:
        expected = -log_probabilities(eager(ids).logits, ids)[word].sum()
    finally:
        for hook in hooks:
            hook.remove()
    assert got["after"].item() == pytest.approx(expected.item(), abs=1e-3)


def test_attention_times_gradient(eager):
    got = recipe("Attention times")
    text = "The key was under the piano. Ada looked under the piano"
    ids, words = encode(*re.findall(r" ?\w+|\.", text))
    outputs = eager(ids, output_attentions=True)
    slopes = torch.autograd.grad(log_probabilities(outputs.logits, ids)[-1], outputs.attentions)
    products = torch.cat(outputs.attentions).detach() * torch.cat(slopes)
    members = torch.stack([torch.eye(ids.shape[1])[word].sum(0) for word in words])
    assert_close(got["products"][0], members @ products @ members.T)


@torch.no_grad()
def test_probe(eager):
    got = recipe("A probe")
    vectors, labels, normed = [], [], []
    for text in got["texts"]:
        ids, words = encode(*re.findall(r" ?\w+", text))
        states = torch.cat(eager.transformer(ids, output_hidden_states=True).hidden_states)
        vectors.append(states[:, [word.stop - 1 for word in words]])
        with eager.transformer.ln_f.register_forward_hook(lambda *x: normed.append(x[2][0])):
            eager.transformer(ids)
        assert_close(states[-1], normed[-1])  # as the page says of the last hidden state
        labels += [1 if word in got["nouns"] else -1 for word in text.split()]
    y, count = np.array(labels), sum(each.shape[1] for each in vectors[:3])
    offset = y[:count].mean()
    for layer, x in enumerate(torch.cat(vectors, 1).double().numpy()):
        x = (x - x[:count].mean(0)) / x[:count].std(0, ddof=1)
        seen = x[:count]
        weights = np.linalg.solve(seen.T @ seen + 100 * np.eye(768), seen.T @ (y[:count] - offset))
        guesses = x[count:] @ weights + offset
        np.testing.assert_allclose(got["guesses"][layer], guesses, atol=1e-3)
        assert got["accuracy"][layer].item() == pytest.approx(np.mean(guesses * y[count:] > 0))
