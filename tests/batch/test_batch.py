import re

import numpy as np
import pytest

import tokmap
from tests.support import reference
from tokmap.batch.token_columns import NAMES


@pytest.fixture
def bert():
    return reference("bert")


@pytest.fixture
def batch(bert):
    return bert.encode_batch(["red snowboarders", "café", "a b c"])


def test_types_and_shapes(batch):
    types = {
        name: str(getattr(batch, name).dtype) for name in (*NAMES, "word_spans", "word_tokens")
    }
    narrow = {
        "type_ids": "int8",
        "attention_mask": "int8",
        "sequence_ids": "int8",
        "special_mask": "bool",
    }
    assert types == dict.fromkeys(types, "int32") | narrow
    for name in ("row_offsets", "row_word_offsets", "word_token_offsets"):
        assert getattr(batch, name).dtype == np.int64
    assert batch.pad().matrix("char_spans").shape == (3, 6, 2)
    assert batch.pad(multiple_of=8).lengths.tolist() == [8, 8, 8]


@pytest.mark.parametrize(
    "name", [*NAMES, "row_offsets", "word_spans", "word_token_offsets", "lengths"]
)
def test_columns_cannot_be_changed(batch, name):
    for holder in (batch, batch[1:], batch.pad()):
        with pytest.raises(ValueError, match="WRITEABLE"):
            getattr(holder, name).flags.writeable = True


def test_a_contiguous_slice_shares_memory(batch):
    part = batch[1:]
    for name in (
        "ids",
        "special_mask",
        "char_spans",
        "byte_spans",
        "word_ids",
        "word_spans",
        "word_tokens",
    ):
        assert np.shares_memory(getattr(part, name), getattr(batch, name)), name


def test_model_inputs(bert):
    assert list(bert.encode_batch(["a"]).model_inputs()) == ["input_ids", "attention_mask"]
    inputs = bert.encode_batch(["a"], ["b"]).model_inputs()
    assert inputs["token_type_ids"].tolist() == [[0, 0, 0, 1, 1]]
    assert all(matrix.dtype == np.int64 and matrix.flags.writeable for matrix in inputs.values())
    # GPT-2 would embed a type id as if it were a token.
    assert "token_type_ids" not in reference("gpt2").encode_batch(["a"], ["b"]).model_inputs()
    left = reference("gpt2").encode_batch(["a b c", "a"], padding=True, padding_side="left")
    with pytest.raises(ValueError, match=r"row 1 .*position_ids=True for GPT-2.*RoBERTa"):
        left.model_inputs()
    assert left.model_inputs(position_ids=True)["position_ids"].tolist() == [[0, 1, 2], [0, 0, 0]]
    assert left.matrix("ids")[1].tolist() == [50256, 50256, 64]


def test_the_padding_side_is_remembered(bert):
    for options in ({"padding": True}, {}):
        even = bert.encode_batch(["a", "b"], padding_side="left", **options)
        assert even.pad(4).matrix("attention_mask").tolist() == [[0, 1, 1, 1]] * 2


def test_queries_broadcast_and_chain(batch):
    tokens = batch.char_to_token([[0], [2]], [0, 3, 4])
    assert tokens.tolist() == [[1, -1, 2], [1, -1, 3]]
    spans = batch.word_to_chars([[0], [2]], batch.token_to_word([[0], [2]], tokens))
    assert spans.tolist() == [[[0, 3], [-1, -1], [4, 16]], [[0, 1], [-1, -1], [4, 5]]]
    assert batch.span_to_tokens(0, spans[0]).tolist() == [[1, 2], [-1, -1], [2, 5]]
    row = batch[0]
    assert (row.tokens_for_word(1), row.tokens_for_word(-1), row.word_for_token(3)) == (
        [2, 3, 4],
        [],
        1,
    )
    assert row.char_to_token(4).shape == ()
    many = batch.char_to_word(np.zeros(100_000, np.uint8), np.arange(100_000) % 16)
    assert many.tolist() == ([0] * 3 + [-1] + [1] * 12) * 6250


@pytest.mark.parametrize("sequence", [0, 1])
def test_queries_in_long_rows_of_uneven_tokens(bert, sequence):
    # A search starts near a guess, which is right in the first row and far off in the others.
    short, long = "a, " * 40, "international    " * 40
    texts = [short, short + long, long + short, long + short + long]
    batch = bert.encode_batch(texts, texts, padding=True)
    for row, text in enumerate(texts):
        expected = np.full(len(text), -1)
        for token in np.flatnonzero(batch[row].sequence_ids == sequence):
            expected[slice(*batch[row].char_spans[token])] = token
        chars = np.arange(len(text))
        assert batch.char_to_token(row, chars, sequence=sequence).tolist() == expected.tolist()
        covered = [expected[start : start + 200] for start in chars[:-1]]
        spans = np.stack([chars, np.minimum(chars + 200, len(text))], axis=1)[:-1]
        assert batch.span_to_tokens(row, spans, sequence=sequence).tolist() == [
            [each[each >= 0].min(), each.max() + 1] if each.max() >= 0 else [-1, -1]
            for each in covered
        ]


