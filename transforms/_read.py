"""Reads the TFRecord files that a pattern matches."""

from collections.abc import Sequence

import apache_beam as beam
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._arrow.records import MAX_RECORD_BYTES
from beam_tfrecord._files.matching import Patterns, match_files
from beam_tfrecord._tfrecord.ranges import SPLIT_BYTES
from beam_tfrecord._tfrecord.reader import Reader

from ._beam.coders import BYTES_CODER
from ._beam.deferred import Deferred, PathOrProvider
from ._beam.lineage import report_read
from ._beam.read_files import FileReading, matched_files
from ._beam.readers import FileReader
from ._beam.tagged import SeveralOutputs


class ReadFromTFRecord(FileReader):
    """Reads TFRecord files of any codec, checking every CRC. It can replace Beam's own.

    Example:
      ```python
      records = pipeline | ReadFromTFRecord("out/rides.tfrecord@4.zst")
      ```

    Args:
      file_pattern: A file, glob, folder, comma list or `name@N.ext`, or a list of them.
      coder: Decodes each record. Records stay in batches only with the default.
      compression_type: A codec's name, to insist on it. By default it is decided for each file.
      validate: Whether it is an error if no file matches. This is checked while the pipeline is
        built, if the pattern is known then.
      with_filename: Whether to emit `(path, record)` pairs.
      skip_damaged: Whether to skip damage in place of failing. The transform then returns a
        `GoodAndBad`: the records, and a `Damage` for each loss.
      max_record_bytes: A longer record counts as damage. Default: 2 GiB.
      redistribute: Whether to spread batches over the workers after reading, so that one large
        gzip file does not pin the next steps to one worker. It costs a shuffle.
      split_bytes: The size, before compression, of the ranges that large uncompressed and zstd
        files are read in.
    """

    def __init__(
        self,
        file_pattern: PathOrProvider | Sequence[PathOrProvider],
        coder: beam.coders.Coder = BYTES_CODER,
        compression_type: str = "auto",
        validate: bool = True,
        *,
        with_filename: bool = False,
        skip_damaged: bool = False,
        max_record_bytes: int = MAX_RECORD_BYTES,
        redistribute: bool = False,
        split_bytes: int = SPLIT_BYTES,
    ) -> None:
        super().__init__(file_pattern)
        reader = Reader(
            compression_type, max_record_bytes, skip_damaged=skip_damaged, widens_batches=True
        )
        self._reading = FileReading(reader, coder, with_filename, redistribute, split_bytes)
        self._validate = validate
        if validate and self._pattern.is_known:
            self.matched = [file.path for file in match_files(self._pattern.get())]

    def display_data(self) -> dict[str, object]:
        return {"pattern": str(self._pattern), **self._reading.display_data()}

    def expand(self, begin: beam.pvalue.PBegin) -> SeveralOutputs:
        files = (
            self.pipeline_of(begin)
            | "Start" >> beam.Impulse()
            | "Match"
            >> beam.FlatMap(_match, self._pattern, not self._validate).with_output_types(
                tuple[str, int]
            )
        )
        return self._reading.expand(self, files)


@no_annotations
def _match(_: bytes, pattern: Deferred[Patterns], allow_none: bool) -> list[tuple[str, int]]:
    files = matched_files(pattern.get(), allow_none)
    report_read(pattern.get())
    return files
