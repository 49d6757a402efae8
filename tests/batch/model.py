"""A batch as plain lists, with each operation and column written the obvious way."""

from dataclasses import dataclass, field, replace

import regex


@dataclass(frozen=True)
class Token:
    id: int
    type: int = 0
    sequence: int = -1
    span: tuple = (-1, -1)
    byte_span: tuple = (-1, -1)
    is_special: bool = True
    is_lone_space: bool = False
    is_padding: bool = False
    rank: int = -1  # in its whole text


@dataclass(frozen=True)
class Text:
    string: str
    tokens: list  # all of them, whatever a row keeps
    words: list
    forms: dict = field(default_factory=dict)  # by word, for those of multiword tokens

    def read(self, word):
        return self.forms.get(word) or self.string[slice(*self.words[word])]

    def words_of(self, token):
        if token.is_special:
            return []
        start, end = token.span
        found = [w for w, (first, last) in enumerate(self.words) if first < end and start < last]
        if not found and token.is_lone_space:
            return [w for w, (first, _) in enumerate(self.words) if first == end]
        return found


@dataclass(frozen=True)
class Row:
    tokens: list
    texts: list
    source: int

    def of(self, sequence):
        return [token for token in self.tokens if token.sequence == sequence]

    def unpad(self):
        return replace(self, tokens=[token for token in self.tokens if not token.is_padding])

    def pad(self, width, side, pad_id):
        extra = [Token(pad_id, is_padding=True)] * (width - len(self.tokens))
        return replace(self, tokens=extra + self.tokens if side == "left" else self.tokens + extra)

    def keep(self, sequence, start, stop):
        gone = self.of(sequence)[:start] + self.of(sequence)[stop:]
        return replace(self, tokens=[token for token in self.tokens if token not in gone])

    def may_cut(self, sequence, at):
        tokens, text = self.of(sequence), self.texts[sequence]
        before = {word for token in tokens[:at] for word in text.words_of(token)}
        return not any(word in before for token in tokens[at:] for word in text.words_of(token))

    def words(self):
        """Each of the row's words as (sequence, number in its text)."""
        found = []
        for sequence, text in enumerate(self.texts):
            numbers = range(len(text.words))
            if len(self.of(sequence)) < len(text.tokens):
                present = [word for token in self.of(sequence) for word in text.words_of(token)]
                numbers = range(min(present), max(present) + 1) if present else []
            found += [(sequence, number) for number in numbers]
        return found

    def positions(self, sequence, word):
        return [
            position
            for position, token in enumerate(self.tokens)
            if token.sequence == sequence and word in self.texts[sequence].words_of(token)
        ]

    def columns(self):
        words, tokens = self.words(), self.tokens
        firsts = [[*self.texts[t.sequence].words_of(t), -1][0] for t in tokens]
        real_before = [sum(not t.is_padding for t in tokens[:i]) for i in range(len(tokens))]
        return {
            "ids": [t.id for t in tokens],
            "type_ids": [t.type for t in tokens],
            "attention_mask": [int(not t.is_padding) for t in tokens],
            "position_ids": [
                0 if t.is_padding else n for t, n in zip(tokens, real_before, strict=True)
            ],
            "special_mask": [t.is_special for t in tokens],
            "sequence_ids": [t.sequence for t in tokens],
            "char_spans": [list(t.span) for t in tokens],
            "byte_spans": [list(t.byte_span) for t in tokens],
            "word_ids": firsts,
            "row_word_ids": [
                -1 if word < 0 else words.index((t.sequence, word))
                for t, word in zip(tokens, firsts, strict=True)
            ],
            "word_spans": [list(self.texts[s].words[w]) for s, w in words],
            "words": [self.texts[s].read(w) for s, w in words],
            "word_is_punctuation": [
                not regex.search(r"[\p{L}\p{N}]", self.texts[s].read(w)) for s, w in words
            ],
            "word_to_token_mapping": [self.positions(s, w) for s, w in words],
            "word_is_cut": [self.is_cut(s, w) for s, w in words],
        }

    def is_cut(self, sequence, word):
        text, kept = self.texts[sequence], self.of(sequence)
        start, stop = text.words[word]
        return any(
            word in text.words_of(token)
            or (token.is_special and start < token.span[1] and token.span[0] < stop)
            for token in text.tokens
            if token.rank not in [each.rank for each in kept]
        )

    def char_to_token(self, sequence, place, missing="none", unit="span"):
        spans = {
            position: getattr(token, unit)
            for position, token in enumerate(self.tokens)
            if token.sequence == sequence and token.span[0] < token.span[1]
        }
        reach = {"none": [], "next": range(1, 500)}.get(missing)
        steps = [sign * d for d in range(1, 500) for sign in (1, -1)] if reach is None else reach
        for step in (0, *steps):
            for position, (start, end) in spans.items():
                if start <= place + step < end:
                    return position
        return -1

    def char_to_word(self, sequence, place):
        for index, (s, word) in enumerate(self.words()):
            if s == sequence and place in range(*self.texts[s].words[word]):
                return index
        return -1

    def span_to_tokens(self, sequence, start, end, partial):
        def overlaps(token):
            return max(start, token.span[0]) < min(end, token.span[1])

        found = [i for i, t in enumerate(self.tokens) if t.sequence == sequence and overlaps(t)]
        if not found or (
            not partial and len(found) < sum(map(overlaps, self.texts[sequence].tokens))
        ):
            return [-1, -1]
        return [found[0], found[-1] + 1]


class DoesNotFit(Exception):
    pass


def truncate(row, max_length, strategy, side, whole_words):
    counts = [len(row.of(sequence)) for sequence in range(len(row.texts))]
    room = max_length - (len(row.tokens) - sum(counts))
    if room < 0:
        raise DoesNotFit
    kept = list(counts) if room else [0] * len(counts)
    while sum(kept) > room:
        which = {"only_first": 0, "only_second": 1}.get(strategy)
        if which is None:
            # On a tie, the text that was shorter, or else the first, gives way.
            which = max(range(len(kept)), key=lambda s: (kept[s], -counts[s], -s))
        elif which >= len(kept) or kept[which] <= 1:
            raise DoesNotFit
        kept[which] -= 1
    for sequence, (count, allowed) in enumerate(zip(counts, kept, strict=True)):
        size = allowed
        while whole_words and not row.may_cut(sequence, size if side == "right" else count - size):
            size -= 1
        if allowed and not size:
            raise DoesNotFit
        row = row.keep(sequence, *((0, size) if side == "right" else (count - size, count)))
    return row


def windows(row, max_length, stride, whole_words):
    if len(row.tokens) <= max_length:
        return [row]
    sequence = len(row.texts) - 1
    count = len(row.of(sequence))
    room = max_length - (len(row.tokens) - count)
    if room <= stride:
        raise DoesNotFit
    cuts = [at for at in range(count + 1) if not whole_words or row.may_cut(sequence, at)]
    found, earliest, reached = [], 0, 0
    while reached < count:
        needed = min(at for at in cuts if at > reached)
        if needed - reached > room:
            raise DoesNotFit
        start = min(at for at in cuts if at >= max(earliest, needed - room))
        reached = max(at for at in cuts if at <= start + room)
        found.append(row.keep(sequence, start, reached))
        earliest = max(reached - stride, start + 1)
    return found
