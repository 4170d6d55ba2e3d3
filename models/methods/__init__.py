"""The registry of methods. Each module here that defines a `Method` gives it its own name."""

import pkgutil
from collections import UserDict
from collections.abc import Iterator
from importlib import import_module
from typing import Any, cast

from infocensor.models.methods.base import Method
from infocensor.support.plugins import Plugin

NO_TARGET = ("geometry", "selective", "centroid")


class _Registry(UserDict[str, Any]):
    """A method is imported on first use, so that no job depends on another method's code."""

    def __getitem__(self, name: str) -> type[Method[Any]]:
        if self.data[name] is None:
            module = import_module(f"{__name__}.{name}")
            own = [
                v for v in vars(module).values() if getattr(v, "__module__", "") == module.__name__
            ]
            self.data[name] = [v for v in own if isinstance(v, type) and issubclass(v, Method)][-1]
        return cast(type[Method[Any]], self.data[name])

    def __iter__(self) -> Iterator[str]:
        """Those that take a target, so that one loop can train them all. `data` names every one."""
        return (name for name in self.data if name not in NO_TARGET)

    def __len__(self) -> int:
        return len(list(self.__iter__()))


METHODS = _Registry(
    {
        found.name: None
        for found in pkgutil.iter_modules(__path__)
        if found.name not in ("base", "edit", "no_target")
    }
)


def method_class(name: str, plugin: Plugin | None = None) -> type[Method[Any]]:
    return METHODS[name] if plugin is None else plugin.load(Method)