def test_every_way_to_give_words(bert):
    expected = [[1], [2], [2, 3, 4]]
    for words in (["I", "do", "n't"], np.array([[0, 1], [2, 4], [4, 7]]), re.compile("I|do|n't|")):
        assert bert.encode("I don't", words=words).word_to_token_mapping == expected
    pair = bert.encode("a.b", "c.d", words="whitespace", pair_words=["c", "d"])
    assert pair.words == ["a.b", "c", "d"]
    assert bert.encode("a[SEP]b c", words=re.compile(r"\S+")).words == ["a", "b", "c"]
    joined = bert.encode_words([["a b", " ", "c"], []], [["d"], ["e"]])
    assert (joined.texts, joined.word_spans.tolist()[:3]) == (
        ["a b   c", ""],
        [[0, 3], [4, 5], [6, 7]],
    )


@pytest.mark.parametrize("texts", [[], [""], ["", " ", "\x00"]])
@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
@pytest.mark.parametrize("words", ["unicode", "tokenizer"])
def test_nothing_works_everywhere(name, texts, words):
    tokenizer = reference(name)
    batch = tokenizer.encode_batch(texts, words=words, add_special_tokens=False, padding=4)
    aligned = tokenizer.align(
        batch.matrix("ids"), texts, attention_mask=batch.matrix("attention_mask")
    )
    joined = tokmap.Batch.concat([batch[:0], batch[[]], batch])
    for each in (
        aligned,
        joined,
        batch.unpad(),
        batch.truncate(3),
        batch.windows(3, 1, whole_words=True),
    ):
        assert each.texts == texts
        assert len(each.word_ids) == len(each.ids) == each.row_offsets[-1]
        assert len(each.word_tokens) == each.word_token_offsets[-1]
        assert each.pad().model_inputs()["input_ids"].shape[0] == len(texts)
        assert each.char_to_token(range(len(texts)), -1).tolist() == [-1] * len(texts)
        assert each.span_to_tokens([], []).shape == (0, 2)


