"""The regular expressions of `tokenizers`, which are Oniguruma's, run by the `regex` package."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokmap._errors import InputError
from tokmap.text.ragged import Array, Ragged
from tokmap.text.texts import Texts

# The `regex` package writes repeats out, at about a kilobyte each.
MAX_UNROLLED = 200_000
_CLASS_OR_ESCAPE = r"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]?|\\."
# Beside those: the flags that open a group, and anchors.
_SYNTAX = re.compile(_CLASS_OR_ESCAPE + r"|\(\?[a-z-]+[:)]|[$^]", re.DOTALL)
# Beside those: a call of a group, a repeat's least count, and any other character.
_ATOMS = re.compile(_CLASS_OR_ESCAPE + r"|(\(\?(?:[R&]|P[>&]|[+-]?[0-9]))|\{([0-9]+)|.", re.DOTALL)
_FROM_ONIGURUMA = {
    "^": r"(?:\A|(?<=\n)(?!\Z))",
    "$": r"(?=\n|\Z)",
    r"\Z": r"(?=\n?\Z)",
    r"\z": r"\Z",
    r"\h": "[[:xdigit:]]",
    r"\H": "[[:^xdigit:]]",
}


def from_python(pattern: str) -> str:
    return _to_oniguruma(pattern, {"^": r"\A", "$": r"\Z", r"\Z": r"\z"})


def from_rust(pattern: str) -> str:
    return _to_oniguruma(pattern, {"^": r"\A", "$": r"\z"})


def _to_oniguruma(pattern: str, anchors: dict[str, str]) -> str:
    """In the other syntaxes, the flag `m` makes anchors see lines and `s` widens `.`."""
    sees_lines = re.match(r"\(\?[a-z]*m", pattern)

    def rewrite(match: re.Match[str]) -> str:
        if match[0].startswith("(?"):
            flags = match[0].replace("m", "").replace("s", "m")
            return "" if flags == "(?)" else flags
        return match[0] if sees_lines and match[0] in "^$" else anchors.get(match[0], match[0])

    return _SYNTAX.sub(rewrite, pattern)


@functools.lru_cache(maxsize=64)
def compile_pattern(pattern: str) -> Any:
    import regex

    def rewrite(match: re.Match[str]) -> str:
        if match[0].startswith("(?"):
            return match[0].replace("m", "s")
        return _FROM_ONIGURUMA.get(match[0], match[0])

    code_points = re.sub(
        r"\\x\{([0-9a-fA-F]{1,8})\}|\\.", lambda m: rf"\U{m[1]:0>8}" if m[1] else m[0], pattern
    )
    try:
        _check_cost(code_points)
        return regex.compile(_SYNTAX.sub(rewrite, code_points), regex.VERSION1)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        raise InputError(f"{pattern!r:.200} is no usable regular expression: {error}") from None


def _check_cost(pattern: str) -> None:
    group_sizes, last_size = [0], 0
    for atom in _ATOMS.finditer(pattern):
        if atom[1]:
            raise ValueError("recursion is not supported")
        if atom[2]:
            group_sizes[-1] -= last_size
            last_size *= max(int(atom[2]), 1)
        elif atom[0] == "(":
            group_sizes.append(last_size := 0)
        elif atom[0] == ")" and len(group_sizes) > 1:
            last_size = group_sizes.pop()
        elif atom[0] in ",}?+*":
            continue
        else:
            last_size = 1
        group_sizes[-1] += last_size
        if group_sizes[-1] > MAX_UNROLLED:
            raise ValueError("its repeats are too large")


def find_matches(pattern: Any, pieces: Ragged) -> Array:
    """An edit for each match in each piece."""
    edits = []
    for piece, text in enumerate(Texts(pieces).strings):
        done, byte = 0, int(pieces.offsets[piece])
        for start, end in _search(pattern, text):
            first = byte + len(text[done:start].encode())
            done, byte = end, first + len(text[start:end].encode())
            edits.append((piece, first, byte, 0))
    return np.array(edits, np.int64).reshape(-1, 4)


def _search(pattern: Any, text: str) -> Iterator[tuple[int, int]]:
    """Unlike Python, Oniguruma matches neither an empty text nor emptily where a match ended."""
    at, last_end = 0, -1
    while text and at <= len(text) and (match := pattern.search(text, at)):
        start, end = match.span()
        if end > last_end and at <= start <= end:
            yield start, end
            at = last_end = end
        else:
            at += 1
