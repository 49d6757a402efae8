"""Values that are computed when first read."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

# A longer chain of waiting values is computed at once, well inside the recursion limit.
MAX_DEPTH = 24


class Lazy(Generic[Value]):
    """Has no lock, which a fork could leave held: racing threads compute equal values."""

    __slots__ = ("_compute", "_values", "depth")

    def __init__(self, compute: Callable[[], Value], *needs: "Lazy[Any]") -> None:
        self._compute: Callable[[], Value] | None = compute
        self._values: dict[None, Value] = {}
        self.depth: int = 1 + max([need.depth for need in needs]) if needs else 1
        if self.depth > MAX_DEPTH:
            self()

    @staticmethod
    def of(value: Value) -> "Lazy[Value]":
        lazy = Lazy(lambda: value)
        lazy()
        return lazy

    def __call__(self) -> Value:
        compute = self._compute
        if compute is not None:
            self._values.setdefault(None, compute())
            # Dropping the function frees whatever it was computed from.
            self._compute, self.depth = None, 0
        return self._values[None]

    def peek(self) -> Value | None:
        return self._values.get(None)


def join(parts: list[Lazy[Value]], concat: Callable[[list[Value]], Value]) -> Lazy[Value]:
    return Lazy(lambda: concat([part() for part in parts]), *parts)
