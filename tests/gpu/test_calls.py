"""The calls that run a model, on a GPU, against the same model on the CPU without the kernel."""

import copy
import functools
import os

import numpy as np
import pytest
import torch

import tokmap
from scripts import tiny_models
from tokmap.models.read.attention import Request

HAS_GPU = torch.cuda.is_available()
IS_FULL = HAS_GPU or os.environ.get("HYPOTHESIS_PROFILE") == "thorough"
# The interpreter is too slow for more than one tile.
LENGTHS = [300, 171] if HAS_GPU else [14, 9]
# Plain, with a window and a soft cap, with sinks, and with padding that every query would see.
MODELS = ["llama", "gemma2", "gpt_oss", "bert"] if IS_FULL else ["mistral"]
DTYPES = [torch.float32, torch.bfloat16] if IS_FULL else [torch.float32]
pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES, ids=str),
    pytest.mark.parametrize("model_type", MODELS),
]

BATCH = tiny_models.random_batch(LENGTHS)
PLACES = np.arange(LENGTHS[0]) * 5 // np.array(LENGTHS)[:, None]
GROUPS = BATCH.groups(np.where(PLACES < 5, PLACES, -1))
# A masked model takes a pass for each token of a target.
LAST = BATCH.groups(np.where(np.arange(LENGTHS[0]) >= np.array(LENGTHS)[:, None] - 1, 0, -1))


@functools.cache
def tiny(model_type):
    auto = "AutoModelForMaskedLM" if model_type == "bert" else "AutoModelForCausalLM"
    return tiny_models.build(model_type, None, auto, num_hidden_layers=2, vocab_size=2030)


@pytest.fixture
def compare(model_type, dtype, device, launches, monkeypatch):
    """In half precision the error may be a few times that of the CPU in half precision."""

    def run(call, sweep="first_sweep"):
        model = copy.deepcopy(tiny(model_type)).to(dtype)
        with monkeypatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            rounded, expected = call(model), call(copy.deepcopy(model).float())
        assert not launches
        found = call(model.to(device))
        assert found.device.type == device.type
        assert sweep is None or sweep in launches
        assert torch.equal(found.isnan().cpu(), expected.isnan())
        error, rounding, size = (
            x.nan_to_num().norm() for x in (found.cpu() - expected, rounded - expected, expected)
        )
        assert error <= 3 * rounding + 1e-3 * size

    return run


def inputs_for(model, batch):
    return {
        name: each.to(model.device)
        for name, each in batch.model_inputs("pt", position_ids=True).items()
    }


def test_read_attention(compare):
    compare(lambda model: tokmap.read_attention(model, GROUPS), "second_sweep")


def test_one_answers_attention_in_the_mean_of_some_heads(compare):
    options = {"head_weights": [[0, 0, 0, 0], [0.5, 0, 0, 0.5]], "weight": "value_norm"}
    answer = GROUPS.select(-1)
    compare(lambda model: tokmap.read_attention(model, answer, GROUPS, **options), "second_sweep")


def test_capture_attention_in_a_pass_that_is_padded_on_the_left(compare, model_type):
    batch = BATCH.pad(side="left")
    groups = batch.groups(np.where(batch.matrix("attention_mask"), np.arange(LENGTHS[0]) // 9, -1))

    def call(model):
        with torch.no_grad(), tokmap.capture_attention(model, groups) as captured:
            model(**inputs_for(model, batch))
        return captured.result

    stays_eager = tiny(model_type).config._attn_implementation == "eager"
    compare(call, None if stays_eager else "second_sweep")


def test_score(compare):
    compare(
        lambda model: tokmap.score(model, GROUPS.select(-1), correction=False)["surprisal"], None
    )


@pytest.mark.parametrize("renormalize", [True, False] if IS_FULL else [True])
def test_an_edit(compare, renormalize):
    def call(model):
        keys, options = GROUPS.select(1), {"factor": 0.1, "renormalize": renormalize}
        with torch.no_grad(), tokmap.edit_attention(model, keys, heads=[0, 3], **options):
            return model(**inputs_for(model, BATCH)).logits[:, : LENGTHS[1]].float()

    compare(call)


@pytest.mark.parametrize("method", ["each", "gradient"])
def test_attribute(compare, method):
    # They end before the position that predicts the target, so that they are hidden.
    target, sources = LAST, GROUPS.select([1, 2, 3])
    sources = sources.select(sources.positions() < LAST.positions("first") - 1)
    sweep = "second_sweep" if method == "gradient" else "first_sweep"
    compare(lambda model: tokmap.attribute(model, target, sources, method=method), sweep)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_pass_waits_for_the_device_nowhere(model_type, dtype, device, monkeypatch):
    if model_type == "gpt_oss":
        pytest.skip("its experts wait for their tokens' count")
    model, filled = copy.deepcopy(tiny(model_type)).to(device, dtype), Request.filled
    expected = tokmap.read_attention(model, GROUPS)  # with the trial runs and the kernel's check
    set_mode = torch.cuda.set_sync_debug_mode
    monkeypatch.setattr(Request, "filled", lambda *given: set_mode("default") or filled(*given))
    model.get_input_embeddings().register_forward_hook(lambda *_: set_mode("error"))
    try:
        found = tokmap.read_attention(model, GROUPS)
    finally:
        set_mode("default")
    torch.testing.assert_close(found, expected)
