"""`count`: counts records."""

from argparse import Namespace

from .arguments import Parser, add_inputs
from .reading import read_all
from .terminal import print_json

SUMMARY = "count the records"


def add_arguments(parser: Parser) -> None:
    add_inputs(parser)
    parser.flag("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    files = read_all(arguments)
    total = sum(facts.records for facts in files)
    if arguments.json:
        print_json({"records": total, "files": [facts.as_json() for facts in files]})
    else:
        print(total)
