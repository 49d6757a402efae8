"""`attribute` and `faithfulness` against eager attention with factors, and real deletion."""

import numpy as np
import pytest
import tokenizers

import tokmap

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from scripts import plain_edits as oracle
from scripts import tiny_models
from tests.models import plain_scores as plain
from tests.models.test_any_model import causal
from tests.models.test_editing import assert_close, editable, seq2seq, tiny
from tests.support import HUB_TOKENIZERS, model, reference
from tokmap.models.causes import fitting, stages

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
TEXTS = ["Ab cd. Ef. Gh ij. K. So is. No", "Lm. Nop q. Yes. Ok"]
BATCH = plain.letters("$A").encode_batch(TEXTS, padding=True)


def parts_of(batch):
    """The last words as targets, and the sentences before the question as sources."""
    sources = batch.groups("sentence", within=batch.find([["Ab cd. Ef. Gh ij."], ["Lm. Nop q."]]))
    return batch.find([["is", "No"], ["Ok"]]), sources


def removable(sources, is_causal=True):
    members, batch = oracle.members(sources), sources._batch
    is_first = (batch.matrix("attention_mask").cumsum(1) == 1) & is_causal
    return members & ~torch.tensor(is_first)[:, None]


def links(members, source, removal):
    """(B, 1, T, T)"""
    is_later = members.any(1).flip(1).cumsum(1).flip(1) == 0
    seeing = is_later if removal == "hide" else ~members[:, source]
    return seeing[:, None, :, None] & members[:, source, None, None]


def without(batch, is_deleted, row):
    """The row's ids, as a batch of its own, and where each old column went."""
    kept = (batch.matrix("attention_mask")[row] != 0) & ~is_deleted.numpy()
    return tokmap.load("chess:uci").align([batch.matrix("ids")[row, kept].tolist()]), kept


def deleted_fall(built, target, is_deleted, row):
    values = []
    for gone in is_deleted & False, is_deleted:
        short, kept = without(target._batch, gone, row)
        chosen = oracle.members(target)[row][:, kept][:, 1:]
        logs = plain.logits_of(built, short.ids).double().log_softmax(1)
        values.append(chosen.double() @ logs[np.arange(len(short.ids) - 1), short.ids[1:].tolist()])
    return values[0] - values[1]


def plain_attribution(built, target, sources, removal, method="each"):
    batch, members = target._batch, removable(sources)
    if removal == "delete":
        rows = [
            [deleted_fall(built, target, each, row) for each in members[row]] for row in range(2)
        ]
        return torch.stack([torch.stack(row, 1) for row in rows])

    def value(factors):
        logits = oracle.outputs(built, batch, before={None: factors}).logits
        return oracle.log_probabilities(logits, target)

    ones = oracle.ones(built, batch).requires_grad_()
    clean, linked = value(ones), [links(members, i, removal) for i in range(members.shape[1])]
    if method == "each":
        return torch.stack([clean - value(ones * ~each) for each in linked], 2).detach()
    slopes = [torch.autograd.grad(each.sum(), ones, retain_graph=True)[0] for each in clean.T]
    return torch.stack(
        [torch.stack([(s * each).sum((0, 2, 3, 4)) for each in linked], 1) for s in slopes], 1
    )


@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize(
    ("removal", "method"),
    [
        ("hide", "each"),
        ("mask", "each"),
        ("delete", "each"),
        ("hide", "gradient"),
        ("mask", "gradient"),
    ],
)
def test_it_equals_the_eager_model(model_type, removal, method):
    built, batch = tiny(model_type), BATCH.pad(side="left" if model_type == "gpt2" else "right")
    found = tokmap.attribute(built, *parts_of(batch), method=method, removal=removal)
    eager = tiny(model_type, "eager")  # "sdpa" may drop a soft cap
    assert_close(found, plain_attribution(eager, *parts_of(batch), removal, method))
    assert found.abs().max() > 0.01


@pytest.mark.parametrize("model_type", ["mamba", "lfm2", "bamba"])
def test_what_would_leak_is_deleted(model_type):
    found = tokmap.attribute(tiny(model_type), *parts_of(BATCH), method="each")
    assert_close(found, plain_attribution(tiny(model_type), *parts_of(BATCH), "delete"))
    assert tokmap.attribute(tiny(model_type), *parts_of(BATCH)).isfinite().all()
    with pytest.raises(ValueError, match="must be deleted, has no gradient"):
        tokmap.attribute(tiny(model_type), *parts_of(BATCH), method="gradient")


