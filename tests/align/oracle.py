"""The offsets of `tokenizers` 0.23, and the ways in which the span rules let ours differ."""

import json
import unicodedata

import regex
import tokenizers

from tests.align.pipelines import as_letters
from tests.align.twin import JOINS

MARKS = regex.compile(f"{JOINS}+")
# These keep their offsets by counting characters, and lose count where clusters change in length.
SLIPPING = {"Precompiled", "NFC", "NFKC", "NFKD", "NFD"}


def load(definition):
    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def normalizer(steps):
    """These steps as in the middle of a text."""
    steps = [step for step in steps if step["type"] not in ("Prepend", "ByteLevel")]
    model = {"type": "BPE", "vocab": {}, "merges": []}
    engine = load({"model": model, "normalizer": {"type": "Sequence", "normalizers": steps}})
    return lambda text: engine.normalizer.normalize_str(f"§{text}§")[1:-1]


class Oracle:
    def __init__(self, definition, split_special_tokens):
        self.engine, self.model = load(definition), definition["model"]
        self.steps = (definition["normalizer"] or {}).get("normalizers", [])
        self.normalize = normalizer(self.steps)
        # The characters of tokens that may stand for no text but whitespace.
        invented = " \t\r\n▁" + "".join(step.get("prepend", "") for step in self.steps)
        for layer in (self.normalize, as_letters) * 3:
            invented += "".join(map(layer, set(invented)))
        invented += unicodedata.normalize("NFD", invented)
        self.blank = {*invented, *(f"<0x{byte:02X}>" for byte in invented.encode()), "<unk>"}
        # The engine's offsets slip after a character that BPE drops. With an unknown token and no
        # merges they do not.
        self.unmerged = None
        if self.model["type"] == "BPE" and not self.model["unk_token"]:
            vocab = self.model["vocab"] | {"<dropped>": 9999}
            changes = {"unk_token": "<dropped>", "merges": [], "vocab": vocab}
            self.unmerged = load({**definition, "model": self.model | changes})
        for engine in filter(None, [self.engine, self.unmerged]):
            engine.encode_special_tokens = split_special_tokens

    def offsets(self, text):
        encoding = self.engine.encode(text)
        if self.unmerged is None:
            return encoding.offsets
        parts, offsets = self.unmerged.encode(text), []
        parts = [
            each for each in zip(parts.tokens, parts.offsets, strict=True) if each[0] != "<dropped>"
        ]
        for token in encoding.tokens:
            spelled, spans = "", []
            while spelled != token:
                part, span = parts.pop(0)
                spelled += part.removeprefix(
                    "##" if self.model["continuing_subword_prefix"] and spelled else ""
                )
                spans.append(span)
            offsets.append((spans[0][0], spans[-1][1]))
        return offsets

    def difference(self, text, token, ours, theirs):
        """Why the two spans may differ, or None if no rule allows it."""
        (start, end), (their_start, their_end) = ours, theirs
        if ours == theirs:
            return "equal"
        if start <= their_start:
            starts_right = start == their_start or self.became_one(text[start : their_start + 1])
            # An unknown token may hold an invented space, which stands for a dropped one.
            starts_right |= token == "<unk>" and self.is_no_text(text[start:their_start])
        else:
            # The space before a token may come from the end of what stands before it.
            is_spaced = self.normalize(text[: their_start + 1]).endswith(" ")
            starts_right = self.is_no_text(text[their_start + is_spaced : start])
        if end > their_end:
            ends_right = MARKS.fullmatch(text[their_end:end])
        else:
            is_spaced = self.normalize(text[their_end - 1 : their_end]).startswith(" ")
            ends_right = self.is_no_text(text[end : their_end - is_spaced])
        if start < end and starts_right and ends_right:
            return "trimmed, or with a whole replacement or cluster"
        is_spaced = end == start + 1 and self.normalize(text[start]).endswith(" ")
        if self.is_blank(token) and (is_spaced or self.is_no_text(text[start:end])):
            is_before = self.is_no_text(text[end:their_start]) or self.became_one(
                text[end : their_start + 1]
            )
            if is_before and (end <= their_end or self.is_no_text(text[their_start:end])):
                return "marker"
        is_byte = self.model["type"] == "Unigram" and token.startswith("<0x")
        if (
            is_byte
            and start < their_end
            and their_start < end
            and self.holds(text[start:end], token)
        ):
            # The engine gives every byte token the whole run that had no token.
            return "byte of one character"
        may_slip = (
            any(step["type"] in SLIPPING for step in self.steps)
            and not text.isprintable() & text.isascii()
        )
        is_near = (is_byte or starts_right or abs(start - their_start) <= 2) and abs(
            end - their_end
        ) <= 2
        # After a character that this step deletes, the engine's offsets are off to the text's end.
        is_near |= any(step["type"] == "Precompiled" for step in self.steps) and any(
            not self.normalize(each) for each in text[:start]
        )
        return (
            "the engine slipped"
            if may_slip and is_near and self.holds(text[start:end], token)
            else None
        )

    def is_blank(self, token):
        bare = token.removesuffix("</w>").removeprefix("##")
        return bare in self.blank or self.blank.issuperset(bare) or bare.isspace()

    def is_no_text(self, part):
        """Whether these characters end up as whitespace or markers, or not at all."""
        if part.isspace() or not self.normalize(part).replace("▁", "").strip():
            return True
        return self.unmerged is not None and all(
            map(self.is_blank, self.engine.encode(part).tokens)
        )

    def became_one(self, part):
        """The engine gives what replaced several characters only the last of them."""
        for number, step in enumerate(self.steps):
            if step["type"] == "Replace":
                ((kind, pattern),) = step["pattern"].items()
                pattern = regex.escape(pattern) if kind == "String" else pattern
                pattern = pattern.replace(r"\z", r"\Z")  # the only spelling in older `regex`
                before = normalizer(self.steps[:number])(part)
                match = regex.search(pattern, before)
                if (
                    match
                    and match.end() >= len(before) - 1
                    and not before[: match.start()].strip(" ▁")
                ):
                    return True
        return bool(MARKS.fullmatch(part[1:]))

    def holds(self, part, token):
        """Whether these characters, normalized, hold the token's bytes."""
        forms = [self.normalize(part)]
        forms += [as_letters(forms[0]), as_letters(as_letters(forms[0]))]
        if any(step["type"] == "ByteLevel" for step in self.steps):  # later steps see its letters
            forms += [whole := self.engine.normalizer.normalize_str(part), as_letters(whole)]
        if token.startswith("<0x"):
            return any(int(token[3:5], 16) in form.encode() for form in forms) or self.is_blank(
                token
            )
        bare = token.removesuffix("</w>").removeprefix("##").strip(" ▁Ġ" + as_letters("▁"))
        return token == "<unk>" or not bare.strip() or any(bare in form for form in forms)
