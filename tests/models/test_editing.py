"""`edit_attention` and `knock_out` against eager attention with a factor on each weight."""

import contextlib
import copy
import functools
import itertools
import json
import threading

import numpy as np
import pytest
import tokenizers

import tokmap

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from scripts import plain_edits as oracle
from scripts import tiny_models
from tests.models import plain_scores as plain
from tests.models.test_any_model import Largest, causal
from tests.models.test_reading import state_of
from tests.support import reference
from tokmap.models.causes import experiment, targets

assert_close = functools.partial(
    torch.testing.assert_close, atol=2e-4, rtol=1e-4, check_dtype=False
)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
TEXTS = ["The old man, the boats. So it is", "Not so. Very fast"]
BATCH = plain.letters().encode_batch(TEXTS, padding=True)
MODELS = ["gpt2", "mistral", "gemma2", "gpt_oss"]
tiny = functools.cache(causal)


def editable(model_type, head, **options):
    if model_type in ("bert", "t5"):
        pytest.importorskip("transformers", "5.27", "before that, it may lack the interface")
    return tiny_models.build(model_type, None, f"AutoModelFor{head}", **options)


def links(keys, queries=None):
    """(B, 1, Tq, Tk)"""
    seen = oracle.members(keys).any(1) if keys is not None else None
    seeing = ~seen if queries is None else oracle.members(queries).any(1)
    return seeing[:, None, :, None] & (True if keys is None else seen[:, None, None])


def real(values, batch):
    return values[torch.tensor(batch.matrix("attention_mask") != 0)].detach()


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize(
    ("side", "renormalize"), [("left", True), ("right", True), ("left", False)]
)
@pytest.mark.parametrize("factor", [0, 3])
def test_every_pass_is_edited_as_the_eager_model_is(model_type, side, renormalize, factor):
    model, batch = tiny(model_type), BATCH.pad(side=side)
    words, factors = batch.groups(), oracle.ones(model, batch)
    keys = words.select([1, 2])
    factors[1:3, :, ::3] = torch.where(links(keys), factor, 1.0)
    expected = oracle.outputs(
        model,
        batch,
        **{"before" if renormalize else "after": {None: factors}},
        output_attentions=True,
    )
    options = {"layers": [1, 2], "heads": [0, -1], "renormalize": renormalize}
    with torch.no_grad(), tokmap.edit_attention(model, keys, factor=factor, **options):
        with tokmap.capture_attention(model, words) as captured:
            logits = model(**batch.model_inputs("pt", position_ids=True)).logits
        attention = tokmap.read_attention(model, words, max_tokens=1)
        nats = tokmap.score(model, batch.unpad().groups(), correction=False)["surprisal"]
    assert_close(real(logits, batch), real(expected.logits, batch))
    assert_close(
        [attention, captured.result],
        [tokmap.pool_attention(expected.attentions, words).detach()] * 2,
    )
    assert_close(-nats.nan_to_num(), oracle.log_probabilities(expected.logits.detach(), words))


def test_blocks_nest_and_a_query_with_no_key_left_gives_zeros():
    model, tokens = tiny("llama"), BATCH.groups("token", rest="keep")
    start, early, late = tokens.select([0, 1]), tokens.select([2, 3]), tokens.select([3, 6])
    before, after = oracle.ones(model, BATCH), oracle.ones(model, BATCH)
    before *= torch.where(links(start), 0, 1.0) * torch.where(links(early, late), 0, 1.0)
    before[[0, 2], :, [1, 3]] *= torch.where(links(late), 4, 1.0)[:, 0]
    after[3] *= torch.where(links(None, late), 0.5, 1.0)
    expected = oracle.outputs(model, BATCH, None, {None: before}, {None: after}).logits
    with (
        tokmap.edit_attention(model, start),
        tokmap.edit_attention(model.model, early, late),
        tokmap.edit_attention(model, late, factor=2, heads=[(0, 1), (2, 3)]),
        tokmap.edit_attention(model, late, factor=2, heads=np.array([[0, 1], [-2, -1]])),
        tokmap.edit_attention(model, None, late, factor=0.5, layers=3),
    ):
        logits = model(**BATCH.model_inputs("pt")).logits
        assert not tokmap.read_attention(model, tokens)[:, :, :, 3].any()
    assert_close(real(logits, BATCH), real(expected, BATCH))
    weight = model.model.layers[0].self_attn.k_proj.weight
    assert_close(
        *(torch.autograd.grad(each[0, :, 5].sum(), weight) for each in (logits, expected)),
        atol=1e-3,
    )


