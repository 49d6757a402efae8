"""Attention by the Triton kernel in sweeps.py: pooled to groups, as the layer's output, or both."""

import os
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokmap._arrays.torch_library import is_plain, send
from tokmap.attention.blocks import run_blocks
from tokmap.attention.masks import LOG_ZERO, Band, Edits
from tokmap.attention.pooling import Axis, Backward, BlockPooling
from tokmap.attention.scores import Scores
from tokmap.attention.strips import NARROW, strip_width, strips_of
from tokmap.groups.plan import Plan

DTYPES = torch.bfloat16, torch.float16, torch.float32
MOST_HEAD_SIZE, MOST_EDITS, MOST_ROWS = 256, 8, 65535
# With fewer programs than this, each query's keys are split among several.
ENOUGH_PROGRAMS, FEWEST_SPLIT_KEYS = 256, 1024
# These have 163 KB of shared memory or more. The others since Ampere have 99 KB.
LARGE_GPUS = (8, 0), (9, 0), (10, 0), (10, 3)
# For older ones, such as the T4, Triton uses no tensor cores.
OLDEST_GPU = 8, 0
CHECKED_TOKENS, CHECKED_PREFIX = 144, 32

_checked: set[Any] = set()
_failed: set[torch.device] = set()


class KernelError(Exception):
    """The kernel cannot be used on this device. A warning has said why."""


class Work(NamedTuple):
    """With `values` it gives the output. A prefix's `shared` keys and values allow no pooling."""

    scores: Scores
    pooling: BlockPooling | None
    values: Any = None
    shared: tuple[Any, Any] | None = None

    @property
    def backward(self) -> Backward | None:
        return self.pooling.backward if self.pooling else None

    @property
    def vectors(self) -> list[Tensor]:
        """Those that the tensor cores multiply: q and k first, and values last if there are any."""
        given = self.scores.q, self.scores.k, *(self.shared or ()), *(self.backward or ())[:2]
        return [each for each in (*given, self.values) if each is not None]

    @property
    def edit_counts(self) -> list[int]:
        both = self.scores.edits, self.scores.late_edits
        return [each.keys.shape[2] if each else 0 for each in both]

    @property
    def extras(self) -> list[Tensor | None]:
        scores, pooling, backward = self.scores, self.pooling, self.backward
        of_pooling = (pooling.key_scales, pooling.head_weights) if pooling else (None, None)
        return [scores.sinks, scores.query_scales, *of_pooling, backward and backward.totals]


class Tiles(NamedTuple):
    lines: int
    keys: int
    stages: int


def can_use_gpu_kernel(work: Work) -> bool:
    scores, pooling, vectors = work.scores, work.pooling, work.vectors
    if not is_on_gpu(scores.q) or scores.q.device in _failed:
        return False
    values = [work.values, work.backward and work.backward.values]
    tensors = [*vectors, *work.extras, *(scores.edits or ()), *(scores.late_edits or ())]
    return (
        all(each is None or is_on_gpu(each) for each in tensors)
        and all(each.dtype in DTYPES and each.shape[3] <= MOST_HEAD_SIZE for each in vectors)
        and all(each is None or each.shape[1] == scores.k.shape[1] for each in values)
        and all(not callable(mask) and mask.shape[1:3] == (1, 1) for mask in scores.masks)
        and not scores.biases
        and max(work.edit_counts) <= MOST_EDITS
        and len(scores.q) <= MOST_ROWS
        and capability_of(scores.q.device) >= OLDEST_GPU
        and (pooling is None or pooling.is_linear)
    )


def is_on_gpu(tensor: Tensor) -> bool:
    """And no derivative follows it. In Triton's interpreter the CPU stands for a GPU."""
    is_interpreted = tensor.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"
    return (tensor.is_cuda or is_interpreted) and is_plain(tensor)


def run_on_gpu(work: Work) -> Any:
    """As `run_blocks`. Each variant of the kernel is first compared with those on a small input."""
    device = work.scores.q.device
    try:
        if (variant := _variant(work)) not in _checked:
            _check(work)
            _checked.add(variant)
        return run_sweeps(work)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _failed.add(device)
        cause = str(error).strip().rpartition("\n")[2]
        warnings.warn(
            f"tokmap's Triton kernel does not work on {device} ({type(error).__name__}: {cause}). "
            "Attention is computed in blocks instead, which gives the same values more slowly",
            stacklevel=2,
        )
        raise KernelError from error


