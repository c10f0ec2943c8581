"""A data set of parsed batches, which our decoder makes and hands over in a few flat tensors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from beam_tfrecord._codecs.choice import usable_cores
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files.patterns import Patterns
from beam_tfrecord._loading.batches import Array, Arrays, ByteStrings
from beam_tfrecord._loading.forms import ArrayTypes
from beam_tfrecord._loading.loader import feed_of
from beam_tfrecord._options import name_list, suggest

from .generators import cut_strings, from_generator

# A pass that takes no more batches than this, counting TensorFlow's prefetching, is only a look.
_LOOK_BATCHES = 8
_OPEN_AXES = 3  # the most axes of one array whose sizes vary: rows, steps and values

_Tensors: TypeAlias = dict[str, tf.Tensor]


def load(
    pattern: Patterns | Mapping[Any, float],
    batch_size: int,
    *,
    label: str | Sequence[str] | None = None,
    shuffle: bool = False,
    **options: Any,
) -> tf.data.Dataset:
    """Returns batches of dense tensors with a known cardinality, ready for Keras's `fit`.

    A batch is the dict that `ExampleLoader` gives or, with `label`, a pair of that and the label.

    Example:
      ```python
      model.fit(load("out/train", 1024, label="tip", shuffle=True), epochs=3)
      ```

    Args:
      pattern: A file, glob, folder, comma list or `name@N.ext`, a list of them, or a mix by weight.
      batch_size: The records in a batch. The last two may have fewer.
      label: The feature to predict, or a list of them for a dict. It must be dense, and have a
        default if a record may lack it.
      shuffle: Whether to mix the records, differently on each pass over the data set.
      **options: The other keywords of `ExampleLoader`, such as `columns`, `defaults` and `seed`.
    """
    labels = () if label is None else name_list(label)
    if options.get("columns") is not None:
        options["columns"] = [*name_list(options["columns"]), *labels]
    if options.get("threads") is None:  # TensorFlow's own threads need the other cores.
        options["threads"] = min(max(1, usable_cores() // 2), 8)
    feed = feed_of(pattern, batch_size, {**options, "shuffle": shuffle})
    forms = {form.name: form for form in feed.forms}
    for name in labels:
        if name not in forms:
            raise OptionError(
                f'label names "{name}", which is not a feature. {suggest(name, forms)}'
            )
        if not forms[name].is_dense or forms[name].has_mask:
            raise OptionError(
                f'The label "{name}" may be missing, or vary in length.\n'
                "Pass defaults, required or shapes, or leave such rows out when you convert."
            )
    is_shared = feed.setup.ranks > 1 or _is_in_cluster()
    if is_shared:
        feed.require_shared_seed()
    packing, begun, next_epoch = _Packing(feed.arrays), feed.initial_epoch, feed.initial_epoch
    rows = batch_size if feed.setup.dropping and feed.ragged == "padded" else None

    def generate() -> Iterator[tuple[NDArray[np.generic], ...]]:
        nonlocal begun, next_epoch
        begun = next_epoch
        next_epoch += not is_shared
        return feed.chunks(feed.start(begun), packing.pack_chunk)

    def count_pass() -> Iterator[int]:
        nonlocal next_epoch
        next_epoch = begun + 1
        yield 0

    def unpack(*tensors: tf.Tensor) -> _Tensors | tuple[_Tensors, _Tensors | tf.Tensor]:
        batch = packing.unpack(tensors, rows)
        if label is None:
            return batch
        targets = {name: batch.pop(name) for name in labels}
        return batch, targets[label] if isinstance(label, str) else targets

    no_autograph, steps = tf.autograph.experimental.do_not_convert, len(feed)
    packed = from_generator(generate, packing.signature).prefetch(1).unbatch()
    packed = packed.apply(tf.data.experimental.assert_cardinality(steps))
    # No further step is added unless it is needed, because each would measure every string.
    batches = packed.map(no_autograph(unpack), num_parallel_calls=2, deterministic=True)
    if is_shared and shuffle and steps:
        # Workers' shares fit together only within one epoch, so a pass in which one worker only
        # looks at a few batches must not count as an epoch. The pass is counted after our
        # prefetching, which reads ahead and would make a look seem longer.
        look = min(_LOOK_BATCHES, steps - 1)
        ticks = tf.data.Dataset.range(look)
        ticks = ticks.concatenate(from_generator(count_pass, ticks.element_spec))
        ticks = ticks.concatenate(tf.data.Dataset.range(steps - look - 1))
        batches = tf.data.Dataset.zip((batches, ticks)).map(no_autograph(lambda batch, _: batch))
    settings = tf.data.Options()
    if feed.setup.ranks > 1:  # Or else a strategy would shard this worker's share again.
        settings.experimental_distribute.auto_shard_policy = (
            tf.data.experimental.AutoShardPolicy.OFF
        )
    return batches.with_options(settings)


def _is_in_cluster() -> bool:
    """Returns whether a strategy may share the batches out among several workers."""
    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
    return bool(sum(cluster.num_tasks(job) for job in {"chief", "worker"} & {*cluster.jobs}) > 1)


class _Packing:
    """Joins a batch's arrays of each type, as each tensor that Python hands over has a cost."""

    def __init__(self, array_types: ArrayTypes) -> None:
        self._array_types = array_types
        self._by_type: dict[np.dtype[np.generic], list[str]] = {}
        for name, (dtype, _) in array_types.items():
            self._by_type.setdefault(dtype, []).append(name)
        self._strings = self._by_type.pop(np.dtype(object), [])
        types = [np.int64, np.int64, np.uint8, np.int64, *self._by_type]
        self.signature = tuple(tf.TensorSpec([None, None], tf.as_dtype(dtype)) for dtype in types)

    def _groups(self) -> list[list[str]]:
        return [*self._by_type.values(), *[self._strings] * bool(self._strings)]

    def pack_chunk(self, batches: list[Arrays]) -> tuple[NDArray[np.generic], ...]:
        """Packs several batches, a row each, with zeros in front to make the rows equally long.

        Batches are handed over together because TensorFlow must wait for the GIL each time.
        """
        stacks = []
        for flats in zip(*map(self._pack, batches), strict=True):
            width = max(1, *map(len, flats))  # TensorFlow crashes on rows of no width.
            stacks.append(stack := np.zeros((len(flats), width), flats[0].dtype))
            for row, flat in zip(stack, flats, strict=True):
                memoryview(row[len(row) - len(flat) :])[:] = memoryview(flat)
        return tuple(stacks)

    def _pack(self, batch: Arrays) -> tuple[NDArray[np.generic], ...]:
        """Returns the arrays' sizes and first dimensions, the strings, and each type's numbers."""
        shapes = [batch[name].shape for names in self._groups() for name in names]
        strings = [array for name in self._strings if isinstance(array := batch[name], ByteStrings)]
        data = [array.data[array.offsets[0] : array.offsets[-1]] for array in strings]
        ends = np.cumsum([0, *map(len, data)])[1:] - sum(map(len, data))
        # The strings' offsets are counted from the end of all the bytes, as `cut_strings` takes
        # them.
        shifts = np.append(ends - np.array([array.offsets[-1] for array in strings], np.int64), 0)
        starts = [*(array.offsets[:-1] for array in strings), np.zeros(1, np.int64)]
        return (
            np.array(list(map(math.prod, shapes))),
            np.array([size for shape in shapes for size in (*shape, 0, 0)[:_OPEN_AXES]]),
            _joined(data, np.dtype(np.uint8)),
            _joined(starts, np.dtype(np.int64)) + shifts.repeat(list(map(len, starts))),
            *(
                _joined([batch[name] for name in names], dtype)
                for dtype, names in self._by_type.items()
            ),
        )

    def unpack(self, tensors: Sequence[tf.Tensor], rows: int | None) -> _Tensors:
        """Undoes `_pack` in the graph. `rows` is the size of every batch, if that is fixed."""
        sizes, dimensions, data, offsets, *flats = tensors
        groups = self._groups()
        counts = tf.split(sizes, list(map(len, groups)))
        if self._strings:
            offsets = offsets[-1 - tf.reduce_sum(counts[-1]) :]
            flats.append(cut_strings(data, offsets[:-1], offsets[1:] - offsets[:-1]))
        features = [
            feature
            for flat, lengths in zip(flats, counts, strict=True)
            for feature in tf.split(flat, tf.concat([[-1], lengths], 0), num=lengths.shape[0] + 1)[
                1:
            ]
        ]
        batch = {}
        names = [name for group in groups for name in group]
        for number, (name, feature) in enumerate(zip(names, features, strict=True)):
            rest = self._array_types[name][1][1:]
            if rest:
                fixed = [size for size in rest if size is not None]
                varying = dimensions[_OPEN_AXES * number :][: 1 + len(rest) - len(fixed)]
                feature = tf.reshape(feature, tf.concat([varying, fixed], 0) if fixed else varying)
            feature.set_shape([rows, *rest])
            batch[name] = feature
        return {name: batch[name] for name in self._array_types}


def _joined(arrays: Sequence[Array], dtype: np.dtype[np.generic]) -> NDArray[np.generic]:
    """Concatenates the arrays' contents, without giving up the GIL.

    `np.concatenate` would give it up for each array, and wait to get it back.
    """
    return np.frombuffer(bytearray().join(arrays), dtype)  # type: ignore[arg-type]