@pytest.mark.parametrize("removal", ["hide", "delete"])
def test_a_text_that_explains_itself(removal):
    built, sentences = tiny("llama"), BATCH.groups("sentence")
    found = tokmap.attribute(built, sentences, sentences, method="each", removal=removal)
    expected = plain_attribution(built, sentences, sentences, removal.replace("hide", "mask"))
    assert_close(found, expected.tril(-1))
    for method in "auto", "sample":
        values = tokmap.attribute(built, sentences, sentences, method=method, removal=removal)
        assert not values.triu().any()
        assert_close(values[:, 1, 0], found[:, 1, 0], atol=0.03)  # its only source


@pytest.mark.parametrize(
    ("target", "sources"),
    [
        (BATCH.groups().select(3), BATCH.groups().select([0, 1, 2])),
        (BATCH.find([["Gh ij."], ["Nop q."]]), BATCH.groups()),
        (BATCH.groups("sentence").select(2), BATCH.groups("sentence").select([0, 1])),
        (BATCH.find([["Ef."], ["Nop q"]]), BATCH.find([["cd.", "So"], ["Lm.", "Ok"]])),
        (BATCH.find([["Ef"], ["Nop"]]).select(0), BATCH.groups("token")),
        (BATCH.find([["K"], ["Y"]], whole_words=False), BATCH.groups("sentence")),
    ],
)
def test_a_source_in_which_the_target_is_predicted_is_deleted(target, sources):
    """No edit of attention takes a position's own token from it."""
    built = tiny("llama")
    found = tokmap.attribute(built, target, sources, method="each")
    expected = plain_attribution(built, target, sources, "delete")
    before = sources.positions() < target.positions("first")
    before = torch.tensor(before & sources.mask)[:, None]
    assert_close(found, expected.where(before, 0))
    with pytest.raises(ValueError, match=r'predicted inside source \d.* removal="mask"'):
        tokmap.attribute(built, target, sources, method="gradient")


def test_a_target_that_leaks_changes_nothing_for_the_others():
    built, steps = (
        tiny("llama"),
        plain.letters().encode_batch(["Ab cd. Ef g. Hi j. K"]).groups("sentence"),
    )
    found = tokmap.attribute(built, steps, steps, method="each")
    for part, removal in (slice(3), "mask"), (slice(3, 4), "delete"):
        expected = tokmap.attribute(built, steps, steps, method="each", removal=removal)
        assert_close(found[:, part], expected[:, part])


def test_a_target_whose_text_has_no_probability_is_refused():
    cut = BATCH.truncate(3).groups()
    with pytest.raises(ValueError, match="target 1 of row 0 lost tokens to a cut"):
        tokmap.attribute(tiny("llama"), cut, cut)
    built = editable("bert", "MaskedLM")
    batch = plain.letters().encode_batch(["So <mask>"])
    with pytest.raises(ValueError, match="row 0 of the target is the mask token"):
        tokmap.attribute(built, batch.find(["<mask>"]), batch.groups())
    engine = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "a": 1}, "[UNK]"))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words = tokmap.load(engine).encode_batch(["a a b"]).groups()
    with pytest.raises(ValueError, match="target 2 of row 0 has an unknown token"):
        tokmap.knock_out(tiny("llama"), words, words)


@pytest.mark.slow
@pytest.mark.parametrize("lead", ["", "It was late, and the boats were out at sea. " * 4])
def test_the_word_just_before_the_target_is_credited(lead):
    built = model("distilbert/distilgpt2", "AutoModelForCausalLM")
    batch = reference("gpt2").encode_batch([f"{lead}Yesterday we met Barack Obama"], add_bos=True)
    nats = tokmap.attribute(built, batch.find(["Obama"]), batch.groups())[0, 0]
    assert batch.words(0)[nats.argmax()] == "Barack"
    assert nats.max() > 8


def test_deleting_many_sources_that_are_parts_of_targets(monkeypatch):
    batch = plain.letters().encode_batch(["A b c d e f g h i j k l m n o. " * 3])
    given = tiny("lfm2"), batch.groups("sentence").select([1, 2]), batch.groups()
    monkeypatch.setattr(stages, "WEIGHTS", np.array([1, 0, 0])[:, None, None])  # the fall alone
    assert_close(tokmap.attribute(*given), tokmap.attribute(*given, method="each"))
    with pytest.raises(ValueError, match="target 0 of row 0 has tokens in 16 sources"):
        tokmap.attribute(*given, method="sample")


