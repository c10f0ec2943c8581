"""`count`: counts records."""

from argparse import Namespace

from beam_tfrecord._arrow.records import MAX_RECORD_BYTES
from beam_tfrecord._files.matching import match_files
from beam_tfrecord._loading.reading import counted_files, read_all
from beam_tfrecord._output.catalog import Catalog

from .arguments import Parser, add_inputs, reader_for
from .terminal import print_json

SUMMARY = "count the records"


def add_arguments(parser: Parser) -> None:
    add_inputs(parser)
    parser.flag("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    matches, reader, listed = match_files(arguments.paths), reader_for(arguments), 0
    # These flags ask which records can be read, and only reading them tells.
    if not arguments.skip_damaged and arguments.max_record_bytes == MAX_RECORD_BYTES:
        catalog = Catalog.of(matches, arguments.paths)
        catalog.refuse_stale()
        if not arguments.json:  # That also shows what only the files themselves tell.
            listed = sum(entry.records for _, entry in catalog.listed.values())
            matches = [file for file in matches if file.path not in catalog.listed]
        files = counted_files(matches, reader)
    else:
        files = [found.facts for found in read_all(matches, reader)]
    total = listed + sum(facts.records for facts in files)
    if arguments.json:
        print_json({"records": total, "files": [facts.as_json() for facts in files]})
    else:
        print(total)
