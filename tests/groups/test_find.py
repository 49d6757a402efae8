"""`batch.find` against a search that tries every place."""

import re
import unicodedata

import numpy as np
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

import tokmap
from tests.groups.plain_groups import cut_batches, spelled, texts_of, tokens_in
from tests.pooling.definition import rngs, rows_of
from tests.support import corpus, engine, needs_old_engine, reference

PATTERNS = [re.compile(pattern) for pattern in (r"\w+$", r"(?<= )ha", r"\d*", r"[\u0650.]")]


def is_inside_word(text, at):
    def is_letter(char):
        return char.isalnum() and "CJK" not in unicodedata.name(char)

    bases = [char for char in text[:at] if not unicodedata.combining(char)]
    follows = at < len(text) and (is_letter(text[at]) or unicodedata.combining(text[at]))
    return bool(bases and follows and is_letter(bases[-1]))


def plain_spans(text, item, whole_words):
    if not isinstance(item, str):
        return [match.span() for match in item.finditer(text) if match[0]]
    spans = [(at, at + len(item)) for at in range(len(text)) if text.startswith(item, at)]
    return [s for s in spans if not whole_words or not any(is_inside_word(text, at) for at in s)]


def spans_in_row(whole, sequence, item, whole_words):
    """A special token counts as one word."""
    spans = plain_spans(texts_of(whole)[sequence], item, whole_words)
    special = whole.char_spans[(whole.sequence_ids == sequence) & whole.special_mask].tolist()
    if not (whole_words and isinstance(item, str)):
        return spans
    return [span for span in spans if not any(a < at < b for a, b in special for at in span)]


def held_by(encoding, whole, sequence):
    """A text's characters, less those beyond the row's first or last token where it was cut."""
    spans, every = (row.char_spans[row.sequence_ids == sequence] for row in (encoding, whole))
    size = len(texts_of(whole)[sequence])
    if len(spans) == 0:
        return spelled(sequence, 0, 0 if len(every) else size)
    skipped = encoding._columns.origins.skipped[encoding._row, sequence]
    stop = spans[-1, 1] if skipped + len(spans) < len(every) else size
    return spelled(sequence, spans[0, 0] if skipped else 0, stop)


def some_items(rng, encoding):
    text = "".join(texts_of(encoding)) + "ha"
    starts = rng.integers(len(text), size=rng.integers(4))
    strings = [text[start : start + rng.integers(1, 6)] for start in starts]
    return strings + [PATTERNS[rng.integers(len(PATTERNS))]] * (rng.random() < 0.3)


@given(cut_batches(), rngs, st.sampled_from(["first", "last", "all"]), st.booleans(), st.data())
def test_found_groups_match_the_definition(batches, rng, occurrence, whole_words, data):
    batch, whole = batches
    sequences = range(len(texts_of(batch[0])))
    sequence = data.draw(st.sampled_from([None, *sequences]))
    items = [some_items(rng, encoding) for encoding in batch]
    are_shared = data.draw(st.booleans())
    options = {"whole_words": whole_words, "sequence": sequence, "missing": "empty"}
    groups = batch.find(items[0] if are_shared else items, occurrence=occurrence, **options)
    ambiguous = []
    for row, source in enumerate(batch.source_rows):
        wanted = items[0 if are_shared else row]
        assert groups.labels(row) == [getattr(item, "pattern", item) for item in wanted]
        for group, item in enumerate(wanted):
            found = [
                (each, *span)
                for each in (sequences if sequence is None else [sequence])
                for span in spans_in_row(whole[source], each, item, whole_words)
                if spelled(each, *span) & held_by(batch[row], whole[source], each)
            ]
            ambiguous += [row] * (len(found) > 1)
            found = {"first": found[:1], "last": found[-1:], "all": found}[occurrence]
            here, there = (
                {at for span in found for at in tokens_in(encoding, [span])[0]}
                for encoding in (batch[row], whole[source])
            )
            assert list(rows_of(groups)[row][group].items()) == [(at, 1) for at in sorted(here)]
            assert not here or groups._is_cut[row, group] == (len(here) < len(there))
            in_one_text = len({span[0] for span in found}) == 1
            extent = [found[0][1], found[-1][2]] if in_one_text else [-1, -1]
            assert groups.spans[row, group].tolist() == extent
    if ambiguous:
        with pytest.raises(ValueError, match=f"(?s)^row {ambiguous[0]} has .* more than once"):
            batch.find(items[0] if are_shared else items, **options)
    else:
        only = batch.find(items[0] if are_shared else items, **options)
        assert rows_of(only) == rows_of(groups)


