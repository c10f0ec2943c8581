"""The main job."""

import inspect
from collections.abc import Mapping as Dict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
from typing_extensions import Unpack

from beam_tfrecord._arrow.records import Records
from beam_tfrecord._errors import OptionError
from beam_tfrecord._example.encode import encode, naming_the_file
from beam_tfrecord._example.mapping import Mapping, MappingOptions
from beam_tfrecord._example.split import Splitter
from beam_tfrecord._sources.table import ParquetSource

from ._beam.conversion import Conversion, conversion_outputs
from ._beam.convert import Convert, Job
from ._beam.deferred import Deferred, PathOrProvider
from ._read_parquet import as_filter, parquet_source
from ._write import IfExists, OutputOptions


@dataclass(frozen=True)
class EncodeAndSplit:
    mapping: Mapping
    splitter: Splitter | None

    def __call__(self, batch: pa.RecordBatch) -> list[Records]:
        records = encode(batch, self.mapping)
        with naming_the_file(batch):
            return self.splitter.split(records) if self.splitter else [records]


def optional_splitter(
    splits: Dict[str, int] | None, key: str | Sequence[str] | None
) -> Splitter | None:
    if splits is None and key is not None:
        raise OptionError("split_key (--split-key) has no effect without splits (--split).")
    return None if splits is None else Splitter.of(splits, key)


class ParquetToTFRecord(Convert):
    """Converts Parquet files to TFRecord files of tf.Examples, and returns their paths.

    Without `shuffle`, the files hold the rows in input order.

    Args:
      pattern: A file, glob or folder, or a list of them.
      output: `o/x.tfrecord.gz` gives `o/x.tfrecord-00000-of-0000N.gz`, in shards of a few
        hundred MB before compression. `o/x.tfrecord@8.gz` gives eight even ones.
      filters: Which rows to keep, as for `ReadParquetBatches`.
      partitions: Whether `key=value` folder names become features.
      sequence_columns: List columns to write as the feature lists of tf.SequenceExamples.
      splits: Names and weights, as for `SplitExamples`. Each split gets a folder: `o/train/`.
      split_key: The feature to split by, or several. Default: the record's bytes.
      shuffle: Whether to mix the rows of each split, as `ShuffleRecords` does.
      seed: The shuffle's seed.
      num_shards: The number of files for each split.
      compression_type: As for `WriteToTFRecord`.
      compression_level: As for `WriteToTFRecord`.
      default_compression: As for `WriteToTFRecord`.
      compression_threads: As for `WriteToTFRecord`.
      max_records_per_shard: As for `WriteToTFRecord`.
      max_bytes_per_shard: As for `WriteToTFRecord`.
      skip_if_empty: As for `WriteToTFRecord`.
      if_exists: As for `WriteToTFRecord`.
      validate: Whether to check that files match while the pipeline is built.
      **mapping: As for `RecordBatchToExamples`.
    """

    def __init__(
        self,
        pattern: PathOrProvider | Sequence[PathOrProvider],
        output: PathOrProvider,
        *,
        filters: Any = None,
        partitions: bool = True,
        sequence_columns: Sequence[str] | None = None,
        splits: Dict[str, int] | None = None,
        split_key: str | Sequence[str] | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        num_shards: int = 0,
        compression_type: str = "auto",
        compression_level: int | None = None,
        default_compression: str = "none",
        compression_threads: int | None = None,
        max_records_per_shard: int | None = None,
        max_bytes_per_shard: int | None = None,
        skip_if_empty: bool = False,
        if_exists: IfExists = "overwrite",
        validate: bool = True,
        **mapping: Unpack[MappingOptions],
    ) -> None:
        options = OutputOptions(
            num_shards or 0,
            compression_type,
            compression_level,
            default_compression,
            compression_threads,
            max_records_per_shard,
            max_bytes_per_shard,
            skip_if_empty,
            if_exists,
        )
        keywords = inspect.getfullargspec(ParquetToTFRecord.__init__).kwonlyargs
        route = EncodeAndSplit(
            Mapping.of(mapping, sequence_columns, keywords), optional_splitter(splits, split_key)
        )
        outputs = Deferred(partial(conversion_outputs, options, tuple(splits or ())), output)
        source = ParquetSource(
            (),
            route.mapping,
            as_filter(filters),
            partitions,
            encodes=True,
            check_leaves=route.splitter.check_key if route.splitter else None,
        )
        conversion = Conversion(parquet_source(pattern, source, validate), route, outputs)
        shards = outputs.get()[0].names.count if outputs.is_known else options.num_shards
        super().__init__(Job({"": conversion}, shards, shuffle, seed))
