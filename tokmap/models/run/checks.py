"""Whether a batch is one that this model can read, and which of its inputs the batch is."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tokmap._errors import InputError, InputTypeError
from tokmap._kernels.common.flags import ADDED, LOCAL_ID, SPECIAL, UNUSED
from tokmap.batch.batch import Batch
from tokmap.batch.images import placed_images
from tokmap.models.adapter.attention_layers import Kind
from tokmap.models.adapter.model import Model
from tokmap.text.ragged import owners

# A smaller table is a toy's, which is run on a few ids of whatever tokenizer is at hand.
SMALLEST_REAL_VOCABULARY = 1024
OWN_TOKENIZER = "encode with this model's tokenizer"


def have_same_ids(first: Batch, second: Batch) -> bool:
    first, second = first.unpad(), second.unpad()
    return np.array_equal(first.lengths, second.lengths) and np.array_equal(first.ids, second.ids)


def check_goes_on(long: Batch, short: Batch, names: str) -> None:
    """Each row of `long` must start with that of `short`."""
    long, short = long.unpad(), short.unpad()
    rows = owners(short.row_offsets)
    is_other = short.position_ids >= long.lengths[rows]
    places = (long.row_offsets[rows] + short.position_ids)[~is_other]
    is_other[~is_other] = long.ids[places] != short.ids[~is_other]
    if is_other.any():
        raise InputError(
            f"{names} differ in the ids of row {rows[is_other.argmax()]}: take both from one "
            "batch, such as tok.extend gives for a prompt and its answer"
        )


def sides_of(
    model: Model, kind: Kind, batch: Batch, keys: Batch, source: Batch | None
) -> tuple[Kind, dict[str, Batch]]:
    """The kind of attention and the batch of each side, for the queries' and the keys' batches."""
    if not isinstance(source, Batch | None):
        raise InputTypeError(f"source must be a Batch, not {type(source).__name__}")
    for name, other in (("key_groups", keys), ("source", source)):
        if other is not None and len(other) != len(batch):
            raise InputError(f"groups has {len(batch)} rows, but {name} has {len(other)}")
    is_same = keys is batch or have_same_ids(batch, keys)
    if not model.has_decoder:
        (side,) = model.sides
        if side and kind in ("encoder", "cross"):
            raise model.refusal(f"its encoder reads no tokens, so {kind} attention has no groups")
        if kind == "cross" or source is not None or not is_same:
            raise InputError(
                f"{model.name} is no encoder-decoder, so it takes no source, and groups and "
                "key_groups must be of the same ids; tok.extend joins a prompt and its answer"
            )
        return "decoder" if side else None, {side: batch}
    kind = kind or ("cross" if not is_same else "encoder" if source is None else "decoder")
    if kind == "cross":
        if source is not None and not have_same_ids(source, keys):
            raise InputError("for cross-attention, key_groups must be groups of the source")
        return kind, {"": keys, "decoder_": batch}
    if not is_same:
        raise InputError(f"for {kind} attention, groups and key_groups must be of the same ids")
    if kind == "encoder":
        return kind, {"": batch}
    if source is None:
        raise InputError(f"the decoder of {model.name} needs what the encoder read: pass source=")
    return kind, {"": source, "decoder_": batch}


def check_sources(sides: Mapping[str, Batch]) -> None:
    """Such a row is never run, and its zeros would pass for values."""
    if len(sides) == 2:
        source, target = (batch.unpad().lengths for batch in sides.values())
        if (is_empty := (source == 0) & (target > 0)).any():
            raise InputError(
                f"row {is_empty.argmax()} of source has no tokens, so the decoder cannot run on it"
            )


def check_ids(model: Model, side: str, batch: Batch) -> None:
    """For unpadded rows."""
    size, flags = model.vocabulary_size(side), batch._columns.vocabulary.flags
    if (flags & LOCAL_ID).any():
        raise InputError(f"the ids of from_tokens are no model's: {OWN_TOKENIZER}")
    if size is not None and batch.ids.max(initial=0) >= size:
        token = np.argmax(batch.ids >= size)
        raise InputError(
            f"row {owners(batch.row_offsets)[token]} has the id {batch.ids[token]}, but "
            f"{model.name} knows only {size} ids: {OWN_TOKENIZER}"
        )
    # One tokenizer may serve two sides whose vocabularies differ.
    if size is not None and len({model.vocabulary_size(each) for each in model.sides}) == 1:
        _check_vocabulary(model, size, batch)
    starts, rows = model.decoder_start_ids, np.flatnonzero(batch.lengths)
    lacking = rows[~np.isin(batch.ids[batch.row_offsets[rows]], starts)]
    if side and starts and len(lacking):
        raise InputError(
            f"row {lacking[0]} of the target lacks the decoder start token of {model.name}, "
            f"id {starts[0]}. Use tok.align on what generate() gave, or put that id first"
        )


def _check_vocabulary(model: Model, size: int, batch: Batch) -> None:
    vocabulary = batch._columns.vocabulary
    count, flags = len(vocabulary), vocabulary.flags
    if vocabulary.is_partial or count == size:
        return
    told = f"{model.name} has {size} ids, but the batch's tokenizer has {count}"
    # A model may lack rows for added tokens, or round its vocabulary up to a multiple of 8.
    lacks_tokens = size >= SMALLEST_REAL_VOCABULARY and not (flags[size:] & (ADDED | UNUSED)).all()
    if lacks_tokens or size > count + 128 + (0 if size % 8 else 0.2 * count):
        raise InputError(f"{told}, so it is another model's: {OWN_TOKENIZER}")
    config = model.config.get_text_config()
    named: Any = [getattr(config, f"{role}_token_id", None) for role in ("bos", "eos", "pad")]
    ids = [int(each) for each in np.hstack(named) if each is not None and 0 <= each < count]
    is_pretrained = model.core.name_or_path and size >= SMALLEST_REAL_VOCABULARY
    if is_pretrained and ids and not (flags[ids] & SPECIAL).any():
        raise InputError(
            f"{told}, and the model's special id {ids[0]} is an ordinary token there: "
            f"{OWN_TOKENIZER}. If you did, correct model.config.eos_token_id"
        )


def check_lengths(model: Model, batch: Batch) -> None:
    limit, lengths = model.most_positions, batch.lengths
    if limit is not None and lengths.max(initial=0) > limit:
        raise InputError(
            f"row {lengths.argmax()} has {lengths.max()} tokens, but {model.name} takes at most "
            f"{limit}: cut it with max_length, or read its windows()"
        )


def check_extras(model: Model, extras: Any, rows: int | None) -> dict[str, torch.Tensor]:
    """The caller's `inputs`, as tensors."""
    if not isinstance(extras, Mapping | None):
        raise InputTypeError(f"inputs must be a dict of tensors, not {type(extras).__name__}")
    own = [side + each for side in model.sides for each in ("input_ids", "attention_mask")]
    for name, value in (extras or {}).items():
        if name in own or (name == "encoder_outputs" and model.has_decoder):
            raise InputError(f"inputs holds {name}, but that comes from the batch")
        if not model.takes(name):
            raise InputError(f"inputs holds {name!r}, which {model.name} does not take")
        if not getattr(value, "shape", ()) or rows not in (None, len(value)):
            raise InputError(
                f"inputs[{name!r}] must be a tensor with a row for each of the batch's {rows}, but "
                f"is a {type(value).__name__} of shape {tuple(getattr(value, 'shape', ()))}"
            )
    return {name: torch.as_tensor(value) for name, value in (extras or {}).items()}


def check_nothing_is_missing(model: Model, batch: Batch, extras: Mapping[str, Any]) -> None:
    """Without its pixels or its audio, a model runs on and gives values that look fine."""
    given = " ".join(extras)
    if (name := model.encoder_input) and name not in extras and "encoder_outputs" not in extras:
        raise InputError(
            f"{model.name} is a decoder that needs what its encoder read or gave: pass "
            f'inputs={{"{name}": ...}}'
        )
    if batch.has_images and not model.takes("pixel_values"):
        raise InputError(f"the batch has images, but {model.name} takes none")
    is_bare = np.ones(len(batch.ids), bool)
    for image in placed_images(batch._columns):
        is_bare[image.tokens] = False
    for kind, number in model.placeholder_ids.items():
        if ("input_" if kind == "audio" else "pixel_values") not in given:
            for token in np.flatnonzero((batch.ids == number) & is_bare)[:1]:
                raise InputError(
                    f"row {owners(batch.row_offsets)[token]} has {kind} placeholders ({number}), "
                    f"but the batch has no {kind} for {model.name} to put in their place: encode "
                    "it with the model's processor, or pass its tensors as inputs="
                )