@given(st.lists(st.text("ab é😀", max_size=4).map(lambda part: part * 37), max_size=3), rngs)
def test_long_strings_in_long_texts(parts, rng):
    text = "".join(parts) + "b"
    batch = reference("gpt2").encode_batch([text, "x" * int(rng.integers(100))])
    start = rng.integers(len(text))
    string = text[start : start + rng.integers(1, 150)]
    for occurrence, at in ("first", text.find(string)), ("last", text.rfind(string)):
        groups = batch.find(
            [[string], []], occurrence=occurrence, whole_words=False, missing="empty"
        )
        assert groups.spans[0].tolist() == [[at, at + len(string)]]
        assert list(rows_of(groups)[0][0]) == tokens_in(batch[0], [(0, at, at + len(string))])[0]


@needs_old_engine
@pytest.mark.parametrize("name", ["bert", "gpt2", "xlmr"])
def test_positions_are_those_of_tokenizers(name):
    texts = [text for text in corpus("en")[::20] if re.search("[a-z]{5}", text)]
    strings = [re.findall("[a-z]{5,}", text)[-1] for text in texts]
    batch = reference(name).encode_batch(texts)
    found = batch.find([[s] for s in strings], occurrence="first", whole_words=False)
    assert found.positions()[:, 0].tolist() == [
        row.char_to_token(text.find(string) + len(string) - 1)
        for row, text, string in zip(engine(name).encode_batch(texts), texts, strings, strict=True)
    ]


@pytest.mark.parametrize(
    ("text", "string", "start"),
    [
        ("cats cat2 cat", "cat", 10),
        ("Denver's", "Denver", 0),
        ("a_b", "b", 2),
        ("so,yes", ",", 2),
        ("cafe\u0301 cafe", "cafe", 6),
        ("किताब कि", "कि", 6),
        ("котик кот", "кот", 6),
        ("서울은 서울", "서울", 4),
        ("❤\ufe0fyou", "you", 2),
        ("我的iPhone很好", "iPhone", 2),
        ("北京大学", "京大", 1),
        ("コーヒーです", "ヒー", 2),
        ("ฉันรักเธอ", "รัก", 3),
    ],
)
def test_whole_words(text, string, start):
    spans = reference("gpt2").encode_batch([text]).find([string]).spans
    assert spans.tolist() == [[[start, start + len(string)]]]


def test_strings_come_in_any_container():
    batch = reference("bert").encode_batch(["a b", "b a"])
    for strings in "a", ("a",), np.array(["a"]), np.array([["a"], ["a"]]), [("a",), iter("a")]:
        found = batch.find(strings)
        assert found.positions().tolist() == [[1], [2]]
        assert [type(label) for label in found.labels(1)] == [str]
    assert batch.find([]).positions().shape == (2, 0)
    assert batch[:0].find(["a"]).positions().shape == (0, 0)


