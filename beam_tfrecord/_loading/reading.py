"""Reads files side by side, to count their records and survey their features."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from beam_tfrecord._arrow.records import Records
from beam_tfrecord._codecs import CODECS
from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._errors import RowError
from beam_tfrecord._example.survey import Survey
from beam_tfrecord._files.matching import Match
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._supervisor import Launcher
from beam_tfrecord._tfrecord.ranges import SPLIT_BYTES, FileRange
from beam_tfrecord._tfrecord.reader import Reader, log_damage, without_damage

from .file_facts import FileFacts, WatchingReader


@dataclass
class Findings:
    """What a file, or a range of one, turned out to hold."""

    facts: FileFacts
    survey: Survey | None
    problem: RowError | None = None  # with the first record that the survey could not take

    def add(self, later: "Findings") -> None:
        self.facts.records += later.facts.records
        self.facts.framed_bytes += later.facts.framed_bytes
        self.problem = self.problem or later.problem
        if self.survey and later.survey and not self.problem:
            self.survey.merge(later.survey)
            self.problem = self.survey.excess(self.facts.path)


def read_range(part: FileRange, facts: FileFacts, reader: Reader) -> Generator[Records, None, None]:
    """Yields the records, and fills in the facts on the way."""
    watching = WatchingReader(**vars(reader), facts=facts)
    for records in without_damage(watching.read(part), log_damage):
        facts.add(records)
        yield records


def read_all(
    files: Sequence[Match], reader: Reader, new_survey: Callable[[], Survey] | None = None
) -> Generator[Findings, None, None]:
    """Reads the files side by side, and yields the findings of each in order."""

    def read(part: FileRange, ahead: bool = True) -> Findings:
        found = Findings(FileFacts(part.path), new_survey() if new_survey else None)
        row = part.first_record
        own = read_range(part, found.facts, reader)
        with closing(read_ahead(own) if ahead else own) as batches:
            for records in batches:
                launcher.raise_if_stopped()
                try:
                    if found.survey and not found.problem:
                        found.survey.add(records, part.path)
                except RowError as error:
                    found.problem = error.moved(row + error.row, part.path)
                row += len(records)
        return found

    # Splitting may read a file once more, so it is only for cores that would be idle.
    splits = usable_cores() > 1 and len(files) < 4 * usable_cores()
    with Launcher() as launcher:
        splitting = [launcher.submit(partial(_ranges, reader, splits, file)) for file in files]
        ranges = [future.result() for future in splitting]
        # A pipe has no size, and may stall. Only this thread can then be interrupted.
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


def _ranges(reader: Reader, splits: bool, file: Match) -> list[FileRange]:
    return reader.split(file.path, file.size, SPLIT_BYTES) if splits else [FileRange(file.path)]
