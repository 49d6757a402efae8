"""Which Hugging Face pipelines encode the two sides of a space independently."""

import re
from string import ascii_letters

import numpy as np

from tokmap._kernels.common.flags import ADDED
from tokmap.backends.hf.engine import is_new_generation
from tokmap.backends.hf.pipeline import (
    BYTE_LEVEL_PATTERN,
    CLIP_PATTERN,
    CONTRACTIONS,
    Json,
    Pipeline,
    pattern_of,
    prepend_scheme,
)
from tokmap.backends.match_rules import MatchRules
from tokmap.backends.protocol import ChunkRule
from tokmap.text.ragged import Array, Ragged, rows_of

# In each, no match runs on into a space after a non-space, and nothing looks behind.
SAFE_PATTERNS = {
    BYTE_LEVEL_PATTERN,
    CLIP_PATTERN,
    *(
        rf"(?i:{CONTRACTIONS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        for digits in ("", "{1,3}")
    ),
}
# These never make a character blank or delete it, so cuts beside any script stay safe.
GENTLE_NORMALIZERS = {"NFC", "NFD", "Lowercase", "Prepend", "Replace", "Strip"}
LOSSY_NORMALIZERS = {"BertNormalizer", "NFKC", "NFKD", "StripAccents", "Precompiled", "Nmt"}
MARKER_SPLITTERS = {"WhitespaceSplit", "Metaspace", "Split"}
PRINTABLE = slice(0x21, 0x7F)
# The signs that most often follow a word.
PUNCTUATION = ",.;:!?)\"'-–—’”"
FINAL_SIGNS = ",.;:!?)"


def find_chunk_rule(
    pipeline: Pipeline, match_rules: MatchRules, added: dict[int, Json]
) -> ChunkRule | None:
    """None unless every part of the pipeline is known to be safe."""
    if pipeline.model.get("dropout") or not all(
        _is_local(step, pipeline) for step in pipeline.normalizers
    ):
        return None
    if match_rules.normalizer:
        space, *printable = match_rules.normalizer.normalize(list(map(chr, range(0x20, 0x7F))))
        if space != b" " or not all(re.fullmatch(b"[!-~]", each) for each in printable):
            return None
    cuts = splitters_cut(pipeline)
    if cuts is None or not (cuts or _merges_stop_at_markers(pipeline, match_rules)):
        return None

    is_gentle = all(step["type"] in GENTLE_NORMALIZERS for step in pipeline.normalizers)
    is_wide = is_gentle or pipeline.splits_at_whitespace
    may_end, may_start = np.ones((2, 256, 256), bool)
    for token in added.values():
        content, strips = token["content"], token["lstrip"] or token["rstrip"]
        is_rewritten = token["normalized"] and bool(pipeline.normalizers)
        if content.isspace() and content != " " and not strips and (is_gentle or not is_rewritten):
            # A step that replaces or strips whitespace may make a single space of it.
            if is_rewritten and (len(content) == 1 or pipeline.steps("Replace", "Strip")):
                return None
            continue
        if re.search(r"\s", content) or (pipeline.marker and pipeline.marker in content):
            return None
        if is_rewritten and not content.isascii():
            return None
        is_wide &= not is_rewritten or pipeline.drops_spaces
        if pipeline.splits_at_whitespace:
            continue  # the space is dropped, whichever side of the token it goes to
        for form in {content, content.lower(), content.upper()} if is_rewritten else {content}:
            # A normalizer may bring other bytes together than those in the text.
            data, known = form.encode(), 1 if is_rewritten else 2
            may_start[tuple(data[:known])] = may_end[tuple(data[::-1][:known])] = False
    allowed = np.zeros((256, 1), bool)
    allowed[PRINTABLE], allowed[0x80:] = True, is_wide
    return ChunkRule(
        may_end=allowed & may_end,
        may_start=allowed & may_start,
        marker=pipeline.marker,
        drops_space=bool(pipeline.steps("Prepend")),
        marks_only_first=any(
            prepend_scheme(step) == "first" for step in pipeline.steps("Metaspace")
        ),
        signs=PUNCTUATION if cuts and _punctuation_cuts(pipeline, added) else "",
        final_signs=_final_signs(pipeline, match_rules, added) if cuts else {},
        separators={
            token["content"]: id_
            for id_, token in sorted(added.items(), key=lambda item: len(item[1]["content"]))
            if id_ != match_rules.unknown_id and _separates(token, pipeline)
        },
        opens_word=_opens_word(pipeline, match_rules, added).view(np.uint8),
        chunks_per_string=64 if pipeline.model["type"] == "Unigram" else 256,
        # 1.0 is several times as quick, so it takes more hits to make up for learning a chunk.
        min_hit_rate=0.5 if is_new_generation() else 0.2,
    )


