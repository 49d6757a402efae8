"""Sentences, found by sentencex in each block of a text.

The library reads a masked copy of the block. Its cuts are candidates, which are checked, and then
moved past closing marks and citations.
"""

import re
from collections.abc import Iterator
from itertools import accumulate, chain, islice, pairwise

from tokmap.text.layout import (
    BULLET,
    NUMBER,
    STOP,
    Block,
    ends_with_stop,
    find_blocks,
    match_length,
)
from tokmap.text.masking import EMPHASIS, mask

# Raise this with any change here, in layout.py or in masking.py that moves a boundary.
RULES_VERSION = 1
# sentencex takes quadratic time in a paragraph's length, so it reads a window at a time.
WINDOW, LOOKAHEAD = 4096, 1024
# How far before a cut its checks look.
CONTEXT = 100
# A quotation in a quotation in a list item is the deepest that is split.
MAX_NESTING = 4
# sentencex does not split between paired marks. In a longer sentence they may be paired wrongly.
LONG_SENTENCE = 400
WITHOUT_OPENING_MARKS = str.maketrans(dict.fromkeys("\"'`“‘„«‹「《(（[{<", "~"))
# A text's language is not known, but these scripts tell which abbreviations to use.
LANGUAGES = {
    "ar": re.compile("[\u0600-\u06ff]+"),
    "el": re.compile("[\u0370-\u03ff]+"),
    "hi": re.compile("[\u0900-\u097f]+"),
    "ru": re.compile("[\u0400-\u04ff]+"),
}

TAG_NAME = r"(?:think|thought|reasoning|reflection|scratchpad|answer|tool|function)"
# A tag in code is no tag, so fenced code is matched first.
TAG = re.compile(
    r"(?ms:^ {0,8}```[^`\n]*+\n.*?```)"
    rf"|(?<!`)(?P<tag><[/|｜]{{0,2}}(?:[a-z]{{1,12}}[:_]){{0,2}}{TAG_NAME}[\w▁]{{0,20}}"
    rf"(?:=[\w.-]{{1,80}}|(?: \w{{1,20}}=\"[^\"<>]{{0,200}}\"){{1,5}})?[|｜]?>"
    r"|\[/?(?:THINK|TOOL_[A-Z]{1,12})\])(?!`)"
)

# What a block starts with and is no sentence: `## 2.`, `- a.`, `Step 1.`
CAPTION = r"(?:Step|Chapter|Section|Part|Figure|Table|Appendix) "
MARKER = re.compile(
    rf"\s*(?:(?:#{{1,6}}|{BULLET}|\[[ x]\])\s+){{0,4}}"
    rf"(?:(?:(?i:{CAPTION})|\()?{NUMBER}(?:(?:\.?\)|\.)\s+|[.．](?=[\u3040-\u9fff]))|\d{{4}}\))?"
)
QUOTATION = re.compile(
    r"\"[^\"]*\"|“[^“”]*”|„[^„“]*“|«[^«»]*»|「[^「」]*」|‘(?:[^‘’]|’(?=\w))*’"
    r"|(?<!\S)'(?:[^']|(?<=\w)'(?=\w))*+'|\([^()]*\)|（[^（）]*）"
)
# Closing marks, and then whitespace.
TRAILING = re.compile(r"(?:(?<=\S)(?:[^\w\s,;:،]{1,8}(?=\s|$)|[”’」』）)\]]{1,8}))?\s*")
# What no sentence starts with. The Japanese particles mean "thus said".
CONTINUATION = re.compile(r"\s*[,;:=]\s|\s*[，、；،]|(?<=[」』])(?:と|って)")
INNER_STOP = re.compile(rf"{STOP}\W{{0,40}}\w")
MAY_BE_ABBREVIATION = re.compile(r"(?:\b[^\W\d]{1,3}|[^\x00-\x7f]|approx)\.$")
OPENING_EMPHASIS = re.compile(r"[*_~]*")
NEXT_WORD = re.compile(r"(?!\w\.\s)[^\W\d_]{1,40}\b(?!\))")
WORD = re.compile(r"[^\W_]")


def splitter_version() -> str:
    """A string that changes whenever a text's sentences may."""
    from importlib.metadata import distributions

    # A job that splits no sentences may run where the libraries are not installed.
    names = "sentencex", "markdown-it-py"
    libraries = (
        f"{name} {found.version}" for name in names for found in islice(distributions(name=name), 1)
    )
    return ", ".join([f"rules {RULES_VERSION}", *libraries])


def sentence_spans(text: str) -> Iterator[tuple[int, int]]:
    """Character spans in order, with no whitespace at their ends. Only tags are in none."""
    tags = (match.span() for match in TAG.finditer(text) if match["tag"])
    edges = [0, *chain.from_iterable(tags), len(text)]
    for offset, end in zip(edges[::2], edges[1::2], strict=True):
        for block in find_blocks(text[offset:end]):
            start, stop = offset + block.lines[0].start, offset + block.lines[-1].stop
            cuts = block_cuts(flatten(block)) if block.has_sentences else ()
            for low, high in pairwise([start, *(start + cut for cut in cuts), stop]):
                part = text[low:high]
                if stripped := part.strip():
                    low += len(part) - len(part.lstrip())
                    yield low, low + len(stripped)


