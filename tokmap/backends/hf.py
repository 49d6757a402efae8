"""Hugging Face `tokenizers`, 0.23 or 1.0."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tokmap import decoders
from tokmap._errors import InputError
from tokmap.backends.hf_chunks import find_chunk_rule, splitters_cut
from tokmap.backends.hf_engine import Engine, is_new_generation
from tokmap.backends.hf_pipeline import Pipeline, Step, flatten
from tokmap.backends.hf_probes import NormalizerProbe, PretokenProbe, probe_templates
from tokmap.backends.hf_spelling import build_spelling, normalize
from tokmap.backends.protocol import Backend, Template
from tokmap.decoders.table import DecodeTable
from tokmap.text.ragged import Array, Ragged
from tokmap.text.texts import Texts, pack_texts
from tokmap.text.vocabulary import (
    ADDED,
    CONVENTIONAL_NAMES,
    SPECIAL,
    UNUSED,
    Roles,
    Vocabulary,
    finish_flags,
    role_id,
    size_for,
)

ADDED_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Settings:
    """What is known of a tokenizer beside its `tokenizer.json`."""

    # Per role, the tokens or ids to try in turn.
    candidates: dict[str, list[str | int]] = field(default_factory=dict)
    # The caller's own choices, which must exist.
    chosen: dict[str, str] = field(default_factory=dict)
    padding_side: str = "right"
    # Whether the model takes type ids, where a live tokenizer said so.
    lists_type_ids: bool | None = None
    # By name. A lone template is called "default".
    chat_templates: dict[str, str] = field(default_factory=dict)
    # What a template knows as `bos_token` and so on; None where a token is said not to exist.
    named_tokens: dict[str, str | None] = field(default_factory=dict)


class HuggingFace(Backend):
    def __init__(self, definition: str, settings: Settings) -> None:
        self._definition, self.settings = definition.encode(), settings
        parsed = _parse(definition)
        self._engine = Engine(definition)
        native = self._engine.native
        added = {
            id_: {name: getattr(token, name) for name in ADDED_TOKEN_FIELDS}
            for id_, token in sorted(self._engine.added_tokens().items())
        }
        model = parsed["model"]
        model["type"] = _model_type(model)
        model.pop("merges", None)
        tokens, flags, only_added = _list_tokens(model.pop("vocab"), added)
        self.added_tokens = list(added.values())
        self.pipeline = pipeline = Pipeline(parsed)
        self.name = f"tokenizers {model['type']}"
        self._templates = probe_templates(pipeline)
        self.pretokenizer = pretokenizer = PretokenProbe(pipeline, self.added_tokens)

        normalizer = NormalizerProbe(pipeline)
        packed = pack_texts(tokens, "the vocabulary").utf8
        # The model may give an id that is an added token too, and then means its own piece by it.
        contents = normalize(pipeline, normalizer, [tokens[id_] for id_ in only_added])
        for id_, content in zip(only_added, contents, strict=True):
            tokens[id_] = content
        as_written = np.zeros_like(flags)
        as_written[only_added] = ADDED
        surfaces = pipeline.surfaces(
            pack_texts(tokens).utf8,
            as_written,
            affixes=True,
            bytes_as_letters=pipeline.is_byte_level,
        )

        unknown = model.get("unk_id")
        if model.get("unk_token") is not None:
            unknown = native.token_to_id(model["unk_token"])
        roles = self._find_roles(flags, unknown)
        self.vocabulary = Vocabulary(
            Texts(packed),
            finish_flags(flags, surfaces, roles),
            roles,
            settings.padding_side,
            self._type_id_rule(),
        )
        self.spelling = build_spelling(
            pipeline,
            self.vocabulary,
            surfaces,
            added,
            unknown,
            normalizer,
            pretokenizer,
        )
        self.chunk_rule = find_chunk_rule(pipeline, self.spelling, added)
        if splitters_cut(pipeline):
            pretokenizer.chunk_rule = self.chunk_rule

    def __reduce__(self) -> tuple[Any, ...]:
        return HuggingFace, (self._definition.decode(), self.settings)

    def encode(self, texts: Texts, split_special_tokens: bool, n_threads: int | None) -> Ragged:
        return (self._splitting_engine if split_special_tokens else self._engine).encode(texts)

    def template(self, is_pair: bool, add_special_tokens: bool) -> Template:
        template = self._templates.get((is_pair, add_special_tokens))
        if template is None:
            raise InputError("this tokenizer's template does not hold each text exactly once")
        return template

    @cached_property
    def decode_table(self) -> DecodeTable:  # type: ignore[override]
        decoder = self.pipeline.definition.get("decoder")
        return DecodeTable(self.vocabulary, decoder and decoders.from_json(decoder))

    @cached_property
    def _splitting_engine(self) -> Engine:
        # On 0.23 this is a setting of the engine, which other threads are using.
        return Engine(self._definition.decode(), split_special_tokens=True)

    def _type_id_rule(self) -> str:
        # Without a template a pair still gets type 1, which a model like GPT-2 would embed.
        processors = flatten(self.pipeline.definition.get("post_processor"))
        has_template = any(step.get("type") != "ByteLevel" for step in processors)
        if self.settings.lists_type_ids is not None:
            return "always" if self.settings.lists_type_ids else "never"
        return "if_nonzero" if has_template else "never"

    def _find_roles(self, flags: Array, model_unknown: int | None) -> Roles:
        token_to_id = self._engine.native.token_to_id
        added = {token["content"] for token in self.added_tokens}
        found = {}
        for role, names in CONVENTIONAL_NAMES.items():
            if role in self.settings.chosen:
                found[role] = role_id(f"{role}_token", self.settings.chosen[role], token_to_id)
                continue
            candidates = [
                *self.settings.candidates.get(role, []),
                model_unknown if role == "unk" else None,
                *(name for name in names if name in added),
            ]
            for candidate in candidates:
                id_ = token_to_id(candidate) if isinstance(candidate, str) else candidate
                if id_ is not None and 0 <= id_ < len(flags):
                    found[role] = id_
                    break
        return Roles(**found)


def _parse(definition: str) -> Step:
    try:
        parsed = json.loads(definition)
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is no tokenizer.json: it is not JSON ({error})") from None
    model = parsed.get("model") if isinstance(parsed, dict) else None
    if not isinstance(model, dict) or "vocab" not in model:
        raise InputError("this is no tokenizer.json: it has no model with a vocabulary")
    if parsed.get("version") == "2.0" and not is_new_generation():
        raise InputError(
            'this tokenizer.json has "version": "2.0", which tokenizers 1.0 writes and 0.23 '
            "cannot read: install tokenizers>=1, or load the file that it was made from"
        )
    return dict(parsed)


def _model_type(model: Step) -> str:
    """Old files do not name it."""
    if "type" in model:
        return str(model["type"])
    if isinstance(model["vocab"], list):
        return "Unigram"
    if "merges" in model:
        return "BPE"
    return "WordPiece" if "max_input_chars_per_word" in model else "WordLevel"


def _list_tokens(vocab: Any, added: dict[int, Step]) -> tuple[list[str], Array, list[int]]:
    """Each id's token and flags, and the ids that the model itself lacks."""
    if isinstance(vocab, list):
        ids, names = np.arange(len(vocab)), [entry[0] for entry in vocab]
    else:
        ids, names = np.fromiter(vocab.values(), np.int64, len(vocab)), list(vocab)
    size = size_for(max(int(ids.max(initial=-1)), *added, -1))
    tokens, flags = np.full(size, "", object), np.full(size, UNUSED, np.uint8)
    tokens[ids], flags[ids] = np.array(names, object), 0
    only_added = [id_ for id_, token in added.items() if tokens[id_] != token["content"]]
    for id_, token in added.items():
        tokens[id_], flags[id_] = token["content"], ADDED | SPECIAL * token["special"]
    return tokens.tolist(), flags, only_added
