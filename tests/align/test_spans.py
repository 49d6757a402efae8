import itertools
import json
import unicodedata

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

import tokmap
from tests import strategies
from tests.align import twin
from tests.support import REFERENCE, engine, needs_old_engine, reference, tokenizer_file
from tokmap.backends.steps import WHITESPACE
from tokmap.decoders.steps import BYTE_LETTERS

every_tokenizer = pytest.mark.parametrize("name", REFERENCE)


def covered(encoding):
    return [encoding.text[start:end] for start, end in encoding.char_spans.tolist()]


@every_tokenizer
@given(text=strategies.texts, trim=st.booleans())
@example(text="\u0600A\u0301A", trim=False)
@example(text="the" + "\u0651\u0650" * 4, trim=False)
@example(text="</s>▁ ", trim=False)
@example(text="</s>▁\n", trim=False)
def test_the_kernels_equal_their_twin(name, text, trim):
    tokenizer = reference(name)
    encoding = tokenizer.encode(text, add_special_tokens=False, trim_spans=trim)
    ids = encoding.ids.tolist()
    assert ids == engine(name).encode(text, add_special_tokens=False).ids
    # Read first, the mask takes its own way, without the aligner.
    special_mask, byte_spans = encoding.special_mask.tolist(), encoding.byte_spans.tolist()
    assert (byte_spans, special_mask) == twin.align(tokenizer._backend.match_rules, text, ids, trim)
    assert encoding.char_spans.tolist() == [twin.char_span(text, *span) for span in byte_spans]


def test_tokens_that_hold_a_part_of_a_whitespace_character_are_trimmed_of_it():
    texts = [f"é{each}東 {each}x" + "." * 20 for each in [*WHITESPACE.strip(" "), "—", "、", "£"]]
    letters = {text: "".join(map(chr, BYTE_LETTERS[list(text.encode())])) for text in texts}
    cuts = {
        (text, (*filter(None, [each[:start], each[start:end], each[end:]]),))
        for text, each in letters.items()
        for start, end in itertools.combinations(range(len(each) - 19), 2)
    }
    tokens = sorted({*map(chr, BYTE_LETTERS), *(token for _, parts in cuts for token in parts)})
    splitter = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": []}
    written = json.dumps({"version": "1.0", "pre_tokenizer": splitter, "model": model})
    tokenizer = tokmap.load(tokenizers.Tokenizer.from_str(written))
    rows = [(text, [model["vocab"][part] for part in parts]) for text, parts in sorted(cuts)]
    batch = tokenizer.align([ids for _, ids in rows], [text for text, _ in rows])
    rules = tokenizer._backend.match_rules
    assert batch.byte_spans.tolist() == [
        s for row in rows for s in twin.align(rules, *row, True)[0]
    ]


@pytest.mark.parametrize("name", ["bert", "xlmr", "albert", "clip"])
@pytest.mark.parametrize("last", ["", "a\ufdd0"])
def test_clusters_are_probed_alike_together_and_alone(name, last):
    normalize = reference(name)._backend.match_rules.normalizer.normalize
    clusters = [*strategies.FRAGMENTS, *strategies.FRAGMENTS[::-1], last]
    assert normalize(clusters) == [normalize([each])[0] for each in clusters]


@needs_old_engine
@every_tokenizer
@given(text=strategies.texts, pair=st.none() | strategies.texts, split=st.booleans())
@pytest.mark.slow
def test_tokenizer_words_are_the_engines(name, text, pair, split):
    ours = reference(name).encode(text, pair, words="tokenizer", split_special_tokens=split)
    engine(name).encode_special_tokens = split
    try:
        theirs = engine(name).encode(text, pair)
    finally:
        engine(name).encode_special_tokens = False
    assert ours.ids.tolist() == theirs.ids
    assert ours.type_ids.tolist() == theirs.type_ids
    assert ours.word_ids.tolist() == [-1 if word is None else word for word in theirs.word_ids]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("bert", "☃the the ☃§x", ["☃the", "the", "☃", "§", "x"]),
        ("bert", "a" * 101 + ".b", ["a" * 101, ".", "b"]),
        ("bert", "[unk] [UNK]龘", ["[", "un", "k", "]", "[UNK]", "龘"]),
        ("bert", "\x00a\x00b\x00 c", ["a\x00b", "c"]),
        ("t5", "a 猫狗<unk>猫 b", ["", "a", " ", "猫狗", "<unk>", "", "猫", " ", "b"]),
        ("t5", "x \t\n a", ["", "x", " ", "a"]),
        ("xlmr", "go\u200bhome", ["go", "home"]),
        ("roberta", "a  <mask>", ["a", "<mask>"]),
        ("qwen", "<|im_end|>\u0338", ["<|im_end|>", "\u0338", "\u0338"]),
        ("phi3", " a<|user|> \n b", ["", "a", "<|user|>", "b"]),
        ("roberta", "a\n\u2003<mask>", ["a", "<mask>"]),
        ("pythia", "a   b", ["a", "   ", "b"]),
        ("clip", "İ  é", ["İ", "İ", "é"]),
    ],
)
def test_what_tokens_cover(name, text, expected):
    found = covered(reference(name).encode(text, add_special_tokens=False))
    assert found == expected