def test_within_settles_which_occurrence_is_meant():
    turns = [{"role": "user", "content": "A user. Oslo?"}, {"role": "assistant", "content": "Oslo"}]
    chat = reference("smollm2").encode_chat([turns])
    text = chat.texts[0]
    assert chat.find(["user"], within="user").spans[0, 0, 0] == text.index("user.")
    assert chat.find(["Oslo"], within="assistant").spans[0, 0, 0] == text.rindex("Oslo")
    second = chat.groups("sentence").select(1)
    found = chat.find(["Oslo", "A"], within=second, missing="empty", rest="next")
    assert found.spans[0].tolist() == [[text.index("Oslo"), text.index("?")], [-1, -1]]
    assert found.token_mask.tolist() == second.token_mask.tolist()


@pytest.mark.parametrize(
    ("strings", "options", "kind", "message"),
    [
        (
            ["cat"],
            {},
            ValueError,
            "row 1 has 'cat' more than once, at character 0 and at character 4",
        ),
        ([[], ["dog"]], {}, ValueError, "row 1 does not have 'dog'; missing='empty'"),
        ([["ca"], []], {}, ValueError, "row 0 has 'ca' only inside a longer word"),
        ([[], ["end"]], {}, ValueError, "row 1 does not have 'end', though its text does"),
        ([["\n"], []], {}, ValueError, "row 0 has no token for '\\n'"),
        ([[re.compile("x+")], []], {}, ValueError, "row 0 does not have 'x+'"),
        ([["a"]], {}, ValueError, "lists for 1 rows, but the batch has 2"),
        ([["a"], "b"], {}, TypeError, "row 1 of strings is one str"),
        ([["a"], None], {}, TypeError, "row 1 of strings must be a sequence"),
        (["a", ["b"]], {}, TypeError, "item 1 of strings is ['b'], not a str"),
        ([[], ["a", None]], {}, TypeError, "item 1 of row 1 of strings is None"),
        ([re.compile(b"a")], {}, TypeError, "not a str or a pattern compiled from one"),
        ([[], [""]], {}, ValueError, "item 0 of row 1 of strings is empty"),
        (["\ud800"], {}, ValueError, "item 0 of strings has a lone surrogate"),
        (["a"], {"occurrence": "any"}, ValueError, "occurrence must be one of"),
        (["a"], {"missing": "none"}, ValueError, "missing must be one of"),
        (["a"], {"rest": "all"}, ValueError, "rest must be one of"),
        (["a"], {"sequence": 1}, ValueError, "needs a batch of pairs"),
        (["a"], {"within": "user"}, ValueError, "this batch has no messages"),
    ],
)
def test_errors_name_the_row_and_the_cause(strings, options, kind, message):
    batch = reference("bert").encode_batch(["a\ncat", "cat cat and the end"], max_length=5)
    with pytest.raises(kind, match=re.escape(message)) as error:
        batch.find(strings, **options)
    assert isinstance(error.value, tokmap.TokmapError)


def test_errors_on_pairs_say_where_the_string_is():
    pair = reference("bert").encode_batch(["a b"], ["b c"])
    with pytest.raises(
        ValueError, match="character 2 of sequence 0 and at character 0 of sequence 1"
    ):
        pair.find(["b"])
    with pytest.raises(ValueError, match="row 0 has 'c' only outside sequence 0"):
        pair.find(["c"], sequence=0)
    with pytest.raises(ValueError, match="row 0 has 'c' only outside within="):
        pair.find(["c"], within=pair.groups("sequence").select(0))


def test_padding_inside_a_text_is_in_no_group():
    gpt2 = reference("gpt2")
    ids = gpt2.encode("One two three. " * 8).ids
    mask = np.arange(3 * len(ids)) % 3 == 1
    batch = gpt2.align([np.repeat(ids, 3)], attention_mask=[mask])
    found = batch.find(["two three"], occurrence="all")
    assert list(rows_of(found)[0][0]) == [12 * n + at for n in range(8) for at in (4, 7)]
    for shared in "split", "first", "merge":
        sentences = batch.groups("sentence", shared=shared)
        assert rows_of(sentences) == [[{12 * n + at: 1 for at in (1, 4, 7, 10)} for n in range(8)]]
    assert batch.groups("sentence", within=batch.groups("line")).counts == 8