@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "gemma2"])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}])
def test_generate_with_its_cache(model_type, options):
    model, batch = tiny(model_type), BATCH.pad(side="left")
    keys, settings = batch.groups().select([0, -1]), {"max_new_tokens": 9, "min_new_tokens": 9}
    settings |= {"return_dict_in_generate": True, "output_logits": True, **options}
    inputs = batch.model_inputs("pt", position_ids=False)
    with tokmap.edit_attention(model, keys, factor=20):
        found = model.generate(**inputs, **settings, suppress_tokens=list(range(113, 120)))
        if "num_beams" in options:
            uncached = model.generate(
                **inputs, **settings, suppress_tokens=list(range(113, 120)), use_cache=False
            )
            assert_close(found.logits, uncached.logits)
    width = inputs["input_ids"].shape[1]
    for row in range(2) if "num_beams" not in options else ():
        padding = int((inputs["attention_mask"][row] == 0).sum())
        whole = tokmap.load("chess:uci").align([found.sequences[row, padding:].tolist()]).pad()
        is_key = torch.nn.functional.pad(oracle.members(keys)[row].any(0)[padding:], (0, 9))
        factors = oracle.ones(model, whole) * torch.where(~is_key[:, None] & is_key, 20, 1.0)
        expected = oracle.outputs(model, whole, before={None: factors}).logits[0].detach()
        assert_close(torch.stack(found.logits)[:, row], expected[width - padding - 1 : -1])


def test_generate_with_a_cache_whose_first_layer_is_recurrent():
    pytest.importorskip("transformers", "5.27", "before that, it may lack the interface")
    model, inputs = tiny("recurrent_gemma"), BATCH[:1].model_inputs("pt")
    settings = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    with tokmap.edit_attention(model, BATCH[:1].groups().select(-2), factor=20):
        cached, whole = (model.generate(**inputs, **settings, use_cache=x) for x in (True, False))
    assert_close(cached.logits, whole.logits)


def test_blocks_may_end_in_any_order():
    model, inputs, before = tiny("llama"), BATCH.model_inputs("pt"), state_of(tiny("llama"))
    with contextlib.ExitStack() as first:
        first.enter_context(tokmap.edit_attention(model, BATCH.groups().select(0)))
        with tokmap.edit_attention(model, BATCH.groups().select(1)):
            first.close()
            found = model(**inputs).logits
    with tokmap.edit_attention(model, BATCH.groups().select(1)):
        assert_close(found, model(**inputs).logits)
    assert state_of(model) == before


def test_windows_and_longer_rows_keep_their_edit():
    model, prompt = tiny("llama"), plain.letters().encode_batch([text[:7] for text in TEXTS])
    batch, key = BATCH.unpad(), prompt.groups().select(1)
    with tokmap.edit_attention(model, key):
        found = tokmap.score(model, batch.groups("token"), window=12, overlap=8)["surprisal"]
        whole = tokmap.score(model, batch.groups("token"))["surprisal"]
    clean = tokmap.score(model, batch.groups("token"), window=12, overlap=8)["surprisal"]
    assert_close(found[0, 1:12], whole[0, 1:12])
    assert (found - clean)[0, 12:14].abs().min() > 1e-3  # the second window still has the key
    assert_close(found[0, -3:], clean[0, -3:])


def seq2seq(model_type):
    source = plain.letters("$A </s>").encode_batch(["Der alte Mann", "So ist"], padding=True)
    target = plain.letters("</s> $A").encode_batch(["So it", "The old man"], padding=True)
    return editable(model_type, "Seq2SeqLM"), source, target


