"""Telling that running text is hard-wrapped, and joining its lines."""

from itertools import pairwise

from tokmap.cli.spacing import is_unspaced
from tokmap.text.layout import MAX_COLUMNS, ends_with_stop, find_blocks

# Narrower lines of like length may as well be a list.
MIN_COLUMNS = 40


def is_hard_wrapped(text: str) -> bool:
    """Whether a paragraph breaks inside its sentences twice, or a tenth of all lines end so."""
    blocks = list(find_blocks(text))
    breaks = [sum(not ends_with_stop(x.content) for x in block.lines[:-1]) for block in blocks]
    are_many = 0 < sum(len(block.lines) for block in blocks) <= 10 * sum(breaks)
    return are_many or max(breaks, default=0) > 1 or _fills_a_width(text.split("\n"))


def _fills_a_width(lines: list[str]) -> bool:
    """Whether half of the lines end only where the next word would not fit, across blank ones."""
    lines = [line.rstrip() for line in lines if line.strip()]
    width = max(map(len, lines), default=0)
    full = sum(
        len(line) + 1 + len(following.split()[0]) > width and not ends_with_stop(line)
        for line, following in pairwise(lines)
    )
    return MIN_COLUMNS <= width <= MAX_COLUMNS and 2 * full >= max(len(lines), 4)


def unwrapped(lines: list[str]) -> list[str]:
    """Between two lines of text, one space for the line break and the whitespace around it.

    In double-spaced text, the blank line between them goes too.
    """
    lines = list(lines)
    are_apart = not any(a.strip() and b.strip() for a, b in pairwise(lines))
    step = 2 if are_apart and _fills_a_width(lines) else 1
    for at in range(step, len(lines)):
        before, after = lines[at - step].rstrip(), lines[at].lstrip()
        if before and after:
            space = "" if is_unspaced([before[-1], after[0]]) else " "
            lines[at - step : at + 1] = before + space, *[""] * (step - 1), after
    return lines