def run_sweeps(work: Work) -> Any:
    layer, pooling, output = _Layer(work), work.pooling, None
    has_entries = pooling and len(pooling.queries.positions) and len(pooling.keys.positions)
    if work.values is not None:
        peaks, totals, output = layer.first_sweep(None)
    elif pooling and has_entries:
        wanted = strips_of(
            pooling.queries, layer.pooling_tiles(pooling).lines, layer.device
        ).distinct
        sums = torch.stack(layer.first_sweep(wanted)[:2])
        whole = sums.new_empty(2, *work.scores.q.shape[:3], 1)
        peaks, totals = whole.index_copy_(3, wanted.long(), sums)
    if pooling and has_entries:
        pooling.result = layer.second_sweep(pooling, peaks, totals)
    elif pooling:
        pooling.start(work.scores.q.new_empty(0, dtype=torch.float32), work.scores.q.shape[1])
    return output


def launch(name: str, grid: tuple[int, ...], device: torch.device, **arguments: Any) -> None:
    from tokmap.attention import sweeps

    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        getattr(sweeps, name)[grid](**arguments)


def tiles_for(vector_bytes: int, capability: tuple[int, int]) -> Tiles:
    """They fit in the shared memory of such a GPU, by its compute capability."""
    stages = 3 if capability in LARGE_GPUS else 2
    if vector_bytes <= 256:
        return Tiles(128, 64, stages)
    return Tiles(64, 32, stages - 1) if vector_bytes <= 512 else Tiles(16, 16, 1)


