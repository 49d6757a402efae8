"""Random chains of operations, on a Batch and on the plain model."""

import pickle
import re
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import tokmap
from tests import strategies
from tests.batch import model
from tests.support import reference

SIDES = st.sampled_from(["left", "right"])
WORD_RULES = st.sampled_from(
    ["unicode", "dictionary", "whitespace", re.compile(r"\w\w?|\s\S"), str.split]
)


def whole_words(tokenizer, text, words):
    spans = tokenizer.encode(text, words=words).word_spans
    return list(map(tuple, spans.tolist()))


def model_row(tokenizer, strings, source):
    """From one whole, unpadded row; `tests/tokenizer` checks that those are right."""
    whole = tokenizer.encode(*strings)
    columns = (whole.ids, whole.type_ids, whole.sequence_ids, whole.char_spans, whole.byte_spans)
    tokens = [
        model.Token(id_, type_, sequence, tuple(span), tuple(in_bytes), rank=position)
        for position, (id_, type_, sequence, span, in_bytes) in enumerate(
            zip(*(column.tolist() for column in columns), strict=True)
        )
    ]
    tokens = [
        replace(token, is_special=special, is_lone_space=piece in ("▁", "Ġ"))
        for token, special, piece in zip(
            tokens, whole.special_mask.tolist(), whole.tokens, strict=True
        )
    ]
    texts = [
        model.Text(
            text,
            [token for token in tokens if token.sequence == sequence],
            whole_words(tokenizer, text, "unicode"),
        )
        for sequence, text in enumerate(strings)
    ]
    return model.Row(tokens, texts, source)


