"""What lets a pass skip work that an earlier one did: a prefix of tokens, and the vision tower."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from tokmap.attention.output import attention_output
from tokmap.models.adapter import private
from tokmap.models.adapter.head import logits_in
from tokmap.models.adapter.interface import Attended, AttentionCall, as_output, intercepting
from tokmap.models.adapter.model import Model, distance
from tokmap.models.adapter.probing import Trials

# The position of the made-up token that a trial hides.
HIDDEN = 2


class CountingCache(transformers.DynamicCache):  # type: ignore[misc]
    """Tells the model that `length` tokens came before, but holds none: our attention has them."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return keys, values

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        return self._length

    def get_mask_sizes(self, queries: Any, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """`queries` is their number, or before transformers 5.4 their positions."""
        return self._length + (queries if isinstance(queries, int) else len(queries)), 0


@contextmanager
def towers_cached(model: Model, cache: dict[Any, Any]) -> Iterator[None]:
    """For one pass. Passes that share `cache` must have the same pixels."""
    turns: Counter[Any] = Counter()

    def answer(tower: Any, *args: Any, **kwargs: Any) -> Any:
        turns[tower] += 1
        if (tower, turns[tower]) not in cache:
            cache[tower, turns[tower]] = private.call_uncompiled(tower, *args, **kwargs)
        return copy.copy(cache[tower, turns[tower]])  # some models change its fields

    with ExitStack() as stack:
        for tower in model.towers:
            stack.enter_context(private.answering(tower, partial(answer, tower)))
        yield


def mixes_outside_attention(trials: Trials) -> bool:
    """Whether a token that no other can see still reaches them, by recurrence or convolution."""
    return _leaks(trials, lambda inputs: trials.backbone_outputs(inputs)[0][:, HIDDEN + 1 :])


def classifies_by_hidden_tokens(trials: Trials) -> bool:
    """Whether such a token still reaches an encoder's labels, as through a mean over all tokens."""
    return _leaks(trials, lambda inputs: logits_in(trials.model.call(inputs)))


def _leaks(trials: Trials, read: Callable[[Any], torch.Tensor]) -> bool:
    model, side = trials.model, trials.model.sides[-1]
    inputs = {name: each[[0] * 4] for name, each in trials.inputs(is_padded=False).items()}
    ids = inputs[f"{side}input_ids"]
    ids[1::2, HIDDEN] = ids[0, HIDDEN + 1]

    def attend(turn: Any, call: AttentionCall) -> Attended:
        scores, length = call.scores(), ids.shape[1]
        if call.q.shape[2] == call.k.shape[2] == length:
            is_seen = torch.ones(4, 1, length, length, dtype=torch.bool, device=call.q.device)
            is_seen[:2, :, :, HIDDEN], is_seen[:2, :, HIDDEN, HIDDEN] = False, True
            scores = replace(scores, masks=[*scores.masks, is_seen])
        return as_output(attention_output(scores, call.v)), None

    with intercepting(model, attend):
        states = read(inputs)
    leak, whole = distance(states[1], states[0]), distance(states[3], states[2])
    return leak > max(model.rounding, 1e-3) * whole
