"""Reads TFRecord files."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput

from beam_tfrecord._arrow.records import MAX_RECORD_BYTES, as_list, framed_bytes
from beam_tfrecord._checks import check_count
from beam_tfrecord._errors import Damage
from beam_tfrecord._files.matching import Patterns, match_files
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._tfrecord.ranges import SPLIT_BYTES, FileRange
from beam_tfrecord._tfrecord.reader import Reader

from ._beam.blocks import from_blocks, without_keys
from ._beam.coders import Block, BlockCoder
from ._beam.counters import count
from ._beam.dead_letters import BAD, GoodAndBad
from ._beam.deferred import Deferred, PathOrProvider
from ._beam.step import step, with_second_outputs

BYTES_CODER = beam.coders.BytesCoder()


class _ReadFiles(beam.PTransform):
    """What the two public transforms share, from matched files on."""

    def __init__(
        self,
        coder: beam.coders.Coder,
        reader: Reader,
        with_filename: bool,
        redistribute: bool,
        split_bytes: int,
    ) -> None:
        super().__init__()
        check_count("split_bytes", split_bytes)
        self._coder, self._reader, self._with_filename = coder, reader, with_filename
        self._redistribute, self._split_bytes = redistribute, split_bytes

    def display_data(self) -> dict[str, Any]:
        return {
            "compression": str(self._reader.compression_type),
            "skip_damaged": self._reader.skip_damaged,
        }

    def _read(self, files: beam.PCollection) -> beam.PCollection | GoodAndBad:
        ranges = (
            files
            | "DistributeFiles" >> beam.Reshuffle()
            | "Split" >> step(_split, self._reader, self._split_bytes)
            | "DistributeRanges" >> beam.Reshuffle()
        )
        reading = step(_read_range, self._reader, gives=tuple[str, Block], shows=self)
        blocks, losses = with_second_outputs(ranges, "Read", reading, BAD)
        if self._redistribute:
            # As bytes, because Reshuffle pickles what it does not know.
            blocks = (
                blocks
                | "Pack" >> beam.Map(_pack)
                | "Redistribute" >> beam.Reshuffle()
                | "Unpack" >> beam.Map(_unpack)
            )
        if self._with_filename or type(self._coder) is not beam.coders.BytesCoder:
            records = blocks | "Decode" >> step(_decode, self._coder, self._with_filename)
        else:
            records = from_blocks(without_keys(blocks))
        return GoodAndBad(records, losses) if self._reader.skip_damaged else records


class ReadFromTFRecord(_ReadFiles):
    """Reads TFRecord files of any codec, checking every CRC. A drop-in for Beam's.

    Args:
      file_pattern: A file, glob, folder, comma list or `name@N.ext`, or a list of them.
      coder: Decodes each record. Records stay in batches only with the default.
      compression_type: A codec's name, to insist on it. By default it is decided for each file.
      validate: Whether no matching file is an error. It is checked while the pipeline is built,
        if the pattern is known then.
      with_filename: Whether to emit `(path, record)` pairs.
      skip_damaged: Whether to skip damage and not fail. The transform then returns
        `(good, bad)`: the records, and a `Damage` for each loss.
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
        reader = Reader(compression_type, max_record_bytes, skip_damaged=skip_damaged)
        super().__init__(coder, reader, with_filename, redistribute, split_bytes)
        self._pattern, self._validate = Deferred(_unchanged, file_pattern), validate
        if validate and self._pattern.is_known:
            match_files(self._pattern.get())

    def display_data(self) -> dict[str, Any]:
        return {"pattern": str(self._pattern), **super().display_data()}

    def expand(self, begin: beam.pvalue.PBegin) -> Any:
        start = begin.pipeline | "Start" >> beam.Impulse()
        return self._read(
            start | "Match" >> step(_match_deferred, self._pattern, not self._validate)
        )


class ReadAllFromTFRecord(_ReadFiles):
    """Reads the TFRecord files of a PCollection of patterns. A drop-in for Beam's.

    A pattern that matches nothing gives a warning, not an error. The arguments are those of
    `ReadFromTFRecord`.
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
    ) -> None:
        reader = Reader(compression_type, max_record_bytes, skip_damaged=skip_damaged)
        super().__init__(coder, reader, with_filename, redistribute, split_bytes)

    def expand(self, patterns: beam.PCollection) -> Any:
        return self._read(patterns | "Match" >> step(_match, True))


def _unchanged(patterns: Patterns) -> Patterns:
    return patterns


def _match_deferred(
    _: bytes, pattern: Deferred[Patterns], allow_none: bool
) -> list[tuple[str, int]]:
    return _match(pattern.get(), allow_none)


def _match(pattern: Any, allow_none: bool) -> list[tuple[str, int]]:
    # Beam's own takes the results of fileio.MatchFiles too.
    files = match_files(getattr(pattern, "path", pattern), allow_none)
    return [(file.path, file.size) for file in files]


def _split(file: tuple[str, int], reader: Reader, split_bytes: int) -> list[FileRange]:
    return reader.split(*file, split_bytes)


def _read_range(part: FileRange, reader: Reader) -> Iterator[Any]:
    count("ranges_read")
    for item in read_ahead(reader.read(part)):
        if isinstance(item, Damage):
            count("damage_skipped")
            yield TaggedOutput(BAD, item)
        else:
            count("records_read", len(item))
            count("bytes_after_decompression", framed_bytes(item))
            yield part.path, Block(item)


def _pack(named: tuple[str, Block]) -> tuple[str, bytes]:
    return named[0], BlockCoder().encode(named[1])


def _unpack(packed: tuple[str, bytes]) -> tuple[str, Block]:
    return packed[0], BlockCoder().decode(packed[1])


def _decode(
    named: tuple[str, Block], coder: beam.coders.Coder, with_filename: bool
) -> Iterable[Any]:
    path, block = named
    values = map(coder.decode, as_list(block.records))
    return ((path, value) for value in values) if with_filename else values
