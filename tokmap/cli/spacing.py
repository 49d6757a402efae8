"""Where spaces go between the words of a table."""

import re
from collections.abc import Sequence

from tokmap._errors import InputError

# Han, kana, Thai, Lao, Tibetan, Myanmar and Khmer, and the punctuation of East Asia.
UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uff00-\uff9f]")
CLOSING = re.compile(
    r"[.,;:!?…%)\]}”’»›。、，；：！？）」』،؛؟।]+[\"']*|(?i:n['’]t|['’](?:s|m|d|re|ve|ll))"
)
OPENING = re.compile(r"[(\[{¿¡‹（「『]+")
# These stand before a number, and may stand after one too.
CURRENCIES = ("$", "£", "¥", "€")
LINKS = ("-", "/")
# What closes each quotation mark that opens.
QUOTES = {'"': '"', "'": "'", "“": "”", "‘": "’", "„": "“", "«": "»", "``": "''"}
FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True)
FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False)


def is_mark(word: str) -> bool:
    """Whether it is punctuation or a clitic that is usually written with no space on one side."""
    is_listed = word in QUOTES or word in CURRENCIES or word in LINKS
    return is_listed or bool(CLOSING.fullmatch(word) or OPENING.fullmatch(word))


def unclear_marks(words: Sequence[str]) -> list[int]:
    """Where a hyphen may be a dash, or an opening quote the end of a plural's possessive."""
    links = (
        at
        for at in range(1, len(words) - 1)
        if words[at] in LINKS and (words[at - 1][-1] + words[at + 1][0]).isalnum()
    )
    opening = [at for at, word in enumerate(words) if word == "'"][:-1:2]
    return sorted([*links, *(at for at in opening if at and words[at - 1].endswith("s"))])


def is_unspaced(words: Sequence[str]) -> bool:
    return 2 * sum(bool(UNSPACED.match(word)) for word in words) > len(words)


def spaces_beside_marks(words: Sequence[str]) -> list[bool]:
    """Whether a space follows each word, if marks join the word that they close or open."""
    spaces = [True] * len(words)
    closers: list[str] = []
    last_apostrophe = max((at for at, word in enumerate(words) if word == "'"), default=-1)
    for at, word in enumerate(words):
        if closes := word in closers:
            del closers[closers.index(word) :]
        elif word in QUOTES and at != last_apostrophe:
            closers.append(QUOTES[word])
            spaces[at] = False
        elif OPENING.fullmatch(word):
            spaces[at] = False
        elif word in CURRENCIES:
            spaces[at] = not "".join(words[at + 1 : at + 2])[:1].isdigit()
        else:
            closes = word in ("'", "''") or bool(CLOSING.fullmatch(word))
        if closes and at:
            spaces[at - 1] = False
    return spaces


def spaces_in_column(cells: Sequence[str], name: str) -> list[bool]:
    """From true and false, from the spaces themselves as in spaCy, or from CoNLL-U's MISC."""
    if not any(cell.strip() for cell in cells):
        if not any(cells):
            raise InputError(f"the column {name!r} is empty: for no spaces, pass --no-spaces")
        return [bool(cell) for cell in cells]
    if all("=" in cell or cell.strip() in ("", "_") for cell in cells):
        return ["spaceafter=no" not in cell.lower() for cell in cells]
    try:
        return [FLAGS[cell.strip().lower()] for cell in cells]
    except KeyError as error:
        raise InputError(
            f"the column {name!r} holds {error}, but must say whether a space follows each word: "
            "as true or false, as a space or nothing, or as CoNLL-U's SpaceAfter=No"
        ) from None
