"""What tokmap promises to keep. Run as a module, it adds new names to tests/public_api.txt.

The pin has one name a line, with its signature if it is called: `Batch.pad(self, length=None)`.
"""

import ast
import dataclasses
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import typer

import tokmap
from tokmap.cli import app

PIN = Path(__file__).parents[1] / "tests" / "public_api.txt"
PROTOCOLS = ("__len__", "__getitem__", "__iter__")
# Users get these from other calls, so their constructors are no part of the promise.
MADE_BY_TOKMAP = (
    "Batch",
    "ChessTokenizer",
    "Corpus",
    "Decoder",
    "Encoding",
    "Picture",
    "Tokenizer",
)


def exported() -> dict[str, Any]:
    """The functions and classes by name, then the classes that users get but do not import."""
    found = {f"tokmap.{name}": getattr(tokmap, name) for name in tokmap.__all__}
    decoders = found.pop("tokmap.decoders")
    returned = [inspect.get_annotations(each).get("return") for each in found.values()]
    for each in [*tokmap.Tokenizer.__subclasses__(), *returned]:
        is_ours = inspect.isclass(each) and each.__module__.startswith("tokmap")
        if is_ours and each not in found.values():
            found[each.__name__] = each
    return found | {f"tokmap.decoders.{name}": getattr(decoders, name) for name in decoders.__all__}


def members(kind: type) -> dict[str, Any]:
    """The public members that tokmap gives a class, in the order of their definition."""
    names = [
        name for base in kind.__mro__ if base.__module__.startswith("tokmap") for name in vars(base)
    ]
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    return {
        name: getattr(kind, name, None)
        for name in fields + names
        if not name.startswith("_") or name in PROTOCOLS
    }


def signature(value: Any) -> str:
    """Without annotations. Empty for what users do not call."""
    if inspect.isclass(value):
        if value.__name__ in MADE_BY_TOKMAP or issubclass(value, Exception):
            return ""
    elif not (inspect.isfunction(value) or inspect.ismethod(value)):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def commands() -> dict[str, Any]:
    return typer.main.get_command(app).commands


def current() -> dict[str, str]:
    """Each public name's signature."""
    found = {}
    for name, value in exported().items():
        found[name] = signature(value)
        if inspect.isclass(value):
            found |= {f"{name}.{key}": signature(each) for key, each in members(value).items()}
            for base in value.__mro__[1:-1]:
                if base.__module__ == "builtins" or base in exported().values():
                    found[f"{name} is a {base.__name__}"] = ""
    for name, command in commands().items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        options = [each for each in command.params if each not in arguments]
        written = [_as_parameter(each) for each in arguments] + ["*"] * bool(options)
        found[f"tokmap {name}"] = f"({', '.join(written + list(map(_as_parameter, options)))})"
        for option in options:
            for flag in option.opts + option.secondary_opts:
                found[f"tokmap {name} {flag}{'' if option.is_flag else ' VALUE'}"] = ""
    return found


def _as_parameter(parameter: Any) -> str:
    name = max(parameter.opts, key=len).lstrip("-").replace("-", "_")
    return name if parameter.required else f"{name}={parameter.default!r}"


def pinned() -> dict[str, str]:
    lines = (line.partition("(") for line in PIN.read_text("utf-8").splitlines())
    return {name: bracket + rest for name, bracket, rest in lines}


class Parameters(NamedTuple):
    positional: list[str]
    by_keyword: set[str]
    defaults: dict[str, str | None]
    stars: set[str]


def _parse(written: str) -> Parameters:
    found = ast.parse(f"def _{written}: ...").body[0].args
    positional = [each.arg for each in found.posonlyargs + found.args]
    names = positional + [each.arg for each in found.kwonlyargs]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults + found.kw_defaults
    return Parameters(
        positional,
        set(names[len(found.posonlyargs) :]),
        {name: value and ast.unparse(value) for name, value in zip(names, defaults, strict=True)},
        {star for star, has in [("*args", found.vararg), ("**kwargs", found.kwarg)] if has},
    )


def _changes(before: str, now: str) -> Iterator[str]:
    if not (before and now):
        if before != now:
            yield "is no longer a call" if before else "has become a call"
        return
    old, new = _parse(before), _parse(now)
    if new.positional[: len(old.positional)] != old.positional:
        yield "has other positional arguments"
    for name in sorted(old.by_keyword - new.by_keyword | old.stars - new.stars):
        yield f"no longer takes {name}"
    for name, default in new.defaults.items():
        if name not in old.defaults and default is None:
            yield f"needs the new argument {name}"
        if old.defaults.get(name) not in (None, default):
            yield f"has another default for {name}"


def breaks(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Each way in which a program written against `before` could stop working."""
    return [
        f"{name} {change}"
        for name, written in before.items()
        for change in (_changes(written, now[name]) if name in now else ["is gone"])
    ]


if __name__ == "__main__":
    if broken := breaks(pinned(), current()):
        sys.exit("\n".join(["Not written, since released programs would break:", *broken]))
    lines = sorted(name + written for name, written in current().items())
    PIN.write_text("\n".join(lines) + "\n", "utf-8")
