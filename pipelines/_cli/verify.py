"""`verify`: lists all damage, unfinished sets, missing shards, and stale indexes and manifests."""

from argparse import Namespace
from collections.abc import Iterator

from beam_tfrecord._codecs import NONE
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import unchecked
from beam_tfrecord._dataset.surveys import FileFacts, WatchingReader
from beam_tfrecord._errors import Damage, Error
from beam_tfrecord._files.flaws import Cause
from beam_tfrecord._files.patterns import match
from beam_tfrecord._files.side_files import TFDS_INFO
from beam_tfrecord._output.catalog import shown
from beam_tfrecord._output.publication import stored_crc
from beam_tfrecord._tfrecord.index import find_index, index_entries
from beam_tfrecord._tfrecord.ranges import FileRange

from .arguments import Parser, add_inputs, reader_for
from .terminal import ReportedFailure, counted, printable

SUMMARY = "check every CRC, that no shard is missing, and all that a manifest lists"
EXAMPLES = {"Check a data set after copying it.": "verify data"}


def add_arguments(parser: Parser) -> None:
    add_inputs(parser, can_skip=False)


def run(arguments: Namespace) -> None:
    data = unchecked(match(arguments.paths, allow_gaps=True), reader_for(arguments))
    files = [FileFacts(file.path) for file in data.matches]
    problems = 0
    for problem in _problems(data, files, arguments):
        print(printable(problem), flush=True)
        problems += 1
    records = counted(sum(facts.records for facts in files), "good record")
    verdict = f"FAILED: {counted(problems, 'problem')}" if problems else "OK"
    print(f"{verdict}; {records} in {counted(len(files), 'file')}")
    if problems:
        raise ReportedFailure


def _problems(data: Dataset, files: list[FileFacts], arguments: Namespace) -> Iterator[str]:
    catalog, stated = data.evidence.catalog, data.evidence.counts(data.matches)
    if not arguments.allow_incomplete:
        for flaw in sorted(data.file_set.flaws, key=lambda flaw: flaw.cause.value):
            yield f"{flaw.text} {flaw.advice}" if flaw.cause is Cause.UNFINISHED else flaw.text
        flawed = {flaw.file.path for flaw in data.file_set.flaws}
        for path, around in catalog.strangers.items():
            if path not in flawed:
                why = "does not list it" if path in catalog.beside else "has other folders"
                yield f"{path} is extra: {shown(around.path)} {why}."
    for file, facts in zip(data.matches, files, strict=True):
        try:
            damage = None
            for damage in _file_problems(facts, arguments.max_record_bytes):
                yield damage
            manifest, entry = catalog.listed.get(file.path, (None, None))
            lister = TFDS_INFO if manifest is None else shown(manifest.path)
            if entry and file.size == entry.size and stored_crc(file.path) != entry.crc32:
                yield (
                    f"{file.path} has been changed or exchanged: its checksum is not the one "
                    f"that {lister} lists."
                )
            elif not damage and stated.get(file.path, facts.records) != facts.records:
                yield (
                    f"{file.path} has {counted(facts.records, 'record')}, but {lister} lists "
                    f"{stated[file.path]:,}."
                )
        except Error as error:
            yield str(error).split("\n")[0]


def _file_problems(facts: FileFacts, max_record_bytes: int) -> Iterator[str]:
    reader = WatchingReader(max_record_bytes=max_record_bytes, skip_damaged=True, facts=facts)
    is_whole = True
    for item in reader.read(FileRange(facts.path)):
        if isinstance(item, Damage):
            is_whole = False
            yield f"{item}."
            if facts.is_other_format:
                return
        else:
            facts.add(item)
    # Only an index can show that an uncompressed file was cut between two records.
    if is_whole and facts.codec is NONE and (index := find_index(facts.path)):
        records = size = 0
        for _, lengths in index_entries(index):
            records, size = records + len(lengths), size + int(lengths.sum())
        if (records, size) != (facts.records, facts.framed_bytes):
            yield (
                f"{index} lists {counted(records, 'record')} in {size:,} bytes, but "
                f"{facts.path} has {facts.records:,} in {facts.framed_bytes:,}. "
                "The file is cut, or the index is stale."
            )
