"""A transformers model behind its wrappers: how to call it, and how to leave it as it was."""

import inspect
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from tokmap._errors import InputError, InputTypeError, TokmapError
from tokmap.models.adapter import private

# Hooks from these packages are part of how a model computes. Any others are the user's.
MODEL_PACKAGES = [
    "torch",
    "transformers",
    "peft",
    "accelerate",
    "deepspeed",
    "bitsandbytes",
    "compressed_tensors",
    "torchao",
    "optimum",
    "hqq",
    "awq",
    "gptqmodel",
    "auto_gptq",
]
POSITION_TABLES = ("position_embeddings", "embed_positions", "wpe", "positions_embed")
CONTEXT_NAMES = (
    "max_decoder_position_embeddings",
    "max_target_positions",
    "max_position_embeddings",
    "max_seq_len",
)
TOWER_INPUTS = ("pixel_values", "grid_thw", "input_features", "input_values")
# A wrapper that takes none of these runs without them in the user's own pass too.
OPTIONAL_INPUTS = ("attention_mask", "type_ids", "position_ids")
ENCODER_INPUTS = ("encoder_hidden_states", "encoder_outputs")
CROSS_ATTENTION = re.compile(r"\.(encoder_attn|crossattention|EncDecAttention)$")
# These only spread the rows over devices, and a model's copies would have none of our hooks.
REPLICATORS = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel

_LOCKS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_BOOKKEEPING = threading.Lock()


class Stop(BaseException):
    """Ends a pass early. A BaseException, so that `except Exception` cannot swallow it."""


class _Uncompiled:
    """torch's stance is one for all threads, so only the last of them to leave puts it back."""

    def __init__(self) -> None:
        self._users, self._stance = 0, ExitStack()

    def __enter__(self) -> None:
        with _BOOKKEEPING:
            if not self._users:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with _BOOKKEEPING:
            self._users -= 1
            if not self._users:
                self._stance.close()


_UNCOMPILED = _Uncompiled()


@contextmanager
def locked(given: Any) -> Iterator["Model"]:
    """The model, uncompiled, for one thread at a time. Models with one config take turns too."""
    modules = given.modules() if isinstance(given, torch.nn.Module) else ()
    with _BOOKKEEPING:
        keys = sorted(map(id, private.configs_of(modules)))
        locks = [_LOCKS.setdefault(key, threading.RLock()) for key in keys]
    with ExitStack() as stack:
        for each in (*locks, _UNCOMPILED):
            stack.enter_context(each)
        yield Model(given)


def is_users_hook(hook: Any) -> bool:
    return private.package_of(hook) not in (*MODEL_PACKAGES, "tokmap")


