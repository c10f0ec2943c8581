"""`verify`: lists all damage, unfinished sets, missing shards, and stale indexes and manifests."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import chain

from beam_tfrecord._codecs import NONE
from beam_tfrecord._errors import Damage, Error
from beam_tfrecord._files.matching import Match, gaps_in, match_files
from beam_tfrecord._files.shard_names import mixed_sets
from beam_tfrecord._files.unfinished import UnfinishedSet
from beam_tfrecord._loading.reading import FileFacts, WatchingReader
from beam_tfrecord._output.catalog import Catalog, shown
from beam_tfrecord._output.publishing import stored_crc
from beam_tfrecord._tfrecord.index import find_index, index_entries
from beam_tfrecord._tfrecord.ranges import FileRange

from .arguments import Parser, add_inputs
from .terminal import ReportedFailure, counted, printable

SUMMARY = "check every CRC, that no shard is missing, and all that a manifest lists"


def add_arguments(parser: Parser) -> None:
    add_inputs(parser, can_skip=False)


def run(arguments: Namespace) -> None:
    unfinished: list[UnfinishedSet] = []
    matches = match_files(arguments.paths, allow_gaps=True, on_unfinished=unfinished.append)
    files = [FileFacts(file.path) for file in matches]
    problems = 0
    for problem in chain(map(str, unfinished), _problems(matches, files, arguments)):
        print(printable(problem), flush=True)
        problems += 1
    records = counted(sum(facts.records for facts in files), "good record")
    verdict = f"FAILED: {counted(problems, 'problem')}" if problems else "OK"
    print(f"{verdict}; {records} in {counted(len(files), 'file')}")
    if problems:
        raise ReportedFailure


def _problems(matches: list[Match], files: list[FileFacts], arguments: Namespace) -> Iterator[str]:
    catalog = Catalog([])
    try:
        catalog = Catalog.of(matches, arguments.paths)
    except Error as error:
        yield str(error).split("\n")[0]
    yield from catalog.problems + catalog.strangers
    paths = [facts.path for facts in files]
    if not catalog.problems:  # Those say more.
        yield from map(str, gaps_in(paths, arguments.paths))
        yield from mixed_sets(paths)
    for match, facts in zip(matches, files, strict=True):
        try:
            yield from _file_problems(facts, arguments.max_record_bytes)
            if match.path in catalog.listed:
                manifest, entry = catalog.listed[match.path]
                if match.size == entry.size and stored_crc(match.path) != entry.crc32:
                    yield (
                        f"{match.path} has been changed or exchanged: its checksum is not the one "
                        f"that {shown(manifest.path)} lists."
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
