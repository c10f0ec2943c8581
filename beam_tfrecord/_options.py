"""Declares and checks options. A group is declared once, for everything that takes it.

A declaration is a TypedDict that gives each option's type, default, flag and meaning:

    class ShuffleOptions(TypedDict, total=False):
        seed: Annotated[int | None, Default(None), Flag("makes the order repeatable")]

A function takes the group as `**options: Unpack[ShuffleOptions]`, and calls `with_defaults`.
"""

import difflib
import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from beam_tfrecord._errors import OptionError

_Options = TypeVar("_Options")
_Function = TypeVar("_Function", bound=Callable[..., object])


@dataclass(frozen=True)
class Default:
    """The value that an option has when the user leaves it out."""

    value: object


@dataclass(frozen=True)
class Flag:
    """How the command offers an option. The option's type decides how the flag is parsed."""

    help: str
    metavar: str | None = None
    names: tuple[str, ...] = ()  # by default, the option's name with hyphens


def flags_of(declaration: type) -> dict[str, Flag]:
    """Returns the flag of each declared option that has one, by the option's name."""
    return {
        name: replace(flag, names=flag.names or ("--" + name.replace("_", "-"),))
        for name, hint in declaration.__annotations__.items()
        for flag in hint.__metadata__[1:]
    }


def defaults_of(declaration: type, without: type | None = None) -> dict[str, object]:
    """Returns each declared option's default, by name. `without` is a group to leave out."""
    return {
        name: hint.__metadata__[0].value
        for name, hint in declaration.__annotations__.items()
        if without is None or name not in without.__annotations__
    }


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


def refuse_idle(
    declaration: type, options: Mapping[str, object], case: str, use_of: Callable[[str], str]
) -> None:
    """Raises an error if an option of this declaration was given, because `case` ignores it.

    `use_of` takes an option's name, and returns the case in which it would have an effect.
    """
    for name, default in defaults_of(declaration).items():
        value = options.get(name)
        if value is not None and (default is None or value != default):
            flag = flags_of(declaration).get(name)
            spelt = f"{name} ({flag.names[0]})" if flag else name
            raise OptionError(
                f"{spelt} has no effect on {case}. It is for {use_of(name)}, so leave it out."
            )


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


def check_count(name: str, value: object, least: int = 1, required: bool = False) -> None:
    """Raises OptionError unless `value` is a whole number of at least `least`, or may be None."""
    if value is None and not required:
        return
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise OptionError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def name_list(names: Any) -> tuple[Any, ...]:
    """Returns one name or path, or several, as a tuple. A string is not split into letters."""
    return (names,) if isinstance(names, str | os.PathLike) else tuple(names)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(f'"{choice}"' for choice in choices)
        raise OptionError(f"{name} must be one of {listed}, not {value!r}.")


def suggest(name: str, known: Collection[str], likeness: float = 0.6) -> str:
    """Returns a sentence for an error: the known name closest to `name`, or else the choices."""
    by_lower_case = {item.lower(): item for item in known}
    if close := difflib.get_close_matches(str(name).lower(), by_lower_case, 1, likeness):
        return f'Did you mean "{by_lower_case[close[0]]}"?'
    shown = list(known)[:20]
    return f"Choose from: {', '.join(shown)}{', ...' if len(known) > len(shown) else '.'}"


def check_worker(index: int, count: int) -> None:
    check_count("worker_count", count, required=True)
    check_count("worker_index", index, least=0, required=True)
    if index >= count:
        raise OptionError(f"worker_index must be under {count}, not {index}.")
