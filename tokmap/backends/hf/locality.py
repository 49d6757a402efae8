"""Which Hugging Face pipelines the kernel can align, knowing only what each cluster becomes.

The kernel lets spaces be dropped, collapsed or invented. Any other effect of context must make
tokens and text differ, so that the kernel gives up and the text is traced. The texts of a pipeline
that is not sure to behave so are all traced.
"""

import re

from tokmap.backends.hf.pipeline import (
    CLIP_PATTERN,
    CLUSTER_NORMALIZERS,
    WHITESPACE_SPLITTERS,
    Json,
    Pipeline,
    is_blank_pattern,
    pattern_of,
)

SPACE_MAKERS = {"NFKC", "NFKD", "BertNormalizer", "Nmt", "Precompiled"}
ONE_BLANK = re.compile(r"\\[snrt]|\[[^]]*\]")
KEEPING_SPLITTERS = {"Split", "Punctuation", "Digits", "FixedLength"}


def is_local(pipeline: Pipeline, added: list[Json], has_unknown: bool, drops_text: bool) -> bool:
    """`drops_text` says that the model leaves out the characters that it cannot spell."""
    return (
        all(_normalizes_locally(pipeline, step) for step in pipeline.normalizers)
        and _splits_locally(pipeline, has_unknown)
        and not any(_may_take_other_spaces(pipeline, token) for token in added)
        and not _may_confuse_written_spaces(pipeline)
        and not (drops_text and _may_skip_too_far(pipeline, added))
    )


def _may_confuse_written_spaces(pipeline: Pipeline) -> bool:
    """Whether a space that a step writes beside a character could pass for one that was removed."""
    writes_spaces = any(step.get("handle_chinese_chars") for step in pipeline.normalizers) or any(
        re.search(r"\s", step["content"]) and not is_blank_pattern(step, pipeline.marker)
        for step in pipeline.steps("Replace")
    )
    return writes_spaces and pipeline.collapses_spaces and not pipeline.splits_at_whitespace


def _may_skip_too_far(pipeline: Pipeline, added: list[Json]) -> bool:
    """Beside dropped characters: spaces on both sides would pass for one run, and neither an
    invented marker nor a special token that is written otherwise shows where it stands."""
    has_spaces = pipeline.marker or pipeline.is_byte_level or not pipeline.drops_spaces
    is_rewritten = pipeline.normalizers and any(x["normalized"] and x["special"] for x in added)
    return bool(
        (has_spaces and pipeline.collapses_spaces) or pipeline.invents_spaces or is_rewritten
    )


def _may_take_other_spaces(pipeline: Pipeline, token: Json) -> bool:
    """Whether an added token that holds whitespace could be placed on the wrong whitespace."""
    if token["normalized"] and any(step["type"] != "NFC" for step in pipeline.normalizers):
        return bool(token["content"] != token["content"].strip())
    if token["content"][:1].isspace() and (token["lstrip"] or token["rstrip"]):
        return True
    return bool(token["content"].startswith(" ") and pipeline.collapses_spaces)


def _splits_locally(pipeline: Pipeline, has_unknown: bool) -> bool:
    kinds = [step["type"] for step in pipeline.splitters]
    if pipeline.marker and pipeline.is_byte_level:
        return False
    # After other cuts, markers are invented in the middle of words.
    if "Metaspace" in kinds and kinds[: kinds.index("Metaspace")] not in ([], ["WhitespaceSplit"]):
        return False
    # SentencePiece's normalizer leaves U+0020 as the only whitespace, as in mBART.
    is_plain = [step["type"] for step in pipeline.normalizers[:1]] == ["Precompiled"]
    if is_plain and kinds == ["WhitespaceSplit", "Metaspace"]:
        return True
    # Once a step has rewritten the spaces, the later ones may only cut.
    spaces_remain = not any(
        step["content"] == pipeline.marker for step in pipeline.steps("Replace")
    )
    for step in pipeline.splitters:
        kind = step["type"]
        if kind in KEEPING_SPLITTERS and step.get("behavior") != "Removed":
            continue
        if kind == "Metaspace" and step["replacement"] == pipeline.marker:
            spaces_remain = False
        elif spaces_remain and (kind in ("ByteLevel", "PrefixSpace") or _drops_whitespace(step)):
            spaces_remain = kind != "ByteLevel"
        elif has_unknown or not _drops_solid_text(step):
            return False
    return kinds.count("Metaspace") < 2


def shows_word_ends(pipeline: Pipeline) -> bool:
    """Whether two neighbouring characters say if a pre-token ends between them."""
    kinds = [step["type"] for step in pipeline.splitters]
    return len(kinds) == 1 and kinds[0] in WHITESPACE_SPLITTERS and not pipeline.marker


def _normalizes_locally(pipeline: Pipeline, step: Json) -> bool:
    kind, blanks = step["type"], ("", " ", pipeline.marker)
    if kind == "Prepend":
        return step["prepend"] in blanks
    if kind == "Replace":
        pattern, is_regex = pattern_of(step)
        is_joined = any(step is each for each in pipeline.joined_steps)
        if is_blank_pattern(step, pipeline.marker):
            takes_one = len(pattern) == 1 or bool(ONE_BLANK.fullmatch(pattern))
            return step["content"] in blanks and (
                is_joined or takes_one or _takes_runs(pipeline, step)
            )
        return is_joined or (len(pattern) == 1 and not is_regex)
    return kind in CLUSTER_NORMALIZERS or kind == "Strip"


def _takes_runs(pipeline: Pipeline, step: Json) -> bool:
    """Whether this `Replace` takes just what the kernel sees as runs of spaces."""
    pattern = pattern_of(step)[0]
    if pattern != r"\s+" and re.search(r"[^\S ]|\\[snrt]", pattern):
        return False
    # Spaces that a later step makes would pass for part of the run that this one took.
    later = pipeline.normalizers[pipeline.normalizers.index(step) :]
    return pipeline.drops_spaces or SPACE_MAKERS.isdisjoint(each["type"] for each in later)


def _drops_whitespace(step: Json) -> bool:
    if step["type"] == "Split":
        is_inverted = step.get("invert", False)
        return pattern_of(step) in ([(CLIP_PATTERN, True)] if is_inverted else [(" ", False)])
    return step["type"] in WHITESPACE_SPLITTERS or step.get("delimiter") == " "


def _drops_solid_text(step: Json) -> bool:
    if step["type"] != "Split" or step.get("invert"):
        return False
    pattern, is_regex = pattern_of(step)
    return not is_regex and bool(re.fullmatch("[!-~]{2,}", pattern))
