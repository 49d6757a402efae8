"""Pipelines beyond the reference tokenizers': each text gets its right spans, or an error."""

import dataclasses
import itertools
import json
import pickle
import random
import re

import pytest
import tokenizers
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import tokmap
from tests import strategies
from tests.align.checking import always_cached, check_pipeline, load_engine
from tests.align.pipelines import WORDS, draw_pipeline, draw_text, precompiled, replace
from tests.align.test_spans import covered, variant
from tests.support import OLD_ENGINE, REFERENCE, corpus, needs_old_engine, reference
from tokmap.align import alignment, tracing
from tokmap.backends.steps import Normalize

pytestmark = pytest.mark.slow

LOWERCASE = {"type": "Lowercase"}
STRIP = {"type": "Strip", "strip_left": True, "strip_right": True}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}


def chain(*steps):
    return {"type": "Sequence", "normalizers": list(steps)}


def splitters(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def removing(kind, pattern):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": "Removed", "invert": False}


def with_rules(tokenizer, **changes):
    copy = pickle.loads(pickle.dumps(tokenizer))
    copy._backend.match_rules = dataclasses.replace(copy._backend.match_rules, **changes)
    return copy


@given(st.randoms(use_true_random=True))
def test_random_pipelines_give_the_engines_ids_spans_and_words(rng):
    counts, wrong = check_pipeline(rng, text_count=4)
    assert wrong == []
    # 1.0 runs some odd pipelines in ways of its own, which are refused.
    assert not OLD_ENGINE or counts["exact"] == counts["texts"]


@settings(max_examples=settings().max_examples // 4)
@given(st.randoms(use_true_random=True))
def test_the_cache_keeps_the_ids_of_every_pipeline_that_gets_one(rng):
    engines = filter(None, (load_engine(draw_pipeline(rng)) for _ in itertools.count()))
    tokenizer = next(each for each in map(tokmap.load, engines) if each._cache)
    words = [draw_text(rng)[: rng.choice([1, 2, 3, 20])] for _ in range(20)] + WORDS
    texts = [" ".join(rng.choices(words, k=rng.randrange(8))) for _ in range(40)]
    try:
        plain = tokenizer.encode_batch(texts, cache=False)
    except tokmap.TokmapError:  # the engine fails on a text
        reject()
    with always_cached():
        cached = tokenizer.encode_batch(texts)
    assert cached.row_offsets.tolist() == plain.row_offsets.tolist()
    assert cached.ids.tolist() == plain.ids.tolist()


@needs_old_engine
@pytest.mark.parametrize(
    "seed",
    [
        *(1040, 1455, 100743, 200896, 201263),
        *(5002057, 5003893, 5004605, 5008542),  # given ids, with a typed token after dropped text
        5008861,  # given ids, with a typed unknown piece that Unigram fuses with its neighbour
        *(5006000, 6000008, 6008780),  # a space that a step writes before stripped ones
        *(6000846, 6004963),  # an invented marker or a rewritten token beside dropped text
        6006237,  # the cache, with an added token that a step makes one space of
        *(5002847, 5003631, 5003974, 6001523, 6005873, 6007149),  # the engine's offsets are off
    ],
)
def test_pipelines_with_dropped_text_or_added_whitespace(seed):
    counts, wrong = check_pipeline(random.Random(seed), text_count=8)
    assert (counts["exact"], wrong) == (8, [])


@pytest.mark.parametrize(
    ("normalizers", "text", "expected"),
    [
        (
            [LOWERCASE, replace("String", "colour", "color")],
            "The Colour of Colour is red",
            ["The", "Colour", "of", "Colour", "is", "red"],
        ),
        (
            [LOWERCASE, replace("String", "<br>", " ")],
            "one<BR>b<BR>r two",
            ["one", "b", "r", "two"],
        ),
        ([replace("Regex", "</?[bi]>", ""), STRIP], "<b> b</b> <i>i</i>\n", ["b", "i"]),
        ([replace("Regex", r"(?<=\d)(?=[a-z])", " ")], "3cats 4dogs", ["3", "cats", "4", "dogs"]),
        (
            [{"type": "NFKC"}, replace("String", "fi", "five"), replace("String", "ve x", "ve")],
            "a ﬁ x b",
            ["a", "ﬁ x", "b"],
        ),
        # The first step removes the character that kept the second from composing these two.
        ([{"type": "Nmt"}, {"type": "NFC"}], "e\x01\u0301 x", ["e\x01\u0301", "x"]),
    ],
)
def test_chains_of_normalizers(normalizers, text, expected):
    tokenizer = variant("gpt2", normalizer=chain(*normalizers))
    batch = tokenizer.encode_batch(["é", text])
    assert covered(batch[1]) == expected
    assert (
        tokenizer.align([batch[1].ids], [text]).byte_spans.tolist() == batch[1].byte_spans.tolist()
    )


@pytest.mark.parametrize(
    ("split", "text", "starts"),
    [
        (removing("String", "<br>"), "b<br>b<br>r", [0, 5, 10]),
        (removing("Regex", r"\[[^]]*\]"), "[a]a[a a]a", [3, 9]),
        (removing("Regex", "a(?=a)"), "aaa", [2]),
    ],
)
def test_pre_tokenizers_that_remove_text(split, text, starts):
    encoding = variant("gpt2", pre_tokenizer=splitters(split, BYTE_LEVEL)).encode(text)
    assert encoding.char_spans.tolist() == [[start, start + 1] for start in starts]


def test_a_llama_that_was_trained_anew_has_no_byte_tokens():
    transformers = pytest.importorskip("transformers", "5")
    lines = [line for line in corpus("multi") if re.search("[ぁ-ん]", line)][:20]
    live = transformers.LlamaTokenizer().train_new_from_iterator(lines, 600)
    for encoding in tokmap.load(live).encode_batch(lines, add_special_tokens=False):
        assert covered(encoding) == [
            token.replace("▁", " ").strip() or span
            for token, span in zip(encoding.tokens, covered(encoding), strict=True)
        ]
        assert "".join(covered(encoding)).replace(" ", "") == encoding.text.replace(" ", "")


@needs_old_engine
@pytest.mark.parametrize("cuts", [None, removing("String", "▁") | {"behavior": "MergedWithNext"}])
def test_the_cache_keeps_the_ids_where_only_runs_of_spaces_become_markers(cuts):
    model = {"type": "BPE", "vocab": {"<unk>": 0, "▁": 1, "a": 2}, "merges": []}
    definition = {"model": model | {"unk_token": "<unk>", "fuse_unk": True}, "pre_tokenizer": cuts}
    engine = load_engine(
        definition | {"normalizer": replace("Regex", " {2,}", "▁"), "added_tokens": []}
    )
    with always_cached():
        assert tokmap.load(engine).encode("ax xa  a").ids.tolist() == [2, 0, 2, 1, 2]


@needs_old_engine
def test_the_cache_keeps_the_ids_of_byte_level_with_metaspace():
    model = {"type": "BPE", "vocab": {"▁": 0, "a": 1, "Ġ": 2}, "merges": []}
    cuts = splitters({**BYTE_LEVEL, "use_regex": False}, METASPACE)
    engine = tokenizers.Tokenizer.from_str(json.dumps({"model": model, "pre_tokenizer": cuts}))
    with always_cached():
        assert tokmap.load(engine).encode("a a a").ids.tolist() == [0, 1, 2, 1, 2, 1]


@pytest.mark.parametrize("name", ["bert", "t5", "albert", "clip", "phi3", "qwen"])
def test_tracing_agrees_with_the_kernel(name):
    texts = corpus("en")[::4000] + corpus("multi")[::500] + [" ".join(strategies.FRAGMENTS)]
    traced = with_rules(reference(name), traces_all=True)
    for options in ({"words": "tokenizer"}, {"trim_spans": False}):
        ours, kernels = (each.encode_batch(texts, **options) for each in (traced, reference(name)))
        for column in ("byte_spans", "char_spans", "special_mask", "word_ids"):
            assert getattr(ours, column).tolist() == getattr(kernels, column).tolist(), column


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        *((name, {}) for name in REFERENCE),
        # As transformers builds DeBERTa's, XLM-R's and Nougat's.
        ("t5", {"normalizer": [replace("Regex", r"\s{2,}|[\n\r\t]", " "), {"type": "NFC"}, STRIP]}),
        ("t5", {"normalizer": [None, STRIP, replace("Regex", " {2,}", "▁")]}),
        ("gpt2", {"pre_tokenizer": splitters(removing("String", "SPL1T-TH1S"), BYTE_LEVEL)}),
    ],
)
def test_published_pipelines_need_no_tracing(monkeypatch, name, parts):
    if "normalizer" in parts:
        normalizer = chain(*(step or precompiled() for step in parts["normalizer"]))
        parts = {"normalizer": normalizer, "pre_tokenizer": METASPACE}
    monkeypatch.delattr(alignment, "trace_texts")
    texts = [*corpus("en")[::400], *corpus("multi")[::400], " two  spaces \n and 龘 "]
    batch = (variant(name, **parts) if parts else reference(name)).encode_batch(texts)
    assert (batch.char_spans[batch.sequence_ids == 0] >= 0).all()


