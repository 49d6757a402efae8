"""What holds for every call that runs a model: wrappers, hooks, inputs, precision and memory."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tokmap
from tests.support import HUB_TOKENIZERS, model, reference

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

from scripts import tiny_models
from tests.models import plain_scores as plain
from tokmap.models.adapter import private
from tokmap.models.read import attention as reading
from tokmap.models.run import room

assert_close = functools.partial(torch.testing.assert_close, atol=5e-5, rtol=1e-4, equal_nan=True)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
BATCH = plain.letters().encode_batch(["The old man, the boats", "So it is"], padding=True)


def causal(model_type="llama", implementation=None, **options):
    return tiny_models.build(model_type, implementation, "AutoModelForCausalLM", **options)


def score(built, groups, **options):
    return tokmap.score(built, groups, correction=False, **options)["surprisal"]


def of_logits(logits, groups):
    return tokmap.surprisal(logits, groups, plain.letters(), correction=False)


CALLS = pytest.mark.parametrize("call", [tokmap.read_attention, tokmap.read_hidden_states, score])


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def own_softmax(built, batch):
    """In float64, of the queries and keys that the model's own causal pass makes."""
    layers, registry = [], transformers.AttentionInterface

    def recording(module, q, k, v, mask, **options):
        scores = q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], 1).mT
        scores = scores * options["scaling"] + torch.full(scores.shape[2:], -np.inf).triu(1)
        layers.append(scores.softmax(3).float())
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    registry.register("sdpa", recording)
    try:
        tiny_models.own_outputs(built, batch)
    finally:
        registry.register("sdpa", sdpa_attention_forward)
    return layers


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["qwen2", pytest.param("pythia", marks=pytest.mark.slow)])
def test_half_precision_gives_the_softmax_of_the_passs_own_queries_and_keys(name, dtype):
    if name == "pythia":
        built = transformers.AutoModel.from_pretrained(HUB_TOKENIZERS[name], dtype=dtype)
        batch = reference(name).encode_batch(["The old lighthouse keeper counted the boats."])
    else:
        built, batch = tiny_models.build(name).to(getattr(torch, dtype)), BATCH[:1]
        for part in built.layers[0].self_attn.q_proj, built.layers[0].self_attn.k_proj:
            part.bias.data[3] = 30 if dtype == "bfloat16" else 300
    tokens, layers = batch.groups("token", rest="keep"), own_softmax(built, batch)
    assert tiny_models.route(built) == "blocks"
    for layer, weights in enumerate(layers):
        # One layer at a time, so that those before it are the very same as in the model's pass.
        assert_close(tokmap.read_attention(built, tokens, layers=layer)[:, 0], weights, atol=0.01)


def test_a_subclass_from_another_module_is_read_in_blocks():
    built, expected = causal(), tokmap.read_attention(causal(), BATCH)
    for layer in built.model.layers:
        layer.self_attn.__class__ = type("Mine", (modeling_llama.LlamaAttention,), {})
    assert tiny_models.route(built) == "blocks"
    assert_close(tokmap.read_attention(built, BATCH), expected)


def test_an_attention_function_of_the_users_is_never_passed_over():
    def sharper(module, q, *others, **options):
        return sdpa_attention_forward(module, 3 * q, *others, **options)

    with private.registered(sharper, transformers.masking_utils.sdpa_mask) as name:
        built = causal()
        built.config._attn_implementation = name
        with pytest.raises(ValueError, match="gives other outputs than any weights"):
            tokmap.read_attention(built, BATCH)
        assert_close(score(built, BATCH), plain.causal(built, BATCH.groups())["surprisal"])


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
@pytest.mark.parametrize("part", ["embedding", "head"])
def test_positions_hold_inside_a_hook(model_type, part):
    built, batch = causal(model_type), BATCH[[1, 0]].pad(side="left")
    erased, seen = batch.groups().select(1).positions()[:, 0], []

    def erase(module, given, output):
        seen.append(output.shape[:2])
        return output.index_put((torch.arange(2), torch.tensor(erased)), torch.tensor(0.0))

    module = built.get_input_embeddings() if part == "embedding" else built.lm_head
    module.register_forward_hook(erase)
    own = built(**batch.model_inputs("pt", position_ids=True), output_hidden_states=True)
    assert_close(
        score(built, batch.groups()),
        of_logits(own.logits.detach(), batch.groups()),
    )
    assert seen == [batch.matrix("ids").shape] * 2
    assert_close(
        tokmap.read_hidden_states(built, batch),
        tokmap.pool(own.hidden_states, batch).detach(),
        atol=1e-3,
    )
    with pytest.raises(ValueError, match=r"hook of yours .* windows of 8 tokens .* max_tokens="):
        score(built, batch, window=8)


