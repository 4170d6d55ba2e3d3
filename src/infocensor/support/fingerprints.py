"""Hashes of data and code, which are the keys of cached results."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path
from typing import Any

from infocensor.support.errors import InputError

# Libraries whose version cannot change a result.
_IGNORED_LIBRARIES: tuple[str, ...] = ("fsspec", "platformdirs", "ruamel", "tabulate", "tqdm")
# Nor can a backbone's libraries: a job gets embeddings as data, and a worker need not install them.
_IGNORED_LIBRARIES += ("huggingface_hub", "sentence_transformers", "transformers")
# Modules that are left out of a job's code hash. A job gets a processed dataset, which has a hash
# of its own, so it never runs the code that reads or sends raw rows, nor `fit`'s search.
NOT_IN_JOBS = (
    "infocensor.tables",
    "infocensor.data.raw",
    "infocensor.data.backbone",
    "infocensor.serving.client",
    "infocensor.models.search",
)
_DISTRIBUTIONS = {"PIL": "pillow", "sklearn": "scikit-learn"}

_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)

Names = tuple[str, ...]


def content_hash(value: object) -> str:
    """Returns the SHA-256 hash of a JSON-serialisable value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@cache
def _find(module: str) -> ModuleSpec | None:
    """Returns a module's import spec, without importing the module or its parents."""
    parent = module.rpartition(".")[0]
    if not parent:
        return find_spec(module)
    parent_spec = _find(parent)
    folders = parent_spec.submodule_search_locations if parent_spec else None
    return PathFinder.find_spec(module, list(folders)) if folders else None


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the statements at any depth. It skips expressions, which are most of a tree."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield child
            yield from _statements(child)


@cache
def _imports(source: str, package: str | None) -> frozenset[str]:
    """Returns every module that the source may import, also inside its functions."""
    modules = set[str]()
    for node in _statements(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            modules |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
    return frozenset(modules)


_distributions = cache(packages_distributions)


@cache
def library_version(library: str) -> str | None:
    """Returns the installed version of a library, or None if no distribution provides it.

    A build tag such as +cpu is left out, because one run may span machines with and without a GPU.
    """
    # The general look-up reads every installed package's list of files, which takes a second.
    with suppress(PackageNotFoundError):
        return version(_DISTRIBUTIONS.get(library, library)).partition("+")[0]
    return " ".join(version(name) for name in sorted(_distributions().get(library, ()))) or None


@cache
def code_closure(modules: Names, sources: Names = (), without: Names = ()) -> dict[str, Any]:
    """Returns all that these modules and source texts import, directly or indirectly.

    A module's name maps to its path, and a library's name to its version. Imports are not followed
    into the modules and packages in `without`.
    """
    for module in modules:
        if _find(module) is None:
            raise InputError(f"The module {module} cannot be found. Install it on this machine.")
    followed = {"infocensor", *(module.partition(".")[0] for module in modules)}
    pending = {*modules, *(name for source in sources for name in _imports(source, None))}
    closure: dict[str, Any] = {}
    visited = set[str]()
    while pending := pending - visited:
        module = pending.pop()
        visited.add(module)
        top, parent = module.partition(".")[0], module.rpartition(".")[0]
        if top in sys.stdlib_module_names or top in _IGNORED_LIBRARIES:
            continue
        if f"{module}.".startswith(tuple(f"{name}." for name in without)):
            continue
        if top not in followed and library_version(top):
            closure[top] = library_version(top)
        elif (spec := _find(module)) and str(spec.origin).endswith(".py"):
            closure[module] = Path(str(spec.origin))
            # A stub names what its package imports lazily.
            for file in filter(
                Path.is_file, (closure[module], closure[module].with_suffix(".pyi"))
            ):
                pending |= _imports(decode_source(file.read_bytes()), spec.parent)
            # Our root package is skipped: it computes nothing, and its stub names every subpackage.
            pending |= {parent} - {"", "infocensor"}
    return closure


@cache
def syntax_hash(source: str) -> str:
    """Returns a hash of what the source does, without its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in (tree, *_statements(tree)):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
    return content_hash(_as_lists(tree))


def _as_lists(node: object) -> object:
    """Returns a syntax tree as plain data.

    `ast.dump` differs between Python versions, and one run may span several. So this leaves out
    the empty fields, which newer versions add.
    """
    if isinstance(node, ast.AST):
        fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
        return [type(node).__name__, {name: _as_lists(value) for name, value in fields.items()}]
    return [_as_lists(child) for child in node] if isinstance(node, list) else repr(node)


@cache
def code_hash(modules: Names, sources: Names = (), without: Names = ()) -> str:
    """Returns a hash of this code and of all that it imports.

    A cached result is therefore never reused after the code or a library's version has changed.
    """
    versions = {
        name: place if isinstance(place, str) else syntax_hash(decode_source(place.read_bytes()))
        for name, place in code_closure(modules, sources, without).items()
    }
    return content_hash(versions)
