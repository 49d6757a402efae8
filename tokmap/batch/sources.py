"""What belongs to whole texts, and is shared by every row cut from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokmap.batch.lazy import Lazy, join
from tokmap.text.ragged import Array, Ragged, no_spans
from tokmap.text.texts import Texts
from tokmap.text.words import TextWords


@dataclass(frozen=True, eq=False)
class Messages:
    """Each text's chat messages: their contents' character spans, and their roles as strings.

    A content that the template wrote in several places has a span for each, and all but the first
    have the role "". One that it dropped has an empty span.
    """

    spans: Ragged
    roles: Ragged

    @staticmethod
    def none(count: int) -> "Messages":
        spans = no_spans(count)
        return Messages(spans, Ragged(spans.offsets, np.empty(0, "U1")))


@dataclass(frozen=True, eq=False)
class Sources:
    texts: Texts
    # The character spans of the special tokens typed in each text.
    typed: Lazy[Ragged]
    words: Lazy[TextWords]
    # The words of `words="tokenizer"`, where the pre-tokenizer is at hand.
    tokenizer_words: Lazy[TextWords] | None = None
    messages: Messages | None = None
    # False where `from_hf` was given none, and `texts` holds empty ones.
    has_texts: bool = True

    def take(self, indices: Array) -> "Sources":
        typed, words, splits = self.typed, self.words, self.tokenizer_words
        messages = self.messages
        return Sources(
            self.texts.take(indices),
            Lazy(lambda: typed().take(indices), typed),
            Lazy(lambda: words().take(indices), words),
            splits and Lazy(lambda: splits().take(indices), splits),
            messages and Messages(messages.spans.take(indices), messages.roles.take(indices)),
            self.has_texts,
        )

    @staticmethod
    def concat(parts: Sequence["Sources"]) -> "Sources":
        splits = [part.tokenizer_words for part in parts if part.tokenizer_words]
        messages = None
        if any(part.messages for part in parts):
            each = [part.messages or Messages.none(len(part.texts)) for part in parts]
            messages = Messages(
                Ragged.concat([part.spans for part in each]),
                Ragged.concat([part.roles for part in each]),
            )
        return Sources(
            Texts.concat([part.texts for part in parts]),
            join([part.typed for part in parts], Ragged.concat),
            join([part.words for part in parts], TextWords.concat),
            join(splits, TextWords.concat) if len(splits) == len(parts) else None,
            messages,
            all(part.has_texts for part in parts),
        )
