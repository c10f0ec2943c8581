"""Reads files for the subcommands that look at them. On local paths that needs no Beam."""

from argparse import Namespace
from collections.abc import Callable, Iterator

from beam_tfrecord._arrow.records import Records
from beam_tfrecord._files.matching import match_files
from beam_tfrecord._sources.tfrecord import log_damage
from beam_tfrecord._tfrecord.ranges import FileRange
from beam_tfrecord._tfrecord.reader import without_damage

from .file_facts import FileFacts, WatchingReader


def read_file(facts: FileFacts, arguments: Namespace) -> Iterator[Records]:
    """Yields a file's records, and fills in its facts on the way."""
    reader = WatchingReader(
        max_record_bytes=arguments.max_record_bytes,
        skip_damaged=arguments.skip_damaged,
        facts=facts,
    )
    for records in without_damage(reader.read(FileRange(facts.path)), log_damage):
        facts.add(records)
        yield records


def read_all(
    arguments: Namespace, visit: Callable[[FileFacts, Records], None] | None = None
) -> list[FileFacts]:
    """Reads every input, passes each batch to `visit`, and returns the files' facts."""
    files = [FileFacts(file.path) for file in match_files(arguments.paths)]
    for facts in files:
        for records in read_file(facts, arguments):
            if visit is not None:
                visit(facts, records)
    return files
