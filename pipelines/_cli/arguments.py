"""The command line's grammar. It imports no Beam, so that `--help` and `head` start at once."""

import argparse
import re
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NoReturn

from beam_tfrecord._arrow.records import MAX_RECORD_BYTES
from beam_tfrecord._checks import suggest
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.mapping import CHOICES

_SIZE = re.compile(r"\s*([0-9][0-9_]*(?:\.[0-9]+)?)\s*(?:([kmgt])(i?)b?|b)?\s*", re.IGNORECASE)
_PATTERNS = "files, globs, folders, comma lists or name@N.ext"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**{**options, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}. See `{self.prog} --help`.")

    def flag(self, *names: str, **options: Any) -> None:
        """Beam's own flags have underscores, so ours take those too."""
        action = self.add_argument(*names, **options)
        self._option_string_actions["--" + names[-1][2:].replace("-", "_")] = action


def refuse_unknown(words: list[str], *parsers: argparse.ArgumentParser) -> None:
    flags = [word.split("=")[0] for word in words if word.startswith("-") and word != "-"]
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


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500000, 200MB or 1GiB")
    number, prefix, binary = match.groups()
    unit: int = (1024 if binary else 1000) ** (" kmgt".index(prefix.lower()) if prefix else 0)
    return int(float(number) * unit) if "." in number else int(number.replace("_", "")) * unit


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _pairs(
    example: str, convert: Callable[[str], Any] = str
) -> Callable[[str], list[tuple[str, Any]]]:
    def parse(text: str) -> list[tuple[str, Any]]:
        try:
            pairs = [item.split("=", 1) for item in _items(text) or [""]]
            return [(key.strip(), convert(value.strip())) for key, value in pairs]
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} does not look like {example}") from None

    return parse


def _add_reading(parser: Parser, can_skip: bool = True) -> None:
    parser.flag(
        "--max-record-bytes",
        type=_size,
        default=MAX_RECORD_BYTES,
        metavar="SIZE",
        help="a longer record counts as damage (default: 2GiB)",
    )
    if can_skip:
        parser.flag(
            "--skip-damaged",
            action="store_true",
            help="warn of damage in TFRecord input, and go on",
        )


def _add_convert(commands: Any) -> Parser:
    parser: Parser = commands.add_parser(
        "convert",
        help="Parquet to TFRecord, TFRecord to TFRecord, or TFRecord to Parquet",
        usage="%(prog)s INPUT [INPUT ...] OUTPUT [flags] [Beam's pipeline options]",
        description=f"INPUT is {_PATTERNS}. OUTPUT's suffix picks the codec "
        "(.gz, .zst, .snappy, .zlib, .bz2, .xz) or Parquet (.parquet), "
        "and name@N.ext asks for N even shards.",
    )
    many: dict[str, Any] = {"action": "extend", "metavar": "A,B"}
    parser.flag("--columns", type=_items, help="keep only these columns", **many)
    parser.flag(
        "--rename",
        type=_pairs("old=new"),
        action="extend",
        metavar="OLD=NEW",
        help="give a column's feature another name",
    )
    parser.flag(
        "--cast",
        type=_pairs("price=bytes", str.lower),
        action="extend",
        metavar="COLUMN=KIND",
        help="store a column as int64, float or bytes",
    )
    parser.flag(
        "--null-items",
        action="append",
        metavar="[COLUMN=]HOW",
        help="for a null in a list: error (default), drop, zero, or COLUMN=VALUE",
    )
    for name, meaning in {
        "nulls": "leave a null's key out (default), or write a feature of no kind",
        "empty_lists": "write an empty list as a typed feature (default), or as a null",
        "time_unit": "the unit of timestamps, times and durations (default: us)",
        "uint64": "a uint64 above 2**63 - 1 is an error (default), or keeps its bits",
    }.items():
        parser.flag(
            "--" + name.replace("_", "-"), type=str.lower, choices=CHOICES[name], help=meaning
        )
    parser.flag(
        "--sequence-columns",
        type=_items,
        help="write SequenceExamples with these feature lists",
        **many,
    )
    parser.flag(
        "--no-partitions", action="store_true", help="take no columns from key=value folders"
    )
    parser.flag(
        "--split",
        type=_pairs("train=8,eval=2, with whole numbers", int),
        action="extend",
        metavar="train=8,eval=2",
        help="write each split to a folder of its own",
    )
    parser.flag(
        "--split-key", type=_items, help="split by these features, not by the whole record", **many
    )
    parser.flag(
        "--shuffle", action="store_true", help="mix the rows; locally this holds them all in memory"
    )
    parser.flag("--seed", type=int, help="the shuffle's seed")
    parser.flag(
        "--compression-type", metavar="CODEC", help="the codec, if OUTPUT has no codec suffix"
    )
    parser.flag(
        "--level",
        "--compression-level",
        dest="compression_level",
        type=int,
        metavar="N",
        help="the codec's level",
    )
    parser.flag("--compression-threads", type=int, metavar="N", help="threads for each open file")
    parser.flag(
        "--shards",
        "--num-shards",
        dest="num_shards",
        type=int,
        metavar="N",
        help="write exactly N files",
    )
    parser.flag(
        "--max-records-per-shard", type=int, metavar="N", help="start a new file after N records"
    )
    parser.flag(
        "--max-bytes-per-shard",
        type=_size,
        metavar="SIZE",
        help="or before this size, uncompressed",
    )
    parser.flag("--skip-if-empty", action="store_true", help="write no file if there are no rows")
    parser.flag(
        "--overwrite",
        action="store_true",
        help="replace an earlier run's shards, once the new are whole",
    )
    _add_reading(parser)
    parser.flag("--verbose", action="store_true", help="show Beam's log, and tracebacks")
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    """For `convert`, `rest` holds the paths and Beam's options, which only Beam can tell apart."""
    parser = Parser(prog="beam-tfrecord", description="Gets data into and out of TFRecord files.")
    parser.add_argument("--version", action="version", version=version("beam-tfrecord"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {"convert": _add_convert(commands)}
    for name, summary in {
        "head": "print the first records as JSON Lines",
        "count": "count the records",
        "inspect": "show each file's codec and size, and each feature's kind and lengths",
        "verify": "check every CRC, and that no shard is missing",
        "index": "write the DALI-style index of uncompressed files",
    }.items():
        command = parsers[name] = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("paths", nargs="+", metavar="INPUT", help=_PATTERNS)
        _add_reading(command, can_skip=name in ("head", "count", "inspect"))
        if name in ("count", "inspect"):
            command.flag("--json", action="store_true", help="print JSON")
    parsers["head"].flag(
        "-n", "--records", type=int, default=10, metavar="N", help="how many (default: 10)"
    )
    parsers["index"].flag(
        "-o", "--output", metavar="PATH", help="for one file; default: its path and .idx"
    )

    arguments, rest = parser.parse_known_args(words)
    arguments.parser, arguments.rest = parsers[arguments.command], rest
    if arguments.command != "convert":
        refuse_unknown(rest, arguments.parser)
        arguments.paths += rest
    return arguments