class Model:
    """`outer` is what gets called: the transformers model, `core`, or the user's wrapper of it.

    `sides` are the prefixes of its inputs of ids: "" alone, "" and "decoder_" for an
    encoder-decoder, or "decoder_" alone for one whose encoder reads no text, such as Whisper.
    """

    def __init__(self, given: Any) -> None:
        modules = list(given.modules()) if isinstance(given, torch.nn.Module) else []
        models = [each for each in modules if isinstance(each, transformers.PreTrainedModel)]
        if not models:
            raise InputTypeError(
                f"model must be a transformers model, not {type(given).__name__}; of any other, "
                "pass the queries and keys to tokmap.attend, or the logits to tokmap.surprisal"
            )
        self.core: Any = models[0]
        if others := set(models).difference(self.core.modules()):
            raise InputError(
                f"this {type(given).__name__} holds a {type(self.core).__name__} and a "
                f"{type(others.pop()).__name__}: pass the one to read"
            )
        self.outer: Any = next(m for m in modules if _can_run(m) and self.core in m.modules())
        self.modules: dict[str, Any] = dict(self.outer.named_modules())
        self.names = {module: name for name, module in self.modules.items()}
        self.towers = [each for each in models if _is_tower(each)]
        # Where a pass of the user's can start. PEFT calls the core past its hooks.
        around = modules[: modules.index(self.core)]
        adapters = (
            m for m in around if private.package_of(m) == "peft" and self.core in m.modules()
        )
        self.entrances = [*adapters, *(m for m in models if m not in self.towers)]
        self.name, self.config = type(self.core).__name__, self.core.config
        self.parameters = inspect.signature(type(self.core).forward).parameters
        self.sides = [side for side in ("", "decoder_") if f"{side}input_ids" in self.parameters]
        self.has_decoder = len(self.sides) == 2
        self.cache_name = "cache" if "cache" in self.parameters else "past_key_values"
        self._reset_positions: Callable[[], None] = lambda: None
        if not self.sides:
            raise self.refusal("it does not take the ids of a text")
        # A short run would switch these to another kind of attention, for good.
        if getattr(self.config, "attention_type", "") == "block_sparse" or hasattr(
            self.config, "lsh_attn_chunk_length"
        ):
            raise self.refusal("which tokens attend to which depends on the length of the text")

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.name} cannot be read: {cause}")

    @cached_property
    def text_configs(self) -> list[Any]:
        """Those whose attention is switched. A vision or audio tower keeps its own."""
        in_towers = {module for tower in self.towers for module in tower.modules()}
        return private.configs_of(m for m in self.core.modules() if m not in in_towers)

    @property
    def attention_name(self) -> str:
        return private.attention_name(self.config.get_text_config())

    @property
    def hooked(self) -> list[str]:
        """The names of the modules that have a hook of the user's."""
        named = self.modules.items()
        return [name for name, each in named if any(map(is_users_hook, private.hooks_of(each)))]

    @cached_property
    def encoder_input(self) -> str | None:
        """What a decoder needs beside its ids, if its encoder reads no text or is no part of it."""
        if self.sides != [""]:
            return None if self.has_decoder else str(self.core.main_input_name)
        names = (name for name in ENCODER_INPUTS if name in self.parameters)
        return next(names, None) if any(map(CROSS_ATTENTION.search, self.modules)) else None

    def embedding(self, side: str) -> Any:
        """A decoder may have a vocabulary of its own."""
        with suppress(AttributeError, NotImplementedError):
            if not side:
                return self.core.get_input_embeddings()
            decoder = self.core.get_decoder()
            table = getattr(decoder, "embed_tokens", None) or decoder.get_input_embeddings()
            return None if decoder is self.core else table
        return None

    def vocabulary_size(self, side: str) -> int | None:
        return getattr(self.embedding(side), "num_embeddings", None)

    @cached_property
    def device(self) -> torch.device:
        """Where inputs go. An offloaded model has its weights on "meta", and its hooks know."""
        devices = (parameter.device for parameter in self.core.parameters())
        found = private.execution_device(self.embedding(self.sides[0]))
        if found is None:
            found = next((device for device in devices if device.type != "meta"), "cpu")
        return torch.device(found)

    @cached_property
    def rounding(self) -> float:
        """How far two passes that compute the same may differ, as a share of their size."""
        is_half = self.core.dtype.itemsize < 4 or torch.is_autocast_enabled(self.device.type)
        if is_half or getattr(self.config, "quantization_config", None):
            return 0.05
        # Whether products drop bits, as with TF32, is measured: torch has two settings for it.
        ones = torch.eye(64, dtype=torch.float32, device=self.device)
        return 5e-5 if torch.equal(ones * (1 + 2**-16) @ ones, ones * (1 + 2**-16)) else 0.005

    def are_close(self, found: torch.Tensor, expected: torch.Tensor) -> bool:
        return found.shape == expected.shape and distance(found, expected) <= self.rounding

    @property
    def placeholder_ids(self) -> dict[str, int]:
        """The ids whose embeddings the model replaces, by what it puts in their place."""
        return {
            kind: number
            for end in ("index", "id")
            for kind in ("image", "video", "audio")
            if self.towers
            and type(number := getattr(self.config, f"{kind}_token_{end}", None)) is int
        }

    @property
    def most_padded_positions(self) -> int | None:
        """In a wider pass some models rotate all rows otherwise, the short ones too."""
        config = self.config.get_text_config()
        rope = getattr(config, "rope_scaling", None) or {}
        for each in (rope, *rope.values()):  # there may be settings for each type of layer
            kind = each.get("rope_type", each.get("type")) if isinstance(each, dict) else None
            if kind in ("dynamic", "longrope"):
                name = "original_max_position_embeddings"
                original = kind == "longrope" and (each.get(name) or getattr(config, name, None))
                return int(original or config.max_position_embeddings)
        return None

    @cached_property
    def searches_its_ids(self) -> bool:
        """An activated LoRA looks for its invocation tokens, so it must be given whole rows."""
        tables = (vars(module).get("peft_config") or {} for module in self.modules.values())
        configs = (config for table in tables for config in table.values())
        return any(getattr(config, "alora_invocation_tokens", None) for config in configs)

    @cached_property
    def most_positions(self) -> int | None:
        """The longest row, for a model that looks its positions up in a table."""
        if self.config.model_type in ("gptj", "codegen", "ctrl", "mpt", "whisper"):  # no Embedding
            return self._named_context(self.config)
        limit = getattr(self.config, "max_position_embeddings", None)
        tables = (m for name, m in self.modules.items() if name.endswith(POSITION_TABLES))
        table = next((each for each in tables if type(each).__name__.endswith("Embedding")), None)
        if not isinstance(table, torch.nn.Embedding) or limit is None:
            return None
        unused = 0 if table.padding_idx is None else table.padding_idx + 1
        return int(min(limit, table.num_embeddings - unused))

    @property
    def context(self) -> int | None:
        """The longest row that the model, or its decoder, was made for. Some have no limit."""
        decoder = getattr(self.core, "decoder", None)
        if self.has_decoder and getattr(decoder, "config", self.config) is not self.config:
            with suppress(TokmapError):  # the decoder may be no model by itself
                return Model(decoder).context
        config = getattr(self.config, "decoder", None) or self.config.get_text_config()
        return self.most_positions or self._named_context(config)

    @staticmethod
    def _named_context(config: Any) -> int | None:
        limits = (getattr(config, name, None) for name in CONTEXT_NAMES)
        return next((each for each in limits if isinstance(each, int) and each > 0), None)

    @property
    def decoder_start_ids(self) -> list[int]:
        """Those that the model's settings name. A decoder with a config of its own has `bos`."""
        configs = self.config, getattr(self.core, "generation_config", None)
        found = [getattr(config, "decoder_start_token_id", None) for config in configs]
        if found == [None, None]:
            found = [getattr(getattr(self.config, "decoder", None), "bos_token_id", None)]
        return [each for each in found if isinstance(each, int)]

    def takes(self, name: str) -> bool:
        """Some models take the mask and the flags only through their **kwargs."""
        is_common = name == "attention_mask" or name.startswith(("output_", "return_"))
        return name in self.parameters or (is_common and _has_kwargs(self.parameters))

    def call(self, inputs: Mapping[str, Any], **flags: Any) -> Any:
        """One forward pass with those of the inputs that the model takes. None if it is stopped."""
        records = any(flags.get(f"output_{name}") for name in ("attentions", "hidden_states"))
        unasked = dict.fromkeys(("output_attentions", "output_hidden_states", "use_cache"), False)
        flags = {"return_dict": True} | unasked | flags
        flags = {name: value for name, value in flags.items() if self.takes(name)}
        named = {
            name: torch.as_tensor(each, device=self.device) if hasattr(each, "shape") else each
            for name, each in inputs.items()
            if self.takes(name)
        }
        if "encoder_outputs" in named:  # a bare tensor would be taken for a tuple of outputs
            named["encoder_outputs"] = BaseModelOutput(named["encoder_outputs"])
        first = []
        if self.outer is not self.core:
            own = inspect.signature(self.outer.forward).parameters
            if "input_ids" not in own and "input_ids" in named:
                first = [named.pop("input_ids")] if _has_positional(own) else []
            if not _has_kwargs(own):
                if lost := [n for n in named if n not in own and not n.endswith(OPTIONAL_INPUTS)]:
                    raise self.refusal(
                        f"{type(self.outer).__name__}, around it, takes no {lost[0]}"
                    )
                named = {name: each for name, each in named.items() if name in own}
        forward = self.core.forward
        self._reset_positions()
        with ExitStack() as stack, suppress(Stop):
            # The flags go straight to the core, since a wrapper need not hand them on.
            with_flags = lambda *args, **kwargs: forward(*args, **kwargs | flags)  # noqa: E731
            stack.enter_context(private.replaced(self.core, "forward", with_flags))
            if records:
                stack.enter_context(private.recorders_removed(self.modules.values()))
            return self.outer(*first, **named)
        return None

    @contextmanager
    def evaluating(self, gradients: bool = False) -> Iterator[None]:
        """For tokmap's own passes, which the hooks of an open `with` block do not see.

        With `gradients`, autograd records, but not for the model's parameters.
        """
        modules = self.modules.values()
        training = [module for module in modules if module.training]
        parameters = self.outer.parameters() if gradients else ()
        frozen = [each for each in parameters if each.requires_grad and not each.is_inference()]
        try:
            for module in training:
                module.training = False
            for parameter in frozen:
                parameter.requires_grad_(False)
            with ExitStack() as stack:
                stack.enter_context(private.hooks_removed(modules, _is_our_hook))
                reset = stack.enter_context(private.positions_restored(modules))
                if self.most_padded_positions:
                    stack.enter_context(private.replaced(self, "_reset_positions", reset))
                stack.enter_context(torch.set_grad_enabled(gradients))
                yield
        finally:
            for module in training:
                module.training = True
            for parameter in frozen:
                parameter.requires_grad_(True)


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    """As a share of the expected tensor's size."""
    found, expected = (each.detach().float().nan_to_num(0, 0, 0) for each in (found, expected))
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def _is_our_hook(hook: Any) -> bool:
    return private.package_of(hook) == "tokmap"


def _can_run(module: Any) -> bool:
    has_forward = type(module).forward is not torch.nn.Module.forward or "forward" in vars(module)
    return has_forward and not isinstance(module, REPLICATORS)


def _is_tower(model: Any) -> bool:
    names = inspect.signature(type(model).forward).parameters
    return any(name in names for name in TOWER_INPUTS) and not any("input_ids" in n for n in names)


def _has_kwargs(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def _has_positional(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values())
