"""Sentences against treebanks, and on the kinds of text that models read and write.

In the examples, which are model-labelled, `¦` marks each boundary.
"""

import re
import subprocess
import sys
import textwrap
from itertools import accumulate, chain

import pytest
import sentencex
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.strategies import texts as hard_texts
from tests.support import data_path
from tests.text import treebanks
from tokmap.cli.wrapping import is_hard_wrapped
from tokmap.text import sentences
from tokmap.text.sentences import sentence_spans, splitter_version

LISTS_AND_HEADINGS = [
    "1. Boil water.",
    "## 2. Results",
    "## 2.1. Results\n¦They hold.",
    "Title\n¦=====\n¦Text is here.",
    "1. Boil water. ¦Add salt.\n¦2. Wait.\n   ¦- Stir it. ¦Twice\n   ¦- Done",
    "**1. Boil water.** ¦Then wait.",
    "9. **Mix.** ¦Do it well.\n¦10. Bake",
    "Steps: 1. Boil water. ¦2. Add salt.",
    "Steps:\n¦2. boil the water\n¦3. add salt.",
    "1) Owls ¦2) Mice",
    "• Owls hunt. ¦Mice hide.",
    "(a) One thing. ¦Two things.",
    "Step 1. Mix it. ¦Step 2. Bake.",
    "Which city?\n¦A. Paris\n¦B. Rome\n¦Answer:",
    "II. Methods",
    "\ufeff1. Go.",
    "| a | b |\n¦|---|---|\n¦| One. Two. | x |",
]
CITATIONS = [
    "Owls hunt.[1] ¦Mice hide.",
    "Owls hunt.[1][2] ¦Mice hide.[3, 4] ¦Cats nap.[^5] ¦Dogs run.² ¦Bats fly. [6] ¦Yes [7]. ¦Go.",
    "Owls hunt.[citation needed] ¦Mice hide.[1](https://example.org/a) ¦Go.",
    "Owls hunt. (Lee et al., 2020) ¦Mice hide.",
    "Lee et al. [3] showed it. ¦Fine.",
    "It is known. ¦[3] shows more.",
    'He said "go."[1] ¦Then he left.',
    "猫走了。[1]¦狗来了。",
]
EMPHASIS = [
    "**Stop.** ¦Then go.",
    "*Stop!* ¦Then _go._ ¦__Now.__ ¦~~No.~~ ¦Yes",
    "Go. ¦**Then** stop.",
    "**Dr. Li** came. ¦*Help!* is an album.",
    "<b>Go.</b> ¦<unk> is it.",
    "**停。**¦然后走。¦**好**的。",
]
URLS_AND_CODE = [
    "Open https://example.org/find?q=owl today.",
    "See https://example.org/A.B?Q=1. ¦Then go.",
    "Use `a != b` here.",
    "Use `a. B` and ``x ? `Y` : z`` here. ¦`f` is next.",
    "Use a != b here.",
    "See ![An owl](o.png) here.",
    "Use pd.DataFrame and torch.nn.Linear in README.md now.",
    "If x < 3, stop. ¦Then go (fast). ¦Done.",
    "So 5! = 120 holds. ¦$n!$ grows. ¦It costs $5. ¦Or $6.",
    "```python\n¦# Set it. Then go\n¦x = 'A. B'\n¦return x\n¦```\n¦Done. ¦Yes.",
    "def f(x):\n    ¦y = x.T\n    ¦return y\n¦print(f(1))",
    "for x in xs:\n    ¦total += x\n¦print(total)  # done.",
    "SELECT name\n¦FROM users\n¦WHERE id = 3;",
    "    Indented prose is no code. ¦It has sentences.",
]
QUOTES_AND_ABBREVIATIONS = [
    '"Ready?" she asked.',
    "“Ready?” she asked. ¦“Yes. ¦Go on.” ¦He left.",
    'He said "Stop. Now." and left.',
    "He left. ¦(It rained.) ¦She stayed.",
    "J. K. Doe wrote it.",
    "J. A. Doe and Dr. A. Li wrote it. ¦Dr. He left with É. Zola.",
    "The U.S. Senate met.",
    "I said no. ¦Bob left. ¦Solve for x. ¦Divide it. ¦No. ¦I won't.",
    "See Fig. 3, Eq. (4) and No. 5. ¦It is approx. five.",
    "She got a Ph.D. in 2020. ¦Acme Inc. hired her at 5 p.m. on Monday.",
    "Wait... what? ¦Well... I see.",
    "😀😀 Go. ¦𝒜 came! 😀",
]
OTHER_SCRIPTS = [
    "他走了。¦2020年他回来了！¦iPhone呢？",
    "他说：“你好。¦我是小明。”¦然后走了。",
    "「行こう。」と彼は言った。¦３．５倍だ。",
    "डॉ. सिंह आए। ¦वे ३.५ घंटे रुके। ¦क्यों?",
    "هل جاء د. أحمد؟ ¦نعم. ¦ذهب.",
    "เขาเกิดปี พ.ศ. 2500 ครับ\n¦ไปไหม? ¦ไป",
    "«Готов?» спросила она. ¦А. С. Пушкин жил.",
]
LINE_BREAKS = [
    "It was the best\nof times.",
    "It was the best\nof times. ¦It was\nthe worst",
    "She went to\nParis in May.",
    "I met Dr.\nSmith today.",
    "The report was written by Ada\nLovelace in the spring.",
    "> Owls hunt\n> at night. ¦Mice hide.\n\n¦Yes.",
    "- a long item that is\n  wrapped here. ¦More.\n¦- another",
    "Name: Ada\n¦Town: Oslo",
    "name: ada\n¦town: oslo.",
    "Name: Ada\n¦Town: Oslo\n¦She is kind.",
    "Introduction\n¦Owls hunt at night.",
    "Why owls hunt only in the night\n¦They see well in the dark.",
    "apples\n¦pears\n¦That is all.",
    "Dear Ada,\n¦I am well.\n¦Best,\n¦Bob",
    "The owl hunts at night in the forest\n¦The mouse hides in the tall grass\n¦The cat sleeps",
    "These terms apply to every copy of it.\n     ¦* Copies must keep this notice in them.",
    "Translate the following into French\n¦Text: The owl hunts at night.",
    "a blank line\n\n¦ends it.",
]


