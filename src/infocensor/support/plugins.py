"""Users' own classes, named as `path/to/file.py:Class` or `package.module:Class`."""

import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeVar, cast

from pydantic import SerializationInfo, field_serializer

from infocensor.support.errors import InputError, JobsFailedError
from infocensor.support.fingerprints import content_hash
from infocensor.support.spec import Spec, explained

T = TypeVar("T")
# A file's source is sent with each job that uses it, and Prefect limits a job's size.
MAX_SOURCE_BYTES = 100_000

# The names of the modules that plug-ins were loaded from.
_users_modules = set[str]()


def plugin_location(error: BaseException) -> str:
    """Returns the last line of a plug-in that the error passed through, or "" if there is none."""
    places = [
        f"{frame.f_code.co_filename}, line {line}, in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") in _users_modules
    ]
    return f" (at {places[-1]})" if places else ""


@contextmanager
def locating_plugin_errors() -> Iterator[None]:
    """Turns an error in a user's class into one message that ends with their file and line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or not (location := plugin_location(error)):
            raise
        raise JobsFailedError(f"{type(error).__name__}: {error}{location}") from error


@cache
def _module(place: str, source: str | None) -> ModuleType:
    """Imports the module `place`, or runs `source` as a new module if that is given."""
    if source is None:
        _users_modules.add(place)
        return import_module(place)
    module = ModuleType(f"infocensor_plugin_{content_hash([place, source])[:16]}")
    _users_modules.add(module.__name__)
    sys.modules[module.__name__] = module
    exec(compile(source, place, "exec"), vars(module))
    return module


class Plugin(Spec):
    """A reference to a user's class. Only `load` and `build` run the user's code."""

    reference: str
    # A file's text, so that a worker needs no copy of it. None for a module, which must be
    # installed on the worker.
    source: str | None = None
    # The keyword arguments of the class.
    keys: dict[str, Any] = {}

    @classmethod
    def find(cls, named: Any, root: Path) -> Self:
        """Returns the plug-in that a setting names. A file's path is relative to `root`.

        `named` is the reference, or a mapping with the reference under `class` and the class's
        keyword arguments under their own names.
        """
        keys = dict(named) if isinstance(named, dict) else {"class": named}
        reference = str(keys.pop("class", None))
        if not re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+", reference):
            raise InputError(
                f"'{reference}' is neither path/to/file.py:Class nor package.module:Class."
            )
        path = root / reference.rpartition(":")[0]
        if path.suffix != ".py":
            return cls(reference=reference, keys=keys)
        if not path.is_file() or path.stat().st_size > MAX_SOURCE_BYTES:
            raise InputError(f"{path} is missing, or is over {MAX_SOURCE_BYTES:,} bytes.")
        return cls(reference=reference, source=decode_source(path.read_bytes()), keys=keys)

    @field_serializer("source")
    def _serialize_source(self, source: str | None, info: SerializationInfo) -> str | None:
        """Replaces the source by its hash when the plug-in is dumped with context="brief"."""
        return content_hash(source) if source and info.context == "brief" else source

    @property
    def place(self) -> str:
        """The file or module that defines the class."""
        return self.reference.rpartition(":")[0]

    @property
    def name(self) -> str:
        """The name of the class."""
        return self.reference.rpartition(":")[2]

    def load(self, base: Any) -> Any:
        """Imports and returns the class, which must be a subclass of `base`."""
        try:
            loaded = getattr(_module(self.place, self.source), self.name)
        except Exception as error:
            raise InputError(
                f"{self.reference} cannot be loaded: {type(error).__name__}: {error}"
                f"{plugin_location(error)}"
            ) from error
        if not (isinstance(loaded, type) and issubclass(loaded, base)):
            raise InputError(f"{self.reference} must extend {base.__module__}.{base.__name__}.")
        return loaded

    def build(self, base: Callable[..., T]) -> T:
        """Returns an instance of the class, made with `keys` as its keyword arguments."""
        with explained(self.reference):
            return cast(T, self.load(base)(**self.keys))
