"""The registry of methods."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from infocensor.models.methods.base import Method
from infocensor.support.plugins import Plugin

# Each method has a module of its name in this package, which holds a class of the same name.
_NAMES = (
    *("standard", "adversarial", "tiprdc", "vae", "infocensor", "tilted", "prediction"),
    *("noise", "leace", "geometry", "selective", "centroid", "personal"),
)


class _Methods(Mapping[str, type[Method[Any]]]):
    """The built-in methods, by name.

    Each is imported on first use, so that no job depends on another method's code.
    """

    def __getitem__(self, name: str) -> type[Method[Any]]:
        if name not in _NAMES:
            raise KeyError(name)
        module = import_module(f"{__name__}.{name}")
        kind: type[Method[Any]] = next(v for k, v in vars(module).items() if k.lower() == name)
        return kind

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)


METHODS = _Methods()


def method_class(name: str, plugin: Plugin | None = None) -> type[Method[Any]]:
    """Returns the built-in method of that name, or the class that `plugin` defines."""
    return METHODS[name] if plugin is None else plugin.load(Method)


def methods_only_for(keeps: str) -> list[str]:
    """Returns the names of the methods that serve this kind of task and no other."""
    return [name for name, kind in METHODS.items() if kind.serves == (keeps,)]