def flatten(block: Block) -> str:
    """The block as one line of the same length, with spaces for all that is no line's content."""
    stops = [block.lines[0].start, *(line.stop for line in block.lines)]
    sizes = (high - low for low, high in pairwise(stops))
    return "".join(line.content.rjust(size) for line, size in zip(block.lines, sizes, strict=True))


def block_cuts(text: str) -> Iterator[int]:
    """Where each sentence but the first starts, in one line of prose."""
    masked = mask(text)
    found = candidate_cuts(masked, language_of(masked))
    edges = sorted({0, len(text), *(cut + match_length(TRAILING, masked, cut) for cut in found)})
    start, first_letter = 0, ""
    for previous, (begin, following) in zip(edges, pairwise(edges[1:]), strict=False):
        if not first_letter and (word := WORD.search(masked, previous, begin)):
            first_letter = word[0]
        end = previous + len(masked[previous:begin].rstrip())
        are_words = first_letter and WORD.search(masked, begin, following)
        if are_words and not goes_on(text, masked, start, end, begin, first_letter.isupper()):
            start, first_letter = place_cut(text, start, end, begin), ""
            yield start


def language_of(text: str) -> str:
    if not text.isascii():
        for language, script in LANGUAGES.items():
            if 3 * sum(map(len, script.findall(text))) > len(text):
                return language
    return "en"


def candidate_cuts(text: str, language: str, depth: int = MAX_NESTING) -> Iterator[int]:
    """The library's cuts, and those in the list items and quotations that it leaves whole."""
    cuts = list(library_cuts(text, language))
    yield from cuts
    for start, stop in pairwise([0, *cuts, len(text)]):
        if depth and INNER_STOP.search(text, start, stop):
            for offset, part in inner_parts(text[start:stop]):
                first = start + offset
                yield from (first + cut for cut in candidate_cuts(part, language, depth - 1))
                if offset and text[first - 1] in "(（":
                    yield first + len(part) + 1  # The library goes on after `(It rained.)`.


def inner_parts(sentence: str) -> Iterator[tuple[int, str]]:
    """What may be several sentences in one of the library's, and where each starts."""
    body = match_length(MARKER, sentence)
    if sentence[:body].strip():
        yield body, sentence[body:]
        return
    if len(sentence) > LONG_SENTENCE:
        unquoted = sentence.translate(WITHOUT_OPENING_MARKS)
        if unquoted != sentence:
            yield 0, unquoted
        return
    end = len(sentence.rstrip())
    for quotation in QUOTATION.finditer(sentence):
        inside, is_first = quotation[0][1:-1], quotation.start() == body
        is_complete = ends_with_stop(inside.rstrip())
        if quotation[0][0] in "(（":
            if is_first and is_complete:
                yield quotation.start() + 1, inside
                yield quotation.end(), sentence[quotation.end() :]
                return
        elif is_first or (is_complete and quotation.end() == end):
            yield quotation.start() + 1, inside


def library_cuts(text: str, language: str) -> Iterator[int]:
    from sentencex import segment

    start, stop = 0, len(text)
    while start < stop:
        is_last = stop - start <= WINDOW
        limit = stop if is_last else start + WINDOW - LOOKAHEAD
        sentences = segment(language, text[start : start + WINDOW])
        cuts = [
            cut for cut in accumulate(map(len, sentences), initial=start) if start < cut < limit
        ]
        yield from cuts
        start = cuts[-1] if cuts and not is_last else limit


def goes_on(text: str, masked: str, start: int, end: int, begin: int, has_capital: bool) -> bool:
    """Whether the sentence from `start` to `end` continues at `begin`, where the library cut it."""
    if CONTINUATION.match(masked, end):
        return True
    if begin - start < CONTEXT and MARKER.fullmatch(masked, start, begin):
        return True
    tail = masked[max(start, end - CONTEXT) : end]
    if tail.rfind("(") > tail.rfind(")") and not ends_with_stop(tail):
        return True  # The `9)` of `(8 to 9)` starts no list item.
    next_word = NEXT_WORD.match(masked, begin)
    if not (next_word and next_word[0][0].islower() and next_word[0].islower()):
        return False
    has_closer = masked[end - 1] not in ".!?" or not text[end].isspace()
    return has_closer or (has_capital and bool(MAY_BE_ABBREVIATION.search(tail)))


def place_cut(text: str, start: int, end: int, begin: int) -> int:
    """A cut among the markup from `end` to `begin`. Citations and closing marks stay before it."""
    gap = text[end:begin]
    if gap[:1].isspace() and text[begin].islower():
        return end  # The brackets are the subject, as in `[3] shows`.
    opening = match_length(OPENING_EMPHASIS, gap[::-1])
    if opening and not gap[: len(gap) - opening][-1:].isspace():
        # Without spaces, as in Chinese, marks close emphasis if an odd number came before.
        runs = EMPHASIS.findall(text, start, begin - opening)
        opening = 0 if len(runs) % 2 else opening
    return begin - opening
