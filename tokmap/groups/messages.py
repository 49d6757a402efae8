"""Groups from chat messages and their parts."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tokmap._errors import InputError
from tokmap.batch.message_parts import (
    ASSISTANT,
    CONTENT,
    REASONING,
    TOOL_CALL,
    UNRECORDED,
    Part,
    parts_of_turn,
)
from tokmap.batch.sources import Messages
from tokmap.batch.word_rules import require_texts
from tokmap.groups.grouping import Grouping, by_named_spans
from tokmap.groups.substrings import link, sequence_count
from tokmap.text.ragged import Array, Ragged, offsets_of, owners
from tokmap.text.words import pack_spans

if TYPE_CHECKING:
    from tokmap.batch.batch import Batch

# A batch may lack these by chance. Any other role that it lacks is taken for a mistake.
USUAL_ROLES = {"system", "developer", "user", "assistant", "tool"}
PARTS = {"reasoning": REASONING, "tool_call": TOOL_CALL, "answer": CONTENT}


def by_message(batch: Batch, sequence: int | None) -> Grouping:
    """Group m is the conversation's message m, even if the row holds nothing of it."""
    spans, numbers, roles = row_messages(batch, sequence)
    return by_named_spans(batch, spans, numbers, roles)


def by_role(batch: Batch, sequence: int | None) -> Grouping:
    """One group per role in a conversation, in the order in which they first speak."""
    spans, numbers, roles = row_messages(batch, sequence)
    rows = owners(roles.offsets)
    names, codes = np.unique(roles.values, return_inverse=True)
    _, firsts, kinds = np.unique(rows * len(names) + codes, return_index=True, return_inverse=True)
    is_first = np.zeros(len(rows), bool)
    is_first[firsts] = True
    before = offsets_of(is_first)
    speakers = Ragged(before[roles.offsets], roles.values[is_first])
    role_numbers = before[firsts[kinds]] - speakers.offsets[rows]
    messages = roles.offsets[owners(spans.offsets) // sequence_count(batch)] + numbers
    return by_named_spans(batch, spans, role_numbers[messages], speakers)


def names_a_part(batch: Batch, name: str) -> bool:
    """A role of that name comes first."""
    messages = batch._columns.sources.messages
    return name in PARTS and (messages is None or name not in messages.roles.values)


def by_part(batch: Batch, name: str, which: slice = slice(None)) -> Grouping:
    """One group per row: the reasoning, tool calls or answers in these turns of the assistant."""
    columns = batch._columns
    require_texts(columns, f"groups within {name!r}")
    used, rows, each = np.unique(columns.origins.text_ids, return_index=True, return_inverse=True)
    messages, found = columns.sources.messages or Messages.none(len(columns.sources.texts)), []
    for text_id, row in zip(used.tolist(), rows // sequence_count(batch), strict=True):
        text = columns.sources.texts[text_id]
        turns, own = _turns(text, messages, text_id)[which], messages.spans[text_id]
        # A prompt without a template is one message from the text's start to the answer.
        plain_end = int(own[0, 1]) if len(own) and own[0, 0] == 0 else -1
        parts = (
            part
            for turn in filter(None, turns)
            for part in parts_of_turn(text, turn, turn[0].start == plain_end)
        )
        found.append(np.array([part[:2] for part in parts if part.kind == PARTS[name]], np.int32))
        if not len(found[-1]) and name != "answer" and UNRECORDED in messages.kinds[text_id]:
            raise InputError(
                f"the {name} of row {row} is not known: an earlier release stored its chat, and "
                "kept no place of reasoning or tool calls that came as fields. Encode it again"
            )
    spans = pack_spans([spans.reshape(-1, 2) for spans in found]).take(each.ravel())
    names = Ragged(np.arange(len(batch) + 1), np.full(len(batch), name))
    return by_named_spans(batch, spans, np.zeros(len(spans.values), np.int64), names)


def _turns(text: str, messages: Messages, text_id: int) -> list[list[Part]]:
    """The spans of each of the assistant's turns. A text without messages is one turn."""
    roles = messages.roles[text_id]
    if not len(roles):
        return [[Part(0, len(text), CONTENT)]]
    turns: list[list[Part]] = []
    parts = map(Part, *messages.spans[text_id].T.tolist(), messages.kinds[text_id].tolist())
    speaker = ""
    for part, role in zip(parts, roles.tolist(), strict=True):
        # An answer that `extend` put right after the assistant's words goes on with that turn.
        goes_on = (
            speaker in ASSISTANT and turns[-1] and not text[turns[-1][-1].stop : part.start].strip()
        )
        if role in ASSISTANT and not goes_on:
            turns.append([])
        speaker = role or speaker
        if speaker in ASSISTANT and part.start < part.stop:
            turns[-1].append(part)
    return turns


def check_role(batch: Batch, role: str) -> str:
    messages = batch._columns.sources.messages
    roles = set() if messages is None else set(np.unique(messages.roles.values).tolist()) - {""}
    if role not in roles | USUAL_ROLES:
        raise InputError(
            f"no row has a message with the role {role!r}, only {sorted(roles)}. The parts of the "
            f"assistant's messages are {list(PARTS)}"
        )
    return role


def token_messages(batch: Batch) -> Array:
    """A number that the tokens of one message, or of one plain text, share. Others have -1."""
    rows = owners(batch.row_offsets)
    numbers = np.where(batch.sequence_ids < 0, -1, 2 * rows + batch.sequence_ids)
    if batch._columns.sources.messages is not None:
        messages = by_message(batch, None)
        tokens = link(batch, messages.own_substrings(batch), len(messages), "first")
        numbers[np.diff(messages.row_offsets)[rows] > 0] = -1
        numbers[tokens.values] = 2 * len(batch) + owners(tokens.offsets)
    return numbers


def row_messages(batch: Batch, sequence: int | None) -> tuple[Ragged, Array, Ragged]:
    """Each text's spans of content, each span's message in its row, and each row's roles."""
    messages, text_ids = batch._columns.sources.messages, batch._columns.origins.text_ids
    if messages is None:
        raise InputError("this batch has no messages: groups by message or role need encode_chat")
    spans, roles = messages.spans.take(text_ids.ravel()), messages.roles.take(text_ids.ravel())
    count = sequence_count(batch)
    if sequence is not None:
        is_kept = owners(spans.offsets) % count == sequence
        kept = offsets_of(is_kept)[spans.offsets]
        spans, roles = Ragged(kept, spans.values[is_kept]), Ragged(kept, roles.values[is_kept])
    is_first = roles.values != ""
    is_first[roles.offsets[:-1][roles.lengths > 0]] = True  # whatever a stored file says
    before = offsets_of(is_first)
    offsets = before[roles.offsets[::count]]
    numbers = before[1:] - 1 - offsets[owners(spans.offsets) // count]
    return spans, numbers, Ragged(offsets, roles.values[is_first])
