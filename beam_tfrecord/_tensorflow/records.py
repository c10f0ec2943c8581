"""A data set of serialized records, in any codec."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from beam_tfrecord._arrow.arrays import Indices, byte_strings
from beam_tfrecord._codecs import ZSTD
from beam_tfrecord._codecs.choice import codec_named
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import open_records
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files.patterns import Match, Patterns, match
from beam_tfrecord._options import check_count
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._tfrecord.ranges import FileRange
from beam_tfrecord._tfrecord.reader import Reader, without_damage

from . import zstd_ops
from .generators import cut_strings, from_generator

_BATCH_BYTES = 2 << 20
_OpenData: TypeAlias = Callable[[Patterns], Dataset]


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def TFRecordDataset(
    filenames: Patterns | tf.Tensor | tf.data.Dataset,
    compression_type: str | tf.Tensor | None = "auto",
    buffer_size: int | tf.Tensor | None = None,
    num_parallel_reads: int | tf.Tensor | None = None,
    name: str | None = None,
    *,
    split: str | None = None,
    allow_incomplete: bool = False,
) -> tf.data.Dataset:
    """Returns a data set of serialized records, like `tf.data.TFRecordDataset` for any codec.

    Our zstd files are read by TensorFlow's own ops, where it has them and the files' names are
    known now. Any others are read in Python. Each of the first four arguments may be a tensor.

    Args:
      filenames: A path or pattern, a list or string tensor of them, or a data set of them.
      compression_type: The codec that every file must have: one of TensorFlow's names, or
        another such as "ZSTD". By default it is detected for each file.
      buffer_size: About how many bytes of records Python hands over at once.
      num_parallel_reads: How many files to read at once, taking a record from each in turn; or
        `tf.data.AUTOTUNE`. By default they are read one after another.
      name: The name of the tf.data operation.
      split: The split to read, or "all". It is needed if the files have several. Names that come
        as a data set, or as tensors with no value yet, are each opened by themselves.
      allow_incomplete: Whether to read what is there of a data set that is not whole.
    """
    codec, buffer_size, parallel = map(
        _static_value, (compression_type, buffer_size, num_parallel_reads)
    )
    if tf.is_tensor(buffer_size) or buffer_size == tf.data.AUTOTUNE:
        buffer_size = None  # The size affects no record, so the default will do.
    check_count("buffer_size", buffer_size, least=0)
    if not tf.is_tensor(parallel) and parallel != tf.data.AUTOTUNE:
        check_count("num_parallel_reads", parallel)
    may_be_zstd = not tf.is_tensor(codec) and codec_named(codec) in (None, ZSTD)

    open_data = partial(open_records, split=split, allow_incomplete=allow_incomplete)
    files = _match_now(filenames, open_data)
    if files and may_be_zstd and (by_ops := zstd_ops.file_reader(files)):
        sources, read = by_ops
    else:
        sources = _dataset_of_names(
            filenames if files is None else [os.fsencode(file.path) for file in files]
        )
        codec, size = "auto" if codec is None else codec, buffer_size or _BATCH_BYTES
        read = _python_reader(codec, size, open_data if files is None else None)
    no_autograph = tf.autograph.experimental.do_not_convert
    if parallel is None:
        return sources.flat_map(no_autograph(read)).unbatch(name=name)
    cycle = None if not tf.is_tensor(parallel) and parallel == tf.data.AUTOTUNE else parallel
    each = no_autograph(lambda source: read(source).unbatch())
    return sources.interleave(each, cycle, num_parallel_calls=parallel, name=name)


def _static_value(value: Any) -> Any:
    """Returns an argument as Python's own type, unless it is a tensor that has no value yet."""
    if tf.is_tensor(value) and (known := tf.get_static_value(value)) is not None:
        value = known
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return os.fsdecode(value) if isinstance(value, bytes) else value


def _match_now(filenames: object, open_data: _OpenData) -> Sequence[Match] | None:
    """Matches the files now if their names are known, so that a wrong path fails here."""
    if isinstance(filenames, tf.data.Dataset):
        return None
    if isinstance(filenames, Dataset):
        return open_data(filenames).matches
    patterns = list(map(_static_value, tf.nest.flatten(_static_value(filenames))))
    if any(map(tf.is_tensor, patterns)):
        return None
    paths = list(map(os.fsdecode, tf.nest.flatten(patterns)))
    files = open_data(paths).matches if paths else []
    if len(paths) < 2:
        return files
    # As in TensorFlow, a file that is named twice is read twice.
    chosen = {os.path.realpath(file.path) for file in files}
    named = (file for path in paths for file in match(path, allow_gaps=True).files)
    return [file for file in named if os.path.realpath(file.path) in chosen]


def _dataset_of_names(filenames: object) -> tf.data.Dataset:
    if not isinstance(filenames, tf.data.Dataset):
        names = tf.reshape(tf.convert_to_tensor(filenames, tf.string), [-1])
        return tf.data.Dataset.from_tensor_slices(names)
    spec = filenames.element_spec
    if not (
        isinstance(spec, tf.TensorSpec) and spec.is_compatible_with(tf.TensorSpec([], tf.string))
    ):
        raise OptionError(f"A data set of file names must hold strings, not {spec}.")
    return filenames


def _python_reader(
    codec: str | tf.Tensor, batch_bytes: int, open_data: _OpenData | None
) -> Callable[[tf.Tensor], tf.data.Dataset]:
    """Returns a function that reads one name in Python, as a data set of batches of records.

    With `open_data` the name is a pattern to open. Without it, the name is the path of a file that
    has been checked already.
    """

    def chunks(
        pattern: bytes, codec: bytes
    ) -> Iterator[tuple[NDArray[np.uint8], Indices, Indices]]:
        reader = Reader(codec.decode(), batch_bytes=batch_bytes)
        name = os.fsdecode(pattern)
        for path in [file.path for file in open_data(name).matches] if open_data else [name]:
            for records in read_ahead(without_damage(reader.read(FileRange(path)))):
                offsets, data = byte_strings(records)
                used = np.frombuffer(data, np.uint8)[: offsets[-1]]
                yield used, offsets[:-1] - offsets[-1], np.diff(offsets)

    def read(pattern: tf.Tensor) -> tf.data.Dataset:
        positions = tf.TensorSpec([None], tf.int64)
        signature = (tf.TensorSpec([None], tf.uint8), positions, positions)
        # One buffer and its offsets cross from Python; TensorFlow cuts the records out.
        return from_generator(chunks, signature, pattern, codec).prefetch(2).map(cut_strings)

    return read
