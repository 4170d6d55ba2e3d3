"""The base of every configuration object: frozen, hashable and strict about its keys."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from infocensor.support.errors import InputError

Share = Annotated[float, Field(gt=0, le=1)]


def added_later(default: Any) -> Any:
    """Declares a key that is left out of stored files while it has its default.

    Files from before the key existed then keep their hashes, which identify cached results.
    """
    return Field(default=default, exclude_if=lambda value: value == default)


def suggest(name: object, known: Iterable[str]) -> str:
    """Returns the hint after "unknown X": the closest known name, or else a list of them."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(str(name).casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    names = list(by_folded.values())
    ellipsis = ", …" if len(names) > 20 else ""
    return f"Choose from: {', '.join(names[:20])}{ellipsis}."


class Spec(BaseModel):
    """A frozen set of keys, such as a method's `Config`. An unknown key gets a suggestion.

    Args:
        Those that a subclass declares, as for any pydantic model.

    Example:
        class Weights(infocensor.Spec):
            lambda_: float = pydantic.Field(default=1.0, alias="lambda")
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in values:
                if key not in known and key not in cls.model_fields:
                    raise ValueError(f"unknown key '{key}'. {suggest(key, known)}")
        return values


@contextmanager
def explained(source: object) -> Iterator[None]:
    """Turns a ValidationError in the block into an InputError that names `source`.

    The message has a line for each wrong key, with its dotted path.
    """
    try:
        yield
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            message = problem["msg"].removeprefix("Value error, ")
            lines.append(": ".join(filter(None, [str(source), key, message])))
        raise InputError("\n".join(lines)) from None
