"""The images in a chat's content parts, written as transformers takes them."""

from dataclasses import replace
from typing import Any

import numpy as np

from tokmap._errors import InputError
from tokmap.backends.protocol import Backend
from tokmap.batch.columns import Columns
from tokmap.batch.images import has_images, row_images
from tokmap.batch.message_parts import CONTENT
from tokmap.images.processor import Processor
from tokmap.text.ragged import Ragged, offsets_of
from tokmap.tokenizer.chat.conversations import Message, Placeholder
from tokmap.tokenizer.images import encode_images
from tokmap.tokenizer.options import Options

IMAGE_KEYS = ("image", "url", "path", "base64", "image_url")
WRITE_A_PART = ', which a template may drop: put {"type": "image", "image": ...} into its content'


def take_images(messages: list[Message], row: int) -> list[tuple[int, Any]]:
    """Takes the images out of their parts. Gives each part's message, and its image or None."""
    found = []
    for index, message in enumerate(messages):
        content = message.get("content")
        if message.get("images"):
            raise InputError(f"message {index} of row {row} has the key 'images'{WRITE_A_PART}")
        for part in content if isinstance(content, list | tuple) else ():
            kind = part.get("type") if isinstance(part, dict) else None
            if kind in ("video", "video_url"):
                raise InputError(
                    f"message {index} of row {row} has a video, and tokmap maps only still "
                    "images: pass some of its frames as images"
                )
            if kind in ("image", "image_url"):
                part["type"] = "image"
                found.append((index, _take_image(part)))
            elif isinstance(part, dict) and "image" in str(kind or list(part)):
                raise InputError(
                    f"message {index} of row {row} has a part of type {kind!r}{WRITE_A_PART}"
                )
    return found


def _take_image(part: dict[str, Any]) -> Any:
    given = {key: value for key in IMAGE_KEYS if (value := part.pop(key, None)) is not None}
    key, image = next(iter(given.items()), (None, None))
    if isinstance(image, Placeholder):
        return image._original
    if key == "image_url" and isinstance(image, dict):
        return image.get("url")
    return f"data:;base64,{image}" if key == "base64" and ";base64," not in str(image) else image


def with_chat_images(
    backend: Backend,
    processor: Processor | None,
    plain: Columns,
    parts: list[list[tuple[int, Any]]],
    options: Options,
) -> Columns:
    """Chats whose parts hold no image stay as they are, with their placeholders."""
    images = [[image for _, image in row if image is not None] for row in parts]
    if options.images is None and not any(images):
        return plain
    if options.images is not None:
        if any(images):
            raise InputError("pass images either in the messages or as images=, not both")
        images = options.images
    return _with_images_in_messages(
        encode_images(backend, processor, plain, images, options, None), parts
    )


def _with_images_in_messages(columns: Columns, parts: list[list[tuple[int, Any]]]) -> Columns:
    """An image is part of its message, though the template wrote its placeholder."""
    messages = columns.sources.messages
    if messages is None or not has_images(columns):
        return columns
    all_spans, all_roles, all_kinds = [], [], []
    for row, images in enumerate(row_images(columns)):
        spans, roles, kinds = messages.spans[row], messages.roles[row], messages.kinds[row]
        # Placeholders that were typed into a content are in its span already.
        if images and len(images.pictures) == len(parts[row]):
            numbers = np.append(np.cumsum(roles != "") - 1, [index for index, _ in parts[row]])
            spans = np.append(spans, [picture.span for picture in images.pictures], axis=0)
            order = np.lexsort((spans[:, 0], numbers))
            is_first = np.diff(numbers[order], prepend=-1) > 0
            spans, roles = spans[order], np.where(is_first, roles[roles != ""][numbers[order]], "")
            kinds = np.append(kinds, [CONTENT] * len(images.pictures))[order]
        all_kinds.append(kinds)
        all_spans.append(spans)
        all_roles.append(roles)
    offsets = offsets_of(list(map(len, all_spans)))
    messages = replace(
        messages,
        spans=Ragged(offsets, np.concatenate(all_spans, dtype=np.int32)),
        roles=Ragged(offsets, np.concatenate(all_roles)),
        kinds=Ragged(offsets, np.concatenate(all_kinds, dtype=np.int8)),
    )
    return replace(columns, sources=replace(columns.sources, messages=messages))
