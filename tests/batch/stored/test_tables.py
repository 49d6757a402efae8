import numpy as np
import pytest

import tokmap
from tests.batch.stored.samples import TEXTS, behaviour, contents, sample
from tests.support import reference

pa = pytest.importorskip("pyarrow")
from_arrow = tokmap.Batch.from_arrow


@pytest.mark.parametrize("kind", ["plain", "pairs", "cut", "mixed words"])
def test_rows_may_be_sliced_filtered_and_joined(kind):
    batch = sample(kind)
    table = batch.to_arrow()
    for changed, rows in [
        (table.slice(1, 2), [1, 2]),
        (table.filter([True, False, False, True]), [0, 3]),
        (table.take([3, 0, 3]), [3, 0, 3]),
        (pa.concat_tables([table[2:], table[:1]]), [2, 3, 0]),
        (table.slice(4), []),
    ]:
        assert behaviour(from_arrow(changed), batch) == behaviour(batch[rows], batch)


def test_windows_find_their_text_in_any_order_and_among_other_batches():
    first = sample("windows")
    second = reference("gpt2").encode_batch(TEXTS[::-1]).windows(6, 2)
    joined = pa.concat_tables([first.to_arrow(), second.to_arrow()])
    order = np.arange(len(joined))[::-1]
    expected = tokmap.Batch.concat([first, second])[order]
    assert contents(from_arrow(joined.take(order))) == contents(expected)


def test_a_window_whose_text_was_filtered_away_is_refused():
    with pytest.raises(tokmap.TokmapError, match=r"row 0 of the column text is null.*keep the row"):
        from_arrow(sample("windows").to_arrow().slice(1))


def test_tables_that_cannot_be_right_are_refused():
    table = sample("plain").to_arrow()
    newer = {**table.schema.metadata, b"tokmap.format_version": b"2"}
    for changed, message in [
        (table.drop_columns("word_ids"), "column named word_ids"),
        (table.replace_schema_metadata(), "replace_schema_metadata"),
        (table.replace_schema_metadata(newer), "format version 2"),
        (pa.concat_tables([table, sample("cut").to_arrow()]), "row 4 .* another tokenizer"),
        (table.to_pydict(), "pyarrow Table"),
    ]:
        with pytest.raises(tokmap.TokmapError, match=message):
            from_arrow(changed)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("ids", lambda row: [10**6, *row[1:]], "ids has the value 1000000"),
        ("ids", lambda row: [None, *row[1:]], "ids has nulls"),
        ("type_ids", lambda row: row[1:], "type_ids differs in length"),
        ("attention_mask", lambda row: [0] * len(row), "as padding"),
        ("sequence_ids", lambda row: [1] * len(row), "sequence_ids has the value 1"),
        ("char_spans", lambda row: [[0, 999], *row[1:]], "char_spans has a span outside"),
        ("byte_spans", lambda row: [[3, 2], *row[1:]], "byte_spans has a span outside"),
        ("text", lambda text: text[:5], "has a span outside"),
        ("row_word_ids", lambda row: [0, *row[1:]], "word_tokens does not agree"),
        ("word_tokens", lambda row: [[999], *row[1:]], "word_tokens does not agree"),
        ("text_word_range", lambda pair: [0, 99], "outside its text's words"),
        ("text_word_ranks", lambda row: [[0, 1]], "one range a word"),
    ],
)
def test_an_unsound_value_is_named_by_row_and_column(name, change, message):
    table = sample("plain").to_arrow()
    rows = table[name].to_pylist()
    rows[2] = change(rows[2])
    table = table.set_column(table.column_names.index(name), name, pa.array(rows))
    with pytest.raises(tokmap.TokmapError, match=message) as raised:
        from_arrow(table)
    assert "row 2" in str(raised.value) or "nulls" in message
