"""Pooling by torch's own operations, for tensors on a GPU or with gradients.

Most groups are one token, so each group's first token is gathered, and only the other tokens are
scattered onto it. No size depends on a tensor's values, so nothing waits for the device.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tokmap.pooling.plan import Plan
from tokmap.text.ragged import Array, owners

Made = TypeVar("Made")


class Tables(NamedTuple):
    """A plan on a device, as (B, G) for the groups and (B, X) for the other tokens."""

    is_empty: Tensor
    first: Tensor
    last: Tensor
    first_weights: Tensor | None  # None where every weight is 1
    totals: Tensor
    # A row is padded with repeats of group 0's first token.
    is_padding: Tensor
    others: Tensor
    other_groups: Tensor
    other_weights: Tensor | None


def is_recording() -> bool:
    """Whether a tensor made now would belong to a trace or a transform, and die with it."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return True
    probe = torch.empty(1, device="cpu")
    try:
        return type(probe) is not Tensor or probe.data_ptr() == 0
    except RuntimeError:  # it has no memory of its own
        return True


def kept_with(plan: Plan, make: Callable[..., Made], *arguments: object) -> Made:
    """`make(plan, *arguments)`, sent to its device once for all ordinary calls."""
    if not torch.compiler.is_dynamo_compiling() and is_recording():
        return make(plan, *arguments)
    if arguments not in plan.on_devices:
        # Tables made in inference mode could not serve a later call with gradients.
        with torch.inference_mode(False):
            plan.on_devices[arguments] = make(plan, *arguments)
    made: Made = plan.on_devices[arguments]
    return made


def sum_dtype(values: Tensor) -> torch.dtype:
    return torch.float64 if values.dtype == torch.float64 else torch.float32


def make_tables(plan: Plan, device: torch.device, dtype: torch.dtype) -> Tables:
    def send(array: Array) -> Tensor:
        return torch.tensor(array, dtype=dtype if array.dtype.kind == "f" else None, device=device)

    starts, stops = plan.offsets[:-1], plan.offsets[1:]
    # An empty group reads an extra entry.
    positions, weights = np.append(plan.positions, 0), np.append(plan.weights, 1)
    first = plan.matrix(np.where(starts < stops, starts, -1), -1)
    last = plan.matrix(np.where(starts < stops, stops - 1, -1), -1)
    groups = owners(plan.offsets)
    totals = plan.matrix(np.bincount(groups, plan.weights, len(starts)).astype(float), 0)

    other_entries = np.flatnonzero(np.arange(len(groups)) != starts[groups])
    rows = plan.entry_rows[other_entries]
    counts = np.bincount(rows, minlength=plan.shape[0])
    is_other = np.arange(counts.max(initial=0)) < counts[:, None]
    others = np.repeat(first[:, :1], is_other.shape[1], axis=1)
    others[is_other] = other_entries
    other_groups = np.zeros_like(others)
    other_groups[is_other] = groups[other_entries] - plan.row_offsets[rows]

    is_weighted = bool((weights != 1).any())
    return Tables(
        is_empty=send(~plan.mask),
        first=send(positions[first]),
        last=send(positions[last]),
        first_weights=send(weights[first]) if is_weighted else None,
        totals=send(np.where(plan.mask, totals, 1)),
        is_padding=send(~is_other),
        others=send(positions[others]),
        other_groups=send(other_groups),
        other_weights=send(weights[others]) if is_weighted else None,
    )


def along(table: Tensor, values: Tensor, axis: int) -> Tensor:
    """A (B, n) table, shaped to broadcast against `values` with n on `axis`."""
    shape = [1] * values.ndim
    shape[0], shape[axis] = table.shape
    return table.view(shape)


def index_along(table: Tensor, values: Tensor, axis: int) -> Tensor:
    shape = list(values.shape)
    shape[axis] = table.shape[1]
    return along(table, values, axis).expand(shape)


def take(values: Tensor, table: Tensor, axis: int) -> Tensor:
    return values.gather(axis, index_along(table, values, axis))


def add_up(values: Tensor, tables: Tables, axis: int) -> Tensor:
    first = take(values, tables.first, axis).to(sum_dtype(values))
    others = take(values, tables.others, axis).to(first.dtype)
    if tables.first_weights is not None and tables.other_weights is not None:
        first = first * along(tables.first_weights, values, axis)
        others = others * along(tables.other_weights, values, axis)
    others = others.masked_fill(along(tables.is_padding, values, axis), 0)
    return first.scatter_add(axis, index_along(tables.other_groups, values, axis), others)


def pick(values: Tensor, tables: Tables, reducer: str, axis: int) -> Tensor:
    """Gather each group's winner, so that one token has all of the gradient, even in a tie."""
    first = take(values.detach(), tables.first, axis)
    others = take(values.detach(), tables.others, axis)
    if reducer == "absmax":
        first, others = first.abs(), others.abs()
    groups = index_along(tables.other_groups, values, axis)
    best = first.scatter_reduce(axis, groups, others, "amin" if reducer == "min" else "amax")

    def candidates(scores: Tensor, best: Tensor, positions: Tensor) -> Tensor:
        wins = (scores == best) | scores.isnan()
        return torch.where(wins, along(positions, values, axis), values.shape[axis] - 1)

    winners = candidates(first, best, tables.first).scatter_reduce(
        axis, groups, candidates(others, best.gather(axis, groups), tables.others), "amin"
    )
    return values.gather(axis, winners)


def reduce_axis(values: Tensor, plan: Plan, reducer: str, axis: int) -> tuple[Tensor, Tensor]:
    """The reduction, with any value in empty groups, and a mask of those."""
    tables = kept_with(plan, make_tables, values.device, sum_dtype(values))
    if values.shape[axis] == 0:  # empty groups still need a position to read
        values = values.sum(axis, keepdim=True)
    if reducer in ("sum", "mean"):
        result = add_up(values, tables, axis)
        if reducer == "mean":
            result = result / along(tables.totals, values, axis)
    elif reducer in ("first", "last"):
        result = take(values, tables.first if reducer == "first" else tables.last, axis)
    else:
        result = pick(values, tables, reducer, axis)
    return result.to(sum_dtype(values)), along(tables.is_empty, values, axis)


def pool(values: Tensor, plan: Plan, reducer: str, axis: int, fill: float) -> Tensor:
    result, is_empty = reduce_axis(values, plan, reducer, axis)
    return result.masked_fill(is_empty, fill).to(values.dtype)


def pool_attention(
    attention: Tensor,
    queries: Plan,
    query: str,
    keys: Plan,
    key: str,
    renormalize: bool,
    fill: float,
) -> Tensor:
    result, no_key = reduce_axis(attention, keys, key, -1)
    result, no_query = reduce_axis(result, queries, query, -2)
    is_empty = no_query | no_key
    if renormalize:
        result = result.masked_fill(is_empty, 0)
        totals = result.sum(-1, keepdim=True)
        result = result / totals.masked_fill(totals == 0, 1)
    return result.masked_fill(is_empty, fill).to(attention.dtype)


def make_token_groups(plan: Plan, device: torch.device) -> tuple[Tensor, Tensor]:
    groups = torch.tensor(plan.token_groups, device=device)
    return groups.clamp(min=0), groups < 0


def unpool(values: Tensor, plan: Plan, axis: int, fill: float) -> Tensor:
    groups, in_no_group = kept_with(plan, make_token_groups, values.device)
    if values.shape[axis] == 0:
        values = values.sum(axis, keepdim=True, dtype=values.dtype)
    return take(values, groups, axis).masked_fill(along(in_no_group, values, axis), fill)