def test_patterns_that_search_backwards_or_in_a_slice_of_a_long_text():
    cut = reference("bert").encode_batch([f"{text} x" + " x" * 50_000 for text in ("a1 b2", "3 c")])
    cut = cut.truncate(7)
    for pattern in re.compile(r"\d"), regex.compile(r"(?r)\d"):
        for row, start in (0, 4), (1, 0), (0, 4):
            assert cut[[row]].find(pattern, occurrence="last").spans[0, 0, 0] == start


@given(rngs, st.sampled_from(["first", "last", "all"]))
def test_long_texts_give_the_places_of_str_find(rng, occurrence):
    # A string of spaces alone may have no token, so no space stands beside another or last.
    letters = [*"abé猫🙂", " a", " 猫"]
    texts = ["".join(rng.choice(letters, size)) for size in rng.integers(1, 5000, 2)]
    places = [zip(rng.integers(len(text), size=3), (4, 7, 90), strict=True) for text in texts]
    items = [[t[at : at + size] for at, size in own] for t, own in zip(texts, places, strict=True)]
    batch = reference("gpt2").encode_batch(texts)
    spans = batch.find(items, occurrence=occurrence, whole_words=False).spans
    for text, strings, found in zip(texts, items, spans.tolist(), strict=True):
        first = text.rfind if occurrence == "last" else text.find
        last = text.find if occurrence == "first" else text.rfind
        assert found == [[first(string), last(string) + len(string)] for string in strings]


@given(cut_batches(), rngs, st.booleans())
def test_each_occurrence_is_a_group_by_string_and_then_by_place(batches, rng, whole_words):
    batch, whole = batches
    items = [some_items(rng, encoding) for encoding in batch]
    groups = batch.find(items, occurrence="each", missing="empty", whole_words=whole_words)
    for row, source in enumerate(batch.source_rows):
        expected = []
        for item in items[row]:
            spans = [
                list(span)
                for each in range(len(texts_of(batch[row])))
                for span in spans_in_row(whole[source], each, item, whole_words)
                if spelled(each, *span) & held_by(batch[row], whole[source], each)
            ]
            expected += [(getattr(item, "pattern", item), span) for span in spans or [[-1, -1]]]
        assert list(zip(groups.labels(row), groups.spans[row].tolist(), strict=False)) == expected
        assert groups.counts[row] == len(expected)


def test_each_occurrence_has_its_own_tokens():
    batch = reference("gpt2").encode_batch(["Bob met Ada and Bob left. Bob ran", "Ada, Ada"])
    found = batch.find(["Bob", "Ada"], occurrence="each", missing="empty")
    assert found.labels(0) == ["Bob", "Bob", "Bob", "Ada"]
    assert found.positions().tolist() == [[0, 4, 7, 2], [-1, 1, 3, -1]]
    last = batch.find(
        [["Bob"], ["Ada"]], occurrence="each", within=batch.groups("sentence").select(-1)
    )
    assert last.positions().tolist() == [[7, -1], [1, 3]]
    with pytest.raises(tokmap.AlignmentError, match="row 1 does not have 'Bob'"):
        batch.find(["Bob", "Ada"], occurrence="each")


def test_a_special_token_is_one_word():
    batch = reference("smollm2").encode_batch(["<|im_end|><|im_end|>é the end<|im_end|>", "end"])
    assert batch.find(["end"]).spans.tolist() == [[[26, 29]], [[0, 3]]]
    assert batch[:1].find(["<|im_end|>"], occurrence="each").counts.tolist() == [3]
    for found in (
        batch.find(["end"], occurrence="each", whole_words=False),
        batch.find([re.compile("end")], occurrence="each"),
    ):
        assert found.counts.tolist() == [4, 1]
    with pytest.raises(ValueError, match="only inside a longer word or a special token"):
        batch[:1].find(["im"])
