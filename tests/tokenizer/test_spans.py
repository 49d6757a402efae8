import json
import unicodedata

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import tokmap
from tests import strategies
from tests.support import REFERENCE, engine, needs_old_engine, reference, tokenizer_file
from tests.tokenizer import twin

every_tokenizer = pytest.mark.parametrize("name", REFERENCE)


def covered(encoding):
    return [encoding.text[start:end] for start, end in encoding.char_spans.tolist()]


@every_tokenizer
@given(text=strategies.texts, trim=st.booleans())
def test_the_kernels_equal_their_twin(name, text, trim):
    tokenizer = reference(name)
    encoding = tokenizer.encode(text, add_special_tokens=False, trim_spans=trim)
    ids = encoding.ids.tolist()
    assert ids == engine(name).encode(text, add_special_tokens=False).ids
    # Read first, the mask takes its own way, without the aligner.
    special_mask, byte_spans = encoding.special_mask.tolist(), encoding.byte_spans.tolist()
    assert (byte_spans, special_mask) == twin.align(tokenizer._backend.spelling, text, ids, trim)
    assert encoding.char_spans.tolist() == [twin.char_span(text, *span) for span in byte_spans]


@needs_old_engine
@every_tokenizer
@given(text=strategies.texts, pair=st.none() | strategies.texts, split=st.booleans())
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
            ["in", "2", "we", "go"],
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
        ("bert", {"pre_tokenizer": {"type": "Whitespace"}}, "a☃☃b c", ["a", "☃☃", "b", "c"]),
    ],
)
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