def test_a_late_error_names_the_row_and_the_step_and_leaves_the_ids():
    """The step turns whole words round, which no cluster shows."""
    tokenizer = variant("gpt2", normalizer=chain(LOWERCASE, replace("String", "ab", "x")))
    steps = tokenizer._backend.match_rules.steps(False)
    turn = Normalize(
        "the normalizer Turn", lambda texts: [text.replace("ab", "ba") for text in texts]
    )
    steps = steps._replace(before_model=[turn, *steps.before_model])
    tokenizer = with_rules(tokenizer, steps=lambda split: steps)
    batch = tokenizer.encode_batch(["a", "b"], ["c", "the ab"], max_length=8, padding=True)
    assert batch.model_inputs()["input_ids"].shape == (2, 3)
    assert batch.matrix("special_mask").tolist() == [[0, 0, 1], [0, 0, 0]]
    for part in (batch, batch[::-1], batch.truncate(2)):
        with pytest.raises(
            tokmap.AlignmentError, match=r"row 1 of pairs, 'the ab', .*normalizer Turn"
        ):
            _ = part.word_ids


@needs_old_engine
def test_tokens_that_the_engine_gives_out_of_order_are_refused():
    """BPE holds an unknown token back until after the byte tokens of the next character."""
    model = {"type": "BPE", "vocab": {"<unk>": 0, "<0x61>": 1}, "merges": []}
    model |= {"unk_token": "<unk>", "byte_fallback": True}
    engine = tokenizers.Tokenizer.from_str(json.dumps({"model": model}))
    batch = tokmap.load(engine).encode_batch(["a", "éa"])
    assert batch.ids.tolist() == [1, 1, 0]
    with pytest.raises(
        tokmap.AlignmentError, match=r"row 1 of texts, .* the BPE model gave token 0"
    ):
        _ = batch.char_spans


def test_a_text_too_long_to_trace_is_refused(monkeypatch):
    monkeypatch.setattr(tracing, "MAX_CHARACTERS", 6)
    tokenizer = with_rules(reference("gpt2"), traces_all=True)
    with pytest.raises(tokmap.AlignmentError, match=r"row 1 .* cut it into several rows"):
        _ = tokenizer.encode_batch(["the", "red fox"]).char_spans
    assert tokenizer.encode_batch(["red", " fox"]).char_spans.tolist() == [[0, 3], [1, 4]]


def test_tokens_that_end_before_their_text_are_refused(monkeypatch):
    tokenizer = with_rules(reference("gpt2"), steps=None)
    encode = tokenizer._backend.encode

    def encode_one_word(texts, *options):
        return encode(tokmap.text.texts.pack_texts([text[:3] for text in texts.strings]), *options)

    monkeypatch.setattr(tokenizer._backend, "encode", encode_one_word)
    with pytest.raises(tokmap.AlignmentError, match=r"row 1 .* token 1 is missing, .* ' fox'"):
        _ = tokenizer.encode_batch(["the", "red fox"], cache=False).char_spans