def test_a_classifier_that_takes_the_mean_of_all_tokens_gets_them_deleted():
    ids = {"cls_token_id": 0, "sep_token_id": 2}
    sources = plain.letters("<s> $A </s>").encode_batch(TEXTS).groups("sentence")
    pytest.importorskip("transformers", "5.27", "before that, it may lack the interface")
    for pooling, removal in ("mean", "delete"), ("cls", "mask"):
        built = editable("modernbert", "SequenceClassification", classifier_pooling=pooling, **ids)
        found = tokmap.attribute(built, 0, sources)
        assert torch.equal(found, tokmap.attribute(built, 0, sources, removal=removal))


def test_an_activated_lora_is_given_whole_rows():
    peft = pytest.importorskip("peft", "0.18")
    batch = plain.letters().encode_batch(["ab cd Q ef gh ij kl x"])
    options = {"target_modules": ["k_proj", "v_proj"], "init_lora_weights": False, "r": 4}
    options["alora_invocation_tokens"] = [int(batch.ids[batch.find(["Q"]).positions().item()])]
    built = peft.get_peft_model(causal(), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    given = built.eval(), batch.find(["x"]), batch.groups().select(slice(-1))
    found = tokmap.attribute(*given, method="each", removal="delete", max_tokens=20)
    expected = [deleted_fall(*given[:2], each, 0) for each in removable(given[2])[0]]
    assert_close(found[0, 0], torch.cat(expected))


def test_inputs_with_a_value_for_each_source_token_cannot_lose_tokens():
    built, source, target = seq2seq("bart")
    inputs = {"inputs_embeds": torch.zeros(*source.matrix("ids").shape, 32)}
    with pytest.raises(ValueError, match="has a value for each token"):
        tokmap.attribute(built, target.groups(), source.groups(), removal="delete", inputs=inputs)
    with pytest.raises(ValueError, match="encoder_outputs, but that comes from the batch"):
        tokmap.score(built, target, source=source, inputs={"encoder_outputs": torch.zeros(2, 9)})


@pytest.mark.parametrize("model_type", ["bert", "llama"])
@pytest.mark.parametrize("removal", ["hide", "delete"])
def test_a_classifier(model_type, removal):
    built = editable(model_type, "SequenceClassification", pad_token_id=1)
    batch = plain.letters().encode_batch(TEXTS, padding=True)
    sources = batch.groups("sentence")
    members, found = (
        oracle.members(sources),
        tokmap.attribute(built, 1, sources, method="each", removal=removal),
    )
    clean = oracle.outputs(built, batch).logits.log_softmax(1)[:, 1]
    for source in range(members.shape[1]):
        if removal == "delete" or model_type == "llama":  # a decoder reads its last source's end
            rows = (without(batch, members[row, source], row)[0] for row in range(2))
            logits = torch.cat([oracle.outputs(built, each).logits for each in rows])
        else:
            factors = oracle.ones(built, batch) * ~links(members, source, "mask")
            logits = oracle.outputs(built, batch, before={None: factors}).logits
        assert_close(found[:, 0, source], (clean - logits.log_softmax(1)[:, 1]).detach())


def test_a_decoder_classifies_at_its_last_token_that_is_no_padding_id():
    built = editable("llama", "SequenceClassification", pad_token_id=2)
    ended, bare = (plain.letters(each).encode_batch(TEXTS) for each in ("$A </s>", "$A"))
    assert_close(
        *(tokmap.attribute(built, 1, each.groups(), method="each") for each in (ended, bare))
    )
    end = ended.groups("token", rest="keep").select(-1)
    assert tokmap.knock_out(built, 1, ended.groups(), end, layers=0).abs().max() < 1e-5


def test_gradients_are_taken_under_inference_mode():
    built, (target, sources) = tiny("llama"), parts_of(BATCH)
    for call in tokmap.attribute, tokmap.knock_out:
        with torch.inference_mode():
            found, frozen = call(built, target, sources, method="gradient"), causal()
        assert_close(found, call(built, target, sources, method="gradient"))
        with pytest.raises(ValueError, match="it was loaded under"):
            call(frozen, target, sources, method="gradient")
        assert all(each.requires_grad for each in frozen.parameters())
    assert_close(*(tokmap.attribute(each, target, sources) for each in (frozen, built)))


def test_a_layer_that_passes_no_gradient_is_named_and_the_default_does_without(monkeypatch):
    class RoundingLinear(torch.nn.Linear):
        def forward(self, states):
            return super().forward(states.detach())

    built, tokens = causal(), tiny_models.random_batch([50]).groups("token")
    built.model.layers[2].mlp.down_proj.__class__ = RoundingLinear
    given = built, tokens.select(-1), tokens.select(list(range(45)))
    for call in tokmap.attribute, tokmap.knock_out:
        with pytest.raises(ValueError, match=r"2\.mlp\.down_proj passes none back"):
            call(*given, method="gradient")
    monkeypatch.setattr(stages, "SCREENING", 50)
    expected = tokmap.attribute(*given)
    monkeypatch.undo()
    assert_close(tokmap.attribute(*given), expected)


def test_a_model_that_counts_positions_by_its_padding_id_is_not_taken_for_recurrent():
    pytest.importorskip("transformers", "5.27", "before that, it may lack the interface")
    built = causal("roberta", is_decoder=True)
    found = tokmap.attribute(built, *parts_of(BATCH), method="each")
    assert_close(found, plain_attribution(built, *parts_of(BATCH), "hide"))


def test_a_masked_model():
    built = editable("bert", "MaskedLM")
    target, sources = parts_of(BATCH)
    found = tokmap.attribute(built, target, sources, method="each")
    clean = tokmap.score(built, target)["surprisal"]
    for source in range(3):
        with tokmap.edit_attention(built, sources.select(source)):
            assert_close(
                found[..., source], (tokmap.score(built, target)["surprisal"] - clean).nan_to_num()
            )


@pytest.mark.parametrize("model_type", ["t5", "bart"])
@pytest.mark.parametrize(
    ("removal", "method"), [("hide", "each"), ("hide", "gradient"), ("delete", "each")]
)
def test_an_encoder_decoder(model_type, removal, method):
    built, source, target = seq2seq(model_type)
    words, members = target.groups(), oracle.members(source.groups())
    unstarted = plain.letters("$A").encode_batch(target.texts).groups()
    found = tokmap.attribute(built, unstarted, source.groups(), method=method, removal=removal)

    def value(source, factors=None, rows=slice(None)):
        logits = oracle.outputs(built, source, target[rows], factors).logits
        return oracle.log_probabilities(logits, words[rows]).detach()

    def scaled(number, factor):
        linked = {
            "encoder": links(members, number, "mask"),
            "cross": members[:, number, None, None],
        }
        ones = {
            kind: oracle.ones(built, b, source, kind)
            for kind, b in (("encoder", source), ("cross", target))
        }
        return value(
            source, {kind: ones[kind] * torch.where(linked[kind], factor, 1) for kind in ones}
        )

    for number in range(3):
        if removal == "delete":
            fall = value(source)[1] - value(without(source, members[1, number], 1)[0], rows=[1])[0]
            assert_close(found[1, :, number], fall)
        elif method == "each":
            assert_close(found[..., number], value(source) - scaled(number, 0))
        else:
            assert_close(
                found[..., number], (scaled(number, 1.01) - scaled(number, 0.99)) / 0.02, atol=3e-3
            )


def test_an_open_edit_holds_on_both_sides():
    built, (target, sources) = tiny("llama"), parts_of(BATCH)
    with tokmap.edit_attention(built, sources.select(1)):
        for method in "each", "gradient":
            found = tokmap.attribute(built, target, sources, method=method)
            assert found[..., 1].abs().max() < 1e-5 < found[..., 0].abs().max()


@pytest.mark.parametrize("method", ["auto", "each", "sample"])
def test_targets_share_their_passes(method):
    built, passes = causal(), []
    built.model.embed_tokens.register_forward_hook(lambda *x: passes.append(x[2].shape[:2]))
    (_, sources), ending = parts_of(BATCH), BATCH.find([["So is. No"], ["Ok"]])
    one = tokmap.attribute(built, ending, sources, method=method, max_tokens=4096)
    before, passes[:] = passes[:], []
    each = tokmap.attribute(
        built, BATCH.groups("token", within=ending), sources, method=method, max_tokens=4096
    )
    assert len(passes) == len(before)
    assert max(width for _, width in passes[1 : len(passes) // 2]) < 12
    if method == "each":
        assert_close(each.sum(1, keepdim=True), one)


@pytest.mark.parametrize("count", [3, 60])
def test_the_default_credits_duplicates_and_sources_that_need_each_other(count):
    """On a made-up target, where 0 and 1 stand for each other, and 2 helps only beside either."""

    class Known:
        counts, hides, deletes, variant_share = np.ones((1, count), bool), True, False, 0.05

        def falls(self, removed, share=1):
            has_fact = ~removed[:, :2].all(1)
            return (10 - 6 * has_fact - 4 * (has_fact & ~removed[:, 2]))[:, None] * 1.0

        def derivatives(self, removed, by_target):
            flipped = (removed[:, None] | np.eye(count, dtype=bool)).reshape(-1, count)
            slopes = self.falls(flipped).reshape(len(removed), count) - self.falls(removed)
            return (slopes + 0.01 * (np.arange(count) < 2) * ~removed)[:, None]

    falls, rises, shapley = [0, 0, 4], [6, 6, 0], [11 / 3, 11 / 3, 8 / 3]
    expected = np.array([falls, shapley, rises]).T @ [0.4, 0.4, 0.2]
    found = stages.in_stages(Known())
    np.testing.assert_allclose(found[0], np.pad(expected, (0, count - 3)), atol=1e-9)


def test_the_fit_finds_a_sparse_sum_from_fewer_samples_than_sources():
    removed = fitting.random_halves(np.random.default_rng(0), 40, 100)
    truth = np.zeros((2, 100))
    truth[0, [3, 50]], truth[1, 7] = (6, -2), 4
    falls = removed @ truth.T + 1
    falls[:10, 1] = np.nan
    found = fitting.linear_fit(removed, falls, np.ones((2, 100), bool))
    np.testing.assert_allclose(found, truth, atol=0.15)


def test_faithfulness_deletes_the_best_sources_and_random_halves():
    stats = pytest.importorskip("scipy.stats")
    built, (target, sources) = tiny("gpt2"), parts_of(BATCH)
    scores = np.array([[[1, 3, 2], [2, -1, 0.5]], [[1, 2, np.nan], [np.nan] * 3]])
    found = tokmap.faithfulness(built, target, sources, scores, top=(1, 2), samples=8, seed=5)
    members, halves = removable(sources)[0], fitting.random_halves(np.random.default_rng(5), 8, 3)
    for group, best in enumerate([[1, 2], [0, 2]]):
        falls = [
            deleted_fall(built, target, members[at].any(0), 0)[group]
            for at in (best[:1], best, *halves)
        ]
        assert_close(found["drop"][0, group], torch.stack(falls[:2]))
        expected = stats.spearmanr(~halves @ scores[0, group], -np.array(falls[2:])).statistic
        assert found["correlation"][0, group].item() == pytest.approx(expected, abs=1e-6)
    assert found["drop"][1, 1].isnan().all()
    assert found["correlation"].isnan().tolist() == [[False, False], [False, True]]


@pytest.mark.slow
@pytest.mark.parametrize("fillers", [4, 70])
def test_both_copies_of_a_fact_lead(fillers):
    built, tok = model(HUB_TOKENIZERS["smollm2"], "AutoModelForCausalLM"), reference("smollm2")
    sentences = [f"Room {number} is empty." for number in range(fillers)]
    for place in 1, fillers - 1:
        sentences.insert(place, "The password is marzipan lighthouse.")
    context = " ".join(sentences)
    chat = [{"role": "user", "content": f"{context}\n\nWhat is the password?"}]
    whole = tok.extend(
        tok.encode_chat([chat], add_generation_prompt=True), ["It is marzipan lighthouse."]
    )
    sources = whole.groups("sentence", within=whole.find([context]))
    nats, best = tokmap.attribute(built, whole.last_turn("assistant"), sources)[0, 0].topk(2)
    assert sorted(best.tolist()) == [1, fillers - 1]
    assert nats.min() > 1


@pytest.mark.parametrize(
    ("call", "options", "cause"),
    [
        (tokmap.attribute, {"method": "gradient", "removal": "delete"}, "deleting has no gradient"),
        (tokmap.attribute, {"samples": 8}, 'samples is for method="sample"'),
        (tokmap.attribute, {"target": "yes"}, "no sequence classifier"),
        (tokmap.attribute, {"target": parts_of(BATCH)[0].predicting()}, "without predicting"),
        (tokmap.attribute, {"sources": BATCH[[1, 0]].groups()}, "differ in the ids of row 0"),
        (tokmap.attribute, {"model": "bloom"}, 'cannot be edited.*removal="delete"'),
        (tokmap.faithfulness, {"scores": np.ones((2, 3))}, r"shape \(2, 3\), but .* \(2, 2, 3\)"),
        (tokmap.faithfulness, {"scores": np.full((2, 2, 3), np.nan)}, r"scores\[0, 0, 0\] is nan"),
    ],
)
def test_bad_arguments_are_named(call, options, cause):
    given = dict(zip(("target", "sources"), parts_of(BATCH), strict=True)) | options
    with pytest.raises(tokmap.TokmapError, match=cause):
        call(**given | {"model": tiny(options.get("model", "llama"))})