def split(text):
    return [text[start:stop] for start, stop in sentence_spans(text)]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "kind",
    [
        *(LISTS_AND_HEADINGS, CITATIONS, EMPHASIS, URLS_AND_CODE),
        *(QUOTES_AND_ABBREVIATIONS, OTHER_SCRIPTS, LINE_BREAKS),
    ],
    ids=["lists", "citations", "emphasis", "code", "quotes", "scripts", "line breaks"],
)
def test_examples(kind, line_end):
    for marked in (each.replace("\n", line_end) for each in kind):
        assert split(marked.replace("¦", "")) == [part.strip() for part in marked.split("¦")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>Hm, so</think>It is 4", ["Hm, so", "It is 4"]),
        ('Wait<tool_call>\n{"q": "Hi. There"}\n</tool_call>', ["Wait", '{"q": "Hi. There"}']),
        ("[THINK]a[/THINK]b<function=f>c<｜tool▁call▁end｜>d", ["a", "b", "c", "d"]),
        ("<think>\n```\nx\n</think>One. Two.", ["```", "x", "One.", "Two."]),
        ("Use `<think>` tags.", ["Use `<think>` tags."]),
        ("```\n<think>\n```\nOne. Two.", ["```", "<think>", "```", "One.", "Two."]),
    ],
)
def test_a_tag_ends_a_sentence_unless_it_is_code(text, expected):
    assert split(text) == expected


def boundary_f1(paragraphs, space, splitter):
    def ends(parts):
        return set(accumulate(len("".join(part.split())) for part in parts[:-1]))

    pairs = [(ends(each), ends(splitter(space.join(each)))) for each in paragraphs]
    return 2 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs)


