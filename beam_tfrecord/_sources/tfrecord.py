"""TFRecord files as the input of a conversion."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from beam_tfrecord._arrow.records import Records, framed_bytes
from beam_tfrecord._conversion.tasks import Part
from beam_tfrecord._errors import Damage
from beam_tfrecord._files.matching import Patterns, match_files
from beam_tfrecord._tfrecord.ranges import SPLIT_BYTES, FileRange
from beam_tfrecord._tfrecord.reader import Reader, without_damage

_LOG = logging.getLogger("beam_tfrecord")


def log_damage(damage: Damage) -> None:
    _LOG.warning("skipped: %s", damage)


@dataclass(frozen=True)
class RecordSource:
    patterns: Patterns
    reader: Reader

    def parts(self, count_rows: bool) -> list[Part]:
        parts = []
        for file in match_files(self.patterns):
            for span in self.reader.split(file.path, file.size, SPLIT_BYTES):
                size = file.size if span.codec is None else SPLIT_BYTES
                rows = span.records or 0
                if count_rows and (span.records is None or self.reader.skip_damaged):
                    rows, size = self._count(span)
                parts.append(Part(file.path, span, rows, size))
        return parts

    def _count(self, span: FileRange) -> tuple[int, int]:
        rows = size = 0
        for records in without_damage(self.reader.read(span)):
            rows, size = rows + len(records), size + framed_bytes(records)
        return rows, size

    def read(self, parts: Sequence[Part]) -> Iterator[Records]:
        for part in parts:
            yield from without_damage(self.reader.read(part.where), log_damage)
