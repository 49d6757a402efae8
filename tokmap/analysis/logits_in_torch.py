"""`read_logits` for tensors on a GPU or with gradients, a slice of the positions at a time."""

from typing import Any

import torch
from torch import Tensor

from tokmap.analysis.arrays import beside, sum_dtype
from tokmap.analysis.logits import Request

# A slice's temporaries are a few times its size, and twice that for half precision.
SLICES = 128
MIN_SLICE_ELEMENTS = 1 << 18


class ReadLogits(torch.autograd.Function):
    """Autograd by itself would keep a copy of every slice for the backward pass."""

    @staticmethod
    def forward(context: Any, logits: Tensor, request: Request) -> Tensor:
        rows, positions, flags, picks = context.request = [beside(logits, x) for x in request]
        readings = logits.new_empty((len(rows), 2 + picks.shape[1]), dtype=sum_dtype(logits))
        kinds = [beside(logits, each.nonzero()[0]) for each in (~request.flags, request.flags)]
        for part in _slices(len(rows), len(flags)):
            lines = logits[rows[part], positions[part]].to(readings.dtype)
            for column, ids in enumerate(kinds):
                readings[part, column] = lines.index_select(1, ids).logsumexp(1)
            readings[part, 2:] = lines.gather(1, picks[part])
        context.save_for_backward(logits, readings)
        return readings

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, None]:
        logits, readings = context.saved_tensors
        rows, positions, flags, picks = context.request
        sums = readings[:, :2].nan_to_num(torch.nan, torch.inf, neginf=0)
        gradient = torch.zeros_like(logits)
        for part in _slices(len(rows), len(flags)):
            at = rows[part], positions[part]
            shares = (logits[at] - torch.where(flags, sums[part, 1:], sums[part, :1])).exp()
            lines = shares * torch.where(flags, incoming[part, 1:2], incoming[part, :1])
            gradient[at] = lines.scatter_add(1, picks[part], incoming[part, 2:]).to(logits.dtype)
        return gradient, None


def _slices(count: int, width: int) -> list[slice]:
    step = max(count // SLICES, MIN_SLICE_ELEMENTS // width, 1)
    return [slice(start, start + step) for start in range(0, count, step)]
