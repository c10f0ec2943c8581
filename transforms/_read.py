"""Reads the TFRecord files that a pattern, or a PCollection of patterns, matches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._arrow.records import MAX_RECORD_BYTES, as_list, framed_bytes
from beam_tfrecord._dataset.finder import open_records
from beam_tfrecord._errors import Damage
from beam_tfrecord._files.patterns import Patterns
from beam_tfrecord._files.splits import ALL
from beam_tfrecord._options import check_count
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._tfrecord.ranges import SPLIT_BYTES, FileRange
from beam_tfrecord._tfrecord.reader import Reader

from ._beam.blocks import BYTES_CODER, Block, BlockCoder, KeyedBlock, from_blocks, is_plain_bytes
from ._beam.dead_letters import BAD, GoodAndBad
from ._beam.deferred import Deferred, PathOrProvider
from ._beam.metrics import count, report_read
from ._beam.outputs import SeveralOutputs, apply_tagged, with_workarounds
from ._beam.readers import FileReader, link_paths
from ._beam.runners import distribute
from ._beam.worker_files import beside_the_graph

_Sized: TypeAlias = tuple[FileRange, int]  # a range, and its size as stored
_MatchFiles: TypeAlias = Callable[[Patterns], list[tuple[str, int]]]


class ReadFromTFRecord(FileReader):
    """Reads TFRecord files of any codec, checking every CRC. It can replace Beam's own.

    Example:
      ```python
      records = pipeline | ReadFromTFRecord("out/rides.tfrecord@4.zst")
      ```

    Args:
      file_pattern: A file, glob, folder, comma list or `name@N.ext`, or a list of them; or a
        `Dataset`.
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
      split_bytes: The size, before compression, of the ranges that large uncompressed files,
        and our gzip and zstd files, are read in.
      split: The split to read. With None, it is an error if the files have several.
      allow_incomplete: Whether to read what is there of a data set that is not whole.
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
        split: str | None = ALL,
        allow_incomplete: bool = False,
    ) -> None:
        super().__init__(file_pattern)
        reader = Reader(
            compression_type, max_record_bytes, skip_damaged=skip_damaged, widens_batches=True
        )
        self._reading = _FileReading(reader, coder, with_filename, redistribute, split_bytes)
        self._match = partial(_matched_files, reader, split, allow_incomplete, not validate)
        if validate and self._pattern.is_known:
            self.matched = [path for path, _ in self._match(self._pattern.get())]

    def display_data(self) -> dict[str, object]:
        return {"pattern": str(self._pattern), **self._reading.display_data()}

    def expand(self, begin: beam.pvalue.PBegin) -> SeveralOutputs:
        pipeline = self.pipeline_of(begin)
        matching = beam.FlatMap(_match, beside_the_graph(pipeline, self._pattern), self._match)
        files = (
            pipeline
            | "Start" >> beam.Impulse()
            | "Match" >> matching.with_output_types(tuple[str, int])
        )
        return self._reading.expand(self, files)


@no_annotations
def _match(_: bytes, pattern: Deferred[Patterns], match: _MatchFiles) -> list[tuple[str, int]]:
    files = match(pattern.get())
    report_read(pattern.get())
    return files


class ReadAllFromTFRecord(beam.PTransform):
    """Reads the TFRecord files of a PCollection of patterns. It can replace Beam's own.

    A pattern that matches nothing gives a warning, not an error. The arguments are as for
    `ReadFromTFRecord`.

    Example:
      ```python
      records = pipeline | beam.Create(["monday/*.gz", "tuesday/*.gz"]) | ReadAllFromTFRecord()
      ```
    """

    def __init__(
        self,
        coder: beam.coders.Coder = BYTES_CODER,
        compression_type: str = "auto",
        with_filename: bool = False,
        *,
        skip_damaged: bool = False,
        max_record_bytes: int = MAX_RECORD_BYTES,
        redistribute: bool = False,
        split_bytes: int = SPLIT_BYTES,
        allow_incomplete: bool = False,
    ) -> None:
        super().__init__()
        reader = Reader(
            compression_type, max_record_bytes, skip_damaged=skip_damaged, widens_batches=True
        )
        self._reading = _FileReading(reader, coder, with_filename, redistribute, split_bytes)
        self._match = partial(_matched_files, reader, ALL, allow_incomplete, True)

    def display_data(self) -> dict[str, object]:
        return self._reading.display_data()

    def expand(self, patterns: beam.PCollection) -> SeveralOutputs:
        return self._reading.expand(
            self,
            patterns
            | "Match"
            >> beam.FlatMap(_match_element, self._match).with_output_types(tuple[str, int]),
        )


