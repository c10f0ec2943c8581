"""A data set of serialized records, in any codec."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from beam_tfrecord._arrow.arrays import byte_strings
from beam_tfrecord._codecs import ZSTD
from beam_tfrecord._codecs.choice import codec_named
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files.matching import Match, match_files
from beam_tfrecord._options import check_count
from beam_tfrecord._read_ahead import read_ahead
from beam_tfrecord._tfrecord.ranges import FileRange
from beam_tfrecord._tfrecord.reader import Reader, without_damage

from . import zstd_ops
from .generators import cut, from_generator

_BATCH_BYTES = 2 << 20


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def TFRecordDataset(
    filenames: Any,
    compression_type: Any = "auto",
    buffer_size: Any = None,
    num_parallel_reads: Any = None,
    name: str | None = None,
) -> tf.data.Dataset:
    """Returns a data set of serialized records, like `tf.data.TFRecordDataset` for any codec.

    Our zstd files are read by TensorFlow's own ops, where it has them and the files' names are
    known now. Any others are read in Python. Each argument but `name` may be a tensor.

    Args:
      filenames: A path or pattern, a list or string tensor of them, or a data set of them.
      compression_type: The codec that every file must have: one of TensorFlow's names, or
        another such as "ZSTD". By default it is detected for each file.
      buffer_size: About how many bytes of records Python hands over at once.
      num_parallel_reads: How many files to read at once, taking a record from each in turn; or
        `tf.data.AUTOTUNE`. By default they are read one after another.
      name: The name of the tf.data operation.
    """
    codec, buffer_size, parallel = map(_known, (compression_type, buffer_size, num_parallel_reads))
    if tf.is_tensor(buffer_size) or buffer_size == tf.data.AUTOTUNE:
        buffer_size = None  # It changes no record.
    check_count("buffer_size", buffer_size, least=0)
    if not tf.is_tensor(parallel) and parallel != tf.data.AUTOTUNE:
        check_count("num_parallel_reads", parallel)
    may_be_zstd = not tf.is_tensor(codec) and codec_named(codec) in (None, ZSTD)

    files = _matched(filenames)
    read = zstd_ops.file_reader(files) if files and may_be_zstd else None
    if files and read:
        sources = tf.data.Dataset.from_tensor_slices(tf.range(len(files), dtype=tf.int64))
    else:
        sources = _names(filenames if files is None else [os.fsencode(file.path) for file in files])
        read = _python_reader("auto" if codec is None else codec, buffer_size or _BATCH_BYTES)
    as_it_is = tf.autograph.experimental.do_not_convert
    if parallel is None:
        return sources.flat_map(as_it_is(read)).unbatch(name=name)
    cycle = None if not tf.is_tensor(parallel) and parallel == tf.data.AUTOTUNE else parallel
    each = as_it_is(lambda source: read(source).unbatch())
    return sources.interleave(each, cycle, num_parallel_calls=parallel, name=name)


def _known(value: Any) -> Any:
    """Returns an argument as Python's own type, unless it is a tensor that has no value yet."""
    if tf.is_tensor(value) and (known := tf.get_static_value(value)) is not None:
        value = known
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return os.fsdecode(value) if isinstance(value, bytes) else value


def _matched(filenames: Any) -> list[Match] | None:
    """Matches the files now if their names are known, so that a wrong path fails here."""
    if isinstance(filenames, tf.data.Dataset):
        return None
    patterns = list(map(_known, tf.nest.flatten(_known(filenames))))
    if any(map(tf.is_tensor, patterns)):
        return None
    return [file for item in tf.nest.flatten(patterns) for file in match_files(os.fsdecode(item))]


def _names(filenames: Any) -> tf.data.Dataset:
    if not isinstance(filenames, tf.data.Dataset):
        names = tf.reshape(tf.convert_to_tensor(filenames, tf.string), [-1])
        return tf.data.Dataset.from_tensor_slices(names)
    spec = filenames.element_spec
    if not (
        isinstance(spec, tf.TensorSpec) and spec.is_compatible_with(tf.TensorSpec([], tf.string))
    ):
        raise OptionError(f"A data set of file names must hold strings, not {spec}.")
    return filenames


def _python_reader(codec: Any, batch_bytes: int) -> Callable[[tf.Tensor], tf.data.Dataset]:
    def chunks(pattern: bytes, codec: bytes) -> Iterator[tuple[Any, Any, Any]]:
        reader = Reader(codec.decode(), batch_bytes=batch_bytes)
        for file in match_files(os.fsdecode(pattern)):
            for records in read_ahead(without_damage(reader.read(FileRange(file.path)))):
                offsets, data = byte_strings(records)
                used = np.frombuffer(data, np.uint8)[: offsets[-1]]
                yield used, offsets[:-1] - offsets[-1], np.diff(offsets)

    def read(pattern: tf.Tensor) -> tf.data.Dataset:
        positions = tf.TensorSpec([None], tf.int64)
        signature = (tf.TensorSpec([None], tf.uint8), positions, positions)
        # One buffer and its offsets cross from Python; TensorFlow cuts the records out.
        return from_generator(chunks, signature, pattern, codec).prefetch(2).map(cut)

    return read
