import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokmap
from tests.support import REFERENCE, tokenizer_file
from tokmap.decoders import (
    BPE,
    CTC,
    ByteFallback,
    ByteLevel,
    Fuse,
    Metaspace,
    Replace,
    Sequence,
    Strip,
    WordPiece,
    from_json,
)


def nested(depth):
    return '{"type": "Sequence", "decoders": [' * depth + "]}" * depth


def replacing(pattern):
    return {"type": "Replace", "pattern": pattern, "content": "_"}


@pytest.mark.parametrize("name", REFERENCE)
def test_reads_real_files(name):
    written = json.loads(Path(tokenizer_file(name)).read_bytes())["decoder"]
    again = from_json(written).to_json()
    assert again["type"] == written["type"]
    assert all(again[key] == written[key] for key in again.keys() & written.keys())


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"type": "ByteLevel"}, ByteLevel()),
        ({"type": "Metaspace", "replacement": "▁", "str_rep": "▁"}, Metaspace()),
        (
            {"type": "Metaspace", "replacement": "_", "add_prefix_space": False},
            Metaspace("_", "never"),
        ),
        ({"type": "Strip", "content": " ", "start": 1.0, "stop": 0}, Strip(" ", 1)),
        ({"suffix": "@@"}, BPE("@@")),
        ({"prefix": "#", "cleanup": False}, WordPiece("#", False)),
        ('\ufeff{"type":\r\n"Fuse"}\r\n', Fuse()),
        (b'\xef\xbb\xbf{"type": "Fuse"}', Fuse()),
        (
            replacing({"Regex": {"pattern": "^a", "syntax": "oniguruma"}}),
            Replace("^a", "_", regex=True),
        ),
        (
            replacing({"Regex": {"pattern": "^a", "syntax": "fancy_regex"}}),
            Replace(r"\Aa", "_", regex=True),
        ),
    ],
)
def test_reads_old_and_new_forms(data, expected):
    assert from_json(data) == expected


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"type": "BPEDecoder"}, BPE("")),
        ({"type": "Byte_level"}, ByteLevel()),
        ({"type": "Word_piece"}, WordPiece("##", True)),
        ({"type": "Word_piece", "prefix": "@", "cleanup": False}, WordPiece("@", False)),
        ({"type": "Metaspace"}, Metaspace("_", "always")),
        ({"type": "Metaspace", "add_prefix_space": False}, Metaspace("_", "never")),
        ({"type": "CTC"}, CTC("<pad>", "|", True)),
        ({"type": "Sequence", "decoders": [{"type": "Byte_fallback"}]}, Sequence([ByteFallback()])),
    ],
)
def test_reads_saga(data, expected):
    assert from_json(json.dumps(data), dialect="saga") == expected


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (replacing("a +b"), "   _  "),
        ({"type": "Strip", "strip_left": True}, "a  b  "),
        ({"type": "Strip", "strip_left": False, "strip_right": True, "content": " "}, "   a  b"),
    ],
)
def test_saga_acts_on_the_joined_text(data, text):
    decoder = from_json(data, dialect="saga")
    assert decoder.decode(["  ", " a ", " b ", " "]) == text
    assert from_json(decoder.to_json()) == decoder


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"type": "Morse"}, "unknown type 'Morse': the types are BPEDecoder"),
        ({"type": "Word_piece"}, 'dialect="saga"'),
        ({"type": "Strip", "strip_left": True}, "lacks the field 'start'"),
        ({"type": "Strip", "content": " ", "start": 10**5000, "stop": 0}, "start must be"),
        (replacing("a"), "pattern must be"),
        ({"type": "Sequence", "decoders": [{"type": "Fuse"}, 3]}, r"decoder\.decoders\[1\] must"),
        ({"type": "WordPiece", "prefix": 1, "cleanup": True}, "prefix is of type int"),
        ({"model": {}, "decoder": {}}, 'pass just its "decoder" entry'),
        ("{'type': 'Fuse'}", "not valid JSON.*line 1"),
        ("null", "must be a JSON object"),
        (nested(33), "at most 32 deep"),
        (nested(100_000), "at most 32 deep"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_malformed_json_is_named(data, message):
    with pytest.raises(ValueError, match=message) as caught:
        from_json(data)
    assert isinstance(caught.value, tokmap.TokmapError)


def test_nesting_up_to_the_limit():
    deepest = from_json(nested(32))
    assert deepest.decode(["a", "b"]) == "ab"
    with pytest.raises(tokmap.TokmapError, match="at most 32 deep"):
        Sequence([deepest])


TYPES = "BPE ByteLevel WordPiece Word_piece Metaspace CTC Replace Strip Fuse Sequence"
FIELDS = """type suffix prefix cleanup replacement prepend_scheme add_prefix_space split pad_token
word_delimiter_token pattern content start stop strip_left decoders String Regex syntax"""
scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text("a(?[\\^{}x\ud800", max_size=5)
)
fields = st.sampled_from(FIELDS.split())
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(fields, scalars, max_size=2)


@settings(max_examples=2 * settings().max_examples)
@given(
    st.sampled_from(TYPES.split()), st.dictionaries(fields, values), st.sampled_from(["hf", "saga"])
)
def test_any_json_gives_a_working_decoder_or_a_tokmap_error(kind, given_fields, dialect):
    decoder = Fuse()
    with contextlib.suppress(tokmap.TokmapError):
        decoder = from_json(json.dumps({"type": kind, **given_fields}), dialect=dialect)
    assert from_json(decoder.to_json()).decode(["a", " b"]) == decoder.decode(["a", " b"])
