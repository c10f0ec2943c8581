"""Reads files side by side, to count their records and survey their features."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from beam_tfrecord._arrow.records import Records, as_records, framed_bytes
from beam_tfrecord._codecs import CODECS, GZIP, NONE, SNAPPY, ZLIB, snappy
from beam_tfrecord._codecs.byte_stream import Bytes, ByteStream
from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._codecs.codec import END_OF_MEMBER, Codec
from beam_tfrecord._errors import Damage, DataError, RowError
from beam_tfrecord._example.field_metadata import Encoding
from beam_tfrecord._example.inferred_schema import Description, Guess, inferred
from beam_tfrecord._example.survey import FeatureSurvey
from beam_tfrecord._files import storage
from beam_tfrecord._files.folder_columns import folder_values
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._supervisor import Launcher
from beam_tfrecord._tfrecord.ranges import SPLIT_BYTES, FileRange, stated_table
from beam_tfrecord._tfrecord.reader import Reader, log_damage, without_damage
from beam_tfrecord._tfrecord.unframe import Unframer


@dataclass
class FileFacts:
    """A file's codec, sizes and record count, as far as it has been read."""

    path: str
    codec: Codec = NONE
    snappy_form: str = ""
    records: int = 0
    size: int = 0  # as stored
    framed_bytes: int = 0  # after decompression
    members: int = 0  # gzip members or zlib streams
    largest_chunk: int = 0  # after decompression; for Snappy, the largest block
    is_other_format: bool = False

    def add(self, records: Records) -> None:
        self.records += len(records)
        self.framed_bytes += framed_bytes(records)

    def tensorflow_obstacle(self) -> str | None:
        """Returns why TensorFlow cannot be trusted to read the file, or None if it can."""
        if self.codec.tensorflow_name is None:
            return f"it lacks {self.codec.name}"
        if self.codec is SNAPPY and self.snappy_form != "tensorflow":
            return f"it lacks the {self.snappy_form} form of Snappy"
        if self.codec is SNAPPY and self.largest_chunk > snappy.TENSORFLOW_BLOCK_LIMIT:
            return f"it refuses Snappy blocks over {snappy.TENSORFLOW_BLOCK_LIMIT:,} bytes"
        if self.codec is ZLIB and self.members > 1:
            return f"it reads only the first of the {self.members} zlib streams"
        if self.codec is GZIP and self.members > 1:
            return f"it can silently lose records between the {self.members} gzip members"
        return None

    def as_json(self) -> dict[str, object]:
        obstacle = self.tensorflow_obstacle()
        return {
            "path": self.path,
            "codec": self.codec.name,
            "records": self.records,
            "bytes": self.size,
            "uncompressed_bytes": self.framed_bytes,
            "tensorflow": {
                "readable": obstacle is None,
                "compression_type": None if obstacle else self.codec.tensorflow_name,
                "reason": obstacle,
            },
        }


@dataclass(frozen=True)
class WatchingReader(Reader):
    """A Reader that records in `facts` how the file is stored. The caller adds the records."""

    facts: FileFacts = field(default_factory=lambda: FileFacts(""))

    def _checked(self, unframer: Unframer, part: FileRange) -> Iterator[Records | Damage]:
        for item in super()._checked(unframer, part):
            self.facts.is_other_format = unframer.lookalike is not None
            yield item

    def _decompress(self, codec: Codec, head: bytes, source: ByteStream) -> Iterator[Bytes]:
        facts = self.facts
        facts.codec, facts.snappy_form = codec, snappy.form_of(head)
        for chunk in super()._decompress(codec, head, source):
            facts.members += chunk is END_OF_MEMBER
            facts.largest_chunk = max(facts.largest_chunk, len(chunk))
            facts.size = source.position
            yield chunk
        facts.size = source.position


@dataclass
class Findings:
    """What a file, or a range of it, turned out to hold."""

    facts: FileFacts
    survey: FeatureSurvey | None
    problem: RowError | None = None  # the error for the first record that the survey refused

    def add(self, later: "Findings") -> None:
        self.facts.records += later.facts.records
        self.facts.framed_bytes += later.facts.framed_bytes
        self.problem = self.problem or later.problem
        if self.survey and later.survey and not self.problem:
            self.survey.merge(later.survey)
            self.problem = self.survey.excess(self.facts.path)


def read_range(part: FileRange, facts: FileFacts, reader: Reader) -> Generator[Records, None, None]:
    """Yields a range's batches of records, and fills in `facts` while it reads."""
    watching = WatchingReader(**vars(reader), facts=facts)
    for records in without_damage(watching.read(part), log_damage):
        facts.add(records)
        yield records