def capability_of(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else LARGE_GPUS[0]


class _Layer:
    def __init__(self, work: Work) -> None:
        self.work, scores, self.device = work, work.scores, work.scores.q.device
        self.dtype = reduce(torch.promote_types, (each.dtype for each in work.vectors))
        self.rows, self.heads, self.length, size = scores.q.shape
        self.prefix = work.shared[0].shape[2] if work.shared else 0
        self.key_count, self.sharing = (
            self.prefix + scores.k.shape[2],
            self.heads // scores.k.shape[1],
        )
        value_size = work.vectors[-1].shape[3]
        padded = [max(1 << (each - 1).bit_length(), 16) for each in (size, value_size)]
        # A product in float32 is three on the tensor cores, whose operands take twice the room.
        vector_bytes = max(padded) * (8 if self.dtype == torch.float32 else 2)
        self.tiles = tiles_for(vector_bytes, capability_of(self.device))
        self.arguments = {
            "q": self._vectors(scores.q),
            "k": self._vectors(scores.k),
            "band": _strided(scores.band.beside(scores.q) if scores.band else None),
            "padding": _strided(
                reduce(torch.logical_and, scores.masks).mT if scores.masks else None
            ),
            "scale": float(scores.scale),
            "softcap": float(scores.softcap) if scores.softcap else None,
            "key_count": self.key_count,
            "SHARING": self.sharing,
        }
        self.arguments |= zip(("SIZE", "VALUE_SIZE"), (size, value_size), strict=True)
        self.arguments |= zip(("PADDED", "VALUE_PADDED"), padded, strict=True)
        self.arguments |= zip(("EDITS", "LATE_EDITS"), work.edit_counts, strict=True)
        for name, edits in ("edit", scores.edits), ("late", scores.late_edits):
            self.arguments[f"{name}_queries"] = _strided(edits and edits.queries)
            self.arguments[f"{name}_keys"] = _strided(edits and edits.keys.mT)

    def first_sweep(self, wanted: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The peak and the sum of powers of the `wanted` queries, or of all, and the output."""
        (scores, _, values, shared), tiles = self.work, self.tiles
        count, key_heads = self.length if wanted is None else len(wanted), scores.k.shape[1]
        programs = -(-count * self.sharing // tiles.lines)
        splits = ENOUGH_PROGRAMS // (programs * key_heads * self.rows)
        splits = max(min(splits, self.key_count // FEWEST_SPLIT_KEYS), 1)
        sums = scores.q.new_empty(self.rows * splits, self.heads, count, 2, dtype=torch.float32)
        output = None
        if values is not None:
            shape = len(sums), count, self.heads, values.shape[3]
            output = (values if splits == 1 else sums).new_empty(shape).transpose(1, 2)
        shared_k, shared_v = map(self._vectors, shared or (None, None))
        self._launch(
            "first_sweep",
            (programs, key_heads * splits, self.rows),
            tiles,
            v=self._vectors(values),
            shared_k=shared_k,
            shared_v=shared_v,
            prefix=self.prefix,
            sinks=None if scores.sinks is None else scores.sinks.contiguous(),
            wanted=wanted,
            count=count,
            splits=splits,
            sums=_strided(sums),
            output=_strided(output),
        )
        peaks, totals = sums.split(1, 3)
        if splits > 1:
            peaks, totals, output = _joined(splits, peaks, totals, output)
        if output is not None and scores.query_scales is not None:
            output = output * scores.query_scales
        return peaks, totals, None if output is None else output.to(values.dtype)

    def pooling_tiles(self, pooling: BlockPooling) -> Tiles:
        lines, keys, stages = self.tiles
        is_narrow = strip_width(pooling.queries) == strip_width(pooling.keys) == NARROW
        return Tiles(lines if is_narrow and not pooling.backward else min(lines, 64), keys, stages)

    def second_sweep(self, pooling: BlockPooling, peaks: Tensor, totals: Tensor) -> Tensor:
        tiles, (height, width) = (
            self.pooling_tiles(pooling),
            (pooling.queries.shape[1], pooling.keys.shape[1]),
        )
        down = strips_of(pooling.queries, tiles.lines, self.device)
        across = strips_of(pooling.keys, tiles.keys, self.device)
        factors, places = 1 / totals.masked_fill(totals == 0, 1), self.heads
        if pooling.head_weights is not None:
            factors, places = factors * pooling.head_weights.float()[:, None, None], 1
        result = peaks.new_zeros(self.rows, places, down.slots, across.slots)
        gradient, values, output_slopes = pooling.backward or (None, None, None)
        self._launch(
            "second_sweep",
            (self.rows * places * down.table.shape[1] * across.table.shape[1],),
            tiles,
            v=self._vectors(values),
            gradient=self._vectors(gradient),
            gains=_strided(self.work.scores.query_scales),
            totals=_strided(output_slopes),
            key_scales=_strided(None if pooling.key_scales is None else pooling.key_scales.mT),
            peaks=_strided(peaks),
            factors=_strided(factors),
            down=tuple(down[:4]),
            across=tuple(across[:4]),
            query_strips=down.table.shape[1],
            key_strips=across.table.shape[1],
            places=places,
            together=self.heads // places,
            result=_strided(result),
            HEIGHT=down.members.shape[1],
            WIDTH=across.members.shape[1],
            TERMS=3 if self.dtype == torch.float32 else 2,
        )
        down.add_up_pieces(result, 2)
        across.add_up_pieces(result, 3)
        return result[:, :, :height, :width].contiguous()

    def _vectors(self, tensor: Tensor | None) -> tuple[Any, ...] | None:
        return None if tensor is None else _strided(tensor.to(self.dtype))

    def _launch(self, name: str, grid: tuple[int, ...], tiles: Tiles, **arguments: Any) -> None:
        arguments |= {"LINES": tiles.lines, "KEYS": tiles.keys, "num_stages": tiles.stages}
        arguments |= {"num_warps": 8 if tiles.lines > 64 else 4, "enable_fp_fusion": True}
        launch(name, grid, self.device, **self.arguments, **arguments)


def _strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """An axis of size 1 broadcasts."""
    if tensor is None:
        return None
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor, *(stride * (size > 1) for size, stride in axes)


def _joined(
    splits: int, peaks: Tensor, totals: Tensor, output: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """From the results for each split of the keys, those for all keys."""
    peaks, totals = (each.unflatten(0, (-1, splits)) for each in (peaks, totals))
    highest = peaks.amax(1, keepdim=True)
    parts = totals * (peaks - highest).exp2()
    totals = parts.sum(1)
    if output is not None:
        output = (output.unflatten(0, (-1, splits)) * parts).sum(1)
        output /= totals.masked_fill(totals == 0, 1)
    return highest[:, 0], totals, output


def _variant(work: Work) -> tuple[Any, ...]:
    """What the kernel is compiled for, but for the alignment of its arrays."""
    scores, pooling = work.scores, work.pooling
    options = scores.band, scores.softcap or None, scores.masks or None, work.values, *work.extras
    return (
        scores.q.device,
        scores.q.shape[1] // scores.k.shape[1],
        *((each.dtype, each.shape[3]) for each in work.vectors),
        *work.edit_counts,
        *(each is None for each in options),
        pooling and (strip_width(pooling.queries), strip_width(pooling.keys)),
    )


def _check(work: Work) -> None:
    """Against the blocks in NumPy, which no setting of torch's can make less exact."""
    expected = _small_twin(work, lambda array, like: array)
    small = _small_twin(work, lambda array, like: send(array, like.device).to(like.dtype))
    pooling = expected.pooling or BlockPooling(_small_axis(NARROW), _small_axis(NARROW))
    right_output = run_blocks(expected.scores, pooling, expected.values, on_cpu=True)
    if work.shared:
        k, v = (each.tensor_split([CHECKED_PREFIX], 2) for each in (small.scores.k, small.values))
        small = Work(replace(small.scores, k=k[1]), None, v[1], (k[0], v[0]))
    output = run_sweeps(small)
    is_half = any(each.itemsize < 4 for each in work.vectors)
    for found, right, tolerance in [
        (output, right_output, 3e-2 if is_half else 1e-3),
        (small.pooling.result if small.pooling else None, pooling.result, 1e-3),
    ]:
        if found is not None:
            error = abs(found.float().numpy(force=True) - right).max() / abs(right).max()
            if not error <= tolerance:
                raise ArithmeticError(f"it differs from the blocks by {error:.2g} of their size")


def _small_twin(work: Work, convert: Any) -> Work:
    """One row with all that `work` has, in numbers that half precision holds exactly."""
    scores, pooling, rng, length = (
        work.scores,
        work.pooling,
        np.random.default_rng(0),
        CHECKED_TOKENS,
    )
    heads, size = scores.q.shape[1] // scores.k.shape[1], scores.q.shape[3]

    def numbers(like: Any, *shape: int) -> Any:
        return None if like is None else convert(rng.integers(-16, 17, shape) / 8, like)

    def vectors(like: Any, heads: int) -> Any:
        return None if like is None else numbers(like, 1, heads, length, like.shape[3])

    def edits(like: Edits) -> Edits:
        count = like.keys.shape[2]
        logs = rng.choice([LOG_ZERO, -1, 0, 0.5], (1, heads, length, count))
        keys = (rng.random((1, 1, count, length)) < 0.2) * 1.0
        return Edits(convert(logs, like.queries), convert(keys, like.keys))

    stops = Band.causal(length).stops
    small = Scores(
        vectors(scores.q, heads),
        vectors(scores.k, 1),
        size**-0.5,
        scores.band and Band((stops - 100).clip(0), stops),
        [convert(np.arange(length)[None, None, None] % 7 < 6, mask) for mask in scores.masks[:1]],
        softcap=2.0 if scores.softcap else None,
        sinks=numbers(scores.sinks, heads),
        edits=scores.edits and edits(scores.edits),
        late_edits=scores.late_edits and edits(scores.late_edits),
        query_scales=numbers(scores.query_scales, 1, heads, length, 1),
    )
    if pooling:
        axes = (_small_axis(strip_width(axis)) for axis in (pooling.queries, pooling.keys))
        given, pooling = pooling, BlockPooling(next(axes), next(axes))
        pooling.key_scales = numbers(given.key_scales, 1, heads, 1, length)
        if given.head_weights is not None:
            pooling.head_weights = convert(np.arange(1.0, heads + 1), given.head_weights)
        if given.backward:
            gradient, values, totals = given.backward
            totals = numbers(totals, 1, heads, length, 1)
            pooling.backward = Backward(vectors(gradient, heads), vectors(values, 1), totals)
    return Work(small, pooling, vectors(work.values, 1))


def _small_axis(width: int) -> Axis:
    positions = np.arange(CHECKED_TOKENS)
    groups = positions // (23 if width == NARROW else 2)
    shape, weights = (1, int(groups[-1]) + 1), np.ones(CHECKED_TOKENS)
    return Axis(Plan.of_entries(shape, CHECKED_TOKENS, groups, positions, weights), "mean")
