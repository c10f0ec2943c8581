"""What a conversion needs from its input, whatever the input's format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from beam_tfrecord._arrow.origin import Batch

# How many sections a source may look into, to estimate the size of all.
_SAMPLES = 16


@dataclass(frozen=True, slots=True)
class Section:
    """The least that a source can read by itself, such as a Parquet row group."""

    path: str
    rows: int  # exact only after a survey, and 0 where even a guess would cost a read
    size: int  # the bytes that it takes as uncompressed records, going by metadata alone


class Source(Protocol):
    """An input whose files have been matched, opened and checked against each other.

    A source never changes and holds no open file. It must pickle, because each task carries a
    `select`ion of it to a worker, and several threads may read it at once.
    """

    @property
    def schema(self) -> pa.Schema | None:
        """The columns of all files together, or None if the source yields serialized records."""

    @property
    def sections(self) -> Sequence[Section]:
        """The sections, in input order."""

    @property
    def fingerprint(self) -> int:
        """A number that differs if its files are matched again, and are not the same."""

    def with_sections(self, sections: Sequence[Any]) -> "Source":
        """Returns the source of these sections alone, which are its own or a like source's."""

    def needs_survey(self, exact_rows: bool) -> bool:
        """Returns whether `surveyed` would read the input, so that workers should share it."""

    def surveyed(self, exact_rows: bool, raise_if_stopped: Callable[[], None]) -> "Source":
        """Returns the source cut into its smallest sections, with exact row counts if asked."""

    def estimate_bytes(self, measure: Callable[[Batch], int]) -> int:
        """Returns the input's size as uncompressed records, which `measure` gives for a sample."""

    def read(self) -> Iterator[Batch]:
        """Yields the rows of all sections in order, in batches near BATCH_BYTES or smaller.

        Every call yields the same rows. Bad input raises one of our errors, naming the file.
        """


def sample_runs(count: int) -> Iterator[slice]:
    """Cuts `count` sections into a few slices. A slice's first section is its sample."""
    length = max(1, -(-count // _SAMPLES))
    return (slice(start, start + length) for start in range(0, count, length))
