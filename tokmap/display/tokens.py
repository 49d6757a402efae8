"""An Encoding or a Batch in Jupyter: the text itself, its tokens coloured within boxed words."""

import itertools
from collections.abc import Iterator

import numpy as np

from tokmap.batch.batch import Batch
from tokmap.batch.encoding import Encoding
from tokmap.display.characters import counted, direction, shortened
from tokmap.display.markup import escaped, flowing, note, paragraph, styled
from tokmap.display.table import encoding_title

# Translucent, so that the notebook's own text colour can be read on them in any theme.
COLOURS = ["#4c9be855", "#f2a13b59", "#4dbf8555", "#b87fe055", "#ec6a7a50"]
ENCODING_TOKENS = 1024
BATCH_TOKENS, HEAD_ROWS, TAIL_ROWS = 96, 8, 2
CHARS_PER_TOKEN = 32  # one unknown token may stand for a whole book
MAX_TOKEN = 40


def encoding_html(encoding: Encoding) -> str:
    return styled(note(encoding_title(encoding)) + row_html(encoding, ENCODING_TOKENS))


def batch_html(batch: Batch) -> str:
    count = len(batch)
    is_cut = count > HEAD_ROWS + TAIL_ROWS + 1
    rows = [*range(HEAD_ROWS), *range(count - TAIL_ROWS, count)] if is_cut else list(range(count))
    shown = batch[np.array(rows, np.int64)]  # so that only these rows get spans and words
    lines = [
        f'<div class="row">{note(str(row))}{row_html(shown[index], BATCH_TOKENS)}</div>'
        for index, row in enumerate(rows)
    ]
    if is_cut:
        lines.insert(HEAD_ROWS, note(f"… {counted(count - len(rows), 'more row')}"))
    title = f"Batch of {counted(count, 'row')}, {counted(len(batch.ids), 'token')}"
    return styled(note(title) + "".join(lines))


def row_html(encoding: Encoding, limit: int) -> str:
    """The first `limit` real tokens, with a run of padding as one chip."""
    is_real = encoding.attention_mask.astype(bool)
    beyond = np.flatnonzero(is_real)[limit:]
    stop = int(beyond[0]) if len(beyond) else len(is_real)
    tokens = encoding.tokens
    parts = []
    kinds = zip(is_real[:stop].tolist(), encoding.sequence_ids[:stop].tolist(), strict=True)
    for (real, sequence), run in itertools.groupby(enumerate(kinds), lambda item: item[1]):
        positions = [position for position, _ in run]
        if not real:
            parts.append(chip(f"{tokens[positions[0]]} × {len(positions)}", "padding"))
        elif sequence < 0 or encoding.text is None:
            parts += [chip(tokens[at], tooltip(encoding, tokens, [at])) for at in positions]
        else:
            parts += sequence_html(encoding, tokens, sequence, positions)
    if len(beyond):
        parts.append(note(f" … {counted(len(beyond), 'more token')}"))
    return paragraph("".join(parts), direction(encoding.text or ""))


def chip(text: str, title: str) -> str:
    return f'<bdi class="chip" title="{title}">{escaped(shortened(text, MAX_TOKEN))}</bdi>'


def tooltip(encoding: Encoding, tokens: list[str], positions: list[int]) -> str:
    return "&#10;".join(
        f"{at}: {escaped(shortened(tokens[at], MAX_TOKEN))} (id {encoding.ids[at]})"
        for at in positions
    )


def sequence_html(
    encoding: Encoding, tokens: list[str], sequence: int, positions: list[int]
) -> Iterator[str]:
    """The stretch of one text that these tokens cover."""
    text = (encoding.text, encoding.pair)[sequence] or ""
    spans = encoding.char_spans[positions]
    first, whole_end = int(spans.min()), int(spans.max())
    end = min(whole_end, first + CHARS_PER_TOKEN * max(len(positions), BATCH_TOKENS))
    # One more place than characters, for a token with an empty span at the very end.
    chars = range(first, end + 1)
    covering: dict[int, list[int]] = {char: [] for char in chars}
    invented: dict[int, list[int]] = {char: [] for char in chars}
    for position, (start, stop) in zip(positions, spans.tolist(), strict=True):
        if start == stop <= end:
            invented[start].append(position)
        for char in range(start, min(stop, end)):
            covering[char].append(position)
    words = [*encoding.char_to_word(np.arange(first, end), sequence=sequence).tolist(), -1]

    for word, in_word in itertools.groupby(chars, lambda char: words[char - first]):
        pieces = []
        for (ahead, over), run in itertools.groupby(in_word, lambda c: (invented[c], covering[c])):
            start, *rest = run
            piece = flowing(text[start : min(start + 1 + len(rest), end)])
            pieces += [chip(tokens[at], tooltip(encoding, tokens, [at])) for at in ahead]
            pieces.append(coloured(piece, encoding, tokens, over) if over else piece)
        content = "".join(pieces)
        yield f'<span class="word">{content}</span>' if word >= 0 else content
    if end < whole_end:
        yield note(" … ")


def coloured(content: str, encoding: Encoding, tokens: list[str], positions: list[int]) -> str:
    """A character that several tokens share gets a stripe for each."""
    share = 100 / len(positions)
    stripes = ",".join(
        f"{COLOURS[position % len(COLOURS)]} 0 {share * (index + 1):.0f}%"
        for index, position in enumerate(positions)
    )
    paint = f"linear-gradient(90deg,{stripes})" if share < 100 else stripes.split()[0]
    is_unknown = encoding._columns.vocabulary.roles.unk in encoding.ids[positions].tolist()
    # GPT-2's end token has the unknown's role too.
    kind = "token unknown" if is_unknown and not encoding.special_mask[positions[0]] else "token"
    title = tooltip(encoding, tokens, positions)
    return f'<span class="{kind}" style="background:{paint}" title="{title}">{content}</span>'
