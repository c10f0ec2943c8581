"""Reads our zstd files with TensorFlow's own ops, so that no Python runs in the graph.

The files' tables are read beforehand, and become constants. zstd's checksums cover every record and
its framing, and the lengths.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf
import zstandard

from beam_tfrecord._arrow.arrays import Indices, offsets_of
from beam_tfrecord._arrow.records import FRAMING_BYTES
from beam_tfrecord._codecs import record_lengths
from beam_tfrecord._codecs.plain import HEADER_BYTES
from beam_tfrecord._codecs.seek_table import SeekTable
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import Match
from beam_tfrecord._tfrecord.ranges import stated_table

_as_it_is = tf.autograph.experimental.do_not_convert
_FRAMES_AT_ONCE = 2
_LEAST_BLOCK_BYTES = 256


def can_decode_zstd() -> bool:
    with tf.init_scope():
        return bool(tf.executing_eagerly()) and _decodes_a_sample()


@cache
def _decodes_a_sample() -> bool:
    try:
        return bool(tf.io.decode_compressed(zstandard.compress(b"x"), "ZSTD").numpy() == b"x")
    except tf.errors.OpError:
        return False


def file_reader(files: Sequence[Match]) -> Callable[[tf.Tensor], tf.data.Dataset] | None:
    """Returns what reads the file of a number as batches, if the ops can read them all."""
    if not files or not _has_lengths(_table(files[0])) or not can_decode_zstd():
        return None
    tables = storage.map_files(_table, files, files[0].path)
    if not all(map(_has_lengths, tables)):
        return None
    rows = [_frames(table) for table in tables if table]
    frames = tf.constant(np.concatenate(rows))
    firsts = tf.constant(offsets_of(np.array(list(map(len, rows)))))
    paths = tf.constant(
        [storage.absolute(file.path).encode(errors="surrogateescape") for file in files]
    )
    sizes = tf.constant([file.size for file in files], tf.int64)

    def read(number: tf.Tensor) -> tf.data.Dataset:
        path = tf.gather(paths, number)
        stored = _stored(path, sizes[number], frames[firsts[number] : firsts[number + 1]])
        return stored.map(
            _as_it_is(lambda data, frame: _records(data, frame, path)), _FRAMES_AT_ONCE, True
        )

    return read


def _table(file: Match) -> SeekTable | None:
    # TensorFlow has file systems of its own, and by default none for other stores.
    is_in_reach = not storage.is_remote(file.path) or file.path.startswith("gs://")
    return stated_table(file.path, file.size) if is_in_reach else None


def _has_lengths(table: SeekTable | None) -> bool:
    return table is not None and table.lengths_sizes is not None


def _frames(table: SeekTable) -> Indices:
    """Returns a row for each frame: its position and size in the file, and its contents' sizes."""
    stored = table.positions[:-1], np.diff(table.positions)
    contents = table.lengths_sizes, np.diff(table.offsets), np.diff(table.records)
    return np.column_stack([*stored, *contents])  # type: ignore[list-item]


def _stored(path: tf.Tensor, file_size: tf.Tensor, frames: tf.Tensor) -> tf.data.Dataset:
    """Pairs each frame's bytes with its row.

    No op can seek: each reads all that it skips. So the file is read once, in blocks as large as
    its largest frame. A frame then lies within the block where it ends and the one before.
    """
    ends = frames[:, 0] + frames[:, 1]
    block_size = tf.maximum(tf.reduce_max(frames[:, 1]), _LEAST_BLOCK_BYTES)
    first_size = (file_size - 1) % block_size + 1

    def cut_frames(state: tuple[tf.Tensor, tf.Tensor], block: tf.Tensor) -> tuple[Any, Any]:
        previous, end = state
        bounds = tf.searchsorted(ends, tf.stack([end - block_size, end]), "right")
        own = frames[bounds[0] : bounds[1]]
        # A negative position counts from the end.
        stored = tf.strings.substr(previous + block, own[:, 0] - end, own[:, 1])
        return (block, end + block_size), (stored, own)

    blocks = _blocks(path, file_size, first_size, block_size)
    return blocks.scan((tf.constant(b""), first_size), _as_it_is(cut_frames)).unbatch()


def _blocks(
    path: tf.Tensor, file_size: tf.Tensor, first_size: tf.Tensor, block_size: tf.Tensor
) -> tf.data.Dataset:
    """Reads a file in blocks, and fails if its size has changed."""
    rest = file_size - first_size
    first = tf.data.FixedLengthRecordDataset(path, first_size, 0, rest, buffer_size=first_size)
    later = tf.data.FixedLengthRecordDataset(path, block_size, first_size, buffer_size=block_size)
    counted = tf.data.experimental.assert_cardinality(1 + rest // block_size)
    return first.concatenate(later).apply(counted)


def _records(stored: tf.Tensor, frame: tf.Tensor, path: tf.Tensor) -> tf.Tensor:
    position, size, lengths_size, framed_size, count = tf.unstack(frame, 5)
    message = [path, "has a damaged zstd frame at this offset. Restore the file.", position]
    end, header_size = size - lengths_size, tf.constant(record_lengths.HEADER.size, tf.int64)
    header = tf.io.decode_raw(tf.strings.substr(stored, end, header_size), tf.int32)
    expected = tf.stack([record_lengths.MAGIC, tf.cast(lengths_size - header_size, tf.int32)])
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(header == expected), message)]):
        inner = tf.strings.substr(stored, end + header_size, lengths_size)
    lengths = tf.cast(tf.io.decode_raw(_decoded(inner, 4 * count, message), tf.int32), tf.int64)
    lengths = tf.reshape(lengths, [-1])
    framed = _decoded(tf.strings.substr(stored, tf.zeros_like(end), end), framed_size, message)
    spans = lengths + FRAMING_BYTES
    with tf.control_dependencies(
        [tf.debugging.Assert(tf.reduce_sum(spans) == framed_size, message)]
    ):
        return tf.strings.substr(framed, tf.cumsum(spans, exclusive=True) + HEADER_BYTES, lengths)


def _decoded(frame: tf.Tensor, size: tf.Tensor, message: list[object]) -> tf.Tensor:
    """Decompresses a frame, if it has a checksum and states this size.

    TensorFlow would allocate any size that a damaged header states, and crash.
    """
    head = tf.cast(
        tf.io.decode_raw(tf.strings.substr(frame, 0, 10), tf.uint8, fixed_length=10), tf.int64
    )
    # The fifth byte tells how wide the size is, whether a window's byte precedes it, and more.
    wide, is_single = head[4] // 64, head[4] // 32 % 2
    weights = tf.constant(
        [[1, 0, 0, 0], [1, 1 << 8, 0, 0], [1, 1 << 8, 1 << 16, 1 << 24], [0] * 4], tf.int64
    )
    stated = tf.reduce_sum(head[6 - is_single :][:4] * weights[wide]) + 256 * (wide % 2)
    is_usual = (head[4] % 8 == 4) & (wide < 3) & (wide + is_single > 0)
    with tf.control_dependencies([tf.debugging.Assert(is_usual & (stated == size), message)]):
        return tf.io.decode_compressed(tf.identity(frame), "ZSTD")
