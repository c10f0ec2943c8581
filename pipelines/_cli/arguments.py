"""The parser, and the kinds of argument that several subcommands share."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import open_records
from beam_tfrecord._errors import OptionError
from beam_tfrecord._options import Flag, defaults_of, flags_of, part_of, suggest
from beam_tfrecord._sources.options import DamageOptions, IncompleteOptions
from beam_tfrecord._sources.tfrecord import damage_reader
from beam_tfrecord._tfrecord.reader import Reader

_SIZE = re.compile(r"\s*([0-9][0-9_]*(?:\.[0-9]+)?)\s*(?:([kmgt])(i?)b?|b)?\s*", re.IGNORECASE)
PATTERNS = "files, globs, folders, comma lists or name@N.ext"
FLAWED_INPUT = "damaged or incomplete input"


class Parser(argparse.ArgumentParser):
    """Raises our errors in place of exiting, and takes no abbreviated flags."""

    def __init__(self, **options: Any) -> None:
        # This formatter keeps the lines of a description, which holds examples.
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(**{**options, "allow_abbrev": False, "formatter_class": formatter})
        self._topics: dict[str, argparse._ArgumentGroup] = {}

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. See `{self.prog} --help`.")

    def flag(self, *names: str, topic: str | None = None, **options: Any) -> None:
        """Adds a flag, which may also be spelt with underscores, as Beam's own flags are.

        The help lists it under its `topic`. Topics come in the order of their first flags.
        """
        if topic and topic not in self._topics:
            self._topics[topic] = self.add_argument_group(topic)
        action = (self._topics[topic] if topic else self).add_argument(*names, **options)
        self._option_string_actions["--" + names[-1][2:].replace("-", "_")] = action


def described(summary: str, examples: Mapping[str, str]) -> str:
    """Returns the opening of a help text: a summary, then commands under what each is for."""
    shown = (f"  # {purpose}\n  beam-tfrecord {words}" for purpose, words in examples.items())
    return f"{summary[0].upper()}{summary[1:]}.\n\nexamples:\n" + "\n".join(shown)


def is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def refuse_unknown(words: list[str], *parsers: argparse.ArgumentParser) -> None:
    """Raises an error if a flag is among the words that the parsers left over."""
    flags = [word.split("=")[0] for word in words if is_flag(word)]
    if flags:
        known = [
            name
            for parser in parsers
            for action in parser._actions
            for name in action.option_strings
        ]
        hint = suggest(flags[0], known, likeness=0.8)
        raise OptionError(
            f"Unknown flag {flags[0]}. {hint if hint.endswith('?') else 'See --help.'}"
        )


def items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def size(text: str) -> int:
    """Parses a number of bytes, such as 200MB."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500000, 200MB or 1GiB")
    number, prefix, binary = match.groups()
    unit: int = (1024 if binary else 1000) ** (" kmgt".index(prefix.lower()) if prefix else 0)
    return int(float(number) * unit) if "." in number else int(number.replace("_", "")) * unit


def pairs(
    example: str, convert: Callable[[str], object] = str
) -> Callable[[str], list[tuple[str, object]]]:
    """Returns a parser of `a=1,b=2`."""

    def parse(text: str) -> list[tuple[str, object]]:
        try:
            found = [item.split("=", 1) for item in items(text) or [""]]
            return [(key.strip(), convert(value.strip())) for key, value in found]
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} does not look like {example}") from None

    return parse


def add_flags(
    parser: Parser,
    declaration: type,
    special: Mapping[str, Mapping[str, Any] | None],
    topic: str | None = None,
) -> None:
    """Adds each declared option's flag, which stores None unless it is given.

    The option's type says how to parse it, unless `special` has argparse's keywords for that, or
    None for no flag.
    """
    for name, flag in flags_of(declaration).items():
        parsing = special.get(name, _parsing(declaration.__annotations__[name], flag))
        if parsing is not None:
            shown = {"metavar": flag.metavar} if flag.metavar else {}
            parser.flag(*flag.names, topic=topic, dest=name, help=flag.help, **shown, **parsing)


def _parsing(hint: Any, flag: Flag) -> dict[str, Any]:
    declared, default, *_ = get_args(hint)
    kinds = get_args(declared) if get_origin(declared) in (Union, UnionType) else (declared,)
    generic = {get_origin(kind): get_args(kind) for kind in kinds}
    if bool in kinds:
        return {"action": "store_const", "const": not default.value}
    if int in kinds:
        return {"type": size if flag.metavar == "SIZE" else int}
    if float in kinds:
        return {"type": float}
    if Mapping in generic:
        return {"type": pairs(str(flag.metavar)), "action": "extend"}
    if Sequence in generic:
        return {"type": items, "action": "extend"}
    return {"type": str.lower, "choices": generic[Literal]} if not flag.metavar else {}


def add_inputs(parser: Parser, can_skip: bool = True) -> None:
    """Adds the arguments of a subcommand that only reads TFRecord files."""
    parser.add_argument("paths", nargs="+", metavar="INPUT", help=PATTERNS)
    add_reading_flags(parser, can_skip)


def add_reading_flags(parser: Parser, can_skip: bool) -> None:
    add_flags(parser, DamageOptions, {} if can_skip else {"skip_damaged": None}, FLAWED_INPUT)
    add_flags(parser, IncompleteOptions, {}, FLAWED_INPUT)
    parser.set_defaults(**defaults_of(DamageOptions), **defaults_of(IncompleteOptions))


def reader_for(arguments: argparse.Namespace) -> Reader:
    return damage_reader(part_of(DamageOptions, vars(arguments)))


def opened(arguments: argparse.Namespace) -> Dataset:
    """Opens a subcommand's INPUT, with all its splits."""
    reader, allow_incomplete = reader_for(arguments), arguments.allow_incomplete
    return open_records(arguments.paths, reader, allow_incomplete=allow_incomplete)