class Chains(RuleBasedStateMachine):
    @initialize(
        name=st.sampled_from(["bert", "gpt2", "t5", "roberta"]),
        sequences=st.integers(1, 2),
        data=st.data(),
    )
    def start(self, name, sequences, data):
        self.tokenizer, self.sequences, self.side = reference(name), sequences, "right"
        self.batch, self.rows = self.encode(data)

    def encode(self, data):
        rows = data.draw(st.lists(st.tuples(*[strategies.texts] * self.sequences), max_size=3))
        arguments = [[row[sequence] for row in rows] for sequence in range(self.sequences)]
        modelled = [model_row(self.tokenizer, row, source) for source, row in enumerate(rows)]
        return self.tokenizer.encode_batch(*arguments), modelled

    def padded_side(self):
        for row in self.rows:
            flags = [token.is_padding for token in row.tokens]
            if flags != sorted(flags):
                return "left"
        return "right" if any(t.is_padding for row in self.rows for t in row.tokens) else self.side

    def pad_row(self, row, width, side):
        return row.pad(width, side, self.tokenizer._vocabulary.padding_id)

    def apply(self, ours, modelled):
        try:
            self.rows = modelled()
        except model.DoesNotFit:
            with pytest.raises(tokmap.TokmapError, match=r"row \d"):
                ours()
        else:
            self.batch = ours()

    @rule(data=st.data())
    def take_slice(self, data):
        index = data.draw(st.slices(len(self.rows)))
        self.batch, self.rows = self.batch[index], self.rows[index]

    @rule(data=st.data())
    def take_rows(self, data):
        count = len(self.rows)
        rows = (
            data.draw(st.lists(st.integers(-count, count - 1), min_size=1, max_size=4))
            if count
            else []
        )
        self.batch, self.rows = self.batch[rows], [self.rows[row] for row in rows]

    @rule(step=st.integers(2, 4))
    def take_mask(self, step):
        mask = np.arange(len(self.rows)) % step != 1
        self.batch, self.rows = self.batch[mask], [self.rows[row] for row in np.flatnonzero(mask)]

    @rule(data=st.data())
    def concat(self, data):
        other, rows = self.encode(data)
        self.batch = tokmap.Batch.concat([self.batch[:3], other, self.batch[-1:]])
        self.rows = self.rows[:3] + rows + self.rows[-1:]

    @rule(
        side=st.none() | SIDES, multiple_of=st.none() | st.integers(1, 5), extra=st.integers(0, 2)
    )
    def pad(self, side, multiple_of, extra):
        rows = [row.unpad() for row in self.rows]
        width = max((len(row.tokens) for row in rows), default=0) + extra
        self.batch = self.batch.pad(width if extra else None, side=side, multiple_of=multiple_of)
        while width % (multiple_of or 1):
            width += 1
        self.side = side = side or self.padded_side()
        self.rows = [self.pad_row(row, width, side) for row in rows]

    @rule()
    def unpad(self):
        self.batch, self.rows = self.batch.unpad(), [row.unpad() for row in self.rows]

    @rule(
        max_length=st.integers(0, 24),
        strategy=st.sampled_from(["longest_first", "longest_first", "only_first", "only_second"]),
        side=SIDES,
        whole=st.booleans(),
    )
    def truncate(self, max_length, strategy, side, whole):
        def modelled():
            if all(len(row.tokens) <= max_length for row in self.rows):
                return self.rows
            cut = [
                model.truncate(row.unpad(), max_length, strategy, side, whole) for row in self.rows
            ]
            if not any(token.is_padding for row in self.rows for token in row.tokens):
                return cut
            widths = [min(len(row.tokens), max_length) for row in self.rows]
            return [
                self.pad_row(*each, self.padded_side()) for each in zip(cut, widths, strict=True)
            ]

        options = {"truncation": strategy, "side": side, "whole_words": whole}
        self.apply(lambda: self.batch.truncate(max_length, **options), modelled)

    @rule(max_length=st.integers(3, 24), stride=st.integers(0, 3), whole=st.booleans())
    def windows(self, max_length, stride, whole):
        def modelled():
            slid = (model.windows(row.unpad(), max_length, stride, whole) for row in self.rows[:3])
            return [window for each in slid for window in each]

        self.apply(lambda: self.batch[:3].windows(max_length, stride, whole_words=whole), modelled)

    @rule(words=WORD_RULES, pair_words=WORD_RULES, listed=st.booleans())
    def with_words(self, words, pair_words, listed):
        rules = [words, pair_words][: self.sequences]
        for index, row in enumerate(self.rows):
            texts = [
                replace(text, words=whole_words(self.tokenizer, text.string, each), forms={})
                for text, each in zip(row.texts, rules, strict=True)
            ]
            self.rows[index] = replace(row, texts=texts)
        if listed:
            rules[0] = [row.texts[0].words for row in self.rows]
        self.batch = self.batch.with_words(*rules)

    @rule(sizes=st.lists(st.integers(0, 3), min_size=1, max_size=3))
    def with_multiword_tokens(self, sizes):
        lists = [[] for _ in range(self.sequences)]
        for index, row in enumerate(self.rows):
            texts = []
            for text, rows in zip(row.texts, lists, strict=True):
                items, spans, forms = [], [], {}
                for match, size in zip(re.finditer(r"\S+", text.string), cycle(sizes)):
                    parts = ["dé", "-", "le"][:size]
                    forms.update(enumerate(parts, len(spans)))
                    items.append((match[0], parts) if size else match[0])
                    spans += [match.span()] * max(size, 1)
                rows.append(items)
                texts.append(replace(text, words=spans, forms=forms))
            self.rows[index] = replace(row, texts=texts)
        self.batch = self.batch.with_words(*lists)

    @rule()
    def pickle(self):
        self.batch = pickle.loads(pickle.dumps(self.batch))

    @rule()
    def read_columns(self):
        """A rule and no invariant, so that chains of unread columns are tried too."""
        batch, rows = self.batch, self.rows
        assert batch.source_rows.tolist() == [row.source for row in rows]
        assert batch.texts == [row.texts[0].string for row in rows]
        expected = [row.columns() for row in rows]
        for encoding, columns in zip(batch, expected, strict=True):
            found = {name: getattr(encoding, name) for name in columns}
            assert {
                k: v if isinstance(v, list) else v.tolist() for k, v in found.items()
            } == columns
        mapping = [positions for each in expected for positions in each["word_to_token_mapping"]]
        assert np.diff(batch.word_token_offsets).tolist() == list(map(len, mapping))
        assert batch.word_tokens.tolist() == [position for each in mapping for position in each]
        assert batch.position_ids.tolist() == [n for each in expected for n in each["position_ids"]]

    def ask_every_query(self, index, row):
        columns, batch = row.columns(), self.batch
        tokens, words = range(len(row.tokens)), range(len(columns["words"]))
        assert batch.token_to_word(index, tokens).tolist() == columns["row_word_ids"]
        assert batch.token_to_chars(index, tokens).tolist() == columns["char_spans"]
        assert batch.word_to_chars(index, words).tolist() == columns["word_spans"]
        assert batch.word_to_tokens(index, words).tolist() == [
            [each[0], each[-1] + 1] if each else [-1, -1]
            for each in columns["word_to_token_mapping"]
        ]
        for sequence, text in enumerate(row.texts):
            chars, where = range(len(text.string)), {"sequence": sequence}
            for missing in ("none", "next", "nearest"):
                found = batch.char_to_token(index, chars, missing=missing, **where).tolist()
                assert found == [row.char_to_token(sequence, c, missing) for c in chars]
            places = range(len(text.string.encode()))
            found = batch.char_to_token(index, places, unit="byte", **where).tolist()
            assert found == [row.char_to_token(sequence, b, unit="byte_span") for b in places]
            found = batch.char_to_word(index, chars, **where).tolist()
            assert found == [row.char_to_word(sequence, c) for c in chars]
            spans = [(c, min(c + size, len(chars))) for c in chars for size in (0, 1, 4)]
            for partial in (False, True):
                found = batch.span_to_tokens(index, spans, partial=partial, **where).tolist()
                assert found == [row.span_to_tokens(sequence, *span, partial) for span in spans]

    def teardown(self):
        if hasattr(self, "batch"):
            self.read_columns()
            for index, row in list(enumerate(self.rows))[-2:]:
                self.ask_every_query(index, row)


TestChains = Chains.TestCase
TestChains.settings = settings(stateful_step_count=10, max_examples=2 * settings().max_examples)


def test_a_word_is_cut_where_a_special_token_inside_it_is_lost():
    batch = reference("bert").encode_batch(["the[SEP]"], words=[["the[SEP]"]])
    assert batch.truncate(3).word_is_cut.tolist() == [True]