@pytest.mark.parametrize("model_type", ["t5", "bart"])
@pytest.mark.parametrize("kind", ["encoder", "decoder", "cross"])
def test_encoder_decoders(model_type, kind):
    model, source, target = seq2seq(model_type)
    rows, columns = {"encoder": (source,) * 2, "decoder": (target,) * 2, "cross": (target, source)}[
        kind
    ]
    keys, factors = columns.groups().select(0), oracle.ones(model, rows, columns, kind)
    factors[1] *= ~(links(keys) if kind != "cross" else oracle.members(keys)[:, None])
    expected, clean = (
        oracle.log_probabilities(
            oracle.outputs(model, source, target, given).logits, target.groups()
        ).detach()
        for given in ({kind: factors}, None)
    )
    settings = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    settings |= {"decoder_input_ids": target.model_inputs("pt")["input_ids"][:, :5]}
    with tokmap.edit_attention(model, keys, layers=1, kind=kind):
        nats = tokmap.score(model, target.groups(), source=source)["surprisal"]
    assert_close(-nats.nan_to_num(), expected)
    keys = target.truncate(5).groups().select(0) if kind == "decoder" else keys
    generate = functools.partial(model.generate, **source.model_inputs("pt"), **settings)
    with tokmap.edit_attention(model, keys, layers=1, kind=kind):
        logits = generate().logits
        assert_close(logits, generate(use_cache=False).logits)
    assert (logits[0] - generate().logits[0]).abs().max() > 1e-3
    given = {"layers": 1, "heads": "together", "source": source, "kind": kind}
    falls = tokmap.knock_out(model, target.groups(), columns.groups().select(0), **given)
    assert_close(falls.flatten(), (clean - expected).sum(1))


def test_half_precision_is_as_near_as_its_rounding():
    model, keys = causal().bfloat16(), BATCH.groups().select(1)
    factors = oracle.ones(model, BATCH) * torch.where(links(keys), 0, 1.0)
    exact, rounded = (
        real(oracle.outputs(each, BATCH, before={None: factors}).logits, BATCH).float()
        for each in (causal().bfloat16().float(), model)
    )
    with tokmap.edit_attention(model, keys):
        found = real(model(**BATCH.model_inputs("pt")).logits, BATCH)
    assert (found - exact).norm() < 1.5 * (rounded - exact).norm()


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_model_is_as_it_was_after_an_error(error):
    def fail(*_):
        raise error

    model, keys, inputs = causal().train(), BATCH.groups().select(1), BATCH.model_inputs("pt")
    clean, before = model(**inputs).logits, state_of(model)
    with tokmap.edit_attention(model, keys):
        edited = model(**inputs).logits
        with model.model.layers[2].register_forward_hook(fail), pytest.raises(error):
            model(**inputs)
        assert_close(model(**inputs).logits, edited)
    with model.model.layers[2].register_forward_hook(fail):
        with pytest.raises(error), tokmap.edit_attention(model, keys):
            model(**inputs)
        for method in "exact", "gradient":
            with pytest.raises(error):
                tokmap.knock_out(model, keys, keys, method=method, max_tokens=500)
    assert state_of(model) == before
    assert all(each.requires_grad and each.grad is None for each in model.parameters())
    assert torch.equal(model(**inputs).logits, clean)


def test_a_pass_in_another_thread_is_edited():
    model, found = tiny("llama"), []
    with tokmap.edit_attention(model, BATCH.groups().select(1)):
        thread = threading.Thread(
            target=lambda: found.append(model(**BATCH.model_inputs("pt")).logits)
        )
        thread.start()
        thread.join()
        assert_close(found[0], model(**BATCH.model_inputs("pt")).logits)


def test_no_copy_of_the_model_takes_an_edit_out_of_its_block():
    with (
        tokmap.edit_attention(tiny("llama"), BATCH.groups()),
        pytest.raises(tokmap.TokmapError, match="before or after the block"),
    ):
        copy.deepcopy(tiny("llama"))


