import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokmap
from tests.support import engine, needs_old_engine, reference
from tokmap.display.characters import direction, visible


def test_a_pair_prints_as_a_table():
    encoding = reference("bert").encode("Tokenize?", "東京")
    assert str(encoding) == repr(encoding)
    assert str(encoding).split("\n") == [
        "Encoding of 8 tokens, 4 words",
        "#     id  token  seq  chars  text   word  word text",
        "0    101  [CLS]",
        "1  19204  token    0  0:5    Token     0  Tokenize",
        "2   4697  ##ize    0  5:8    ize       0  Tokenize",
        "3   1029  ?        0  8:9    ?         1  ?",
        "4    102  [SEP]",
        "5   1879  東       1  0:1    東        2  東",
        "6   1755  京       1  1:2    京        3  京",
        "7    102  [SEP]",
    ]


def test_an_empty_encoding_is_one_line():
    assert str(reference("gpt2").encode("")) == "Encoding of 0 tokens, 0 words"


def test_whitespace_and_empty_spans_can_be_seen():
    assert '1:2    " "' in str(reference("gpt2").encode("a  b"))
    assert '0:0    ""' in str(reference("t5").encode("a"))


def test_repr_abridges_and_str_does_not():
    encoding = reference("gpt2").encode("a " * 499 + "end")
    assert len(str(encoding).split("\n")) == 502
    lines = repr(encoding).split("\n")
    assert len(lines) == 63
    assert lines[52].startswith("… 440 more")
    assert lines[-1].split() == ["499", "886", "Ġend", "998:1001", "end", "499", "end"]


def test_a_huge_token_is_shortened():
    assert len(str(reference("bert").encode("x" * 100_000))) < 400


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("a\x1b[31m\r\n\t\x7f\x9b", r"a\x1b[31m\r\n\t\x7f\x9b"),
        ("\u202eab\u2066\u200f\u2028\ufeff", r"\u202eab\u2066\u200f\u2028\ufeff"),
        ("a\u200db\u200c", r"a\u200db\u200c"),
        ("👩\u200d💻 می\u200cروم", "👩\u200d💻 می\u200cروم"),
    ],
)
def test_characters_that_act_are_shown_and_those_that_shape_are_kept(text, shown):
    assert visible(text) == shown


@pytest.mark.parametrize("name", ["gpt2", "phi3", "t5"])
@given(st.text("a 東\x1b\r\n\x08\x85\u202e\u2067\u2029\u061c", min_size=1, max_size=12))
def test_no_text_acts_on_the_terminal(name, text):
    encoding = reference(name).encode(text)
    lines = str(encoding).split("\n")
    assert len(lines) == len(encoding) + (2 if len(encoding) else 1)
    assert not {unicodedata.category(char) for char in "".join(lines)} & {"Cc", "Cf", "Zl", "Zp"}


def test_direction_follows_most_letters():
    assert direction("BERT הוא מודל שפה") == "rtl"
    assert direction("שלום means peace") == direction("") == "ltr"


@needs_old_engine
def test_an_import_without_texts_prints_and_draws():
    encoding = tokmap.from_hf([engine("bert").encode("Tokenize")])[0]
    assert str(encoding).split("\n")[4].split() == ["2", "4697", "##ize", "5:8", "0"]
    assert ">##ize<" in encoding._repr_html_()
