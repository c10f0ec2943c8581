"""`index`: writes the index that DALI and other readers use to find records."""

from argparse import Namespace
from collections.abc import Iterator

from beam_tfrecord._arrow.records import Records
from beam_tfrecord._codecs import NONE
from beam_tfrecord._dataset.surveys import FileFacts, read_range
from beam_tfrecord._errors import DataError, OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._tfrecord.index import SUFFIXES, write_index
from beam_tfrecord._tfrecord.ranges import FileRange

from .arguments import Parser, add_inputs, opened, reader_for
from .terminal import counted, printable

SUMMARY = "write the DALI-style index of uncompressed files"
EXAMPLES = {"Write FILE.idx beside each file.": "index plain"}


def add_arguments(parser: Parser) -> None:
    add_inputs(parser, can_skip=False)
    parser.flag("-o", "--output", metavar="PATH", help="for one file; default: its path and .idx")


def run(arguments: Namespace) -> None:
    files = opened(arguments).matches
    if arguments.output and len(files) > 1:
        raise OptionError(f"--output names one index, but {len(files)} files match. Leave it out.")
    for file in files:
        path = storage.as_path(arguments.output or file.path + SUFFIXES[0])
        if storage.is_same_file(path, file.path):
            raise OptionError(f"{path}: the index would replace the file itself. Use another name.")
        total = write_index(_uncompressed(FileFacts(file.path), arguments), path)
        print(f"{printable(path)}: {counted(total, 'record')}")


def _uncompressed(facts: FileFacts, arguments: Namespace) -> Iterator[Records]:
    for records in read_range(FileRange(facts.path), facts, reader_for(arguments)):
        if facts.codec is not NONE:
            break
        yield records
    if facts.codec is not NONE:
        raise DataError(
            f"{facts.path}: it is in {facts.codec.name}, and only an uncompressed file can "
            "have an index.\n"
            "Convert it first, to a name with no codec suffix."
        )
