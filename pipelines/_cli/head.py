"""`head`: prints the first records."""

from argparse import Namespace
from itertools import islice

from beam_tfrecord._checks import check_count
from beam_tfrecord._files.matching import match_files

from .arguments import Parser, add_inputs
from .file_facts import FileFacts
from .reading import read_file
from .terminal import print_json

SUMMARY = "print the first records as JSON Lines"


def add_arguments(parser: Parser) -> None:
    add_inputs(parser)
    parser.flag("-n", "--records", type=int, default=10, metavar="N", help="how many (default: 10)")


def run(arguments: Namespace) -> None:
    from .record_json import record_to_json  # It loads protobuf, which the others need not.

    check_count("-n", arguments.records, least=0)
    batches = (
        records
        for file in match_files(arguments.paths)
        for records in read_file(FileFacts(file.path), arguments)
    )
    for record in islice((record for records in batches for record in records), arguments.records):
        print_json(record_to_json(record.as_py()))
