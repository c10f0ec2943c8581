"""TFRecord files as a source of serialized records."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from beam_tfrecord._arrow.origin import UNKNOWN_ROW, Batch, Origin
from beam_tfrecord._arrow.records import framed_bytes
from beam_tfrecord._errors import Damage
from beam_tfrecord._files.matching import Match
from beam_tfrecord._tfrecord.ranges import SPLIT_BYTES, FileRange, compression_ratio
from beam_tfrecord._tfrecord.reader import Reader, log_damage, without_damage

from .changes import Version
from .options import DamageOptions
from .source import Part, sample_runs


def damage_reader(options: DamageOptions) -> Reader:
    limit, skips = options["max_record_bytes"], options["skip_damaged"]
    return Reader(max_record_bytes=limit, skip_damaged=skips, widens_batches=True)


@dataclass(frozen=True)
class RangePart(Part):
    """A range of a file, or a whole file. The `size` of a whole file is its size on disk."""

    range: FileRange
    version: Version  # of the file, when its ranges and counts were found


@dataclass(frozen=True)
class TFRecordSource:
    """A `Source` whose parts are whole files. A survey cuts those that it can into ranges."""

    reader: Reader
    parts: Sequence[RangePart]
    is_split: bool = False
    is_counted: bool = False
    schema: None = None

    @classmethod
    def open(cls, files: Sequence[Match], reader: Reader) -> "TFRecordSource":
        parts = [
            RangePart(file.path, 0, file.size, FileRange(file.path), Version(file.path, file.size))
            for file in files
        ]
        return cls(reader, parts)

    def with_parts(self, parts: Sequence[RangePart]) -> "TFRecordSource":
        return replace(self, parts=parts)

    def needs_survey(self, exact_rows: bool) -> bool:
        return not self.is_split or (exact_rows and not self.is_counted)

    def surveyed(self, exact_rows: bool, raise_if_stopped: Callable[[], None]) -> "TFRecordSource":
        parts = self.parts
        if not self.is_split:
            parts = [part for file in parts for part in self._split(file)]
        if exact_rows and not self.is_counted:
            parts = [self._counted(part, raise_if_stopped) for part in parts]
        return TFRecordSource(self.reader, parts, True, exact_rows or self.is_counted)

    def _split(self, file: RangePart) -> list[RangePart]:
        ranges = self.reader.split(file.path, file.size, SPLIT_BYTES)
        if len(ranges) == 1:
            return [file]
        version = file.version.with_checksum()
        return [
            RangePart(file.path, span.records or 0, SPLIT_BYTES, span, version) for span in ranges
        ]

    def _counted(self, part: RangePart, raise_if_stopped: Callable[[], None]) -> RangePart:
        if part.range.records is not None and not self.reader.skip_damaged:
            return part
        version, rows, size = part.version.with_checksum(), 0, 0
        damage: deque[Damage] = deque(maxlen=1)
        for records in without_damage(self.reader.read(part.range), damage.append):
            raise_if_stopped()
            rows, size = rows + len(records), size + framed_bytes(records)
        if not rows and damage:  # No task may read this part, and report it.
            log_damage(damage[0])
        return replace(part, rows=rows, size=size, version=version)

    def estimate_bytes(self) -> int:
        size = sum(part.size for part in self.parts if part.range.codec)
        whole_files = [part for part in self.parts if not part.range.codec]
        for run in sample_runs(len(whole_files)):
            parts = whole_files[run]
            ratio = compression_ratio(parts[0].path, self.reader.compression_type)
            size += int(ratio * sum(part.size for part in parts))
        return size

    def read(self) -> Iterator[Batch]:
        for version, parts in groupby(self.parts, key=lambda part: part.version):
            with version.unchanged():
                for part in parts:
                    yield from self._read_range(part.range)

    def _read_range(self, part: FileRange) -> Iterator[Batch]:
        origin = Origin(part.path, part.first_record)
        for item in self.reader.read(part):
            if isinstance(item, Damage):
                log_damage(item)
                origin = Origin(part.path, UNKNOWN_ROW)
            else:
                yield Batch(item, origin)
                origin = origin.from_row(len(item))