def test_positions_hold_inside_a_hook_on_all_modules():
    def erase(module, given, states):
        if module is built.model.embed_tokens:
            return states * torch.tensor(words.select(1).token_mask == 0)[..., None]

    built, batch = causal(), BATCH.pad(side="left")
    words = batch.groups()
    with torch.no_grad(), torch.nn.modules.module.register_module_forward_hook(erase):
        logits = built(**batch.model_inputs("pt", position_ids=True)).logits
        assert_close(score(built, words), of_logits(logits, words))


def test_masked_copies_need_max_tokens_beside_a_hook():
    built = tiny_models.build("bert", auto_class="AutoModelForMaskedLM")
    expected = score(built, BATCH)
    built.bert.embeddings.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="masked copies"):
        score(built, BATCH)
    assert_close(score(built, BATCH, max_tokens=100), expected)


@pytest.mark.parametrize("returns", ["tensor", "output"])
def test_a_wrappers_own_forward_runs(returns):
    class Halving(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = causal()

        def forward(self, ids, attention_mask=None):
            outputs = self.inner(ids, attention_mask)
            outputs.logits = outputs.logits / 2
            return outputs.logits if returns == "tensor" else outputs

    wrapper, ids = Halving(), BATCH.model_inputs("pt")["input_ids"]
    logits = wrapper.inner(ids).logits.detach() / 2
    assert_close(score(wrapper, BATCH.groups()), of_logits(logits, BATCH))
    assert_close(*(tokmap.read_attention(each, BATCH) for each in (wrapper, wrapper.inner)))
    with pytest.raises(ValueError, match="Halving, around it, takes no labels"):
        score(wrapper, BATCH, inputs={"labels": ids})


@CALLS
def test_what_was_probed_does_not_outlive_a_tuned_prompt(call):
    peft, built = pytest.importorskip("peft"), causal()
    call(built, BATCH)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    with pytest.raises(ValueError, match="LlamaForCausalLM cannot be read"):
        call(peft.get_peft_model(built, config), BATCH)


@CALLS
def test_ids_must_be_the_models(call):
    gpt2 = model("distilbert/distilgpt2", "AutoModelForCausalLM")
    with pytest.raises(ValueError, match="from_tokens are no model's"):
        call(gpt2, tokmap.from_tokens([["a", " b"]]))
    for other in "bert", "roberta", "smollm2", "pythia":
        with pytest.raises(ValueError, match=r"has 50257 ids, but .* this model's tokenizer"):
            call(gpt2, reference(other).encode_batch(["the cat"]))


@CALLS
def test_placeholders_need_their_pixels(call):
    text = tiny_models.small_settings(transformers.LlamaConfig())
    vision = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "image_size": 32}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, patch_size=16, intermediate_size=8),
        text_config=transformers.LlamaConfig(**text),
        image_token_index=3,
    )
    built = transformers.LlavaForConditionalGeneration(config).eval()
    batch = plain.letters().encode_batch(["No", "<mask>" * 4 + " red"])
    with pytest.raises(ValueError, match="row 1 has image placeholders"):
        call(built, batch)
    pixels = torch.randn(2, 1, 3, 32, 32)
    first, second = (call(built, batch[1:], inputs={"pixel_values": each}) for each in pixels)
    assert (first - second).abs().max() > 1e-5


def test_whisper_takes_its_audio_as_inputs():
    sizes = {"num_mel_bins": 4, "max_source_positions": 10, "suppress_tokens": None}
    built = tiny_models.build("whisper", "eager", "AutoModelForSpeechSeq2Seq", **sizes)
    batch = plain.letters("</s> $A").encode_batch(["So it is", "The old man"], padding=True)
    audio, ids = {"input_features": torch.randn(2, 4, 20)}, batch.model_inputs("pt")["input_ids"]
    with torch.no_grad():
        own = built(**audio, decoder_input_ids=ids, output_attentions=True)
    given = {"inputs": audio, "max_tokens": 1}
    assert_close(score(built, batch, **given), of_logits(own.logits, batch))
    encoded = {"encoder_outputs": own.encoder_last_hidden_state}
    assert_close(score(built, batch, inputs=encoded), of_logits(own.logits, batch))
    expected = tokmap.pool_attention(own.decoder_attentions, batch)
    assert_close(tokmap.read_attention(built, batch, **given), expected)
    for part in (
        built,
        built.get_decoder(),
        transformers.WhisperForCausalLM(copy.copy(built.config)),
    ):
        with pytest.raises(ValueError, match="needs what its encoder read or gave: pass inputs="):
            tokmap.read_attention(part, batch)


