"""What the commands have in common."""

import errno
import os
from typing import Annotated

import typer
from rich.console import Console

TokenizerName = Annotated[
    str,
    typer.Option(
        "--tokenizer",
        "-t",
        help="A Hub name, a tokenizer.json or its folder, or a name such as tiktoken:gpt-4o.",
    ),
]


class PlainConsole(Console):
    """Reads no markup or emoji codes in users' text, and lets a closed pipe be reported."""

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
