"""Edits and readers for the passes that the user runs inside a `with` block."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from tokmap._arrays import to_numpy
from tokmap._errors import InputError
from tokmap.models.adapter import private
from tokmap.models.adapter.model import Model
from tokmap.models.run.edits import OTHER_IDS, BatchEdit, Edit
from tokmap.models.run.inputs import own_positions
from tokmap.models.run.runner import Reader, Route, attached
from tokmap.text.ragged import Array


class Entry(NamedTuple):
    """The arguments with which a pass of the user's enters the model."""

    model: Model
    arguments: dict[str, Any]

    def ids(self, side: str) -> tuple[Any, tuple[int, ...]]:
        """None for embeddings; and the shape, which is () if that side does not run."""
        ids, embedded = (self.arguments.get(side + name) for name in ("input_ids", "inputs_embeds"))
        if side and ids is None and embedded is None and self.arguments.get("labels") is not None:
            ids = self.model.core.prepare_decoder_input_ids_from_labels(self.arguments["labels"])
        shape = tuple(getattr(embedded if ids is None else ids, "shape", ())[:2])
        return None if ids is None else to_numpy("input_ids", ids), shape

    @property
    def cached_tokens(self) -> int | None:
        """None without a cache."""
        for cache in map(self.arguments.get, ("past_key_values", "cache")):
            if hasattr(cache, "get_seq_length"):  # a recurrent first layer may count nothing
                parts = cache, *getattr(cache, "layers", ())
                return max(int(getattr(each, "get_seq_length", int)()) for each in parts)
            if cache is not None:
                return len(cache)
        return None


class Block(NamedTuple):
    """An open `with` block. `begin` checks a pass, and gives its reader."""

    model: Model
    in_blocks: bool  # whether the model can be computed in blocks
    edit: BatchEdit | None = None
    begin: Callable[[Entry], Reader] | None = None
    needs_values: bool = False


@contextmanager
def opened(block: Block) -> Iterator[None]:
    watcher = _watcher_of(block.model) or Watcher()
    with watcher.holding(block):
        yield


def open_edits(model: Model) -> list[BatchEdit]:
    watcher = _watcher_of(model)
    return [block.edit for block in watcher.blocks if block.edit] if watcher else []


def _watcher_of(model: Model) -> "Watcher | None":
    """Blocks find each other through their hooks, so nothing outside the model knows of them."""
    hooks = (hook for module in model.entrances for hook in private.hooks_of(module))
    owners = (getattr(hook, "__self__", None) for hook in hooks)
    return next((owner for owner in owners if isinstance(owner, Watcher)), None)


