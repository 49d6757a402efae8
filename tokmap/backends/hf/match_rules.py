"""The aligner's view of a Hugging Face pipeline."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tokmap._kernels.common.flags import ADDED
from tokmap.backends.hf.locality import is_local, shows_word_ends
from tokmap.backends.hf.pipeline import Json, Pipeline, pattern_of
from tokmap.backends.hf.probes import WHOLE_TEXT_STEPS, NormalizerProbe, PretokenProbe
from tokmap.backends.hf.steps import PipelineSteps
from tokmap.backends.match_rules import ALONE, FIRST_RUN, KNOWN, MatchRules, Normalizer
from tokmap.backends.steps import AS_SPACES, WHITESPACE, is_mark
from tokmap.text.ragged import Array, Ragged
from tokmap.text.texts import Texts, pack_texts
from tokmap.text.vocabulary import Vocabulary

UTF8_BYTES = {*range(0xC0), *range(0xC2, 0xF5)}


def normalize(pipeline: Pipeline, probe: NormalizerProbe, strings: list[str]) -> list[str]:
    """Each string as the model meets it, with a space for whatever acts as one."""
    strings = probe(strings)
    if pipeline.splits_at_whitespace:
        strings = [string.translate(AS_SPACES) for string in strings]
    for blank in filter(None, [pipeline.marker, *pipeline.delimiters]):
        strings = [string.replace(blank, " ") for string in strings]
    return strings


def build_match_rules(
    pipeline: Pipeline,
    vocabulary: Vocabulary,
    surfaces: Ragged,
    added: dict[int, Json],
    only_added: list[int],
    model_unknown: int | None,
    normalizer: NormalizerProbe,
    pretokenizer: PretokenProbe,
) -> MatchRules:
    is_ordinary = vocabulary.flags & ADDED == 0
    whole_words = pipeline.model["type"] in ("WordPiece", "WordLevel")
    fuses = pipeline.model["type"] == "Unigram" or bool(pipeline.model.get("fuse_unk"))

    one_byte = surfaces.offsets[:-1][surfaces.lengths == 1]
    lacking_bytes = bytes(UTF8_BYTES - set(surfaces.values[one_byte].tolist()))
    falls_back = bool(pipeline.model.get("byte_fallback"))
    # A vocabulary that was trained anew may fall back to bytes, and yet have no tokens for them.
    has_bytes = falls_back and not set(range(0x80, 0xC0)) & {*lacking_bytes}
    spells_bytes = pipeline.is_byte_level or has_bytes
    spells_everything = spells_bytes and not lacking_bytes and not whole_words
    unknown_id = None if spells_everything else model_unknown
    alphabet = frozenset() if whole_words or spells_bytes else _alphabet(surfaces, is_ordinary)

    drops_text = unknown_id is None and not spells_everything

    def as_spelled(character: str) -> bytes:
        """With no unknown token, a model silently drops what it cannot spell."""
        # The kernel would take a dropped mark for a stripped one, so that is left to tracing.
        if character == " " or is_mark(character):
            return character.encode()
        if spells_bytes:
            return character.encode().translate(None, lacking_bytes)
        return character.encode() if character in alphabet else b""

    def model_bytes(strings: list[str]) -> list[bytes]:
        strings = normalize(pipeline, normalizer, strings)
        return [b"".join(map(as_spelled, s)) if drops_text else s.encode() for s in strings]

    def character_runs(characters: list[str]) -> list[int]:
        def is_known(character: str) -> bool:
            if spells_bytes:
                return set(character.encode()).isdisjoint(lacking_bytes)
            return character in alphabet or (character == " " and pipeline.drops_spaces)

        return [KNOWN if is_known(c) else FIRST_RUN if fuses else ALONE for c in characters]

    classify: Callable[[list[str]], list[int]] | None = None
    if unknown_id is not None:
        classify = partial(_pretoken_runs, pretokenizer) if whole_words else character_runs
    whitespace = WHITESPACE * pipeline.splits_at_whitespace
    blanks = "".join([pipeline.marker, whitespace, *pipeline.delimiters])
    kinds = {s["type"] for s in pipeline.normalizers if not _only_marks_spaces(pipeline, s)}
    changed = blanks if spells_everything and not kinds else None
    # Byte tokens under a byte-level step spell its letters, not the text.
    spells_letters_in_bytes = (
        pipeline.is_byte_level and falls_back and "<0xC4>" in vocabulary.token_ids
    )
    left_stripping = [id_ for id_, token in added.items() if token["lstrip"]]
    right_stripping = [id_ for id_, token in added.items() if token["rstrip"]]
    return MatchRules(
        vocabulary,
        surfaces,
        normalizer=None if changed == "" else Normalizer(model_bytes, classify, changed),
        tries_as_written=spells_everything and kinds == {"NFC"} and not blanks,
        joined=pipeline.joined,
        barriers=pack_texts([each["content"] for each in added.values() if not each["normalized"]]),
        unknown_id=unknown_id,
        whole_word_unknown=whole_words,
        fuses_unknown=fuses,
        drops_spaces=pipeline.drops_spaces,
        collapses_spaces=pipeline.collapses_spaces,
        strips_spaces=bool(pipeline.steps("Strip", "Prepend") or left_stripping or right_stripping),
        left_stripping_ids=left_stripping,
        right_stripping_ids=right_stripping,
        invents_spaces=pipeline.invents_spaces,
        drops_text=drops_text,
        steps=PipelineSteps(pipeline, vocabulary, added, only_added, model_unknown),
        traces_all=spells_letters_in_bytes
        or not is_local(pipeline, list(added.values()), unknown_id is not None, drops_text),
        traces_unknown=unknown_id is not None
        and (pipeline.is_byte_level or (whole_words and not shows_word_ends(pipeline))),
    )


def _only_marks_spaces(pipeline: Pipeline, step: Json) -> bool:
    if step["type"] == "Replace":
        return pattern_of(step) == (" ", False) and step["content"] == pipeline.marker != ""
    return step["type"] in WHOLE_TEXT_STEPS


def _alphabet(surfaces: Ragged, is_ordinary: Array) -> frozenset[str]:
    """The characters that are tokens on their own."""
    lengths = surfaces.lengths
    short = np.flatnonzero(is_ordinary & (lengths > 0) & (lengths <= 4))
    widths = np.digitize(surfaces.values[surfaces.offsets[short]], [0, 0xC0, 0xE0, 0xF0])
    return frozenset(Texts(surfaces.take(short[lengths[short] == widths])).strings)


def _pretoken_runs(pretokenizer: PretokenProbe, characters: list[str]) -> list[int]:
    """Characters share a class if they stay in one pre-token with the same kinds of neighbour."""
    pairs = [before + c for c in characters for before in (c, "a", "0", ".")]
    counts = np.diff(pretokenizer(pack_texts(pairs), False, with_added=False).text_offsets)
    stays = (counts == 1).reshape(-1, 4)
    runs = np.where(stays[:, 0], FIRST_RUN + stays[:, 1:] @ [1, 2, 4], ALONE)
    return [KNOWN if c == " " else run for c, run in zip(characters, runs.tolist(), strict=True)]
