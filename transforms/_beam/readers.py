"""What the transforms that start a pipeline share, and how a sink finds those that feed it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import apache_beam as beam

from beam_tfrecord._checks import name_list
from beam_tfrecord._errors import Error, OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import Patterns, match_files
from beam_tfrecord._output.earlier_runs import Describe, EarlierRuns

from .deferred import Deferred, PathOrProvider, unchanged
from .rounds import GraphJob


class FileReader(beam.PTransform):
    """A base for the transforms that read the files of a pattern."""

    def __init__(self, pattern: PathOrProvider | Sequence[PathOrProvider]) -> None:
        super().__init__()
        self._pattern: Deferred[Patterns] = Deferred(unchanged, pattern)
        self.matched: list[str] | None = None  # its files, if it has looked for them already
        self.reads_by_a_log = False  # and so ignores other files in its folder

    def pipeline_of(self, begin: beam.pvalue.PBegin) -> beam.Pipeline:
        """Returns the pipeline that the transform is applied to. A collection would be ignored."""
        if not isinstance(begin, beam.pvalue.PBegin):
            raise OptionError(
                f"{type(self).__name__} reads files, and takes no collection. Apply it to the "
                "pipeline itself.\nTo write a collection of batches, frames or rows, use "
                "WriteDataset. To read a collection of paths, use ReadAllFromTFRecord."
            )
        return begin.pipeline

    def known_patterns(self) -> list[str]:
        is_usable = self._pattern.is_known and not self.reads_by_a_log
        return list(map(storage.as_path, name_list(self._pattern.get()))) if is_usable else []


def check_output(
    graph_job: GraphJob, elements: beam.PCollection | None = None, describe: Describe | None = None
) -> None:
    """Refuses, while the pipeline is built, a job that would fail or double its `elements`."""
    destination = graph_job.job.destination
    readers = list(_readers_before(elements))
    patterns = [pattern for reader in readers for pattern in reader.known_patterns()]
    may_overlap = _store(destination.root) in map(_store, patterns)
    # This program may be unable to reach an object store, so it asks one only if it must.
    is_wanted = elements is not None and (may_overlap or not storage.is_remote(destination.root))
    if graph_job.late or (destination.may_replace and not is_wanted):
        return
    earlier = EarlierRuns(destination)
    rerun = earlier.rerun(destination.expected_keys, describe)
    earlier.refuse_replacing(rerun.replaced)
    if may_overlap:
        files = [path for reader in readers for path in _files_of(reader)]
        earlier.refuse_own_input(patterns, files, rerun)
    if is_wanted:
        earlier.warn_of_namesakes()


def _store(path: str) -> list[str]:
    return path.split("/")[:3] if storage.is_remote(path) else []


def _files_of(reader: FileReader) -> list[str]:
    if reader.matched is None:
        with suppress(Error):  # The reader reports it when the job runs.
            return [file.path for file in match_files(reader.known_patterns())]
    return reader.matched or []


def _readers_before(elements: beam.PCollection | None) -> Iterator[FileReader]:
    seen, waiting = set(), [elements and elements.producer]
    while waiting:
        step = waiting.pop()
        if step is None or step in seen:
            continue
        seen.add(step)
        if isinstance(step.transform, FileReader):
            yield step.transform
        waiting += [step.parent, *(getattr(value, "producer", None) for value in step.inputs)]
