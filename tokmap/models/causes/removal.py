"""What it means to be without a source: hidden from what follows, masked, or deleted."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from tokmap._arrays import to_numpy
from tokmap._errors import InputError
from tokmap.groups.groups import Groups
from tokmap.models.adapter.attention_layers import Kind, Layers
from tokmap.models.adapter.resuming import classifies_by_hidden_tokens, mixes_outside_attention
from tokmap.models.causes.derivatives import Links, take_derivatives
from tokmap.models.causes.editing import editable_layers, turns_of
from tokmap.models.causes.experiment import CLEAN, Experiment, Variants
from tokmap.models.causes.setting import members_of
from tokmap.models.causes.targets import Label, Target
from tokmap.models.run.edits import Edit
from tokmap.models.run.inputs import Inputs
from tokmap.text.ragged import Array


def edited_layers(target: Target, removal: str) -> dict[Kind, Layers]:
    """The layers in which a source is hidden or masked. With none, it is deleted."""
    job, model = target.job, target.job.model
    if removal == "delete":
        return {}
    kinds: list[Kind] = (
        ["encoder", "cross"] if model.has_decoder else ["decoder" if job.side else None]
    )
    if removal == "hide" and not any(name in job.attention.layers for name in kinds):
        return {}
    layers = {k: editable_layers(model, job.attention, k, '. Pass removal="delete"') for k in kinds}
    if isinstance(target, Label) and model.has_decoder:
        raise InputError(f'{model.name} also gives its text to its decoder: pass removal="delete"')
    if removal == "mask" or model.has_decoder:
        return layers
    if isinstance(target, Label) and not target.is_causal:
        return {} if job.trials.found(classifies_by_hidden_tokens) else layers
    return {} if job.trials.found(mixes_outside_attention) else layers


class Removal:
    """Of the sources of an experiment's one row.

    No edit of attention takes from a position its own token. So a target that is predicted inside
    a source leaks, and belongs to a second `Removal`, `for_leaks`, which deletes.
    """

    def __init__(
        self,
        experiment: Experiment,
        sources: Groups,
        layers: dict[Kind, Layers],
        hides: bool,
        for_leaks: bool = False,
    ) -> None:
        self.experiment, self.target, self._layers = experiment, experiment.target, layers
        base, model = experiment.base, experiment.job.model
        self.row, self._side = int(base.rows[0]), model.sides[0]
        self._members = members_of(base, self._side, sources)[0]
        self._numbers = numbers = base.positions[self._side][0]
        is_causal = self.target.is_causal or model.sides == ["decoder_"]
        if is_causal:  # the first token is a sink, without which the model breaks
            self._members[:, (numbers == 0) & ~experiment.is_image] = False
        self._last = int(np.flatnonzero(self._members.any(0)).max(initial=-1))

        groups, tokens, outputs = self.target.tokens(self.row)
        # (Gt, Gs) Whether the source can count for the target, and whether it has tokens of it.
        self.counts: Any = np.zeros((self.target.width, len(self._members)), bool)
        self.holds = self.counts.copy()
        self.counts[groups] = self._members.any(1)
        if not model.has_decoder and not isinstance(self.target, Label):
            ends = np.zeros(self.target.width, int)
            np.maximum.at(ends, groups, tokens)
            if is_causal:
                self.counts &= numbers[self._members.argmax(1)] < ends[:, None]
            self.holds = self._count_inside(groups, tokens) > 0
            self.counts &= ~self.holds

        may_hide = hides and bool(layers) and is_causal
        self._leaks = self._find_leaks(sources) if may_hide else np.zeros_like(self.counts)
        self._targets = self._leaks.any(1) == for_leaks
        self.counts[~self._targets] = False
        self.deletes = for_leaks or not layers
        is_later = outputs[self._targets[groups]] > numbers[self._last]
        self.hides = may_hide and not self.deletes and bool(is_later.all())
        if self.deletes and self.counts.any():
            self._check_may_delete()

    def _count_inside(self, groups: Array, numbers: Array) -> Array:
        """(Gt, Gs) How many of these tokens, each listed with its target, are in each source."""
        columns = self.experiment.base.columns(self._side, 0 * numbers, numbers)
        counts = np.zeros(self.counts.shape, int)
        holders, terms = np.nonzero(self._members[:, columns])
        np.add.at(counts, (groups[terms], holders), 1)
        return counts

    def _find_leaks(self, sources: Groups) -> Array:
        """(Gt, Gs) Passages that explain each other are masked all the same, as is usual for
        reasoning traces, since that misses only the first of the next one's tokens."""
        groups, _, outputs = self.target.tokens(self.row)
        inside = self._count_inside(groups, outputs) * self.counts
        leaks: Array = inside > 0
        if (is_a_source := self.holds.any(1, keepdims=True) & leaks).any():
            is_partial = inside < np.bincount(groups, minlength=len(inside))[:, None]
            leaks &= ~(is_a_source & is_partial & (sources[[self.row]].word_ids[0] < 0))
        return leaks

    def _check_may_delete(self) -> None:
        if self._members[:, self.experiment.is_image].any():
            raise InputError(
                f"a source in row {self.row} has tokens of an image, which cannot be deleted"
                + (self.why_deleted() or ': they can be hidden, with removal="hide" or "mask"')
            )
        self.experiment.job.check_may_cut("rows without a source", self._side)

    def why_deleted(self) -> str:
        """The end of an error, if it is a leak that makes this row's sources be deleted."""
        for target, source in np.argwhere(self._leaks)[:1]:
            return (
                f". Target {target} is predicted inside source {source}, which only deleting takes "
                'away. Leave that source out, or pass removal="mask" to cut attention alone'
            )
        return ""

    @property
    def variant_share(self) -> float:
        """The tokens that a variant computes, as a share of the row's."""
        return float(self._is_later[self._numbers >= 0].mean()) if self.hides else 1

    def falls(self, removed: Array, share: float = 1) -> Array:
        """(V, Gt), for `(V, Gs)` sets of sources. It is NaN for a target that lost own tokens."""
        tokens = self._tokens_of(removed)
        if self.deletes and (tokens | (self._numbers < 0)).all(1).any():
            raise InputError(f"without its sources, row {self.row} has no tokens for the model")
        starts = np.full(len(removed), self._last + 1) if self.hides else tokens.argmax(1)
        # The token before a deletion then predicts the one after it.
        starts = np.maximum(starts - self.deletes, 0)

        def make(inputs: Inputs, chosen: Array) -> tuple[Inputs, Sequence[Edit]]:
            is_clean = (chosen == CLEAN)[:, None]
            if not self.deletes:
                return inputs, self._edits(removed[chosen] & ~is_clean)
            return inputs.without(self._side, tokens[chosen] & ~is_clean), ()

        falls: Array = self.experiment.falls(Variants(starts, make, self.deletes), share)[0]
        return falls

    def derivatives(self, removed: Array, by_target: bool = True) -> Array:
        """(V, Gt, Gs) in each source's factor, with each of these sets of sources removed.

        It takes a backward pass for each target. Without `by_target` it takes one for their sum, of
        which each gets the part through its own outputs, and an equal share of the rest.
        """
        experiment, target, copies = self.experiment, self.target, len(removed)
        sums = target.groups[self.row] == np.arange(target.width)[:, None]
        sums &= self._targets[:, None]
        count = int(sums.any(1).sum())  # other rows may have more targets
        is_split = not by_target and self.hides and count > 1
        sums = sums.any(0, keepdims=True) if is_split else sums
        keys = np.broadcast_to(self._members, (copies, *self._members.shape))
        found = np.zeros(
            (copies, len(sums), target.width + 1 if is_split else 1, len(self._members))
        )

        def add(number: int, index: int, first: int, derivatives: Tensor) -> None:
            found[:, number] += to_numpy("derivatives", derivatives[:, 0])

        links = []
        for kind, layers in self._layers.items():
            queries = self._queries(kind, is_split)
            queries = (
                queries if queries is None else np.broadcast_to(queries, (copies, *queries.shape))
            )
            links.append(Links(layers, range(len(layers.sites)), None, queries, keys))
        prefix = experiment.prefix(self._last + 1) if self.hides else None
        if copies > 1 and not experiment.takes_copies(prefix):
            return np.concatenate([self.derivatives(each[None], by_target) for each in removed])
        inputs = experiment.base.repeated(copies, prefix is None)
        edits = self._edits(removed) if removed.any() else ()
        if not take_derivatives(experiment, links, sums, add, inputs, edits, prefix):
            return self.derivatives(removed, by_target)
        return found[:, 0, :-1] + found[:, 0, -1:] / count if is_split else found[:, :, 0]

    def _queries(self, kind: Kind, is_split: bool) -> Array | None:
        if kind == "cross":
            return np.ones((1, self.experiment.base.width("decoder_")), bool)
        if not is_split:
            return self._is_later[None] if self.hides else None
        groups, _, outputs = self.target.tokens(self.row)
        own = np.zeros((self.target.width, len(self._numbers)), bool)
        own[groups, self.experiment.base.columns(self._side, 0 * outputs, outputs)] = True
        own[~self._targets] = False
        return np.vstack([own, self._is_later & ~own.any(0)])

    @cached_property
    def _is_later(self) -> Array:
        return np.arange(len(self._numbers)) > self._last

    @cached_property
    def _entries(self) -> tuple[Array, ...]:
        return np.nonzero(self._members)

    def _tokens_of(self, removed: Array) -> Array:
        """(V, T)"""
        tokens, (sources, columns) = (
            np.zeros((len(removed), len(self._numbers)), bool),
            self._entries,
        )
        variants, entries = np.nonzero(removed[:, sources])
        tokens[variants, columns[entries]] = True
        return tokens

    def _edits(self, removed: Array) -> list[Edit]:
        edits, tokens = [], self._tokens_of(removed)
        for kind, layers in self._layers.items():
            turns, heads = (
                turns_of(self.experiment.job.model, layers),
                np.ones((1, len(layers.sites), 1), bool),
            )
            if (queries := self._queries(kind, False)) is not None:
                edits.append(Edit(turns, heads, queries, tokens))
                continue
            # A masked source still sees itself, so each of a variant's has an edit of its own.
            ranked = np.argsort(~removed, axis=1, kind="stable")[:, : max(removed.sum(1).max(), 1)]
            for sources in ranked.T:
                keys = self._members[sources] & np.take_along_axis(removed, sources[:, None], 1)
                edits.append(Edit(turns, heads, ~keys, keys))
        return edits
