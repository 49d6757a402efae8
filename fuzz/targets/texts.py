"""What is looked for in a text: passages, words, strings, and the pieces that an API gives."""

from itertools import chain, pairwise
from pathlib import Path

import tokmap
from fuzz.targets.common import (
    CUT,
    Target,
    choose,
    never_refused,
    read_everything,
    spell,
    without_spaces,
)
from tests.corpus import small
from tests.groups.plain_groups import spelled, tokens_in
from tests.groups.test_find import held_by, spans_in_row
from tests.groups.test_passages import plain_passages
from tests.pooling.definition import rows_of
from tests.text.test_segmentation import plain_unicode_words
from tokmap.cli.wrapping import is_hard_wrapped, unwrapped
from tokmap.text.sentences import TAG, sentence_spans

PROSE = [
    *["The owl", " It was the best of times and", " of the", "Dr.", "e.g.", "U.S.", " no. ", "J. "],
    *[". ", ". A", '?" she', ".\n", "\n\n", "\n> ", "\n- ", "\n1. ", "\n## ", "\n```\n", "\n    "],
    *[
        "a | b\n-|-\n",
        "\n===\n",
        "Town: ",
        "x = f(y);",
        "**",
        "__",
        "~~",
        "[1]",
        "[^2]",
        "³",
        "$x$",
    ],
    *["(Doe, 2007)", "<sup>5</sup>", "https://a.org/b?c", "<think>", "</think>", "[TOOL_CALLS]"],
    *"“”„«»‘’「」（）。！？…؟।．，•猫とกдΩأİß😀\u0301\u200d\xa0\u3000\u2028\x85\ufeff\x1c",
]
WORDS = ["ab", " ", "the ", "[SEP]", "é", "e\u0301", "猫", "🙂", "\u200d", "🇳", "א", "カ", "\r\n"]
PIECES = ["<s>", "<|endoftext|>", "\ufffd", "bytes:", "\\xe7", "\\x8c\\xab", "<0xE7>", "猫", "é"]


def sentences(data: bytes, folder: Path) -> None:
    """Sentences hold all but tags and whitespace once, and are the same with CRLF."""
    text = spell(data, PROSE)
    spans = list(sentence_spans(text))
    edges = [0, *chain.from_iterable(spans), len(text)]
    found = [text[start:stop] for start, stop in spans]
    assert edges == sorted(edges)
    assert all(sentence and sentence == sentence.strip() for sentence in found)
    untagged = TAG.sub(lambda match: "" if match["tag"] else match[0], text)
    assert without_spaces("".join(found)) == without_spaces(untagged)

    joined = "".join(unwrapped([f"{line}\n" for line in text.split("\n")]))
    assert without_spaces(joined) == without_spaces(text)
    assert len(text.splitlines()) > 1 or not is_hard_wrapped(text)
    if "\n" in text and "\r" not in text:
        saved = text.replace("\n", "\r\n")
        assert [saved[a:b].replace("\r", "") for a, b in sentence_spans(saved)] == found


def words(data: bytes, folder: Path) -> None:
    """Words, lines and paragraphs are those of plain Python, and given words are found again."""
    text = spell(data, PROSE)
    with never_refused():
        batch = small.tokenizer().encode_batch([text], split_special_tokens=True)
        assert batch.word_spans.tolist() == list(map(list, plain_unicode_words(text)))
        for kind in ("line", "paragraph"):
            expected = [text[start:stop] for start, stop in plain_passages(text, kind)]
            assert batch.groups(kind).labels(0) == expected
        given = small.tokenizer().encode_batch([text], words=[batch.words(0)])
        assert given.words(0) == batch.words(0)


def find(data: bytes, folder: Path) -> None:
    """Each occurrence and its tokens, in any window, against a search that tries every place."""
    size, whole_words, data = choose(data, (500, 5, 9), (False, True))
    text, *strings = (spell(part, WORDS) for part in data.split(CUT, 3))
    # The plain search knows the letters of only some scripts.
    whole_words &= text.isascii()
    whole = small.tokenizer().encode_batch([text])
    batch = whole.windows(size, 1)[-3:]
    groups = batch.find(strings, occurrence="each", missing="empty", whole_words=whole_words)
    for row, encoding in enumerate(batch):
        held, expected = held_by(encoding, whole[0], 0), []
        for string in strings:
            spans = spans_in_row(whole[0], 0, string, whole_words)
            expected += [span for span in spans if spelled(0, *span) & held] or [(-1, -1)]
        assert groups.spans[row, : groups.counts[row]].tolist() == list(map(list, expected))
        tokens = [tokens_in(encoding, [(0, *span)])[0] for span in expected]
        assert list(map(list, rows_of(groups)[row])) == tokens


def pieces(data: bytes, folder: Path) -> None:
    """A text's own bytes, cut anywhere, always fit it. Other pieces get spans in order."""
    written, _, other = data.partition(CUT)
    cut = [part.encode() for part in spell(written, PIECES).split("|")]
    whole = b"".join(cut)
    with never_refused():
        bytewise = [whole[at : at + 2] for at in range(0, len(whole), 2)]
        assert tokmap.from_tokens([bytewise]).texts == [whole.decode()]
        read_everything(tokmap.from_tokens([cut], [whole.decode()]))
    batch = tokmap.from_tokens([[each.decode() for each in cut]], [spell(other, PIECES)])
    read_everything(batch)
    spans = batch.char_spans[batch.sequence_ids >= 0].tolist()
    assert all(before[1] <= after[1] for before, after in pairwise(spans))


TARGETS = {
    "sentences": Target(
        sentences,
        [
            b'## 2. Owls\n\nDr. Li said "Go. Now." (It rained.) **Stop.**[1] Use `a != b`.\n',
            b"It was the best of times, and it was\nthe worst of times, for it was the\nend. So.",
            b"1. Boil.\n- Name: Ada\n  Town: Oslo\n```\nx = 1\n```\n<think>Hm. So</think>",
            "猫だ。「行く。」と言った。 Он ушёл. Да.".encode(),
        ],
    ),
    "words": Target(words, ["It's 1.5,\r\nnaïve 東京 👩‍👧 🇳🇴\n \nא\"ב".encode()]),
    "find": Target(
        find,
        [bytes([n, n]) + b"the ababa, old man ab" + CUT + b"ab" + CUT + b"d m" for n in range(3)],
    ),
    "pieces": Target(
        pieces,
        [
            "<s>| a|b|\ufffd|\ufffd| c".encode() + CUT + "ab猫 c".encode(),
            b"bytes:\\xe7|\\x8c\\xab|<0x0A>" + CUT + "猫\n".encode(),
        ],
    ),
}