def _is_local(normalizer: Json, pipeline: Pipeline) -> bool:
    kind = normalizer.get("type")
    if kind == "Prepend":
        is_only = len(pipeline.steps("Prepend")) == 1 and not pipeline.splitters
        return (
            is_only and normalizer["prepend"] == pipeline.marker and not pipeline.collapses_spaces
        )
    if kind == "Strip":
        return pipeline.splits_at_whitespace or not normalizer["strip_left"]
    if kind == "Replace":
        (pattern, is_regex), content = pattern_of(normalizer), normalizer["content"]
        if pattern in (" ", r"\s+", " +", " {2,}"):
            return bool(content) and content in (" ", pipeline.marker)
        is_solid = re.fullmatch(r"[!-~]+", pattern) and re.fullmatch(r"[!-~]+", content)
        return bool(is_solid) and not is_regex
    return kind in GENTLE_NORMALIZERS | LOSSY_NORMALIZERS


def splitters_cut(pipeline: Pipeline) -> bool | None:
    """Whether a pre-token always ends before the space; None if a step is not known to be safe."""
    marking = [step for step in pipeline.steps("Replace") if step["content"] == pipeline.marker]
    marks_only_runs = marking and all(pattern_of(step)[0] == " {2,}" for step in marking)
    if marks_only_runs and not pipeline.steps("Metaspace"):
        return None  # a lone space stays what it is, and may fuse with an unknown character
    cuts, spaces_remain = False, not marking
    for step in pipeline.splitters:
        kind, behavior = step["type"], step.get("behavior", "Isolated")
        if kind in ("WhitespaceSplit", "Whitespace", "BertPreTokenizer") and spaces_remain:
            cuts = True
        elif kind == "Metaspace" and not pipeline.is_byte_level:
            if prepend_scheme(step) != "always" and (cuts or pipeline.splits_at_whitespace):
                return None
            # On 1.0 the splitting is a step of its own.
            cuts |= step.get("split", "whitespace_match" not in step)
            spaces_remain = False
        elif kind == "ByteLevel" and spaces_remain:
            cuts |= step.get("use_regex", True)
            spaces_remain = False
        elif kind == "Split":
            pattern, is_regex = pattern_of(step)
            keeps_matches = (behavior, step.get("invert", False)) in [
                ("Isolated", False),
                ("Removed", True),
            ]
            at_marker = (pattern, behavior) == (pipeline.marker, "MergedWithNext")
            if not (
                spaces_remain and is_regex and keeps_matches and pattern in SAFE_PATTERNS
            ) and not (at_marker and not spaces_remain and not step.get("invert")):
                return None
            cuts = True
        elif kind in ("Digits", "Punctuation") and behavior == "Isolated":
            # Without a cut first, a later marker would go before each of their pre-tokens.
            if not cuts and pipeline.invents_spaces:
                return None
        elif kind != "PrefixSpace":
            return None
    return cuts


def _punctuation_cuts(pipeline: Pipeline, added: dict[int, Json]) -> bool:
    """For safe splitters: whether they part a letter from the signs in `PUNCTUATION`."""
    plain = {"BertNormalizer", "NFC", "NFD", "Lowercase"}
    parts_them = pipeline.steps("BertPreTokenizer", "Whitespace", "Split") or any(
        step.get("use_regex", True) for step in pipeline.steps("ByteLevel")
    )
    return (
        bool(parts_them)
        and not (pipeline.invents_spaces or pipeline.marker)
        and all(step["type"] in plain for step in pipeline.normalizers)
        and not any(
            token["single_word"] or any(sign in token["content"] for sign in PUNCTUATION)
            for token in added.values()
        )
    )


