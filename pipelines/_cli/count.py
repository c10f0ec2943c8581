"""`count`: counts records."""

from argparse import Namespace

from beam_tfrecord._arrow.records import MAX_RECORD_BYTES
from beam_tfrecord._codecs import ZSTD
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import Match, match_files
from beam_tfrecord._loading.reading import FileFacts, read_all
from beam_tfrecord._output.catalog import Catalog
from beam_tfrecord._tfrecord.ranges import stated_table

from .arguments import Parser, add_inputs, reader_for
from .terminal import print_json

SUMMARY = "count the records"


def add_arguments(parser: Parser) -> None:
    add_inputs(parser)
    parser.flag("--json", action="store_true", help="print JSON")


def run(arguments: Namespace) -> None:
    matches = match_files(arguments.paths)
    stated: list[FileFacts | None] = [None] * len(matches)
    listed = 0
    # These flags ask which records can be read, and only reading them tells.
    if not arguments.skip_damaged and arguments.max_record_bytes == MAX_RECORD_BYTES:
        catalog = Catalog.of(matches, arguments.paths)
        catalog.refuse_stale()
        if not arguments.json:  # That also shows what only the files themselves tell.
            listed = sum(entry.records for _, entry in catalog.listed.values())
            matches = [file for file in matches if file.path not in catalog.listed]
        stated = list(storage.map_files(_stated_facts, matches, arguments.paths[0]))
    others = [file for file, facts in zip(matches, stated, strict=True) if facts is None]
    read = iter(list(read_all(others, reader_for(arguments))))
    files = [facts or next(read).facts for facts in stated]
    total = listed + sum(facts.records for facts in files)
    if arguments.json:
        print_json({"records": total, "files": [facts.as_json() for facts in files]})
    else:
        print(total)


def _stated_facts(file: Match) -> FileFacts | None:
    if (table := stated_table(file.path, file.size)) is None:
        return None
    records, framed_bytes = int(table.records[-1]), int(table.offsets[-1])
    return FileFacts(file.path, ZSTD, records=records, size=file.size, framed_bytes=framed_bytes)