def test_inputs_follow_their_rows_and_columns():
    built, batch = tiny_models.build("bert", "eager"), BATCH[[1, 0]].pad(side="left")
    inputs = {"token_type_ids": torch.randint(2, batch.matrix("ids").shape)}
    own = built(**batch.model_inputs("pt", position_ids=True), **inputs, output_attentions=True)
    found = tokmap.read_attention(built, batch, inputs=inputs, max_tokens=1)
    assert_close(found, tokmap.pool_attention(own.attentions, batch).detach())
    for bad, cause in (
        ({"typo": torch.ones(2)}, "does not take"),
        ({"token_type_ids": torch.ones(3)}, "a row for each"),
    ):
        with pytest.raises(ValueError, match=cause):
            tokmap.read_attention(built, batch, inputs=bad)


@CALLS
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_each_row_is_rotated_as_if_alone_and_the_model_stays_as_it_was(call, kind):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    fresh = causal(max_position_embeddings=32, rope_scaling=rope)
    batch, built = plain.letters().encode_batch(["ab" * 20, "cd" * 80, "ef"]), copy.deepcopy(fresh)
    options = {"window": 200} if call is score else {}
    together = call(built, batch, **options)
    for row in range(3):
        assert_close(
            together[row : row + 1], call(copy.deepcopy(fresh), batch[row : row + 1], **options)
        )
    assert_close(dict(built.named_buffers()), dict(fresh.named_buffers()))
    assert_close(*(tiny_models.own_outputs(m, batch[:1]).logits for m in (built, fresh)))


def test_a_model_that_is_split_by_heads_is_refused():
    built = causal()
    built._tp_size = 2
    with pytest.raises(ValueError, match="each rank has only some of its heads"):
        tokmap.read_attention(built, BATCH)


def test_threads_take_turns_on_whatever_they_share():
    built = causal("gpt2")
    twin = type(built)(built.config)
    twin.load_state_dict(built.state_dict())
    calls = [(score, built), (tokmap.read_attention, built.transformer), (score, twin.eval())] * 4
    expected, barrier = [call(each, BATCH) for call, each in calls], threading.Barrier(3)
    built.train()
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda job: (barrier.wait(), job[0](job[1], BATCH))[1], calls))
    assert_close(found, expected)
    assert all(module.training for module in built.modules())
    assert built.config._attn_implementation == "sdpa"


def test_a_bidirectional_model_with_flat_attention_is_not_taken_for_causal():
    config = transformers.BertConfig(**tiny_models.small_settings(transformers.BertConfig()))
    with pytest.raises(ValueError, match="sees the tokens that it is to predict"):
        score(transformers.BertLMHeadModel(config).bfloat16(), BATCH)


def test_the_new_setting_for_tf32_works():
    pytest.importorskip("torch", "2.9")
    expected, matmul = score(causal(), BATCH), torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert_close(score(causal(), BATCH), expected)
    finally:
        matmul.fp32_precision = before


def test_a_quantizers_hook_is_part_of_the_model():
    """compressed-tensors unpacks the weights in a hook, which then takes itself off."""
    built = causal()
    expected, layer = score(built, BATCH), built.model.layers[0].mlp.up_proj
    weight = layer._parameters.pop("weight")

    def unpack(module, given):
        layer.weight = weight
        handle.remove()

    unpack.__module__ = "compressed_tensors.compressors"
    handle = built.register_forward_pre_hook(unpack)
    assert_close(score(built, BATCH), expected)
    assert not private.hooks_of(built)


@pytest.mark.parametrize("how", ["whole", "in place", "by layer"])
def test_compiled_parts_run_uncompiled(how):
    def backend(graph, inputs):
        raise AssertionError("it was compiled")

    built, options = causal(), {"backend": backend, "fullgraph": True}
    expected, scores = tokmap.read_attention(built, BATCH), score(built, BATCH)
    if how == "whole":
        built = torch.compile(built, **options)
    elif how == "in place":
        built.compile(**options)
    else:
        built.model.layers = torch.nn.ModuleList(
            torch.compile(x, **options) for x in built.model.layers
        )
    with torch.no_grad(), tokmap.capture_attention(built, BATCH) as captured:
        built(**BATCH.model_inputs("pt"))
    assert_close([captured.result, tokmap.read_attention(built, BATCH)], [expected] * 2)
    assert_close(score(built, BATCH), scores)
    with pytest.raises(Exception, match="it was compiled"):
        torch.compile(lambda x: x + 1, **options)(torch.ones(1))


def test_capture_lets_other_arguments_through():
    pytest.importorskip("transformers", "5", "before that, DistilBERT takes none")
    built = tiny_models.build("distilbert", None, "AutoModelForSequenceClassification")
    inputs = BATCH.model_inputs("pt", token_type_ids=True)
    with tokmap.capture_attention(built, BATCH) as captured:
        built(**inputs, labels=torch.tensor([0, 1]), num_items_in_batch=torch.tensor(2))
    assert_close(captured.result.detach(), tokmap.read_attention(built, BATCH))