@no_annotations
def _match_element(pattern: Any, match: _MatchFiles) -> list[tuple[str, int]]:
    # Beam's own transform also takes the results of fileio.MatchFiles, which have a `path`.
    files = match(getattr(pattern, "path", pattern))
    report_read([path for path, _ in files])
    return files


def _matched_files(
    reader: Reader, split: str | None, allow_incomplete: bool, allow_none: bool, pattern: Patterns
) -> list[tuple[str, int]]:
    """Returns the path and the size of each file."""
    data = open_records(
        pattern, reader, split=split, allow_incomplete=allow_incomplete, allow_none=allow_none
    )
    return [(file.path, file.size) for file in data.matches]


@dataclass(frozen=True)
class _FileReading:
    """How to read files, and what to make of their records."""

    reader: Reader
    coder: beam.coders.Coder
    with_filename: bool
    redistribute: bool
    split_bytes: int

    def __post_init__(self) -> None:
        check_count("split_bytes", self.split_bytes)

    def display_data(self) -> dict[str, object]:
        return {
            "compression": str(self.reader.compression_type),
            "skip_damaged": self.reader.skip_damaged,
        }

    def expand(
        self, transform: beam.PTransform, files: beam.PCollection
    ) -> beam.PCollection | GoodAndBad:
        splitting = beam.FlatMap(_split, self.reader, self.split_bytes).with_output_types(_Sized)
        ranges = distribute(files, "DistributeFiles", itemgetter(1)) | "Split" >> splitting
        ranges = distribute(ranges, "DistributeRanges", itemgetter(1))
        blocks, losses = apply_tagged(
            ranges,
            "Read",
            beam.FlatMap(_read_range, self.reader),
            blocks=KeyedBlock,
            bad=Any,
        )
        if self.redistribute:
            # As bytes, because Reshuffle pickles what it does not know.
            blocks = (
                blocks
                | "Pack" >> beam.Map(_pack).with_output_types(tuple[str, bytes])
                | "Redistribute" >> beam.Reshuffle()
                | "Unpack" >> beam.Map(_unpack).with_output_types(KeyedBlock)
            )
        if self.with_filename or not is_plain_bytes(self.coder):
            records = blocks | "Decode" >> beam.FlatMap(
                _decode, self.coder, self.with_filename
            ).with_output_types(Any)
        else:
            records = from_blocks(blocks | "DropKeys" >> beam.Values())
            link_paths(records, blocks)
        records = with_workarounds(transform, records)
        return GoodAndBad(records, losses) if self.reader.skip_damaged else records


@no_annotations
def _split(file: tuple[str, int], reader: Reader, split_bytes: int) -> list[_Sized]:
    return [
        (file_range, (file_range.end or file[1]) - file_range.start)
        for file_range in reader.split(*file, split_bytes)
    ]


@no_annotations
def _read_range(sized: _Sized, reader: Reader) -> Iterator[KeyedBlock | TaggedOutput]:
    file_range, _ = sized
    count("ranges_read")
    for item in read_ahead(reader.read(file_range)):
        if isinstance(item, Damage):
            count("damage_skipped")
            yield TaggedOutput(BAD, item)
        else:
            count("records_read", len(item))
            count("bytes_after_decompression", framed_bytes(item))
            yield file_range.path, Block(item)


@no_annotations
def _pack(keyed: KeyedBlock) -> tuple[str, bytes]:
    return keyed[0], BlockCoder().encode(keyed[1])


@no_annotations
def _unpack(packed: tuple[str, bytes]) -> KeyedBlock:
    return packed[0], BlockCoder().decode(packed[1])


@no_annotations
def _decode(keyed: KeyedBlock, coder: beam.coders.Coder, with_filename: bool) -> Iterable[Any]:
    path, block = keyed
    values = map(coder.decode, as_list(block.records))
    return ((path, value) for value in values) if with_filename else values
