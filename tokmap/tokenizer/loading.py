"""From whatever names a tokenizer to a `Tokenizer`."""

import os
from dataclasses import replace
from typing import Any

from tokmap.backends import hf_sources
from tokmap.backends.hf import HuggingFace
from tokmap.tokenizer.tokenizer import Tokenizer


def load(
    source: Any,
    *,
    revision: str | None = None,
    pad_token: str | None = None,
    eos_token: str | None = None,
) -> Tokenizer:
    """Load a tokenizer.

    Args:
        source: A Hub name, a `tokenizer.json` or its folder, or a live `tokenizers` or
            `transformers` object, which is copied as it is now and never changed.
        revision: A branch, tag or commit on the Hub.
        pad_token, eos_token: Tokens of the vocabulary to give these roles.
    """
    roles = {"pad": pad_token, "eos": eos_token}
    chosen = {role: token for role, token in roles.items() if token is not None}
    if isinstance(source, str | os.PathLike):
        definition, settings = hf_sources.from_name(source, revision)
    else:
        definition, settings = hf_sources.from_live(source)
    return Tokenizer(HuggingFace(definition, replace(settings, chosen=chosen)))
