"""What `--image` means to the commands."""

from functools import reduce
from operator import add
from typing import Annotated, Any

import numpy as np
import typer

from tokmap._errors import InputError
from tokmap.batch.batch import Batch
from tokmap.groups.groups import Groups
from tokmap.tokenizer.tokenizer import Tokenizer

# Not paths, which would garble a URL before it can be refused as one.
Images = Annotated[
    list[str] | None,
    typer.Option("--image", help="An image file, for a vision model. It may be repeated."),
]
Grid = Annotated[
    int, typer.Option(min=1, max=32, help="With --image: regions along each side of an image.")
]


def has_chat_template(tok: Tokenizer) -> bool:
    return bool(getattr(getattr(tok._backend, "settings", None), "chat_templates", None))


def with_placeholders(tok: Tokenizer, text: str, count: int) -> str:
    """The images go first, unless the text has places for them."""
    if tok._processor is None:
        raise InputError("--image needs a vision model, and this one has no processor for images")
    placeholder = tok._processor.placeholder
    return text if placeholder in text else placeholder * count + text


def encode_prompt(
    tok: Tokenizer, images: list[str], text: str, chat: bool = True, **options: Any
) -> Batch:
    """The images and then the text, as the user's message if there is a chat template."""
    plain = with_placeholders(tok, text, len(images))
    if not (chat and has_chat_template(tok)):
        return tok.encode_batch([plain], images=[images], **options)
    parts = [{"type": "image"}] * len(images) * (plain != text) + [{"type": "text", "text": text}]
    return tok.encode_chat(
        [{"role": "user", "content": parts}], add_generation_prompt=True, images=[images], **options
    )


def with_answers(tok: Tokenizer, prompt: Batch, answers: list[str]) -> Batch:
    """A row for each answer, with the space that the template writes before one, or after ":"."""
    text = prompt[0].text or ""
    has_space = text.endswith(":")
    if prompt._columns.sources.messages is not None and not text[-1:].isspace():
        chat = tok.encode_chat([{"role": role, "content": "?"} for role in ("user", "assistant")])
        start = chat.last_turn().spans[0, 0, 0]
        has_space = (chat[0].text or "")[start - 1] == " "
    space = " " * has_space
    return tok.extend(prompt, [space + answer for answer in answers], split_special_tokens=True)


def after_images(tok: Tokenizer, images: list[str], batch: Batch) -> Batch:
    """Each row's text as the answer to the images, with just the words that it has."""
    texts = batch.texts or []
    whole = with_answers(tok, encode_prompt(tok, images, ""), texts)
    spans = np.split(batch.word_spans, batch.row_word_offsets[1:-1])
    rows = zip(spans, whole.texts or [], texts, strict=True)
    return whole.with_words([own + len(long) - len(text) for own, long, text in rows])


def grid_regions(batch: Batch, count: int) -> Groups:
    """Each image of the one row in `count` by `count` equal regions."""
    top, left = np.divmod(np.arange(count * count), count)
    cells = np.stack([left, top, left + 1, top + 1], axis=1)
    wholes = enumerate(batch.groups("image").boxes[0])
    each = [batch.regions([cells * np.tile(box[2:], 2) / count], image=at) for at, box in wholes]
    return reduce(add, each)
