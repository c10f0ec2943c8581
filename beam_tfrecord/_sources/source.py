"""What a conversion needs from its input, whatever the input's format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import pyarrow as pa

from beam_tfrecord._arrow.origin import Batch

# The most sections that a source samples to estimate its total size.
_SAMPLES = 16


@dataclass(frozen=True, slots=True)
class Section:
    """The smallest unit that a source can read by itself, such as a Parquet row group."""

    path: str
    rows: int  # exact only after a survey, and 0 where even a guess would cost a read
    size: int  # its bytes as uncompressed records, estimated from metadata alone


class Source(Protocol):
    """An input whose files have been matched, opened and checked against each other.

    A source never changes and holds no open file. It must pickle, because each task carries a
    source of its own sections to a worker. Several threads may read it at once.
    """

    @property
    def schema(self) -> pa.Schema | None:
        """The columns of all files together, or None if the source yields serialized records."""

    @property
    def sections(self) -> Sequence[Section]:
        """The sections, in input order."""

    @property
    def fingerprint(self) -> int:
        """A number that changes if the input is matched again and its files have changed."""

    def with_sections(self, sections: Sequence[Any]) -> "Source":
        """Returns a source that reads only these sections.

        They must come from this source or from another of the same input. Each kind of source has
        its own subclass of `Section`.
        """

    def needs_survey(self, exact_rows: bool) -> bool:
        """Returns whether `surveyed` would read the input, which is work to spread over workers."""

    def surveyed(self, exact_rows: bool, raise_if_stopped: Callable[[], None]) -> "Source":
        """Returns the source cut into its smallest sections, with exact row counts if asked."""

    def estimate_bytes(self, measure: Callable[[Batch], int]) -> int:
        """Estimates the input's size as uncompressed records. `measure` gives a batch's size."""

    def read(self) -> Iterator[Batch]:
        """Yields the rows of all sections in order, in batches near BATCH_BYTES or smaller.

        Every call yields the same rows. Bad input raises one of our errors, naming the file.
        """


def sample_slices(count: int) -> Iterator[slice]:
    """Cuts `count` sections into a few slices. The first section of each is its sample."""
    length = max(1, -(-count // _SAMPLES))
    return (slice(start, start + length) for start in range(0, count, length))
