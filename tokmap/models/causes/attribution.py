"""`attribute` and `faithfulness`: which sources a target depends on, a row at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokmap._arguments import check_choice, check_integer
from tokmap._arrays import on_host, to_numpy
from tokmap._errors import InputError
from tokmap.groups.groups import Groups, as_groups
from tokmap.models.adapter.attention_layers import Kind, Layers
from tokmap.models.adapter.model import Model
from tokmap.models.causes.experiment import experiments
from tokmap.models.causes.fitting import linear_fit, random_halves, rank_correlation
from tokmap.models.causes.removal import Removal, edited_layers
from tokmap.models.causes.setting import prepare, working
from tokmap.models.causes.stages import in_stages
from tokmap.models.causes.targets import Target
from tokmap.models.options import Setting
from tokmap.text.ragged import Array

FEWEST_SAMPLES = 32


@torch.inference_mode(False)
def attribute(
    model: Model, setting: Setting, sources: Any, method: Any, removal: Any, samples: Any, seed: Any
) -> Tensor:
    check_choice("method", method, ("auto", "each", "sample", "gradient"))
    check_choice("removal", removal, ("hide", "mask", "delete"))
    if samples is not None and method != "sample":
        raise InputError(f'samples is for method="sample", not for {method!r}')
    samples = samples if samples is None else check_integer("samples", samples, minimum=2)
    seed, (target, sources) = check_integer("seed", seed), _prepared(model, setting, sources)
    layers = edited_layers(target, removal)
    if method == "gradient" and not layers:
        cause = (
            "deleting" if removal == "delete" else f"{model.name}, whose sources must be deleted,"
        )
        raise InputError(f'{cause} has no gradient: pass method="each" or "sample"')
    result = np.zeros((len(sources), target.width, sources._plan.shape[1]), np.float32)
    # Hiding takes gradients of the question and the answer alone.
    has_gradients = method in ("auto", "gradient") and bool(layers)
    target.job.check_room(
        result.shape, "larger groups", gradients=has_gradients and removal != "hide"
    )
    with _removals(target, sources, layers, removal == "hide", has_gradients) as removals:
        for each in removals:
            values = _values(each, method, samples, np.random.default_rng(seed))
            result[each.row, :, : values.shape[1]] += np.where(each.counts, values, 0)
    return torch.as_tensor(result, device=model.device)


def _values(removal: Removal, method: str, samples: int | None, rng: np.random.Generator) -> Array:
    """(Gt, Gs)"""
    is_used = removal.counts.any(0)
    if method == "auto":
        return in_stages(removal)
    if method == "gradient":
        if removal.deletes:
            raise InputError(
                f"deleting has no gradient, in row {removal.row}{removal.why_deleted()}"
            )
        return np.asarray(removal.derivatives(np.zeros((1, len(is_used)), bool))[0])
    if method == "each":
        values = np.zeros(removal.counts.shape)
        values[:, is_used] = removal.falls(np.diag(is_used)[is_used]).T
        return values
    held = (removal.holds & is_used).sum(1) * removal.counts.any(1)
    if removal.deletes and held.max() > 1:
        raise InputError(
            f"target {held.argmax()} of row {removal.row} has tokens in {held.max()} sources, so "
            'most random halves would delete some of it: pass method="auto" or "each"'
        )
    count = samples or max(2 * int(is_used.sum()), FEWEST_SAMPLES)
    removed = random_halves(rng, count, len(is_used)) & is_used
    return linear_fit(removed, removal.falls(removed), removal.counts)


def faithfulness(
    model: Model, setting: Setting, sources: Any, scores: Any, top: Any, samples: Any, seed: Any
) -> dict[str, Tensor]:
    sizes = [check_integer("top", each, minimum=1) for each in np.atleast_1d(on_host(top))]
    samples, seed = check_integer("samples", samples, minimum=2), check_integer("seed", seed)
    target, sources = _prepared(model, setting, sources)
    scores = to_numpy("scores", scores).astype(np.float64)
    if scores.shape != (shape := (len(sources), target.width, sources._plan.shape[1])):
        raise InputError(
            f"scores has shape {scores.shape}, but the rows, targets and sources are {shape}"
        )
    target.job.check_room(shape, "larger groups")
    drops = np.full((*shape[:2], len(sizes)), np.nan, np.float32)
    correlations = np.full(shape[:2], np.nan, np.float32)
    with _removals(target, sources, {}, False, False) as removals:
        for each in removals:
            halves = random_halves(np.random.default_rng(seed), samples, each.counts.shape[1])
            at = each.row, each.counts.any(1)
            drops[at], correlations[at] = _judged(each, scores[each.row], sizes, halves)
    found = {"drop": drops, "correlation": correlations}
    return {name: torch.as_tensor(each, device=model.device) for name, each in found.items()}


def _judged(
    removal: Removal, scores: Array, sizes: list[int], halves: Array
) -> tuple[Array, list[float]]:
    """The drops and the correlation of each target that has sources."""
    groups = np.flatnonzero(removal.counts.any(1))
    counts, scores = removal.counts[groups], scores[groups, : halves.shape[1]]
    for at, number in np.argwhere(counts & ~np.isfinite(scores))[:1]:
        raise InputError(f"scores[{removal.row}, {groups[at]}, {number}] is {scores[at, number]}")
    ranks = np.where(counts, -scores, np.inf).argsort(1, "stable").argsort(1)
    best = ranks[:, None] < np.array(sizes, int)[:, None]
    sets = (
        np.hstack([best, np.broadcast_to(halves, (len(groups), *halves.shape))]) & counts[:, None]
    )
    # Targets with the same sources share their deletions.
    distinct, places = np.unique(sets.reshape(-1, counts.shape[1]), axis=0, return_inverse=True)
    falls = removal.falls(distinct)[places.reshape(sets.shape[:2]), groups[:, None]]
    lost = (sets * np.where(counts, scores, 0)[:, None]).sum(2)
    count = len(sizes)
    return falls[:, :count], list(map(rank_correlation, lost[:, count:], falls[:, count:]))


def _prepared(model: Model, setting: Setting, sources: Any) -> tuple[Target, Groups]:
    sources = as_groups(sources, "sources")
    target, sides = prepare(model, setting, {"sources": sources}, as_one=False)
    if sides["sources"] != model.sides[0]:
        raise InputError(f"the sources of {model.name} must be groups of what its encoder reads")
    if len(sources) > 1:
        target.job.check_may_rearrange("one row at a time")
    return target, sources


@contextmanager
def _removals(
    target: Target, sources: Groups, layers: dict[Kind, Layers], hides: bool, gradients: bool
) -> Iterator[Iterator[Removal]]:
    """Those with a source that can count: one for each row, or two that share out its targets."""
    has_sources: Any = sources.mask.any(1)
    with working(target.job, sources._plan.shape[1], gradients) as advance:
        rows = (
            each for each in experiments(target, None, advance) if has_sources[each.base.rows[0]]
        )
        ways = (True, False) if hides and layers else (False,)
        removals = (Removal(each, sources, layers, hides, way) for each in rows for way in ways)
        yield (each for each in removals if each.counts.any())