def test_a_pass_over_other_ids_is_an_error():
    model, ids = tiny("llama"), BATCH[:1].model_inputs("pt")["input_ids"]
    other = plain.letters().encode_batch(["The new man, the boats. So it is"])
    with tokmap.edit_attention(model, BATCH[:1].groups().select(1)):
        for run, cause in [
            (lambda: model(other.model_inputs("pt")["input_ids"]), "token 4 of row 0 has the id"),
            (lambda: tokmap.score(model, other), "token 4 of row 0 has the id"),
            (lambda: model(ids[:, :9]), "row 0 has 9 tokens, not 26"),
            (lambda: tokmap.read_attention(model, BATCH), "there are 2 rows, not 1"),
        ]:
            with pytest.raises(ValueError, match=f"{cause}.*rows that go on"):
                run()


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("bloom", {}, "attention of BloomForCausalLM cannot be edited"),
        ("mamba", {}, "MambaForCausalLM cannot be edited: it has no attention"),
        ("llama", {"keys": None}, "queries must say where"),
        ("llama", {"factor": -1}, "factor must be"),
        ("llama", {"heads": [(0, 1)], "layers": 0}, "layers must be None"),
        ("llama", {"heads": [(9, 1)]}, "no layer 9"),
        ("llama", {"queries": BATCH[[1, 0]].groups()}, "differ in the ids of row 0"),
    ],
)
def test_bad_edits_are_named(model_type, options, cause):
    with (
        pytest.raises(tokmap.TokmapError, match=cause),
        tokmap.edit_attention(tiny(model_type), **{"keys": BATCH.groups()} | options),
    ):
        pass


def plain_knockout(model, value, keys, queries, windows, head_sets, renormalize, method):
    """`value(logits)` is each row's target."""
    batch, name = (keys or queries)._batch, "before" if renormalize and keys else "after"
    sizes = [1 if each is None else each.mask.shape[1] for each in (queries, keys)]
    found = torch.zeros(len(batch), len(windows), len(head_sets), *sizes)
    factors = oracle.ones(model, batch).requires_grad_()
    clean = value(oracle.outputs(model, batch, **{name: {None: factors}}).logits)
    clean.sum().backward(inputs=[factors])
    for at in itertools.product(*map(range, found.shape[1:])):
        pair = (
            each and each.select([i], missing="empty")
            for each, i in ((keys, at[3]), (queries, at[2]))
        )
        linked, is_cut = links(*pair), torch.zeros(factors.shape, dtype=torch.bool)
        for layer in windows[at[0]]:
            for head in head_sets[at[1]]:
                is_cut[layer, :, head] = linked[:, 0]
        if method == "gradient":
            found[:, *at] = (factors.grad * is_cut).sum((0, 2, 3, 4))
        else:
            with torch.no_grad():
                found[:, *at] = clean - value(
                    oracle.outputs(model, batch, **{name: {None: ~is_cut}}).logits
                )
    return found


@pytest.mark.parametrize("method", ["exact", "gradient"])
@pytest.mark.parametrize("model_type", [*MODELS, "lfm2"])
@pytest.mark.parametrize(
    ("sides", "options", "windows", "head_sets"),
    [
        ("both", {"layers": [-1], "heads": [3, 0]}, [[-1]], [[3], [0]]),
        ("keys", {"span": 2, "layers": [1, 3], "heads": "together"}, None, [[0, 1, 2, 3]]),
        ("queries", {"layers": "together"}, "all", [[0], [1], [2], [3]]),
        ("both", {"layers": "together", "heads": 1, "renormalize": False}, "all", [[1]]),
    ],
)
def test_each_link_equals_its_eager_knockout(
    model_type, sides, options, windows, head_sets, method
):
    # In transformers 4, padding on the left leaks through LFM2's convolutions in the oracle's pass.
    side = "left" if sides == "keys" and model_type != "lfm2" else "right"
    model, batch = tiny(model_type), BATCH.pad(side=side)
    count = len(tokmap.attention_layers(model))
    windows = (
        [range(count)]
        if windows == "all"
        else windows or {4: [[0, 1], [2, 3]], 2: [[0], [0, 1]]}[count]
    )
    words, rivals = batch.groups(), [20, 30]
    target = words.select([-1, -2])
    keys = None if sides == "queries" else words.select([-3, -1, 6], missing="empty")
    queries = None if sides == "keys" else target.predicting()

    def value(logits):
        return oracle.log_probabilities(logits, batch.groups(target.token_mask - 1), rivals)[:, 0]

    given = keys, queries, windows, head_sets, options.get("renormalize", True), method
    found = tokmap.knock_out(model, target, keys, queries, method=method, against=rivals, **options)
    assert_close(found, plain_knockout(model, value, *given))
    assert found.abs().max() > 0.01


