"""The texts, words and messages of extended rows: the prompts' up to the seam, then the new."""

from dataclasses import replace

import numpy as np

from tokmap.batch.columns import Columns
from tokmap.batch.fusing import fuse_ranges, fuse_sources
from tokmap.batch.lazy import Lazy
from tokmap.batch.message_parts import CONTENT
from tokmap.batch.sources import TO_THE_END, Messages, Sources
from tokmap.batch.word_rules import words_by_rules
from tokmap.text.ragged import Array, Ragged, gather_runs, offsets_of, owners, rows_of
from tokmap.text.texts import Texts
from tokmap.text.words import TextWords, pick_forms
from tokmap.tokenizer.extending.seams import Seams
from tokmap.tokenizer.known_rows import words_like


def extended_sources(prompts: Columns, seams: Seams) -> Sources:
    """One text per row and sequence."""
    tokens, answers, count = prompts.tokens, seams.answers, len(prompts)
    old = prompts.sources.take(prompts.origins.text_ids.ravel())
    lasts = np.arange(1, count + 1) * tokens.sequences - 1

    def at_lasts(values: Array, elsewhere: Array | int) -> Array:
        column = np.full(len(old.texts), elsewhere, np.int64)
        column[lasts] = values
        return column

    # The ranks in the last text of the first token after it, and of the first new one.
    real_before = offsets_of(tokens.attention_mask)
    first, stop = real_before[tokens.row_offsets[:-1, None] + tokens.bounds[:, -1]].T
    kept_ranks = prompts.origins.skipped[:, -1] + stop - first
    new_ranks = kept_ranks + (real_before[tokens.row_offsets[1:]] - stop) * (first < stop)

    chars, in_bytes = (
        at_lasts(seams.chars, old.texts.char_lengths),
        at_lasts(seams.bytes, old.texts.byte_lengths),
    )
    kept = _shortened(old, chars, in_bytes, at_lasts(kept_ranks, 0))
    new = answers.sources
    if old.word_rules is not None:
        new = replace(new, words=words_by_rules(new, old.word_rules[lasts], prompts.n_threads))
    words = words_like(new, Lazy(lambda: kept.words().by_rank[lasts], kept.words))
    # Each answer is a part that goes right after its prompt's last text.
    order = np.insert(np.arange(len(old.texts)), lasts + 1, len(old.texts) + np.arange(count))
    offsets = offsets_of(at_lasts(np.full(count, 2), 1))
    parts = Sources.concat([kept, replace(new, words=words)]).take(order)
    ranks = np.append(at_lasts(new_ranks, 0), np.zeros(count, np.int64))[order]

    # The prompt's assistant ranges stop where the first new token starts.
    has_new, first_bytes = answers.tokens.lengths > 0, np.zeros(count, np.int64)
    first_bytes[has_new] = answers.spans().bytes[answers.tokens.row_offsets[:-1][has_new], 0]
    limits = at_lasts(seams.bytes + first_bytes, TO_THE_END)
    before = _prompt_messages(old, chars, limits, _moved_starts(prompts, seams, lasts))
    messages = Messages.concat([before, _answer_messages(answers, first_bytes)]).take(order)
    ranges, sizes = messages.assistant_ranges(), parts.texts.byte_lengths

    def fuse_assistant() -> Ragged:
        each = ranges()
        fused = fuse_ranges(each, sizes, offsets)
        fused.values[each.values == TO_THE_END] = TO_THE_END
        return fused

    messages = Messages(
        fuse_ranges(messages.spans, parts.texts.char_lengths, offsets),
        Ragged(messages.roles.offsets[offsets], messages.roles.values),
        Ragged(messages.kinds.offsets[offsets], messages.kinds.values),
        Lazy(fuse_assistant, ranges),
    )
    return replace(
        fuse_sources(parts, ranks, offsets),
        messages=messages,
        word_rules=old.word_rules,
        images=old.images,
    )


