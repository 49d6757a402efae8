"""Groups from strings and patterns that are searched for in each row."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from itertools import chain, islice
from operator import itemgetter, methodcaller
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tokmap._errors import AlignmentError, InputError, InputTypeError, TokmapError
from tokmap.batch.word_rules import require_texts
from tokmap.groups.grouping import Grouping
from tokmap.groups.substrings import SLOT, Cover, Substrings, held_parts, keys_of, sequence_count
from tokmap.groups.within import Region
from tokmap.text.ragged import Ragged, offsets_of, owners, rows_of
from tokmap.text.segmentation import LETTER, MARK, character_kinds
from tokmap.text.texts import list_rows, text_error

if TYPE_CHECKING:
    from tokmap.batch.batch import Batch

Occurrence = Literal["only", "first", "last", "all", "each"]
Span = tuple[int, int]


def is_item(item: object) -> bool:
    return isinstance(item, str | bytes) or hasattr(item, "finditer")


def name_of(item: Any) -> str:
    return str.__str__(item if isinstance(item, str) else item.pattern)


def read_wanted(strings: Any, row_count: int) -> Ragged:
    """Each row's strings and patterns, as objects."""
    given = [strings] if is_item(strings) else list_rows(strings, "strings")
    if not given or is_item(given[0]):
        rows = [read_items(given, "strings")] * row_count
    elif len(given) == row_count:
        rows = [read_items(row, f"row {index} of strings") for index, row in enumerate(given)]
    else:
        raise InputError(f"strings has lists for {len(given)} rows, but the batch has {row_count}")
    return Ragged(offsets_of(list(map(len, rows))), np.fromiter(chain.from_iterable(rows), object))


def read_items(given: Any, place: str) -> list[Any]:
    items = list_rows(given, place)
    for index, item in enumerate(items):
        if isinstance(item, str):
            is_valid = item and item.encode(errors="replace").decode() == item
        else:
            is_valid = hasattr(item, "finditer") and isinstance(item.pattern, str)
        if not is_valid:
            raise refusal(item, f"item {index} of {place}")
    return items


def refusal(item: Any, place: str) -> TokmapError:
    if isinstance(item, str):
        return text_error(item, place) if item else InputError(f"{place} is empty")
    return InputTypeError(
        f"{place} is {item!r}, not a str or a pattern compiled from one: "
        "give one list of those for all rows, or a list for each row"
    )


def string_spans(string: str, text: str, low: int, high: int, whole_words: bool) -> Iterator[Span]:
    """The occurrences that overlap `text[low:high]`. They may overlap each other."""
    size = len(string)
    start = max(low - size, -1)
    while (start := text.find(string, start + 1, high + size - 1)) >= 0:
        if not (whole_words and (splits_word(text, start) or splits_word(text, start + size))):
            yield start, start + size


def splits_word(text: str, at: int) -> bool:
    kinds = character_kinds().data
    if at == len(text) or not kinds[ord(text[at])]:
        return False
    while at and kinds[ord(text[at - 1])] == MARK:
        at -= 1
    return at > 0 and kinds[ord(text[at - 1])] == LETTER


def pattern_spans(pattern: Any, text: str) -> list[Span]:
    """In order, even if the pattern searches backwards."""
    return sorted(map(methodcaller("span"), pattern.finditer(text)))