@pytest.mark.parametrize("method", ["exact", "gradient"])
@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_a_classifiers_label(model_type, method):
    model = editable(model_type, "SequenceClassification", num_labels=3, pad_token_id=1)
    keys = BATCH.groups("sentence")
    found = tokmap.knock_out(
        model, ["LABEL_2", "LABEL_0"], keys, against=1, layers=0, method=method
    )
    given = keys, None, [[0]], [[0], [1], [2], [3]], True, method
    assert_close(found, plain_knockout(model, lambda x: x[[0, 1], [2, 0]] - x[:, 1], *given))
    with pytest.raises(ValueError, match=r"'yes' in row 0, but the labels are \['LABEL_0'"):
        tokmap.knock_out(model, "yes", keys)


def test_a_masked_models_target_is_what_score_gives():
    model = editable("bert", "MaskedLM")
    target, keys = BATCH.groups().select([-1, 1]), BATCH.groups().select(0)
    clean = tokmap.score(model, target)["surprisal"]
    falls = []
    for factor in 0, 0.99, 1.01:
        with tokmap.edit_attention(model, keys, layers=1, factor=factor):
            falls.append((tokmap.score(model, target)["surprisal"] - clean).sum(1))
    run = functools.partial(tokmap.knock_out, model, target, keys, layers=1, heads="together")
    assert_close(run().flatten(), falls[0])
    assert_close(run(method="gradient").flatten(), (falls[1] - falls[2]) / 0.02, atol=2e-3)


def test_variants_compute_only_what_follows_the_prefix():
    model, answer, shapes = causal(), BATCH[:1].groups("token").select(-1), []
    model.model.embed_tokens.register_forward_hook(lambda *x: shapes.append(x[2].shape[:2]))
    run = functools.partial(tokmap.knock_out, model, answer, None, answer.predicting())
    resumed = run(max_tokens=1000)
    assert shapes == [(1, 25), (17, 1)]
    assert_close(run(), resumed)  # beside a hook, each variant is a pass over the batch as it is
    assert shapes[2:] == [(1, 26)] * 17


def test_a_model_that_resumes_wrongly_gets_whole_passes(monkeypatch):
    model, words = tiny("gpt2"), BATCH[:1].groups()
    run = functools.partial(
        tokmap.knock_out, model, words.select(-1), words, words.select(-2), layers=1
    )
    expected = run()
    monkeypatch.setattr("tokmap.models.adapter.resuming.CountingCache.get_seq_length", lambda *_: 3)
    assert_close(run(), expected)


def test_half_precision_gives_no_fall_where_nothing_changes(monkeypatch):
    monkeypatch.setattr(experiment, "CPU_TOKENS", 40)
    model, words = causal().bfloat16(), BATCH.groups()
    falls = tokmap.knock_out(model, words.select(2), words.select([0, 1]), words.select([1, 3]))
    assert falls[:, :, :, 0].any()
    assert not falls[:, :, :, 1].any()


def test_against_takes_the_word_in_the_targets_place():
    model, tok = tiny("llama"), plain.letters()
    batch = tok.encode_batch(["So a", "So,a"])
    target, keys = batch.groups().select(-1), batch.groups().select(0)
    ids = [tok.encode(text, add_special_tokens=False).ids[0] for text in (" b", "b")]
    run = functools.partial(tokmap.knock_out, model, target, keys, layers=0)
    assert_close(run(against="b"), run(against=ids))
    with pytest.raises(ValueError, match="'bc' in row 1, which is no single token"):
        run(against=["b", "bc"])
    with pytest.raises(ValueError, match="'' in row 0, which is no single token"):
        run(against="")


