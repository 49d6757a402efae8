"""`words="tokenizer"` for the engines that split text by one regular expression."""

import re
from dataclasses import dataclass

import numpy as np

from tokmap.backends.protocol import Pretokens
from tokmap.decoders.patterns import compile_pattern, from_rust
from tokmap.text.ragged import offsets_of
from tokmap.text.texts import Texts, pack_texts


@dataclass(frozen=True)
class PatternSplits:
    """The matches of `pattern`, in Rust's syntax, between any of the `special` tokens."""

    pattern: str
    special: tuple[str, ...] = ()

    def __call__(self, texts: Texts, split_special_tokens: bool) -> Pretokens:
        pattern = compile_pattern(from_rust(self.pattern))
        typed = "" if split_special_tokens else "|".join(map(re.escape, self.special))
        between_special = re.compile(typed or "(?!)").split
        splits: list[str] = []
        counts = []
        for text in texts.strings:
            count_before = len(splits)
            for stretch in between_special(text):
                splits += filter(None, (match[0] for match in pattern.finditer(stretch)))
                splits.append("")
            splits.pop()
            counts.append(len(splits) - count_before)
        surfaces = pack_texts(splits).utf8
        return Pretokens(offsets_of(counts), surfaces, np.asarray(surfaces.lengths == 0))
