"""The flags of `convert`, and the conversion's options that they stand for."""

import argparse
import os
import re
from pathlib import Path
from typing import Any, cast

from beam_tfrecord._conversion.options import ConvertOptions
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.mapping import EVERY_OTHER_COLUMN, NULL_ITEM_POLICIES
from beam_tfrecord._files import storage
from beam_tfrecord._options import flags_of
from beam_tfrecord._sources.conditions import Condition

from .arguments import PATTERNS, Parser, add_flags, pairs


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s INPUT [INPUT ...] OUTPUT [flags] [Beam's pipeline options]"
    parser.description = (
        f"INPUT is {PATTERNS}: Parquet, Arrow, Delta, CSV, TSV, JSON Lines or TFRecord. "
        "OUTPUT's suffix picks the codec (.gz, .zst, .snappy, .zlib, .bz2, "
        ".xz) or Parquet (.parquet), and name@N.ext asks for N even shards."
    )
    special: dict[str, dict[str, Any]] = {
        "filters": {"action": "append"},
        "null_items": {"action": "extend", "type": _null_items},
        "schema": {"type": _schema},
        "cast": {"action": "extend", "type": pairs("price=bytes", str.lower)},
        "splits": {"action": "extend", "type": pairs("train=8,eval=2, with whole numbers", int)},
        "shapes": {"action": "extend", "type": _shapes},
        "fill_nulls": {"action": "extend", "type": _fills},
        "if_exists": {"action": "store_const", "const": "replace"},
    }
    add_flags(parser, ConvertOptions, special)
    parser.flag(
        "--split-where",
        dest="splits",
        type=_named_condition,
        action="append",
        metavar="NAME=CONDITION",
        help="a split of the rows that meet this, and no earlier one's",
    )
    parser.flag("--preview", action="store_true", help="show features and files, and write nothing")
    parser.flag("--verbose", action="store_true", help="show Beam's log, and tracebacks")


def given_options(arguments: argparse.Namespace) -> ConvertOptions:
    """Returns the options that the flags ask for."""
    given: dict[str, object] = {}
    for name, flag in flags_of(ConvertOptions).items():
        value = getattr(arguments, name)
        if name == "filters" and value:  # All of them must hold.
            value = (
                " and ".join(f"({Condition(text).text})" for text in value)
                if value[1:]
                else value[0]
            )
        elif isinstance(value, list) and value and isinstance(value[0], tuple):
            if len(dict(value)) < len(value):
                raise OptionError(f"{flag.names[0]} has the same name twice.")
            value = dict(value)
        if value is not None:
            given[name] = value
    return cast(ConvertOptions, given)


def _named_condition(text: str) -> tuple[str, str]:
    if match := re.fullmatch(r"\s*([^\s<>!=]+)\s*=(?!=)(.*)", text, re.DOTALL):
        return match[1], match[2]
    raise argparse.ArgumentTypeError(f"{text!r} does not look like train=\"day < '2026-03-01'\"")


def _with_commas(text: str, example: str) -> list[tuple[str, str]]:
    """Parses `a=1,b=2`, where a value may hold commas too."""
    found = [item.partition("=") for item in re.split(r",(?=[^,]*=)", text)]
    if not all(key.strip() and sign for key, sign, _ in found):
        raise argparse.ArgumentTypeError(f"{text!r} does not look like {example}")
    return [(key.strip(), value) for key, _, value in found]


def _fills(text: str) -> list[tuple[str, str]]:
    return _with_commas(text, "id=-1")


def _shapes(text: str) -> list[tuple[str, list[int]]]:
    found = _with_commas(text, example := "embedding=8 or image=28x28")
    try:
        return [
            (name, list(map(int, re.split("[,xX]", sizes.strip(" []()"))))) for name, sizes in found
        ]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} does not look like {example}") from None


def _schema(text: str) -> str:
    if not os.path.isfile(text):
        return text
    with storage.reporting(text, "read it"):
        return Path(text).read_text("utf-8-sig", errors="replace")


def _null_items(word: str) -> list[tuple[str, str]]:
    # A fill value may hold a comma, so commas separate only if every part is a rule.
    parts = [part.strip() for part in word.split(",")]
    is_list = all("=" in part or part.lower() in NULL_ITEM_POLICIES for part in parts)
    rules = []
    for rule in parts if is_list else [word]:
        column, is_pair, fill = rule.partition("=")
        if not is_pair and rule.lower() not in NULL_ITEM_POLICIES:
            raise argparse.ArgumentTypeError(
                f"it takes error, drop, zero or COLUMN=VALUE, not {rule!r}"
            )
        rules.append((column.strip(), fill) if is_pair else (EVERY_OTHER_COLUMN, rule.lower()))
    return rules