def variant(name, **parts):
    with open(tokenizer_file(name), encoding="utf-8") as file:
        definition = json.load(file) | parts
    return tokmap.load(tokenizers.Tokenizer.from_str(json.dumps(definition)))


METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}


def replacing(pattern, content):
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


@pytest.mark.parametrize(
    ("name", "parts", "text", "expected"),
    [
        ("gpt2", {"normalizer": replacing(r"\d+", "0")}, "in 2048 we", ["in", "2048", "we"]),
        (
            "gpt2",
            {"normalizer": replacing(r"\p{N}+", "#")},
            "in 2048 we go",
            ["in", "2048", "we", "go"],
        ),
        (
            "gpt2",
            {"normalizer": {"type": "Strip", "strip_left": True, "strip_right": True}},
            " \n red fox ",
            ["red", "fox"],
        ),
        ("gpt2", {"normalizer": {"type": "Prepend", "prepend": "So "}}, "go on", ["", "go", "on"]),
        (
            "gpt2",
            {
                "pre_tokenizer": {
                    "type": "ByteLevel",
                    "add_prefix_space": True,
                    "trim_offsets": True,
                }
            },
            "猫 fox",
            ["猫", "猫", "猫", "fox"],
        ),
        (
            "bert",
            {"pre_tokenizer": {"type": "CharDelimiterSplit", "delimiter": "|"}},
            "red||fox|ran",
            ["red", "fox", "ran"],
        ),
        (
            "bert",
            {"pre_tokenizer": {"type": "CharDelimiterSplit", "delimiter": ","}},
            "a,☃☃,b",
            ["a", "☃☃", "b"],
        ),
        (
            "t5",
            {"normalizer": replacing(r"\s{2,}|[\n\t]", " "), "pre_tokenizer": METASPACE},
            "one \xa0two\u3000\xa0a",
            ["one", "two", "\xa0", "a"],
        ),
        ("bert", {"pre_tokenizer": {"type": "Whitespace"}}, "a☃☃b c", ["a", "☃☃", "b", "c"]),
    ],
)
@pytest.mark.slow
def test_other_pipelines(name, parts, text, expected):
    tokenizer = variant(name, **parts)
    encoding = tokenizer.encode(text, add_special_tokens=False)
    assert covered(encoding) == expected
    assert (
        tokenizer.align([encoding.ids], [text]).char_spans.tolist() == encoding.char_spans.tolist()
    )


def test_added_tokens_are_found_as_typed_or_as_normalized():
    live = tokenizers.Tokenizer.from_file(tokenizer_file("bert"))
    live.add_tokens(["new york", tokenizers.AddedToken("\n", normalized=False)])
    encoding = tokmap.load(live).encode("NEW York \n fox", add_special_tokens=False)
    assert covered(encoding) == ["NEW York", "\n", "fox"]
    assert encoding.word_to_token_mapping == [[0], [0], [2]]


def test_an_added_token_that_is_also_a_byte_of_the_model():
    live = tokenizers.Tokenizer.from_file(tokenizer_file("gpt2"))
    live.add_tokens(["æ"])
    encoding = tokmap.load(live).encode("旭曙 æ")
    assert encoding.tokens.count("æ") > 1
    assert encoding.byte_spans[:-2].tolist() == reference("gpt2").encode("旭曙").byte_spans.tolist()
    assert covered(encoding)[-1] == "æ"


@pytest.mark.parametrize("name", ["xlmr", "t5", "albert"])
def test_the_letters_of_the_unknown_token_as_ordinary_text(name):
    encoding = reference(name).encode("the <unk>\U00013000 cat", split_special_tokens=True)
    assert "<unk>\U00013000" in covered(encoding)
    assert encoding.special_mask.tolist() == (encoding.sequence_ids < 0).tolist()


def test_reordered_marks_are_covered_together():
    text = "\u0633\u0651\u0650"
    assert unicodedata.normalize("NFC", text) == "\u0633\u0650\u0651"
    spans = reference("pythia").encode(text).char_spans
    assert np.unique(spans, axis=0).tolist() == [[0, 1], [1, 3]]


def test_ids_and_masks_alone_run_no_aligner():
    batch = reference("bert").encode_batch(["a 龘 b", "[MASK]"], max_length=4, padding=True)
    batch.model_inputs()
    assert batch.matrix("special_mask").tolist() == [[1, 0, 0, 1], [1, 1, 1, 1]]
    assert batch._columns.sources.typed.peek() is None
    assert batch._columns.spans.peek() is None
    before = batch.nbytes
    assert batch.word_ids.tolist() == [-1, 0, 1, -1, -1, -1, -1, -1]
    assert batch.nbytes > before
