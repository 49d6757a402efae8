"""Variants of one pass, many to a batch and from a shared prefix, and how far a target falls."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokmap._arrays import to_numpy
from tokmap.attention.output import SharedKeys
from tokmap.attention.scores import Scores
from tokmap.models.adapter.model import distance
from tokmap.models.adapter.resuming import mixes_outside_attention, towers_cached
from tokmap.models.adapter.sites import Turn
from tokmap.models.causes.editing import turns_of
from tokmap.models.causes.targets import Target
from tokmap.models.run.edits import Edit
from tokmap.models.run.inputs import Inputs
from tokmap.models.run.runner import Layer, Prefix, Reader
from tokmap.text.ragged import Array

# The tokens that a pass of variants computes on a CPU, and the columns that its inputs may have.
CPU_TOKENS, MOST_COLUMNS = 2048, 1 << 22
# The number of the variant that changes nothing.
CLEAN = -1


class Variants(NamedTuple):
    """`make(inputs, chosen)` turns copies of the rows into these variants, one after another for
    each row. Variant i changes no column before `starts[i]`."""

    starts: Array
    make: Callable[[Inputs, Array], tuple[Inputs, Sequence[Edit]]]
    changes_lengths: bool = False


class Experiment:
    """For the rows of `base`. Use it within `model.evaluating()`."""

    def __init__(self, target: Target, base: Inputs, advance: Callable[[float], None]) -> None:
        self.target, self.job, self.base = target, target.job, base
        self._advance, self._share_left = advance, 1.0
        job, model = target.job, target.job.model
        self.width, self._towers = sum(map(base.width, base.positions)), dict[int, Any]()
        self._is_long = self.width > (model.most_padded_positions or self.width)
        self._clean: Array | None = None
        self._recorded: dict[Turn, tuple[Scores, Tensor]] = {}
        self._has_resumed = False
        self._may_resume = (
            len(base.rows) == 1
            and target.is_causal
            and job.attention.in_blocks
            and not (job.as_given or job.extras or self._is_long or model.searches_its_ids)
        ) and not job.trials.found(mixes_outside_attention)
        ids = base.by_token[f"{model.sides[0]}input_ids"][0]
        self.is_image = np.isin(ids, list(model.placeholder_ids.values()))  # in the first row
        # No pass resumes inside an image, whose pixels would have to be cut.
        self._earliest = int(np.flatnonzero(self.is_image).max(initial=0)) + 1
        # Half precision rounds by the shape of the pass, so each pass then needs a clean row.
        self._rounds_by_shape = model.rounding > 1e-3

    def advance(self, share: float) -> None:
        share = min(share, self._share_left)
        self._share_left -= share
        self._advance(share * len(self.base.rows))

    def falls(self, variants: Variants, share: float = 1) -> Array:
        """(R, V, Gt). The work is this `share` of the rows' progress."""
        count, rows = len(variants.starts), self.base.rows
        falls = np.zeros((len(rows), count, self.target.groups.shape[1]))
        waiting, resumes = np.argsort(variants.starts, kind="stable"), self._resumes(variants)
        while len(waiting):
            prefix = self.prefix(int(variants.starts[waiting[0]])) if resumes else None
            most = self._most_copies(prefix, variants)
            has_clean = self._needs_clean_row(prefix, most)
            passes = ceil(len(waiting) / max(most - has_clean, 1))
            chosen = waiting[: ceil(len(waiting) / passes)]
            terms = self._terms(variants, np.append(CLEAN, chosen) if has_clean else chosen, prefix)
            if terms is None:  # the model resumed wrongly, so these run again as whole passes
                continue
            if has_clean:
                clean, terms = terms[:, :1], terms[:, 1:]
                self._clean = clean if prefix is None else self._clean
            else:
                clean = self._reference(variants, prefix)
            falls[:, chosen], waiting = clean - terms, waiting[len(chosen) :]
            self.advance(share * len(chosen) / count)
        return self.target.by_group(rows, falls)

    def _resumes(self, variants: Variants) -> bool:
        """To record a prefix takes a pass, which the variants must then save."""
        target, pays = self.target, bool(self._recorded or variants.starts.sum() > self.width)
        return pays and target.takes_copies and (target.pads_safely or not variants.changes_lengths)

    def _needs_clean_row(self, prefix: Prefix | None, most_copies: int) -> bool:
        if prefix and not self._has_resumed:  # for the check in `run`
            return True
        return most_copies > 1 and (self._clean is None or self._rounds_by_shape)

    def takes_copies(self, prefix: Prefix | None) -> bool:
        has_pixels = self.job.has_images and prefix is None
        return self.target.takes_copies and not (self.job.as_given or has_pixels)

    def _most_copies(self, prefix: Prefix | None, variants: Variants) -> int:
        job, feels_padding = self.job, self._is_long or not self.target.pads_safely
        if not self.takes_copies(prefix) or (variants.changes_lengths and feels_padding):
            return 1
        tokens = job.max_tokens or (
            CPU_TOKENS if job.model.device.type == "cpu" else job.most_tokens
        )
        computed = len(self.base.rows) * (self.width - (prefix.length if prefix else 0))
        return max(min(tokens // computed, MOST_COLUMNS // self.width), 1 + self._rounds_by_shape)

    def _reference(self, variants: Variants, prefix: Prefix | None) -> Array:
        """The clean terms, with 0 for those that a pass from this prefix does not reach."""
        if self._clean is None:
            self._clean = self._terms(variants, np.array([CLEAN]), None)
        assert self._clean is not None
        if prefix is None:
            return self._clean
        *_, outputs = self.target.tokens(int(self.base.rows[0]))
        clean = self._clean.copy()
        clean[..., : len(outputs)] *= outputs >= prefix.length
        return clean

    def _terms(self, variants: Variants, chosen: Array, prefix: Prefix | None) -> Array | None:
        inputs, edits = variants.make(self.base.repeated(len(chosen), prefix is None), chosen)
        with torch.no_grad():
            parts = [self.run(inputs, part, (), edits, prefix) for part in range(self.target.parts)]
        if any(part is None for part in parts):
            return None
        terms = np.sum([to_numpy("logits", part) for part in parts], axis=0)
        return np.reshape(terms, (len(self.base.rows), len(chosen), -1))

    def run(
        self,
        inputs: Inputs,
        part: int,
        readers: Sequence[Reader],
        edits: Sequence[Edit],
        prefix: Prefix | None,
    ) -> Tensor | None:
        """One pass. The first from a prefix must have a clean first row, which shows whether the
        model resumes rightly. If not, this gives None, and `prefix` gives no more prefixes."""
        with towers_cached(self.job.model, self._towers.setdefault(len(inputs.rows), {})):
            if prefix is None or self._has_resumed:
                return self.target.terms(inputs, part, readers, edits, prefix)
            try:
                terms = self.target.terms(
                    inputs, part, [*readers, self._checker(prefix)], edits, prefix
                )
            except Exception:  # any error that is not of resuming comes again in the whole pass
                self._may_resume, self._recorded = False, {}
                return None
        self._has_resumed = True
        return terms

    def _checker(self, prefix: Prefix) -> Reader:
        """The first layer's keys show wrong positions, and the last one's all other faults."""
        layers, model = self.job.attention.of(None), self.job.model
        tolerances = {len(layers.sites) - 1: 10 * model.rounding, 0: model.rounding / 4}

        def check(index: int, layer: Layer) -> None:
            recorded = self._recorded[layers.sites[index].turn_in(model)][0].k[
                :, :, prefix.length :
            ]
            if not distance(layer.scores.k[:1], recorded) <= tolerances[index]:
                raise ValueError("a resumed pass differs from the whole one")

        return Reader.of_layers(model, layers, tolerances, check)

    def prefix(self, length: int) -> Prefix | None:
        """The clean pass up to that column, if variants can go on from there."""
        if not self._may_resume or length < self._earliest:
            return None
        if not self._recorded:
            self._record()
        length = min(length, int(self.target.tokens(int(self.base.rows[0]))[2].max()))
        if length < self._earliest or not all(
            _is_blind_to_later(scores, length) for scores, _ in self._recorded.values()
        ):
            return None
        layers = self._recorded.items()
        return Prefix(
            length, {t: SharedKeys(s.k[:, :, :length], v[:, :, :length]) for t, (s, v) in layers}
        )

    def _record(self) -> None:
        model, layers = self.job.model, self.job.attention.of(None)
        turns = list(turns_of(model, layers))

        def keep(index: int, layer: Layer) -> None:
            self._recorded[turns[index]] = replace(layer.scores, q=None, edits=None), layer.values
            self.width = layer.values.shape[2]  # a pass ends at the target's last output

        with torch.no_grad():
            terms = self.run(
                self.base, 0, [Reader.of_layers(model, layers, range(len(turns)), keep)], (), None
            )
        self._clean = to_numpy("logits", terms)[:, None]


def _is_blind_to_later(scores: Scores, length: int) -> bool:
    """Whether no token before that column sees one from there on, as in a two-way block."""
    if scores.band is not None and scores.band.stops[:, :length].max() <= length:
        return True
    block = slice(0, length), slice(length, scores.k.shape[2])
    heads = max((bias.shape[1] for bias in scores.biases), default=1)
    zeros = scores.k.new_zeros(1, heads, length, block[1].stop - length, dtype=torch.float32)
    return bool((scores.masked(zeros, *block, -torch.inf) < -1e4).all())


def experiments(
    target: Target, variants: int | None, advance: Callable[[float], None]
) -> Iterator[Experiment]:
    """Rows share passes only if each has so few variants that it would not fill one alone."""
    job = target.job
    is_alone = variants is None or variants >= 8 or job.has_images or not target.takes_copies
    most = 1 if is_alone else max(job.most_tokens // ((variants or 0) + 1), 1)
    for _, inputs in job.passes(most_tokens=most, most_padding=None if target.pads_safely else 0):
        yield (experiment := Experiment(target, inputs, advance))
        experiment.advance(1)
