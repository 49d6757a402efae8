"""How an engine's tokens relate to the text: all that the aligner knows of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokmap._kernels.align.token_table import ALONE, FIRST_RUN, KNOWN
from tokmap._kernels.common.flags import SPECIAL
from tokmap.backends.steps import Steps
from tokmap.text.ragged import Array, Ragged
from tokmap.text.texts import Texts, pack_texts
from tokmap.text.vocabulary import Vocabulary

__all__ = ["ALONE", "FIRST_RUN", "KNOWN", "MatchRules", "Normalizer"]


class Normalizer(NamedTuple):
    """Asks the engine about characters. The aligner keeps the answers."""

    # The bytes that the model sees for each character cluster, with a space for its marker.
    normalize: Callable[[list[str]], list[bytes]]
    # Each normalized character's run class, which says how far an unknown token reaches: it never
    # starts at a KNOWN character, stops after one that stands ALONE, and from FIRST_RUN up runs on
    # over characters of the same class. None if the model has no unknown token.
    classify: Callable[[list[str]], list[int]] | None
    # Where that is known: the only characters beyond ASCII that it changes, each on its own.
    changed: str | None = None


@dataclass(frozen=True, eq=False)
class MatchRules:
    """With the defaults, the tokens' bytes are exactly the text's."""

    vocabulary: Vocabulary
    # Each id's bytes, with a space for a marker and without `##` or `</w>`.
    surfaces: Ragged
    # What the engine does to characters first. Needed wherever there is an `unknown_id`.
    normalizer: Normalizer | None = None
    # The normalizer leaves most texts alone, and has done so if the tokens spell one as it is.
    tries_as_written: bool = False
    # A pattern for runs of several characters that the normalizer replaces as one.
    joined: Any = None
    # Added tokens that are taken out before the normalizer runs.
    barriers: Texts = field(default_factory=lambda: pack_texts([]))
    # The id that the model gives to what it cannot spell, and how much that stands for.
    unknown_id: int | None = None
    whole_word_unknown: bool = False
    fuses_unknown: bool = False
    # With no such id, the model may leave out what it cannot spell.
    drops_text: bool = False
    # Spaces may go unspelled anywhere, shrink to one, or go beside added tokens and at the ends.
    drops_spaces: bool = False
    collapses_spaces: bool = False
    strips_spaces: bool = False
    # Added tokens that swallow all whitespace on one side.
    left_stripping_ids: Sequence[int] = ()
    right_stripping_ids: Sequence[int] = ()
    # A marker may stand where the text has no space.
    invents_spaces: bool = False
    # The pipeline's steps, by `split_special_tokens`. A text that the facts above do not explain
    # is traced through them. Without them, it is an error.
    steps: Callable[[bool], Steps] | None = None
    # The facts above may mislead: on any text, or on one with an unknown token.
    traces_all: bool = False
    traces_unknown: bool = False

    def leading_bytes(self) -> Array:
        """Each ordinary id's first byte, else 0. All are 0 if tokens do not carry their space."""
        surfaces, firsts = self.surfaces, np.zeros(len(self.vocabulary), np.uint8)
        if self.invents_spaces or not self.drops_spaces:
            ids = np.flatnonzero((surfaces.lengths > 0) & (self.vocabulary.flags & SPECIAL == 0))
            firsts[ids] = surfaces.values[surfaces.offsets[ids]]
        return firsts

    def closes_line(self) -> Array:
        """Whether each id has text and then a line break, as many tokenizers write a full stop."""
        offsets, values = self.surfaces.offsets, np.pad(self.surfaces.values, (0, 1))
        visible = np.diff(np.searchsorted(np.flatnonzero(values > ord(" ")), offsets))
        return np.asarray((visible > 0) & (values[offsets[1:] - 1] == ord("\n")))
