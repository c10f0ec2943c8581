"""Reports Beam's metrics: counters, which docs/transforms.md lists, and the lineage of files."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from apache_beam.io.filesystems import FileSystems
from apache_beam.metrics import Metrics

from beam_tfrecord._files.patterns import Patterns, paths_of
from beam_tfrecord._output.destination import Destination
from beam_tfrecord._sources.bigquery.service import SCHEME

NAMESPACE = "beam_tfrecord"

_T = TypeVar("_T")
# Beam's own sink reports more files than this as one glob.
_MOST_NAMED_FILES = 10
# The oldest Beam that we support has no lineage for files.
_HAS_LINEAGE = hasattr(FileSystems, "report_source_lineage")


def count(name: str, amount: int = 1) -> None:
    Metrics.counter(NAMESPACE, name).inc(amount)


def count_tally(result: _T, amounts: dict[str, int]) -> _T:
    """Takes what `tallied` returns, counts the amounts, and returns the result."""
    for name, amount in amounts.items():
        count(name, amount)
    return result


def report_read(patterns: Patterns) -> None:
    if _HAS_LINEAGE:
        for pattern in paths_of(patterns):
            if not pattern.startswith(SCHEME):
                FileSystems.report_source_lineage(_as_text(pattern))


def report_written(paths: Sequence[str], destination: Destination) -> None:
    if _HAS_LINEAGE:
        for path in paths if len(paths) <= _MOST_NAMED_FILES else _shortened(paths, destination):
            FileSystems.report_sink_lineage(_as_text(path))


def _as_text(path: str) -> str:
    """Escapes any bytes of a name that are not UTF-8, which a metric cannot hold."""
    return path.encode(errors="backslashreplace").decode()


def _shortened(paths: Sequence[str], destination: Destination) -> Iterable[str]:
    """Yields globs in place of the paths, except for a split that has only a few files."""
    if destination.partition_by:
        yield f"{destination.root}*"
    for names in map(destination.names_of, destination.expected_keys):
        of_split = list(filter(names.holds, paths))
        yield from of_split if len(of_split) <= _MOST_NAMED_FILES else [names.glob(len(of_split))]
