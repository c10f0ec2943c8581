"""Reads our zstd files with TensorFlow's own ops, so that no Python runs in the graph.

The files' seek tables are read beforehand, and become constants of the graph. No record's CRC is
checked, because zstd's checksums cover the records, their framing, and the stored lengths.

TensorFlow prepares every op anew for each pass, which takes as long as reading many frames. So as
much as possible is worked out here, in NumPy.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
import zstandard

from beam_tfrecord._arrow.arrays import Indices, offsets_of
from beam_tfrecord._arrow.records import FRAMING_BYTES
from beam_tfrecord._codecs import record_lengths
from beam_tfrecord._codecs.plain import HEADER_BYTES
from beam_tfrecord._codecs.seek_table import SeekTable
from beam_tfrecord._codecs.zstd import HAS_CHECKSUM
from beam_tfrecord._files import storage
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._tfrecord.ranges import stated_table

_no_autograph = tf.autograph.experimental.do_not_convert
_FRAMES_AT_ONCE = 2
_LEAST_BLOCK_BYTES = 256
_WORD_BYTES = 8
_MAGIC_BYTES = 4
# A bit of the byte that follows a zstd frame's magic.
_IS_SINGLE_SEGMENT = 0x20
# The fields of a row of `_frame_rows`, and how many columns each takes.
_ROW = {"starts": 2, "sizes": 2, "words": 5, "masks": 5, "expected": 5, "size": 1, "place": 2}

_Pair: TypeAlias = tuple[tf.Tensor, tf.Tensor]
FileReading: TypeAlias = tuple[tf.data.Dataset, Callable[[dict[str, tf.Tensor]], tf.data.Dataset]]


def can_decode_zstd() -> bool:
    """Returns whether TensorFlow's op decodes zstd. That can be tried only in eager mode."""
    with tf.init_scope():
        return bool(tf.executing_eagerly()) and _decodes_a_sample()


@cache
def _decodes_a_sample() -> bool:
    try:
        return bool(tf.io.decode_compressed(zstandard.compress(b"x"), "ZSTD").numpy() == b"x")
    except tf.errors.OpError:
        return False


def file_reader(files: Sequence[Match]) -> FileReading | None:
    """Returns a data set with an element for each file, and a function that reads such a file.

    The function gives batches of records. Returns None unless the ops can read all the files.
    """
    if not files or not _has_lengths(_seek_table(files[0])) or not can_decode_zstd():
        return None
    tables = storage.map_files(_seek_table, files, files[0].path)
    if not all(map(_has_lengths, tables)):
        return None
    paths = [storage.absolute(file.path).encode(errors="surrogateescape") for file in files]
    found = [table for table in tables if table]
    plans = [_ReadPlan.of(table, file.size) for table, file in zip(found, files, strict=True)]
    counts = np.array([len(plan.frame_counts) for plan in plans])
    first_frames = tf.constant(offsets_of(np.concatenate([plan.frame_counts for plan in plans])))
    frame_starts = tf.constant(np.concatenate([plan.frame_starts for plan in plans]))
    frame_sizes = tf.constant(np.concatenate([np.diff(table.positions) for table in found]))
    rows = tf.constant(np.concatenate([_frame_rows(table, n) for n, table in enumerate(found)]))
    all_paths = tf.constant(paths)
    facts = {
        "path": all_paths,
        "first_size": np.array([plan.first_size for plan in plans]),
        "rest": np.array(
            [file.size - plan.first_size for file, plan in zip(files, plans, strict=True)]
        ),
        "block_size": np.array([plan.size for plan in plans]),
        "blocks": counts,
        "first_block": offsets_of(counts)[:-1],
    }

    def cut_frames(state: _Pair, block: tf.Tensor) -> tuple[_Pair, _Pair]:
        previous, number = state
        frames = tf.range(*tf.unstack(tf.gather(first_frames, number + np.arange(2)), 2))
        starts, sizes = tf.gather(frame_starts, frames), tf.gather(frame_sizes, frames)
        stored = tf.strings.substr(previous + block, starts, sizes)
        return (block, number + 1), (stored, tf.gather(rows, frames))

    def read(file: dict[str, tf.Tensor]) -> tf.data.Dataset:
        first_state = tf.constant(b""), file["first_block"]
        stored = _unbatch(_read_blocks(file).scan(first_state, _no_autograph(cut_frames)))
        return stored.map(
            _no_autograph(lambda data, row: _decode_frame(data, row, all_paths)),
            _FRAMES_AT_ONCE,
            True,
        )

    return tf.data.Dataset.from_tensor_slices(facts), read


def _seek_table(file: Match) -> SeekTable | None:
    # TensorFlow reads with its own file systems, and by default has no remote one but GCS.
    is_in_reach = not storage.is_remote(file.path) or file.path.startswith("gs://")
    return stated_table(file.path, file.size) if is_in_reach else None


def _has_lengths(table: SeekTable | None) -> bool:
    return table is not None and table.lengths_sizes is not None