def _final_signs(
    pipeline: Pipeline, match_rules: MatchRules, added: dict[int, Json]
) -> dict[str, int]:
    """Unigram must part a letter from a sign if no token holds both, so `whale,` is `whale`, `,`.

    Its search runs forward, so the word's tokens stay the same even where two ways tie. That
    would not hold for a longer ending.
    """
    touched = "".join(pattern_of(step)[0] for step in pipeline.steps("Replace", "Split"))
    plain = ascii_letters + FINAL_SIGNS
    normalizer, vocabulary = match_rules.normalizer, match_rules.vocabulary
    if (
        pipeline.model["type"] != "Unigram"
        or pipeline.is_byte_level
        or any(step["type"] not in MARKER_SPLITTERS for step in pipeline.splitters)
        or set(touched.replace(" {2,}", "")) & set(plain)
        # What follows an added token gets a marker.
        or not all(re.fullmatch(f"[^{FINAL_SIGNS}]+[>\\]]", t["content"]) for t in added.values())
        or not normalizer
        or not re.fullmatch(
            b"[a-zA-Z]+" + re.escape(FINAL_SIGNS.encode()),
            b"".join(normalizer.normalize(list(plain))),
        )
    ):
        return {}
    tokens, found = vocabulary.tokens.utf8, {}
    for sign in FINAL_SIGNS:
        places = np.flatnonzero(tokens.values == ord(sign))
        ids = rows_of(tokens.offsets, places)
        before = tokens.values[places[places > tokens.offsets[ids]] - 1]
        alone = ids[tokens.offsets[ids + 1] - tokens.offsets[ids] == 1]
        if len(alone) == 1 and not re.search(b"[a-zA-Z]", before.tobytes()):
            found[sign] = int(alone[0])
    return found


def _opens_word(pipeline: Pipeline, match_rules: MatchRules, added: dict[int, Json]) -> Array:
    """The tokens without WordPiece's `##`, or those that start with a space."""
    model, vocabulary, surfaces = pipeline.model, match_rules.vocabulary, match_rules.surfaces
    prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    # An added token might be a word's first, or take the space beside it.
    forms = (surfaces[id_].tobytes().strip() for id_ in added)
    if any(map(bytes.isalpha, forms)) or any(each["content"].isalpha() for each in added.values()):
        return np.empty(0, bool)
    if model["type"] == "WordPiece" and prefix == "##" and not pipeline.steps("Replace"):
        if not (pipeline.marker or pipeline.is_byte_level):
            return ~_starts_with(vocabulary.tokens.utf8, b"##")
    elif model["type"] in ("BPE", "Unigram") and not (prefix or suffix):
        is_spaced = _starts_with(surfaces, b" ")
        spells_space = (is_spaced & (surfaces.lengths == 1) & (vocabulary.flags & ADDED == 0)).any()
        keeps_space = pipeline.marker or (pipeline.is_byte_level and not pipeline.drops_spaces)
        if spells_space and keeps_space and not pipeline.steps("Prepend"):
            return is_spaced
    return np.empty(0, bool)


def _starts_with(strings: Ragged, start: bytes) -> Array:
    found = strings.lengths >= len(start)
    for at, byte in enumerate(start):
        found[found] = strings.values[strings.offsets[:-1][found] + at] == byte
    return found


def _merges_stop_at_markers(pipeline: Pipeline, match_rules: MatchRules) -> bool:
    """For a model that gets whole texts: whether no token holds a marker after anything else."""
    model = pipeline.model
    settings = ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    if model["type"] != "BPE" or any(map(model.get, settings)) or not pipeline.marker:
        return False
    surfaces, is_ordinary = match_rules.surfaces, match_rules.vocabulary.flags & ADDED == 0
    is_space = surfaces.values == ord(" ")
    late = np.flatnonzero(is_space[1:] & ~is_space[:-1]) + 1
    ids = rows_of(surfaces.offsets, late)
    if (is_ordinary[ids] & (surfaces.offsets[ids] != late)).any():
        return False
    # A character that the model dropped would bring two markers together.
    drops_nothing = model.get("unk_token") is not None
    return drops_nothing and pipeline.marker in match_rules.vocabulary.tokens.strings


def _separates(token: Json, pipeline: Pipeline) -> bool:
    if token["lstrip"] or token["rstrip"] or token["single_word"]:
        return False
    is_bracketed = re.fullmatch(r"[<\[].+[>\]]", token["content"])
    return bool(is_bracketed) and not (token["normalized"] and pipeline.normalizers)
