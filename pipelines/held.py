"""What is slow to open, and may be kept open from one stage to the next."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

_holders: list[tuple[ExitStack, dict[Hashable, Any]]] = []


@contextmanager
def holding() -> Iterator[None]:
    """Inside this block, whatever `held` opens stays open, for the next to ask for it."""
    with ExitStack() as closing:
        _holders.append((closing, {}))
        closing.callback(_holders.pop)
        yield


@contextmanager
def held(key: Hashable, opening: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
    with ExitStack() as own:
        closing, opened = _holders[-1] if _holders else (own, {})
        if key not in opened:
            opened[key] = closing.enter_context(opening())
        yield opened[key]