@pytest.mark.parametrize(
    ("language", "space", "floor"),
    [("en", " ", 0.86), ("fr", " ", 0.99), ("zh", "", 0.99), ("ja", "", 0.97)],
)
def test_boundaries_of_treebanks(language, space, floor):
    if language == "en":
        paragraphs = treebanks.english_paragraphs()
    else:
        texts = [sentence.text for sentence in treebanks.sentences(language)]
        paragraphs = [texts[at : at + 5] for at in range(0, len(texts), 5)]
    ours = boundary_f1(paragraphs, space, split)
    library = boundary_f1(paragraphs, space, lambda text: sentencex.segment("en", text))
    print(f"F1 in {language}: {ours:.3f}, and {library:.3f} for sentencex alone")
    assert ours >= max(floor, library)


def paragraphs_of(name):
    lines = data_path(f"text/{name}.txt").read_text("utf-8").split("\n")
    return [" ".join(line.split()) for line in lines if line.strip()][:240]


@pytest.mark.parametrize(
    "name", ["en/xquad-en", "en/pride-and-prejudice", "multi/xquad-ar", "multi/xquad-hi"]
)
def test_wrapped_paragraphs_keep_their_sentences(name):
    paragraphs = paragraphs_of(name)[::2]
    wrapped = [textwrap.fill(each, 60, break_on_hyphens=False) for each in paragraphs]
    same = [
        [*sentence_spans(a)] == [*sentence_spans(b)]
        for a, b in zip(paragraphs, wrapped, strict=True)
    ]
    assert sum(same) >= 0.95 * len(same)
    assert is_hard_wrapped("\n\n".join(wrapped))
    assert not is_hard_wrapped("\n".join(paragraphs))
    assert not is_hard_wrapped("\n".join(chain.from_iterable(map(split, paragraphs))))


def test_one_break_inside_a_sentence_of_a_short_text_is_wrapping():
    assert is_hard_wrapped("Title\r\n\r\nIt was the best\r\nof times.\n\n- a\n- b\n")
    assert not is_hard_wrapped("Title\r\n\r\nIt was the best  of times.\n\n- a\n- b\n")
    assert not is_hard_wrapped("")


PIECES = [
    *".!?…。।؟:, \n\r\t\xa0\u3000\u2028\x00\"'`“”「」()[]<>*_#-|•$😀é中กдaAI1²",
    "U.S",
    "[1]",
    "1. ",
]


@given(hard_texts | st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
@example("\xa0U.S\xa0. A")
@example("é\u3000A\u3000.")
@settings(max_examples=5 * settings().max_examples)
def test_sentences_hold_all_of_the_text_but_whitespace_once(text):
    edges = [0, *chain.from_iterable(sentence_spans(text)), len(text)]
    assert edges == sorted(edges)
    assert all(part and part == part.strip() for part in split(text))
    assert "".join("".join(split(text)).split()) == "".join(text.split())


def test_a_long_paragraph_is_read_in_windows_with_the_same_result(monkeypatch):
    parts = [
        f"Dr. Li 😀 saw {number} owls (e.g. barn owls. Or not) today." for number in range(400)
    ]
    sizes, segment = [], sentencex.segment
    monkeypatch.setattr(
        sentencex, "segment", lambda *given: sizes.append(len(given[1])) or segment(*given)
    )
    assert split(" ".join(parts)) == parts
    assert split("word " * 3000 + "ends. Next.") == ["word " * 3000 + "ends.", "Next."]
    assert max(sizes) == sentences.WINDOW


def test_quotation_marks_around_a_document_do_not_hide_its_sentences():
    parts = [f"Owl {number} hunts mice at night." for number in range(30)]
    found = split(f'Read "{" ".join(parts)}" and answer.')
    assert found == [f'Read "{parts[0]}', *parts[1:-1], f'{parts[-1]}" and answer.']


def test_the_version_names_the_rules_and_both_libraries():
    assert re.fullmatch(r"rules \d+, sentencex \S+, markdown-it-py \S+", splitter_version())


def test_sentences_need_no_icu():
    program = """
import sys
sys.modules["icu4py"] = None
import tokmap
print(tokmap.load("chess:uci").encode_batch(["e2e4 e7e5"]).groups("sentence").labels(0))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['e2e4 e7e5']\n"