class _ReadPlan(NamedTuple):
    """How a file is cut into blocks for reading.

    No op can seek without reading all that it skips. So the file is read once from its start, in
    blocks as large as its largest frame. A frame then lies within the block where it ends and the
    block before.
    """

    size: int  # of a block
    first_size: int  # of the first block, which is the only one that may be shorter
    frame_counts: Indices  # of the frames that end in each block
    frame_starts: Indices  # negative, from the end of that block

    @classmethod
    def of(cls, table: SeekTable, file_size: int) -> "_ReadPlan":
        size = max(int(np.diff(table.positions).max(initial=0)), _LEAST_BLOCK_BYTES)
        ends = np.arange((file_size - 1) % size + 1, file_size + 1, size)
        owners = np.searchsorted(ends, table.positions[1:])
        counts = np.bincount(owners, minlength=len(ends))
        return cls(size, int(ends[0]), counts, table.positions[:-1] - ends[owners])


def _read_blocks(file: dict[str, tf.Tensor]) -> tf.data.Dataset:
    """Returns a data set of a file's blocks, which fails if the file's size has changed."""

    def blocks(header: object, size: tf.Tensor, footer: object) -> tf.data.Dataset:
        # The class of this name would wrap the op in two more functions.
        variant = tf.raw_ops.FixedLengthRecordDataset(
            filenames=file["path"],
            header_bytes=header,
            record_bytes=size,
            footer_bytes=footer,
            buffer_size=size,
        )
        return tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))

    first = blocks(0, file["first_size"], file["rest"])
    whole = first.concatenate(blocks(file["first_size"], file["block_size"], 0))
    return whole.apply(tf.data.experimental.assert_cardinality(file["blocks"]))


def _unbatch(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Unbatches with the raw op, as the method `unbatch` would add a function to prepare."""
    specs = tuple(tf.TensorSpec(spec.shape[1:], spec.dtype) for spec in batches.element_spec)
    variant = tf.raw_ops.UnbatchDataset(
        input_dataset=tf.data.experimental.to_variant(batches),
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    return tf.data.experimental.from_variant(variant, specs)


def _frame_rows(table: SeekTable, file_number: int) -> Indices:
    """Returns a row for each frame, with what `_decode_frame` must know of it.

    A frame of records is followed by a zstd frame of their lengths. The row says where the two lie,
    and gives five words to test: two for each zstd header, and one for the header of the lengths.
    They are tested because TensorFlow would allocate any size that a damaged header states.
    """
    stored, sizes, counts = map(np.diff, (table.positions, table.offsets, table.records))
    assert table.lengths_sizes is not None
    inner_size = table.lengths_sizes - record_lengths.HEADER.size
    end, inner = stored - table.lengths_sizes, stored - inner_size
    tests = [
        *((_MAGIC_BYTES, *test) for test in _header_words(sizes)),
        *((inner + _MAGIC_BYTES, *test) for test in _header_words(4 * counts)),
        (end, -1, record_lengths.MAGIC | inner_size << 32),
    ]
    columns: list[int | Indices] = [
        0,
        inner,
        end,
        inner_size,
        *chain(*zip(*tests, strict=True)),
        sizes,
    ]
    return np.column_stack(np.broadcast_arrays(*columns, file_number, table.positions[:-1]))


def _header_words(sizes: Indices) -> list[tuple[Indices, Indices]]:
    """Returns a mask and the expected bits for each zstd header that could state these sizes.

    There are two: a header without a window descriptor, and a header with one.
    """
    wide = (sizes >= 256).astype(np.int64) + (sizes >= 256 + (1 << 16))
    stated, size_mask = sizes - 256 * (wide == 1), (1 << (8 << wide)) - 1
    flags = wide << 6 | HAS_CHECKSUM
    return [
        (0xFF | size_mask << 8, flags | _IS_SINGLE_SEGMENT | stated << 8),
        (0xFF | size_mask << 16, np.where(wide > 0, flags | stated << 16, -1)),
    ]


def _decode_frame(stored: tf.Tensor, row: tf.Tensor, paths: tf.Tensor) -> tf.Tensor:
    """Checks and decompresses one frame, and returns its records."""
    frame = dict(zip(_ROW, tf.split(row, list(_ROW.values())), strict=True))
    file_number, position = tf.unstack(frame["place"])
    problem = "has a damaged zstd frame at this offset. Restore the file."
    message = [tf.gather(paths, file_number), tf.constant(problem), position]

    def requiring(condition: tf.Tensor) -> Any:
        return tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=message)])

    words = tf.strings.substr(stored, frame["words"], np.full(_ROW["words"], _WORD_BYTES))
    bits = tf.bitwise.bitwise_and(tf.squeeze(tf.io.decode_raw(words, tf.int64), 1), frame["masks"])
    # At most one of a header's two tests can pass.
    with requiring(tf.reduce_sum(tf.cast(bits == frame["expected"], tf.int32)) == 3):
        both = tf.strings.substr(stored, frame["starts"], frame["sizes"])
    framed, raw_lengths = tf.unstack(tf.io.decode_compressed(both, "ZSTD"), 2)
    lengths = tf.cast(tf.io.decode_raw(raw_lengths, tf.int32), tf.int64)
    framed_sizes = lengths + FRAMING_BYTES
    with requiring(tf.reduce_sum(framed_sizes) == tf.squeeze(frame["size"])):
        return tf.strings.substr(
            framed, tf.cumsum(framed_sizes, exclusive=True) + HEADER_BYTES, lengths
        )