@pytest.mark.parametrize(
    ("name", "word", "token"),
    [
        ("gpt2", ".", "."),
        ("gpt2", "-", "Ġ-"),
        ("gpt2", " .", "Ġ."),
        ("gpt2", "\n", "Ċ"),
        ("gpt2", " ", "Ġ"),
        ("gpt2", "café", "ĠcafÃ©"),
        ("xlmr", "für", "▁für"),
        ("xlmr", ",", ","),
        ("mbert", "für", "für"),
        ("bert", " Paris", "paris"),
    ],
)
def test_against_spells_words_and_signs_as_the_vocabulary_does(name, word, token):
    batch = reference(name).encode_batch(["It fell"], add_special_tokens=False)
    vocabulary = batch._columns.vocabulary
    found = targets._word_id(vocabulary, word, batch.tokens(0)[1], 0)
    assert found == vocabulary.token_ids[token]


@pytest.mark.parametrize(("kind", "cause"), [("cross", "any cross attention"), ("x", "kind must")])
def test_a_kind_that_the_model_lacks_is_refused(kind, cause):
    with pytest.raises(ValueError, match=cause):
        tokmap.knock_out(tiny("llama"), BATCH.groups(), BATCH.groups(), kind=kind)


def test_against_compares_digits_after_their_space():
    model = {"type": "BPE", "vocab": {"a": 0, "▁": 1, "4": 2, "5": 3, "+": 4}, "merges": []}
    marking = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never"}
    engine = tokenizers.Tokenizer.from_str(json.dumps({"model": model, "pre_tokenizer": marking}))
    batch = tokmap.load(engine).encode_batch(["aa+a 4", "aa+a 5"])
    run = functools.partial(tokmap.knock_out, tiny("llama"), layers=0)
    falls = run(batch.groups().select(-1), batch.find(["+"]))
    given = batch[:1].groups().select(-1), batch[:1].find(["+"])
    for five in "5", 3:
        assert_close(run(*given, against=five)[0], falls[0] - falls[1])
    assert run(*given, against=100).any()  # an id that only the model knows
    with pytest.raises(ValueError, match="the target's own first token in row 0"):
        run(*given, against=1)
    with pytest.raises(TypeError, match="against must be an integer"):
        run(*given, against=given[0])


def test_a_cache_can_be_filled_inside_the_block():
    model, ids = tiny("llama"), BATCH[:1].model_inputs("pt")["input_ids"]
    with torch.no_grad(), tokmap.edit_attention(model, BATCH[:1].groups().select(1)):
        cache = model(ids[:, :-2], use_cache=True).past_key_values
        assert_close(model(ids[:, -2:], past_key_values=cache).logits, model(ids).logits[:, -2:])


def test_against_takes_a_word_piece_within_a_word():
    engine = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({"[UNK]": 0, "so": 1, "go": 2, "##ing": 3, "s": 4, "##s": 5})
    )
    engine.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokens = tokmap.load(engine).encode_batch(["so so going"]).groups("token")
    run = functools.partial(tokmap.knock_out, tiny("llama"), tokens.select(3), tokens.select(1))
    assert_close(run(against="s"), run(against=5))


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])
def test_gradients_make_no_matrix_of_all_tokens(model_type):
    model, batch, saved = tiny(model_type), tiny_models.random_batch([1500]), [0]
    groups = batch.groups(np.arange(1500)[None] // 100)
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.numel()) or x, lambda x: x
    )
    with Largest() as largest, hooks:
        tokmap.knock_out(model, groups.select(-1), groups, groups, method="gradient")
    assert largest.size < 1500**2
    assert 0 < sum(saved) < 4 * 1500**2


def test_a_job_that_would_not_fit_is_refused():
    tokens = tiny_models.random_batch([100_000]).groups("token")
    with pytest.raises(MemoryError, match='"together"'):
        tokmap.knock_out(tiny("llama"), tokens.select(-1), tokens, tokens)