class Watcher:
    """Hooks on a model's entrances, which attach the open blocks to each pass."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._entered: list[Any] = []
        self._hooks, self._pass = ExitStack(), ExitStack()
        self._thread, self._strips_attention = 0, False

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a model cannot be copied or pickled inside edit_attention or capture_attention, since "
            "the copy would keep their hooks: do it before or after the block"
        )

    @contextmanager
    def holding(self, block: Block) -> Iterator[None]:
        """Blocks may end in any order, as those of two generators do."""
        try:
            self._hook_for([*self.blocks, block])
            yield
        finally:
            self._end()
            self._hook_for([each for each in self.blocks if each is not block])

    def _hook_for(self, blocks: list[Block]) -> None:
        self._hooks.close()
        self.blocks, keep = blocks, self._hooks.enter_context
        for module in {module for each in blocks for module in each.model.entrances}:
            keep(module.register_forward_pre_hook(self._enter, with_kwargs=True))
            keep(module.register_forward_hook(self._leave, prepend=True, always_call=True))

    def _end(self) -> None:
        self._entered.clear()
        self._pass.close()

    def _enter(self, module: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if self._entered and self._thread != threading.get_ident():
            raise InputError("inside this block, only one thread at a time may run the model")
        if module in self._entered:  # Ctrl-C ended the last pass, and torch ran no hook for that
            self._end()
        self._entered.append(module)
        if len(self._entered) > 1:
            return None
        self._thread = threading.get_ident()
        model = max((block.model for block in self.blocks), key=lambda each: len(each.modules))
        self._strips_attention = self._begin(Entry(model, _arguments(model, module, given, named)))
        return (given, {**named, "output_attentions": True}) if self._strips_attention else None

    def _leave(self, module: Any, given: Any, outputs: Any) -> Any:
        if self._thread != threading.get_ident() or self._entered[-1:] != [module]:
            return None
        self._entered.pop()
        if self._entered:
            return None
        self._end()
        if not self._strips_attention or outputs is None:
            return None
        if isinstance(outputs, tuple):
            raise InputError(f"to capture {type(module).__name__}, keep return_dict=True")
        return type(outputs)(**{k: v for k, v in outputs.items() if not k.endswith("attentions")})

    def _begin(self, entry: Entry) -> bool:
        """Returns whether the model must be asked for attention that the user does not want."""
        model, loaded = entry.model, entry.model.attention_name
        is_recomputation = private.is_in_backward_pass()
        readers = [b.begin(entry) for b in self.blocks if b.begin and not is_recomputation]
        edits = [edit for b in self.blocks if b.edit and (edit := _in_pass(b.edit, entry))]
        if not readers and not edits:
            return False
        _check_not_packed(entry)
        is_asked = entry.arguments.get("output_attentions")
        is_asked = bool(model.config.output_attentions if is_asked is None else is_asked)
        masks: Any = [entry.arguments.get(f"{side}attention_mask") for side in model.sides]
        is_padded = any(getattr(mask, "ndim", 0) == 2 and not mask.all() for mask in masks)
        has_gradients = torch.is_grad_enabled()
        is_checkpointed = has_gradients and any(
            module.training and getattr(module, "gradient_checkpointing", False)
            for module in model.modules.values()
        )
        # Only eager layers give padding their very outputs, and with gradients blocks save nothing.
        stays_eager = is_asked or (loaded == "eager" and (has_gradients or is_padded))
        needs_blocks = bool(edits) or any(block.needs_values for block in self.blocks)
        in_blocks = needs_blocks or (all(b.in_blocks for b in self.blocks) and not stays_eager)
        if is_checkpointed:  # its recomputation comes after the pass, and must do the same
            needed = "sdpa" if in_blocks else "eager"
            if edits:
                raise InputError("attention cannot be edited under gradient checkpointing")
            if loaded != needed:
                raise InputError(
                    f"under gradient checkpointing, load {model.name} with "
                    f'attn_implementation="{needed}" to capture this'
                )
            self._pass.enter_context(private.without_reentry(model.modules.values()))
        asks = not (in_blocks or is_asked) and any(
            r.layers and r.layers.needs_asking for r in readers
        )
        returns_weights = is_asked if in_blocks else not asks
        route = Route(
            in_blocks,
            stops=False,
            arguments=entry.arguments,
            returns_weights=returns_weights,
            uses_sdpa=is_checkpointed,
            takes_any_output=not (is_padded or has_gradients),
        )
        self._pass.enter_context(attached(model, route, edits, readers))
        return asks


def _arguments(model: Model, module: Any, given: Any, named: dict[str, Any]) -> dict[str, Any]:
    """By name, as the whole model would take them."""
    names = list(inspect.signature(type(module).forward).parameters)
    names = names if any("input_ids" in name for name in names) else list(model.parameters)
    arguments = dict(zip(names[1:], given, strict=False)) | named
    if model.sides[-1] and "decoder_input_ids" not in names and module is model.core.get_decoder():
        own = ("input_ids", "inputs_embeds", "attention_mask")
        moved = {f"decoder_{name}": arguments.pop(name, None) for name in own}
        arguments |= moved | {"attention_mask": arguments.get("encoder_attention_mask")}
    return arguments


def _check_not_packed(entry: Entry) -> None:
    """Only flash attention keeps documents apart by their positions, whatever the mask says."""
    if "flash" in entry.model.attention_name:
        numbers = entry.arguments.get("position_ids")
        restarts = numbers is not None and bool(
            ((numbers.diff() < 0) & (numbers[..., :-1] > 1)).any()
        )
        mask = entry.arguments.get("attention_mask")
        restarts = restarts and (mask is None or bool(mask.all()))
        if restarts or entry.arguments.get("cu_seq_lens_q") is not None:
            raise entry.model.refusal(
                "this pass packs several documents into a row for flash attention: give each a "
                'row of its own, or load the model with attn_implementation="sdpa"'
            )


def _in_pass(edit: BatchEdit, entry: Entry) -> Edit | None:
    """None if its queries are not in this pass, as when `generate()` runs an encoder alone."""
    (count, *shape), batch_rows = entry.ids(edit.sides[0])[1] or (0,), len(edit.edit.queries)
    if not count:
        return None
    if not batch_rows or count % batch_rows:
        raise InputError(f"the model got {count} rows, not {batch_rows}: {OTHER_IDS}")
    rows = np.arange(count) // (count // batch_rows)  # beams repeat each row
    positions = {edit.sides[0]: np.zeros((count, shape[0]), int)}
    return edit.in_pass(
        rows, positions | {side: _positions(edit, side, rows, entry) for side in edit.given}
    )


def _positions(edit: BatchEdit, side: str, rows: Array, entry: Entry) -> Array:
    """As in `Inputs`, with the cache's columns first. The pass's ids are checked."""
    (ids, shape), mask = entry.ids(side), entry.arguments.get(f"{side}attention_mask")
    cached = entry.cached_tokens if side == entry.model.sides[-1] else None
    is_real = own_positions(edit.given[side])[rows] >= 0
    width = (cached or 0) + shape[1] if shape else is_real.shape[1]
    if getattr(mask, "ndim", 0) == 2:
        is_real = to_numpy("attention_mask", mask)[:, : width if shape else None] != 0
    elif mask is None and shape:
        is_real = np.ones((len(rows), width), bool)
    else:  # a whole mask, as for a static cache: the rows are then padded as the batch is
        is_real = np.pad(is_real, ((0, 0), (0, width)), constant_values=True)[:, :width]
    if shape and is_real.shape != (len(rows), width):
        raise InputError(f"{side}attention_mask must cover the cache too: {(len(rows), width)}")
    positions = np.where(is_real, is_real.cumsum(1) - 1, -1)
    if ids is not None:
        edit.check_ids(side, rows, positions[:, -shape[1] :], ids)
    # With a cache, the rest of a row may come in the next pass.
    if cached is None and not (side == entry.model.sides[-1] and entry.arguments.get("use_cache")):
        edit.check_lengths(side, rows, is_real.sum(1))
    return positions
