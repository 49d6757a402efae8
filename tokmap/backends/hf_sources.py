"""A Hugging Face tokenizer's definition and settings: from the Hub, a path or a live object."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokmap._errors import FileError, InputError, InputTypeError, MissingFileError
from tokmap._threads import run_tasks
from tokmap.backends.hf import Settings
from tokmap.backends.hf_engine import engine_errors
from tokmap.text.vocabulary import Roles

DEFINITION = "tokenizer.json"
# In the order in which they decide a role.
CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json")


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from None
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot read {path}: {error.strerror}") from None


def from_name(source: str | os.PathLike[str], revision: str | None) -> tuple[str, Settings]:
    path = Path(source).expanduser()
    if isinstance(source, str) and not (os.path.exists(path) or _looks_like_path(source)):
        path = _download(source, revision)
    if os.path.isdir(path):
        path /= DEFINITION
    definition = read_text(path)
    # A file of another name may share its folder with other tokenizers' settings.
    neighbours = [path.with_name(name) for name in CONFIG_FILES] if path.name == DEFINITION else []
    return definition, _settings([_read_config(each) for each in neighbours if each.exists()])


def from_live(source: Any) -> tuple[str, Settings]:
    native = getattr(source, "backend_tokenizer", getattr(source, "_tokenizer", source))
    if type(native).__name__ == "CompiledTokenizer":
        # It has no `to_str`, but it pickles as its JSON.
        definition = native.__reduce__()[1][0].decode()
    elif hasattr(native, "to_str"):
        with engine_errors("this tokenizer cannot be written as JSON, so tokmap cannot copy it"):
            definition = native.to_str()
    elif hasattr(source, "model_input_names"):
        raise InputTypeError(
            f"{type(source).__name__} is not backed by the tokenizers library: "
            "load the model's tokenizer.json or its fast tokenizer"
        )
    else:
        raise InputTypeError(
            "a tokenizer's source is a Hub name, a path, or a tokenizers, transformers or tiktoken "
            f"object, not {type(source).__name__}"
        )
    if hasattr(source, "model_input_names"):
        config = {f"{role}_token_id": getattr(source, f"{role}_token_id") for role in Roles._fields}
        config["padding_side"] = source.padding_side
        return definition, _settings([config], "token_type_ids" in source.model_input_names)
    padding = json.loads(definition).get("padding") or {}
    config = {"pad_token_id": padding.get("pad_id"), "padding_side": padding.get("direction")}
    return definition, _settings([config])


def _looks_like_path(source: str) -> bool:
    return (
        source.lower().endswith(".json") or source.startswith((".", "~")) or os.path.isabs(source)
    )


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        path = Path(hf_hub_download(name, DEFINITION, revision=revision))
    except errors.HFValidationError:
        raise MissingFileError(f"{name!r} is neither a path that exists nor a Hub name") from None
    except errors.GatedRepoError:
        raise FileError(f"{name!r} is gated: accept its terms on the Hub, and log in") from None
    except errors.RepositoryNotFoundError:
        raise MissingFileError(
            f"the Hub has no model {name!r}, or none that you may read"
        ) from None
    except errors.RevisionNotFoundError:
        raise MissingFileError(f"{name!r} has no revision {revision!r} on the Hub") from None
    except errors.RemoteEntryNotFoundError:
        raise MissingFileError(
            f"{name!r} has no {DEFINITION}: pass AutoTokenizer.from_pretrained({name!r})"
        ) from None
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FileError(
            f"cannot get {name!r} from the Hub, and it is not cached: {cause}"
        ) from error

    def fetch_config(index: int) -> None:
        # By commit, the cache knows which files exist without asking the Hub again.
        with suppress(errors.EntryNotFoundError):
            hf_hub_download(name, CONFIG_FILES[index], revision=path.parent.name)

    try:
        run_tasks(fetch_config, len(CONFIG_FILES), len(CONFIG_FILES))
    except Exception as error:
        raise FileError(f"cannot get the settings of {name!r} from the Hub: {error}") from error
    return path


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return config


def _settings(configs: list[dict[str, Any]], lists_type_ids: bool = False) -> Settings:
    candidates: dict[str, list[str | int]] = {role: [] for role in Roles._fields}
    for config in configs:
        for role, found in candidates.items():
            value = config.get(f"{role}_token") or config.get(f"{role}_token_id")
            if isinstance(value, dict):
                value = value.get("content")
            values = value if isinstance(value, list) else [value]
            found += [each for each in values if isinstance(each, str | int)]
    is_left = any(str(config.get("padding_side")).lower() == "left" for config in configs)
    return Settings(candidates, {}, "left" if is_left else "right", lists_type_ids)