@dataclass(frozen=True, eq=False)
class Search:
    """One call of `Batch.find`."""

    batch: Batch
    wanted: Ragged
    occurrence: Occurrence
    whole_words: bool
    sequence: int | None
    region: Region | None

    def grouping(self) -> Grouping:
        items, substrings = self.chosen
        names = np.fromiter(map(name_of, items.values), object)
        return Grouping(items.offsets, names=names, substrings=substrings, are_found=True)

    @cached_property
    def chosen(self) -> tuple[Ragged, Substrings]:
        """Each group's string or pattern, by row, and the occurrences that the groups hold."""
        require_texts(self.batch._columns, "found strings")
        wanted, occurrence = self.wanted, self.occurrence
        substrings = self.occurrences({"only": 2, "first": 1}.get(occurrence))
        if occurrence == "each":
            counts = np.bincount(substrings.groups, minlength=len(wanted.values))
            firsts = offsets_of(counts.clip(1))  # a missing string keeps one group, which is empty
            items = owners(firsts)
            substrings = replace(substrings, groups=np.flatnonzero(counts[items]))
            return Ragged(firsts[wanted.offsets], wanted.values[items]), substrings
        is_further = substrings.groups[1:] == substrings.groups[:-1]
        if occurrence == "all" or not is_further.any():
            return wanted, substrings
        if occurrence == "only":
            raise self.ambiguous(substrings, int(is_further.argmax()))
        place = 0 if occurrence == "first" else len(is_further)
        return wanted, substrings.take(~np.insert(is_further, place, False))

    def occurrences(self, enough: int | None) -> Substrings:
        """Each group's occurrences that its row has part of, in order: all, or `enough`."""
        columns, sequences = self.batch._columns, sequence_count(self.batch)
        texts, text_ids = columns.sources.texts, columns.origins.text_ids.ravel()
        held = held_parts(self.batch, columns.spans().chars, texts.char_lengths[text_ids])
        if self.sequence is not None and sequences == 2:
            held[1 - self.sequence :: 2] = 0
        parts = np.column_stack([text_ids, held]).tolist()
        typed = columns.sources.typed() if self.whole_words else None
        specials = Cover(keys_of(typed)) if typed and len(typed.values) else None
        text_of, is_excerpt = lru_cache(sequences)(texts.__getitem__), columns.is_excerpt

        @cache
        def matches(pattern: Any, text_id: int) -> list[Span]:
            """A pattern reads the whole text for context, but only once for all its windows."""
            search = partial(pattern_spans, pattern, text_of(text_id))
            return columns.sources.remember((pattern, text_id), search) if is_excerpt else search()

        def spans_in(item: Any, text_id: int, low: int, high: int) -> Iterable[Span]:
            if low >= high:
                return ()
            if isinstance(item, str):
                spans = string_spans(item, text_of(text_id), low, high, self.whole_words)
                return islice(spans, enough if self.region is None and specials is None else None)
            known = matches(item, text_id)
            return known[bisect_right(known, low, key=itemgetter(1)) : bisect_left(known, (high,))]

        found: list[int] = []
        rows = owners(self.wanted.offsets).tolist()
        for group, (item, row) in enumerate(zip(self.wanted.values, rows, strict=True)):
            for slot in range(row * sequences, (row + 1) * sequences):
                for start, stop in spans_in(item, *parts[slot]):
                    found += group, slot, start, stop
        table = np.array(found, np.int64).reshape(-1, 4)
        if specials:  # the "end" of <|im_end|> is no word
            keys = table[:, 2:] + SLOT * text_ids[table[:, 1], None].astype(np.int64)
            is_pattern = np.array([not isinstance(each, str) for each in self.wanted.values], bool)
            table = table[is_pattern[table[:, 0]] | ~specials.overlaps(keys, keys).any(axis=1)]
        substrings = Substrings.of(table[:, 0], table[:, 1], table[:, 2:])
        return substrings if self.region is None else substrings.take(self.region.holds(substrings))

    def ambiguous(self, substrings: Substrings, index: int) -> TokmapError:
        name = name_of(self.wanted.values[substrings.groups[index]])
        sequences = sequence_count(self.batch)
        places = [
            f"character {substrings.spans[each, 0]}"
            + (f" of sequence {substrings.slots[each] % 2}" if sequences == 2 else "")
            for each in (index, index + 1)
        ]
        return AlignmentError(
            f"row {substrings.slots[index] // sequences} has {name!r} more "
            f"than once, at {' and at '.join(places)}: pass occurrence='first', 'last', 'all' or "
            "'each', or narrow the search with within="
        )

    def missing(self, group: int) -> TokmapError:
        items = self.chosen[0]
        row, item = int(rows_of(items.offsets, group)), items.values[group]
        reason = self.why_missing(item, row, repr(name_of(item)))
        return AlignmentError(
            f"row {row} {reason}; missing='empty' gives such a row an empty group"
        )

    def why_missing(self, item: Any, row: int, name: str) -> str:
        """Found out by searching again with fewer conditions."""
        rows = [[item] if each == row else [] for each in range(len(self.batch))]
        search = replace(self, wanted=read_wanted(rows, len(rows)))
        trials = {
            f"has no token for {name}": search,
            f"has {name} only outside within=": replace(search, region=None),
            f"has {name} only inside a longer word or a special token, which whole_words=False "
            "allows": replace(search, whole_words=False),
            f"has {name} only outside sequence {self.sequence}": replace(search, sequence=None),
        }
        for reason, trial in trials.items():
            if len(trial.occurrences(1).groups):
                return reason
        columns = self.batch._columns
        texts = map(columns.sources.texts.__getitem__, columns.origins.text_ids[row])
        for text, (_, before, after) in zip(texts, columns.spans().edges[row], strict=True):
            for part in filter(None, (text[: max(before, 0)], text[after:])):
                if item in part if isinstance(item, str) else item.search(part):
                    return f"does not have {name}, though its text does in a part that was cut off"
        return f"does not have {name}"
