"""Every call that runs a model, on each family, against the eager model's own pass."""

import contextlib
import functools

import numpy as np
import pytest

import tokmap
from tests.images.support import FAMILIES, mixed_chats, noise, tiny, tiny_vision_models, torch, user

pytestmark = pytest.mark.parametrize("family", FAMILIES)
ANSWERS = ["It is red.", "No, it is not.", "A cat."]


@functools.cache
def eager(family):
    return tiny_vision_models.build(family, "eager")[1]


@functools.cache
def answered(family):
    """Left-padded prompts with their answers."""
    tok, chats = tiny(family)[0], mixed_chats(family)
    prompts = tok.encode_chat(chats, add_generation_prompt=True, padding=True, padding_side="left")
    return tok.extend(prompts, ANSWERS[: len(chats)])


@functools.cache
def own_pass(family):
    inputs = answered(family).model_inputs("pt")
    with torch.no_grad():
        return eager(family)(**inputs, output_attentions=True, output_hidden_states=True)


def log_probabilities(logits, groups):
    """(B, G) of the groups' tokens."""
    ids = torch.tensor(groups._batch.matrix("ids")).long().roll(-1, 1)
    each = logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0].roll(1, 1)
    return torch.einsum("bgt,bt->bg", torch.tensor(groups.matrix("sum") > 0).float(), each)


def halves(batch):
    """The left and the right of each row's first image."""
    wholes = batch.groups("image").boxes[:, 0]
    return batch.regions(
        [[(0, 0, w / 2, h), (w / 2, 0, w, h)] if w > 0 else [] for _, _, w, h in wholes]
    )


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4, equal_nan=True)


def test_attention(family):
    batch, model = answered(family), tiny(family)[2]
    queries = batch.groups(within="assistant").predicting() + batch.groups("image")
    keys = batch.groups("patch") + halves(batch) + batch.groups("sentence", within="user")
    expected = tokmap.pool_attention(own_pass(family).attentions, queries, keys)
    assert len(tokmap.attention_layers(model)) == model.config.text_config.num_hidden_layers
    for max_tokens in None, 1:
        close(tokmap.read_attention(model, queries, keys, max_tokens=max_tokens), expected)
    with tokmap.capture_attention(model, queries, keys) as captured, torch.no_grad():
        logits = model(**batch.model_inputs("pt")).logits
    close(captured.result, expected)
    is_real = torch.tensor(batch.matrix("attention_mask") > 0)
    close(logits[is_real], own_pass(family).logits[is_real])


def test_hidden_states(family):
    batch = answered(family)
    groups = halves(batch) + batch.groups("patch") + batch.groups(within="assistant")
    expected = tokmap.pool(own_pass(family).hidden_states, groups)
    close(tokmap.read_hidden_states(tiny(family)[2], groups), expected)


def test_scores(family):
    answer = answered(family).groups(within="assistant")
    found = tokmap.score(tiny(family)[2], answer, correction=False)["surprisal"]
    expected = -log_probabilities(own_pass(family).logits, answer)
    close(torch.as_tensor(found)[answer.mask], expected[answer.mask])


def test_the_logit_lens(family):
    answer, model = answered(family).groups(within="assistant"), tiny(family)[2]
    found = tokmap.score(model, answer, layers=1, correction=False)["surprisal"][:, 0]
    with torch.no_grad():
        logits = model.lm_head(model.get_decoder().norm(own_pass(family).hidden_states[1]))
    close(found[answer.mask], -log_probabilities(logits, answer)[answer.mask])


def test_no_score_is_made_up(family):
    """Image tokens are not predicted, and PaliGemma sees all of its prompt at once."""
    batch, model = answered(family), tiny(family)[2]
    scores = tokmap.score(model, halves(batch), measures=["surprisal", "rank"])
    for values in (
        *scores.values(),
        tokmap.surprisal(own_pass(family).logits, halves(batch), tiny(family)[0]),
    ):
        assert values.isnan().all()
    prompt = batch.groups(within="user")
    values = np.asarray(tokmap.score(model, prompt)["surprisal"])[prompt.mask]
    assert np.isnan(values).all() if family == "paligemma" else np.isfinite(values).all()
    with pytest.raises(tokmap.TokmapError, match="row 0 has an image"):
        tokmap.score(model, prompt, window=20)


def test_pixels_and_placeholders_go_together(family):
    (tok, _, model), batch = tiny(family), answered(family)
    bare = tok.align([[5, model.config.image_token_id]])
    with pytest.raises(tokmap.TokmapError, match=f"row {len(batch)} has image placeholders"):
        tokmap.read_hidden_states(model, tokmap.Batch.concat([batch, bare]))
    with pytest.raises(tokmap.TokmapError, match="takes none"):
        tokmap.read_hidden_states(model.get_decoder(), batch)