def test_an_option_that_only_long_rows_bring_is_refused():
    built = causal()

    def sparse(module, given, named):
        is_long = named["hidden_states"].shape[1] > 15
        return given, named | ({"block_indices": torch.zeros(1)} if is_long else {})

    built.model.layers[1].self_attn.register_forward_pre_hook(sparse, with_kwargs=True)
    with pytest.raises(ValueError, match=r"on these rows its attention takes \['block_indices'\]"):
        tokmap.read_attention(built, BATCH)


def test_packed_documents_stay_apart_or_are_refused():
    built, batch = causal(), tiny_models.random_batch([8])
    halves = batch.groups(np.arange(8)[None] // 4)
    inputs = {"input_ids": batch.model_inputs("pt")["input_ids"], "use_cache": False}
    inputs["position_ids"] = torch.arange(8)[None] % 4
    with tokmap.capture_attention(built, halves) as captured:
        logits = built(**inputs).logits
    assert_close(logits, built(**inputs).logits)
    assert not captured.result[..., 1, 0].any()
    with (
        pytest.raises(ValueError, match="packs several documents"),
        tokmap.capture_attention(built, halves),
        private.attention_switched([built.config], "flash_attention_2"),
    ):
        built(**inputs)


@CALLS
@pytest.mark.parametrize(
    ("model_type", "implementation"),
    [("mistral", None), ("llama", "eager"), ("gemma2", None), ("llama4_text", None)],
)
def test_no_mask_is_a_matrix_of_all_tokens(call, model_type, implementation, monkeypatch):
    monkeypatch.setattr("tokmap.attention.output.CPU_QUERIES", 64)
    monkeypatch.setattr("tokmap.attention.blocks.CPU_QUERIES", 32)
    built, batch = (
        causal(model_type, implementation),
        plain.letters().encode_batch(["a" * 1499, "b" * 1400]),
    )
    with Largest() as largest:
        call(built, batch)
    assert 0 < largest.size < 1500 * 1500


@pytest.mark.parametrize("options", [{"key": "max"}, {"renormalize": True}])
def test_heads_are_pooled_a_few_at_a_time(options, monkeypatch):
    built, tokens = causal(), tiny_models.random_batch([300]).groups("token")
    expected = tokmap.read_attention(built, tokens, layers=1, **options)
    monkeypatch.setattr(reading, "MOST_POOLED_ELEMENTS", 300 * 300)
    assert_close(tokmap.read_attention(built, tokens, layers=1, **options), expected)
    with Largest() as largest:
        found = tokmap.read_attention(built, tokens, layers=1, heads="mean", **options)
    assert_close(found, expected.mean(2, keepdim=True))
    assert largest.size <= 300 * 300


def test_whole_matrices_get_a_window_or_a_refusal(monkeypatch):
    monkeypatch.setattr("tokmap.models.score.windowing.QUADRATIC_WINDOW", 8)
    built = causal("bloom")
    assert_close(score(built, BATCH), score(built, BATCH, window=8))
    long = plain.letters().encode_batch(["a" * 500_000])
    with pytest.raises(MemoryError, match=r"the work would take .* smaller window="):
        score(built, long, window=500_001)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_jobs_own_limit_counts(line, folder, names, tmp_path, monkeypatch):
    files = {"self/cgroup": f"2:cpu:/\n{line}\n", f"{folder}/step/{names[0]}": "max\n"}
    files |= {f"{folder}/{names[0]}": "9000\n", f"{folder}/{names[1]}": "5000\n"}
    for name, text in (files | {f"{folder}/memory.stat": f"anon 1\n{names[2]} 700\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(room, "PROC", tmp_path)
    monkeypatch.setattr(room, "CGROUPS", tmp_path)
    assert room.free_bytes(torch.device("cpu")) == 4700


@pytest.mark.parametrize("model_type", ["gptj", "codegen", "mpt"])
def test_a_row_past_the_context_is_named(model_type):
    built = causal(model_type, **{"max_seq_len" if model_type == "mpt" else "n_positions": 12})
    with pytest.raises(ValueError, match=r"row 0 has 19 tokens, .* at most 12: cut it"):
        tokmap.read_attention(built, BATCH)
    with pytest.raises(ValueError, match=r"window=13, but .* at most 12"):
        score(built, BATCH, window=13)


def test_the_advice_for_a_long_pair_can_be_followed():
    built, pair = causal(), plain.letters().encode_batch(["abcdef"], ["ghijklmnop"])
    with pytest.raises(ValueError, match=r"first text and special tokens, 9 in all; .* under 3"):
        score(built, pair, window=12)
    assert score(built, pair, window=12, overlap=2).isfinite().all()