def _shortened(sources: Sources, chars: Array, in_bytes: Array, ranks: Array) -> Sources:
    """The texts' beginnings, which have this many characters, bytes and tokens. No messages."""
    utf8, offsets = sources.texts.utf8, offsets_of(in_bytes)
    is_whole = in_bytes == utf8.lengths

    def shorten(words: TextWords) -> TextWords:
        texts = owners(words.spans.offsets)
        limits = np.where(is_whole, TO_THE_END, np.where(words.by_rank, ranks, chars))
        is_kept = words.keys.values[:, 0] < limits[texts]
        spans, keys = _clipped(words.spans, chars), _clipped(words.keys, limits)
        forms = None
        if words.forms is not None:
            # What is left of a multiword token that was cut is one word, which reads as the text.
            is_cut = words.spans.values[:, 1] > chars[texts]
            is_kept[1:] &= ~(is_cut[1:] & is_cut[:-1] & (texts[1:] == texts[:-1]))
            forms = pick_forms(words.forms, np.flatnonzero(is_kept), ~is_cut[is_kept])
        return TextWords(_kept(spans, is_kept), _kept(keys, is_kept), words.by_rank, forms)

    typed, words, splits = sources.typed, sources.words, sources.tokenizer_words
    return Sources(
        Texts(Ragged(offsets, gather_runs(utf8.values, utf8.offsets[:-1], offsets))),
        Lazy(lambda: shorten(TextWords.of_spans(typed())).spans, typed),
        Lazy(lambda: shorten(words()), words),
        splits and Lazy(lambda: shorten(splits()), splits),
    )


def _moved_starts(prompts: Columns, seams: Seams, lasts: Array) -> Array:
    """(n, 3): the text, old start and new start of each token whose character new ids finish."""
    old, new = prompts.spans().bytes[:, 0], seams.prompt_spans.bytes[:, 0]
    # An edge belongs to the first of the tokens that start there.
    moved = np.flatnonzero((old != new) & (old != np.append([-1], old[:-1])))
    texts = lasts[rows_of(prompts.tokens.row_offsets, moved)]
    return np.stack([texts, old[moved], new[moved]], axis=1)


def _follow(ranges: Ragged, moves: Array) -> Ragged:
    """The ranges, with each edge at a token's old start put at its new one."""
    values = ranges.values.copy()
    for text, old, new in moves.tolist():  # at most three for a row that ends in a character
        own = slice(*ranges.offsets[text : text + 2])
        values[own][ranges.values[own] == old] = new
    return Ragged(ranges.offsets, values)


def _prompt_messages(sources: Sources, chars: Array, in_bytes: Array, moves: Array) -> Messages:
    """A text that has no messages is one of the user's."""
    count = len(chars)
    own = sources.messages or Messages.none(count)
    whole = _one_each("user", chars, Messages.none(count).spans)
    chosen = np.arange(count) + count * (own.spans.lengths == 0)
    messages = Messages.concat([own, whole]).take(chosen)
    ranges = messages.assistant_ranges()
    assistant = Lazy(lambda: _clipped(_follow(ranges(), moves), in_bytes), ranges)
    return replace(messages, spans=_clipped(messages.spans, chars), assistant=assistant)


def _answer_messages(answers: Columns, first_bytes: Array) -> Messages:
    """As in a chat, the end token is the assistant's, but no part of the message's content."""
    offsets, stops = answers.tokens.row_offsets, answers.sources.texts.char_lengths.copy()
    rows = np.flatnonzero(answers.tokens.lengths)
    rows = rows[answers.special()[offsets[rows + 1] - 1]]
    stops[rows] = answers.spans().chars[offsets[rows + 1] - 1, 0]
    ranges = np.stack([first_bytes, np.full(len(stops), TO_THE_END)], axis=1, dtype=np.int32)
    return _one_each("assistant", stops, Ragged(offsets_of(np.ones_like(stops)), ranges))


def _one_each(role: str, stops: Array, assistant: Ragged) -> Messages:
    offsets = offsets_of(np.ones_like(stops))
    spans = np.stack([np.zeros_like(stops), stops], axis=1, dtype=np.int32)
    roles, kinds = (Ragged(offsets, np.full(len(stops), each)) for each in (role, np.int8(CONTENT)))
    return Messages(Ragged(offsets, spans), roles, kinds, Lazy.of(assistant))


def _clipped(ranges: Ragged, limits: Array) -> Ragged:
    each = np.repeat(limits.astype(np.int32), ranges.lengths)
    return Ragged(ranges.offsets, np.minimum(ranges.values, each[:, None]))


def _kept(ranges: Ragged, is_kept: Array) -> Ragged:
    return Ragged(offsets_of(is_kept)[ranges.offsets], ranges.values[is_kept])
