"""`count`: counts records."""

from argparse import Namespace

from beam_tfrecord._arrow.records import MAX_RECORD_BYTES
from beam_tfrecord._dataset.finder import open_dataset
from beam_tfrecord._dataset.surveys import counted_files, read_all
from beam_tfrecord._files.splits import ALL

from .arguments import Parser, add_inputs, reader_for
from .terminal import print_json

SUMMARY = "count the records"
EXAMPLES = {
    "Count a data set.": "count data",
    "Count each file of a split.": "count data/eval --json",
}


def add_arguments(parser: Parser) -> None:
    add_inputs(parser)
    parser.flag("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    reader, allow_incomplete = reader_for(arguments), arguments.allow_incomplete
    data = open_dataset(arguments.paths, reader, split=ALL, allow_incomplete=allow_incomplete)
    # These flags ask which records can be read, and only reading them tells.
    if arguments.skip_damaged or arguments.max_record_bytes != MAX_RECORD_BYTES:
        files = [found.facts for found in read_all(data.matches, reader)]
    elif arguments.json:  # That also shows what only the files themselves tell.
        files = counted_files(data.matches, reader)
    else:
        print(data.num_records)
        return
    total = sum(facts.records for facts in files)
    if arguments.json:
        print_json({"records": total, "files": [facts.as_json() for facts in files]})
    else:
        print(total)
