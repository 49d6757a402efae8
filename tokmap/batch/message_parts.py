"""The parts of chat messages: reasoning, tool calls and the answer beside them.

Parts that came as fields are recorded in `Messages.kinds`. Those between tags are found in the text
when asked for, so they are also found across a prompt's end and in batches stored without kinds.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

# In `Messages.kinds`. Chats that were stored without kinds have `UNRECORDED`.
UNRECORDED, CONTENT, REASONING, TOOL_CALL = -1, 0, 1, 2
# Gemma's templates also take the name that they write.
ASSISTANT = ("assistant", "model")

# Each kind's opening and closing tags, as patterns. Some calls run to the end of the turn.
NO_TAG = "(?!)"
TAGS = [
    (REASONING, r"<(?:\w+:)?think(?:ing)?>", r"</(?:\w+:)?think(?:ing)?>"),
    (REASONING, r"\[THINK\]", r"\[/THINK\]"),
    (REASONING, r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),
    (REASONING, r"<\|channel\|>analysis<\|message\|>", r"<\|end\|>"),
    (REASONING, r"<\|channel>thought", r"<channel\|>"),
    (TOOL_CALL, r"<(?:\w+:)?tool_call>", r"</(?:\w+:)?tool_call>"),
    (TOOL_CALL, r"<(?:\w+:)?function_calls>", r"</(?:\w+:)?function_calls>"),
    (TOOL_CALL, r"<\|tool_call>", r"<tool_call\|>"),
    (TOOL_CALL, r"<\|tool_call_(?:start|begin)\|>", r"<\|tool_call_end\|>"),
    (TOOL_CALL, "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),
    (TOOL_CALL, r"<\|START_ACTION\|>", r"<\|END_ACTION\|>"),
    (TOOL_CALL, r"(?:<\|channel\|>commentary )?to=functions\.", r"<\|call\|>"),
    (TOOL_CALL, r"\[TOOL_CALLS\]|<\|python_tag\|>", NO_TAG),
]
# What stands around an answer or a list of calls, and is no part of either.
HEADER = (
    r"<\|start\|>assistant|<\|channel\|>\w+<\|message\|>|<\|end\|>|<\|(?:START|END)_RESPONSE\|>"
    "|<｜tool▁calls▁(?:begin|end)｜>"
)
# A tag after a single backtick, or an unclosed one after a word, is only being talked about.
BLOCK = "(?s)(?<![^`]`)(?<!^`)(?:{})".format(
    "|".join(rf"(?:{start})(.*?){end}|(?<!\w )(?:{start})(.*)" for _, start, end in TAGS)
)
OPENING_AT_END = r"(?:{})\s*\Z".format("|".join(start for _, start, _ in TAGS))
# Some prompts open the reasoning, and a stored answer then starts inside it.
UNOPENED = r"(?s)((?:(?!<think>).)*?)(?!(?<=`)</think>`)</think>"
# How far before a turn its opening tag is looked for.
MAX_OPENING = 64

Span = tuple[int, int]


class Part(NamedTuple):
    start: int
    stop: int
    kind: int


class Block(NamedTuple):
    kind: int
    outer: Span
    inner: Span  # without the tags
    is_closed: bool


def tagged_blocks(text: str, start: int, stop: int) -> Iterator[Block]:
    for found in re.compile(BLOCK).finditer(text, start, stop):
        group = found.lastindex or 0
        yield Block(TAGS[(group - 1) // 2][0], found.span(), found.span(group), group % 2 == 1)


def stripped(text: str, start: int, stop: int) -> Span:
    inside = text[start:stop].lstrip()
    return stop - len(inside), stop - len(inside) + len(inside.rstrip())


def _contents(text: str, start: int, stop: int) -> Iterator[Part]:
    for header in re.compile(HEADER).finditer(text, start, stop):
        yield Part(start, header.start(), CONTENT)
        start = header.end()
    yield Part(start, stop, CONTENT)


def parts_of_turn(text: str, spans: list[Part], follows_plain_text: bool = False) -> Iterator[Part]:
    """The ascending spans of one turn of the assistant, with its contents divided at tags."""
    first, last = spans[0].start, spans[-1].stop
    blocks = []
    earlier = list(tagged_blocks(text, 0, first)) if follows_plain_text else []
    if earlier and earlier[-1].kind == REASONING and not earlier[-1].is_closed:
        first = earlier[-1].outer[0]
    elif opening := re.compile(OPENING_AT_END).search(text, max(first - MAX_OPENING, 0), first):
        first = opening.start()
    elif unopened := re.compile(UNOPENED).match(text, first, last):
        blocks, first = [Block(REASONING, unopened.span(), unopened.span(1), True)], unopened.end()
    blocks += tagged_blocks(text, first, last)

    divided, done = list[Part](), min(first, spans[0].start)
    for block in blocks:
        divided += *_contents(text, done, block.outer[0]), Part(*block.inner, block.kind)
        done = block.outer[1]
    divided += _contents(text, done, last)
    for span in spans:
        for part in divided if span.kind <= CONTENT else [span]:
            start, stop = max(part.start, span.start), min(part.stop, span.stop)
            if text[start:stop].strip():
                yield Part(*stripped(text, start, stop), part.kind)