def test_a_long_chain_of_unread_batches(batch):
    chained = batch
    for _ in range(700):
        chained = (
            tokmap.Batch.concat([chained[:1].pad(), chained[1:]]).unpad().with_words("whitespace")
        )
    assert chained.word_ids.tolist() == batch.word_ids.tolist()


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_overwritten_columns_cannot_crash_a_kernel(bert):
    torch = pytest.importorskip("torch")
    batch = bert.encode_batch(["red snowboarders", "café"], padding=True)
    names = (
        *NAMES,
        "row_offsets",
        "row_word_offsets",
        "word_spans",
        "word_token_offsets",
        "source_rows",
    )
    columns = [torch.from_numpy(getattr(batch, name)) for name in names]
    for value in (-100, 100, 2**30):
        for column in columns:
            column.fill_(value if column.element_size() > 1 else value % 101)
        assert batch.word_to_tokens(0, [0, 1]).shape == (2, 2)
        assert batch.char_to_token(0, [0, 5], missing="nearest").shape == (2,)
        assert batch.word_tokens.shape == (5,)
        cut = batch.with_words("whitespace").truncate(6)
        assert len(cut.word_tokens) == cut.word_token_offsets[-1]
    with pytest.raises(tokmap.TokmapError, match="outside the vocabulary"):
        batch.tokens(0)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda t, b: t.encode_batch("red"), TypeError, "one str"),
        (
            lambda t, b: t.encode_batch(["a", None]),
            TypeError,
            r"row 1 of texts is missing \(None\)",
        ),
        (
            lambda t, b: t.encode_batch(["a"], [float("nan")]),
            TypeError,
            "row 0 of pairs is missing",
        ),
        (lambda t, b: t.encode_batch(["a", b"b"]), TypeError, "row 1 of texts is of type bytes"),
        (lambda t, b: t.encode_batch(["a", "b\ud800"]), ValueError, r"row 1 .*surrogate, U\+D800"),
        (lambda t, b: t.encode_batch(["a"], []), ValueError, "1 texts, but 0 pairs"),
        (lambda t, b: t.encode(["a"]), TypeError, "use encode_batch"),
        (lambda t, b: t.encode("a", padding="longest"), TypeError, "padding"),
        (lambda t, b: t.encode("a b", padding=3), ValueError, "row 0 has 4 tokens"),
        (lambda t, b: t.encode("a", max_length=1), ValueError, "row 0 .*special tokens alone"),
        (lambda t, b: t.encode("a", truncation=True), ValueError, "truncation must be"),
        (lambda t, b: t.encode("a", n_threads=0), ValueError, "n_threads"),
        (lambda t, b: t.encode("a", words="spaces"), ValueError, "'whitespace'"),
        (lambda t, b: t.encode("a", words=re.compile(b"a")), TypeError, "compiled from a str"),
        (lambda t, b: t.encode("a", pair_words=["a"]), ValueError, "not pairs"),
        (
            lambda t, b: t.encode("a b", words=["b", "a"]),
            tokmap.AlignmentError,
            "word 1 in row 0 .*'a'",
        ),
        (
            lambda t, b: t.encode_words([["a"], ["b", ""]]),
            tokmap.AlignmentError,
            "word 1 in row 1 .*empty",
        ),
        (lambda t, b: t.encode_words([["a", None]]), TypeError, "word 1 in row 0"),
        (lambda t, b: t.encode_words(["a", "b"]), TypeError, "row 0 .*one string"),
        (
            lambda t, b: b.with_words([[], [(0, 2), (1, 3)], []]),
            ValueError,
            "word 1 in row 1 .*overlaps",
        ),
        (lambda t, b: b.with_words([[], [(0, 5)], []]), ValueError, "row 1 .*outside"),
        (lambda t, b: b.with_words([[]]), ValueError, "1 rows, but there are 3"),
        (lambda t, b: t.align([[1], [2, 30522]]), ValueError, "token 1 of row 1 has the id 30522"),
        (lambda t, b: t.align([[2**40]]), ValueError, "outside the vocabulary"),
        (lambda t, b: t.align([1, 2]), TypeError, "put one row's ids in a list"),
        (lambda t, b: t.align([[1.5]]), TypeError, "row 0 of ids"),
        (
            lambda t, b: t.align([[1]], attention_mask=[[1, 1]]),
            ValueError,
            "row 0 has 1 ids, but 2",
        ),
        (lambda t, b: b.matrix("ids"), ValueError, r"row 1 has 3.*pad\(\)"),
        (lambda t, b: b.windows(5, 3), ValueError, "row 0 .*room for 3 .*stride=3"),
        (lambda t, b: b.windows(4, whole_words=True), ValueError, "row 0 has a word of more"),
        (lambda t, b: b.truncate(4, truncation="only_second"), ValueError, "row 0 .*second text"),
        (lambda t, b: b[3], IndexError, "row 3"),
        (lambda t, b: b[[0, -4]], IndexError, "row -4"),
        (lambda t, b: b[[True]], IndexError, "mask has 1 rows"),
        (lambda t, b: b["ids"], TypeError, "indexed by"),
        (lambda t, b: b.token_to_word([0, 1], 3), IndexError, "token 3 .*row 1 has 3 tokens"),
        (lambda t, b: b.token_to_chars(0, -2), IndexError, "token -2"),
        (lambda t, b: b.word_to_tokens(1, 1), IndexError, "word 1 .*row 1 has 1"),
        (lambda t, b: b.word_to_chars(-1, 0), IndexError, "row -1"),
        (lambda t, b: b.char_to_token(1, 4), IndexError, "row 1 has 4 characters"),
        (lambda t, b: b.char_to_token(1, 5, unit="byte"), IndexError, "row 1 has 5 bytes"),
        (lambda t, b: b.char_to_word(0, 0, sequence=1), IndexError, "sequence 1"),
        (lambda t, b: b.char_to_word(0, 0.5), TypeError, "integers"),
        (lambda t, b: b.char_to_word([0, 1], [0, 1, 2]), ValueError, r"\(2,\).*\(3,\)"),
        (lambda t, b: b.span_to_tokens(1, [0, 5]), IndexError, r"\(0, 5\) is out of range"),
        (lambda t, b: b.span_to_tokens(1, [2, 1]), ValueError, "ends before it starts"),
        (lambda t, b: t.encode("a", "b").char_to_token(0), ValueError, "sequence=0 or 1"),
        (
            lambda t, b: b.concat([b, t.encode_batch(["a"], ["b"])]),
            ValueError,
            "only one holds pairs",
        ),
        (lambda t, b: b.concat([b, reference("gpt2").encode_batch(["a"])]), ValueError, "batch 1"),
        (lambda t, b: b.concat([]), ValueError, "at least one"),
    ],
)
def test_bad_input_is_named(bert, batch, call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(bert, batch)
    assert isinstance(caught.value, tokmap.TokmapError)
