"""Lets a group of keyword options be declared once, and shared by everything that takes it.

A declaration is a TypedDict that gives each option's type, default and meaning:

    class ShuffleOptions(TypedDict, total=False):
        seed: Annotated[int | None, Default(None)]

A function takes the group as `**options: Unpack[ShuffleOptions]`, and calls `with_defaults`.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from ._checks import suggest
from ._errors import OptionError

_Options = TypeVar("_Options")
_Function = TypeVar("_Function", bound=Callable[..., object])


@dataclass(frozen=True)
class Default:
    """The value that an option has when the user leaves it out."""

    value: object


def defaults_of(declaration: type) -> dict[str, object]:
    """Returns each declared option's default, by name."""
    return {name: hint.__metadata__[0].value for name, hint in declaration.__annotations__.items()}


def with_defaults(declaration: type[_Options], given: Mapping[str, object]) -> _Options:
    """Returns the given options, and the defaults of the others. An unknown name is an error."""
    defaults = defaults_of(declaration)
    for name in given:
        if name not in defaults:
            raise OptionError(f"Unknown option {name!r}. {suggest(name, defaults)}")
    return cast(_Options, {**defaults, **given})


def part_of(declaration: type[_Options], options: Mapping[str, object]) -> _Options:
    """Returns those of the options that belong to one declaration."""
    names = declaration.__annotations__
    return cast(_Options, {name: value for name, value in options.items() if name in names})


def lists_options(
    defaults: Mapping[str, object], takes_mapping: bool = False
) -> Callable[[_Function], _Function]:
    """Makes `help()` and notebooks show these options by name, in place of `**options`.

    With `takes_mapping`, the signature ends in `**mapping`, as that of `encode_examples` does.
    """

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *parameters, rest = signature.parameters.values()
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value)
            for name, value in defaults.items()
        ]
        if takes_mapping:
            parameters.append(inspect.Parameter("mapping", rest.kind))
        cast(Any, function).__signature__ = signature.replace(parameters=parameters)
        return function

    return decorate