def read_all(
    files: Sequence[Match], reader: Reader, new_survey: Callable[[], FeatureSurvey] | None = None
) -> Generator[Findings, None, None]:
    """Reads the files side by side, and yields the findings of each in order."""

    def read(part: FileRange, ahead: bool = True) -> Findings:
        found = Findings(FileFacts(part.path), new_survey() if new_survey else None)
        row = part.first_record
        source = read_range(part, found.facts, reader)
        with closing(read_ahead(source) if ahead else source) as batches:
            for records in batches:
                launcher.raise_if_stopped()
                try:
                    if found.survey and not found.problem:
                        found.survey.add(records, part.path)
                except RowError as error:
                    found.problem = error.moved(row + error.row, part.path)
                row += len(records)
        return found

    # Splitting may read a file once more, so files are split only if cores would be idle.
    may_split = usable_cores() > 1 and len(files) < 4 * usable_cores()
    with Launcher() as launcher:
        splitting = [launcher.submit(partial(_ranges, reader, may_split, file)) for file in files]
        ranges = [future.result() for future in splitting]
        # A pipe, which has no size, may stall. It is read on this thread, as no other thread can be
        # interrupted.
        shared = [
            part for file, parts in zip(files, ranges, strict=True) if file.size for part in parts
        ]
        reading = deque(launcher.submit(partial(read, part)) for part in shared)
        for file, (first, *others) in zip(files, ranges, strict=True):
            found = reading.popleft().result() if file.size else read(first, ahead=False)
            for _ in others:
                found.add(reading.popleft().result())
            if first.codec is not None:
                found.facts.codec, found.facts.size = CODECS[first.codec], file.size
            yield found


class Surveyed(NamedTuple):
    """What all the records of some files hold."""

    survey: FeatureSurvey
    counts: dict[str, int]  # each file's records
    lacking: dict[str, list[str]]  # for each file, its folders' keys that no feature of it has


def survey_files(
    files: Sequence[Match], reader: Reader, keys: Collection[str], names: list[str] | None
) -> Surveyed:
    """Reads every record, and surveys the features of these names, or all features for None.

    `keys` are the names of the folder columns.
    """
    total, counts, lacking = FeatureSurvey(names), {}, {}
    with closing(read_all(files, reader, partial(FeatureSurvey, names))) as findings:
        for file, found in zip(files, findings, strict=True):
            survey = found.survey
            assert survey is not None
            total.merge(survey)
            if problem := found.problem or total.excess(file.path):
                raise problem
            counts[file.path] = found.facts.records
            lacking[file.path] = [
                key for key in folder_values(file) if key in keys and not survey.records_with(key)
            ]
    return Surveyed(total, counts, lacking)


def surveyed_description(
    shares: Sequence[Surveyed], folders: Sequence[pa.Field], names: list[str] | None
) -> tuple[Description, dict[str, int]]:
    """Returns what the surveys of all the files show, and each file's count."""
    total, counts, lacking = FeatureSurvey(names), dict[str, int](), dict[str, list[str]]()
    for share in shares:
        total.merge(share.survey)
        if problem := total.excess(next(iter(share.counts), "")):
            raise problem
        counts |= share.counts
        lacking |= share.lacking
    description = inferred(total.features, sum(counts.values()), folders)
    if len(Encoding.of(description.schema).folder_columns) < len(folders):
        description = replace(description, from_folders=lacking)
    return description, counts


def first_features(
    files: Sequence[Match], reader: Reader, names: list[str] | None
) -> FeatureSurvey:
    """Surveys the first batch of records. Any error is left for reading to report."""
    survey = FeatureSurvey(names)
    with suppress(DataError):
        path, records = first_batch(files, reader)
        survey.add(records, path)
    return survey


def first_batch(files: Sequence[Match], reader: Reader) -> tuple[str, Records]:
    """Returns the first batch of records that any of the files has, and that file's path."""
    for file in files:
        for records in without_damage(reader.read(FileRange(file.path))):
            return file.path, records
    return "", as_records([])


def guessed_description(
    files: Sequence[Match], reader: Reader, folders: Sequence[pa.Field], names: list[str] | None
) -> Description | None:
    """Returns the description that the first records show, or None if it cannot be relied on."""
    survey = first_features(files, reader, names)
    description = inferred(survey.features, 0, folders)
    # If a feature has a folder's key as its name, only a whole file shows which gives the column.
    is_shadowed = any(survey.records_with(item.name) for item in folders)
    if description.mixed or is_shadowed or not survey.features:
        return None
    return replace(description, guess=Guess(survey.wanted))


def _ranges(reader: Reader, may_split: bool, file: Match) -> list[FileRange]:
    return reader.split(file.path, file.size, SPLIT_BYTES) if may_split else [FileRange(file.path)]


def counted_files(files: Sequence[Match], reader: Reader) -> list[FileFacts]:
    """Returns each file's facts, from its table of frames if it has one, or else by reading it."""
    stated = storage.map_files(_stated_facts, files, files[0].path) if files else []
    others = [file for file, facts in zip(files, stated, strict=True) if facts is None]
    read = iter(list(read_all(others, reader)))
    return [facts or next(read).facts for facts in stated]


def _stated_facts(file: Match) -> FileFacts | None:
    if (table := stated_table(file.path, file.size)) is None:
        return None
    records, framed_bytes = int(table.records[-1]), int(table.offsets[-1])
    return FileFacts(
        file.path, CODECS[table.codec], records=records, size=file.size, framed_bytes=framed_bytes
    )
