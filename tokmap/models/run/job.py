"""One call's use of a model: its checked batches, sorted into passes for the runner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np

from tokmap._arguments import check_integer
from tokmap._errors import InputError
from tokmap._progress import progress_bar
from tokmap.batch.batch import Batch
from tokmap.models.adapter.attention_layers import Attention, find_attention
from tokmap.models.adapter.model import Model
from tokmap.models.adapter.probing import Trials, needs_position_ids
from tokmap.models.run import checks, room
from tokmap.models.run.edits import Edit
from tokmap.models.run.inputs import Inputs, own_positions, padded, side_inputs
from tokmap.models.run.runner import Prefix, Reader, Route, run
from tokmap.models.run.watching import open_edits
from tokmap.text.ragged import Array, Ragged

CPU_TOKENS, DEVICE_TOKENS = 4096, 16384
# Work on fewer tokens than this ends before a progress bar would be read.
LONG_WORK = 8192


class Job:
    """`sides` has the batch of each side that runs. With `has_windows`, rows may have any length.

    A model with hooks of the user's gets the batch `as_given`: in one pass, in its order and
    padding, so that positions hold inside a hook.
    """

    def __init__(
        self,
        model: Model,
        sides: Mapping[str, Batch],
        extras: Any,
        max_tokens: int | None,
        has_windows: bool = False,
    ) -> None:
        self.model, self.given, self.side = model, sides, list(sides)[-1]
        self.batches = {side: batch.unpad() for side, batch in sides.items()}
        self.max_tokens = (
            max_tokens if max_tokens is None else check_integer("max_tokens", max_tokens, 1)
        )
        self.as_given = max_tokens is None and bool(model.hooked)
        self.extras = checks.check_extras(model, extras, len(sides[self.side]))
        self.trials, self.edits = Trials(model, self.extras), open_edits(model)
        for side, batch in self.batches.items():
            checks.check_ids(model, side, batch)
            if not (has_windows and side == self.side):
                checks.check_lengths(model, batch)
        checks.check_nothing_is_missing(model, next(iter(self.batches.values())), self.extras)
        self.edits = [edit for edit in self.edits if edit.sides[0] in sides]
        for edit in self.edits:
            for side in edit.given:
                edit.check_batch(side, self.batches[side])

    @cached_property
    def attention(self) -> Attention:
        return self.trials.found(find_attention)

    @property
    def most_tokens(self) -> int:
        return self.max_tokens or (CPU_TOKENS if self.model.device.type == "cpu" else DEVICE_TOKENS)

    @property
    def has_images(self) -> bool:
        return any(batch.has_images for batch in self.batches.values())

    def check_may_rearrange(self, what: str) -> None:
        """Before work that gives the model other rows than the batch's."""
        if self.as_given:
            raise InputError(
                f"{self.model.name} has a hook of yours on {self.model.hooked[0] or 'itself'}, so "
                f"it gets the batch as it is, which {what} cannot be. If your hooks do not depend "
                "on rows or positions, pass max_tokens="
            )

    def check_may_cut(self, what: str, side: str) -> None:
        """Before work that takes tokens out of that side's rows."""
        self.check_may_rearrange(what)
        width = self.given[side].lengths.max(initial=0)
        for name, tensor in self.extras.items():
            if tensor.shape[1:2] == (width,) and not self.model.encoder_input:
                raise InputError(f"inputs[{name!r}] has a value for each token, unlike {what}")

    def passes(
        self,
        rows: Array | None = None,
        tokens: Ragged | None = None,
        *,
        wanted: Array | None = None,
        keeps_width: bool = False,
        most_padding: int | None = None,
        most_tokens: int | None = None,
    ) -> Iterator[tuple[Array, Inputs]]:
        """Copy i is of row `rows[i]`, with just the `tokens[i]` of the last side if they are given.

        It yields each pass's copies and inputs. The longest are first, to show a lack of memory
        early. With `keeps_width`, passes are as wide as the caller's own would be.
        """
        rows = np.arange(len(self.given[self.side])) if rows is None else rows
        lengths = np.stack([batch.lengths[rows] for batch in self.batches.values()], 1).astype(int)
        if tokens is not None:
            lengths[:, -1] = tokens.lengths
        # A row without tokens has nothing to read.
        order = np.flatnonzero(lengths.all(axis=1) & (True if wanted is None else wanted))
        if self.as_given:
            yield from [(rows, self.inputs(rows))] if len(order) else []
            return
        if tokens is None and (keeps_width or self.extras):
            lengths[:] = [batch.lengths.max(initial=0) for batch in self.given.values()]
        order = order[np.argsort(-lengths[order].sum(axis=1), kind="stable")]
        most, limit = most_tokens or self.most_tokens, self.model.most_padded_positions
        while len(order):
            widths = np.maximum.accumulate(lengths[order[:most]])
            sizes = widths.sum(axis=1) * np.arange(1, len(widths) + 1)
            fits = sizes <= most
            room = 0 if limit and widths[0].max() > limit else most_padding
            if room is not None:
                fits &= sizes - lengths[order[:most]].sum(axis=1).cumsum() <= room
            count = max(int(np.count_nonzero(fits)), 1)
            copies, order = np.sort(order[:count]), order[count:]
            cut = None if tokens is None else padded(tokens.take(copies))
            yield copies, self.inputs(rows[copies], cut, keeps_width)

    def inputs(self, rows: Array, cut: Array | None = None, keeps_width: bool = False) -> Inputs:
        """These rows, padded on the right. `cut` replaces the positions of the last side."""
        model, positions, by_token = self.model, dict[str, Array](), dict[str, Array]()
        others = {name: tensor[rows] for name, tensor in self.extras.items()}
        for side, whole in self.batches.items():
            batch, given = whole[rows], self.given[side]
            if cut is not None and side == self.side:
                positions[side] = cut
            else:
                # The caller's own inputs may have a value for each of the batch's columns.
                keeps_padding = self.as_given or bool(self.extras)
                own = own_positions(given[rows] if keeps_padding else batch)
                width = given.lengths.max() if keeps_padding or keeps_width else own.shape[1]
                positions[side] = np.pad(
                    own, ((0, 0), (0, width - own.shape[1])), constant_values=-1
                )
            matrices, images = side_inputs(batch, positions[side])
            ids, size = matrices["input_ids"], model.vocabulary_size(side)
            if size is not None:  # a padding token may have been added to the tokenizer alone
                ids[ids >= size] = 0
            by_token |= {side + name: matrix for name, matrix in matrices.items()}
            others |= images
        if model.has_decoder and "decoder_" not in positions:
            by_token["decoder_input_ids"] = np.zeros((len(rows), 1), np.int64)  # never reached
        inputs = Inputs(rows, positions, by_token, others)
        if not (inputs.is_right_padded or self.has_images) and self.trials.found(
            needs_position_ids
        ):
            by_token["position_ids"] = positions[""].clip(0)
        return inputs

    def run(
        self,
        inputs: Inputs,
        readers: Sequence[Reader] = (),
        edits: Sequence[Edit] = (),
        prefix: Prefix | None = None,
        *,
        stops: bool = True,
        **flags: Any,
    ) -> Any:
        """One pass, within `model.evaluating()`. The edits of open blocks come before `edits`."""
        edits = [*(edit.in_pass(inputs.rows, inputs.positions) for edit in self.edits), *edits]
        # A hook on an eager layer may want the weights, which only such a layer returns.
        stays_eager = self.model.attention_name == "eager" and bool(self.model.hooked)
        in_blocks = self.attention.in_blocks and bool(edits or prefix or not stays_eager)
        if read := [reader.layers for reader in readers if reader.layers]:
            in_blocks = all(layers.in_blocks for layers in read)
        route = Route(in_blocks, inputs.is_right_padded, stops)
        return run(self.model, inputs, route, edits, readers, prefix, **flags)

    def check_room(
        self,
        shape: tuple[int, ...],
        remedies: str,
        beside: int = 0,
        *,
        window: int | None = None,
        gradients: bool = False,
    ) -> None:
        """For a result of this shape, the largest pass, and the bytes that are held `beside` it."""
        lengths = [int(batch.lengths.max(initial=1)) for batch in self.batches.values()]
        width, rows = (
            max(*lengths[:-1], min(lengths[-1], window or lengths[-1]), 1),
            len(self.given[self.side]),
        )
        rows = rows if self.as_given else min(max(self.most_tokens // width, 1), rows)
        working = beside + room.pass_bytes(self.model, self.attention, rows, width, gradients)
        advice = "a smaller max_tokens=" if rows > 1 else "shorter rows"
        advice = "a smaller window=" if window and rows == 1 else advice
        advice = remedies if 2 * beside > working else advice
        room.check_room(self.model.device, shape, remedies, working, advice)

    def progress(
        self, tokens: int, steps: int = 1
    ) -> AbstractContextManager[Callable[[int], None]]:
        """A bar to advance by a pass's tokens, `steps` times in each pass."""
        return progress_bar("Reading", tokens * steps, tokens >= LONG_WORK, counts_bytes=False)

    def tokens_in(self, rows: Array | slice = slice(None)) -> int:
        return sum(int(batch.lengths[rows].sum()) for batch in self.batches.values())