def blocked_logits(family, queries, keys, layers=None):
    """The eager model's, with these (B, T) queries kept from those keys by its own masks."""
    is_blocked = torch.tensor(queries[:, None, :, None] & keys[:, None, None, :])

    def block(module, arguments, options):
        mask = options["attention_mask"].masked_fill(is_blocked, torch.finfo(torch.float32).min)
        return arguments, options | {"attention_mask": mask}

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for number, layer in enumerate(eager(family).get_decoder().layers):
            if layers is None or number in layers:
                hooks.enter_context(
                    layer.self_attn.register_forward_pre_hook(block, with_kwargs=True)
                )
        return eager(family)(**answered(family).model_inputs("pt")).logits


def fall(family, target, *edit):
    clean, edited = own_pass(family).logits, blocked_logits(family, *edit)
    return log_probabilities(clean, target) - log_probabilities(edited, target)


def each_mask(groups):
    return groups.matrix("sum").swapaxes(0, 1) > 0


def test_edits(family):
    batch, model = answered(family), tiny(family)[2]
    left, answer = halves(batch).select(0), batch.groups(within="assistant")
    expected = blocked_logits(family, ~left.token_mask, left.token_mask)
    with tokmap.edit_attention(model, left), torch.no_grad():
        logits = model(**batch.model_inputs("pt")).logits
        found = tokmap.score(model, answer, correction=False)["surprisal"]
    is_real = torch.tensor(batch.matrix("attention_mask") > 0)
    close(logits[is_real], expected[is_real])
    close(found[answer.mask], -log_probabilities(expected, answer)[answer.mask])


@pytest.mark.parametrize("asks", ["answer", "all"])
@pytest.mark.slow
def test_knock_out(family, asks):
    """From the answer's positions alone, the image lies in a prefix that is reused."""
    batch, model = answered(family), tiny(family)[2]
    regions, answer = halves(batch), batch.last_turn()
    queries = answer.predicting() if asks == "answer" else None
    found = tokmap.knock_out(model, answer, regions, queries, layers=[0, 1], heads="together")
    for group, keys in enumerate(each_mask(regions)):
        asking, has_it = queries.token_mask if queries else ~keys, regions.mask[:, group]
        for layer in 0, 1:
            expected = fall(family, answer, asking, keys, [layer])[:, 0]
            close(found[has_it, layer, 0, 0, group], expected[has_it])


@pytest.mark.parametrize("removal", ["hide", "mask"])
@pytest.mark.slow
def test_attribute(family, removal):
    batch, model = answered(family), tiny(family)[2]
    regions, answer = halves(batch), batch.groups(within="assistant")
    runs = []
    tower = next(module for name, module in model.named_modules() if "patch_embed" in name)
    forward, tower.forward = tower.forward, lambda *given: runs.append(1) or forward(*given)
    try:
        found = tokmap.attribute(model, answer, regions, method="each", removal=removal)
    finally:
        del tower.forward
    assert 1 <= len(runs) <= regions.mask.any(axis=1).sum()

    lasts = regions.positions().max(axis=1, keepdims=True)
    is_later = np.arange(batch.lengths[0]) > lasts
    for group, keys in enumerate(each_mask(regions)):
        expected = fall(family, answer, is_later if removal == "hide" else ~keys, keys)
        has_it = answer.mask & regions.mask[:, group, None]
        close(found[..., group][has_it], expected[has_it])


def test_a_whole_image_is_removed_even_if_it_starts_its_row(family):
    batch, model = answered(family)[-1:], tiny(family)[2]
    given = model, batch.last_turn(), batch.groups("image").select(0)
    expected = tokmap.knock_out(*given, layers="together", heads="together")
    close(tokmap.attribute(*given, removal="mask").flatten(), expected.flatten())


def test_deleting_takes_text_but_no_image(family):
    (tok, _, model), image = tiny(family), noise(50, 70)

    def answer(text):
        prompt = tok.encode_chat(user(image, text), add_generation_prompt=True)
        return tok.extend(prompt, ["Red."]).last_turn()

    target = answer("What colour?")
    batch = target._batch
    found = tokmap.attribute(model, target, batch.find(["What"]), method="each", removal="delete")
    with torch.no_grad():
        clean, without = (
            log_probabilities(eager(family)(**each._batch.model_inputs("pt")).logits, each)
            for each in (target, answer(" colour?"))
        )
    close(found[..., 0], clean - without)
    with pytest.raises(tokmap.TokmapError, match="cannot be deleted"):
        tokmap.attribute(model, target, halves(batch), removal="delete")
    with pytest.raises(tokmap.TokmapError, match="row 0 of the target"):
        tokmap.attribute(model, halves(batch), batch.find(["What"]))


def test_the_gradient_is_that_of_an_edits_factor(family):
    batch, model = answered(family)[-1:], tiny(family)[2]
    left, answer = halves(batch).select(0), batch.last_turn()
    found = tokmap.attribute(model, answer, left, method="gradient", removal="mask")
    nats = []
    for factor in 0.98, 1.02:
        with tokmap.edit_attention(model, left, factor=factor):
            nats.append(tokmap.score(model, answer)["surprisal"].item())
    assert found.item() == pytest.approx((nats[0] - nats[1]) / 0.04, abs=2e-3, rel=0.01)
