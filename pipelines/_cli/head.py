"""`head`: prints the first records."""

import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from typing import Any

from beam_tfrecord._arrow.records import Records
from beam_tfrecord._dataset.surveys import FileFacts, read_range
from beam_tfrecord._example.decode import first_other_message
from beam_tfrecord._options import check_count, suggest
from beam_tfrecord._tfrecord.ranges import FileRange

from .arguments import Parser, add_inputs, items, opened, reader_for
from .record_json import bytes_to_json, example_to_json
from .terminal import print_json

SUMMARY = "print the first records as JSON Lines"
EXAMPLES = {
    "Show two records.": "head data -n 2",
    "Show some features, from the sixth record on.": "head data --columns start,tip --skip 5",
}

_LOG = logging.getLogger("beam_tfrecord")
# What a terminal shows of a value, and of a list.
_MOST_CHARACTERS, _MOST_ITEMS = 80, 12


def add_arguments(parser: Parser) -> None:
    add_inputs(parser)
    parser.flag("-n", "--records", type=int, default=10, metavar="N", help="how many (default: 10)")
    parser.flag("--skip", type=int, default=0, metavar="N", help="begin after so many records")
    parser.flag("--columns", type=items, action="extend", metavar="A,B", help="only these features")


def run(arguments: Namespace) -> None:
    check_count("-n", arguments.records, least=0)
    check_count("--skip", arguments.skip, least=0)
    names: dict[str, None] = {}
    warned = set()

    def is_shown(name: str) -> bool:
        names[name] = None
        return not arguments.columns or any(_is_part(name, own) for own in arguments.columns)

    for path, number, single in islice(_records(arguments), arguments.records):
        record = single[0].as_py()
        features = None if first_other_message(single) else example_to_json(record, is_shown)
        if features is None and path not in warned:
            _LOG.warning(
                "%s: record %d is not a tf.Example or tf.SequenceExample, so its bytes are shown.",
                path,
                number,
            )
            warned.add(path)
        value = bytes_to_json(record) if features is None else features
        print_json(_shortened(value) if sys.stdout.isatty() else value)
    for column in arguments.columns or () if names else ():
        if not any(_is_part(name, column) for name in names):
            _LOG.warning('None of these records has "%s". %s', column, suggest(column, names))


def _is_part(feature: str, column: str) -> bool:
    return feature == column or feature.startswith(f"{column}/")


def _records(arguments: Namespace) -> Iterator[tuple[str, int, Records]]:
    """Yields each record after the skipped ones by itself, with its file and its number there."""
    to_skip, reader = arguments.skip, reader_for(arguments)
    for path, _, _ in opened(arguments).matches:
        first = 0
        for batch in read_range(FileRange(path), FileFacts(path), reader):
            for row in range(to_skip, len(batch)):
                yield path, first + row, batch[row : row + 1]
            first, to_skip = first + len(batch), max(0, to_skip - len(batch))


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _shortened(item) for name, item in value.items()}
    if isinstance(value, list):
        more = [f"... {len(value) - _MOST_ITEMS:,} more"] * (len(value) > _MOST_ITEMS)
        return [*map(_shortened, value[:_MOST_ITEMS]), *more]
    if isinstance(value, str) and len(value) > _MOST_CHARACTERS:
        return f"{value[:_MOST_CHARACTERS]}... {len(value) - _MOST_CHARACTERS:,} more characters"
    return value
