"""A data set of parsed batches, which our decoder makes and hands over in a few flat tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from beam_tfrecord._errors import OptionError
from beam_tfrecord._files.matching import Patterns
from beam_tfrecord._loading.batching import Arrays, ByteStrings
from beam_tfrecord._loading.loader import ExampleLoader
from beam_tfrecord._options import name_list, suggest

from .generators import cut, from_generator

_Layout = dict[str, tuple[np.dtype[Any], tuple[int | None, ...]]]


def load(
    pattern: Patterns,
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
      pattern: A file, glob, folder, comma list or `name@N.ext`, or a list of them.
      batch_size: The records in a batch. The last may have fewer.
      label: The feature to predict, or a list of them for a dict. It must be dense, and have a
        default if a record may lack it.
      shuffle: Whether to mix the records, differently on each pass over the data set. With several
        workers only whole passes count.
      **options: The other keywords of `ExampleLoader`, such as `columns`, `defaults` and `seed`.
    """
    labels = () if label is None else name_list(label)
    if options.get("columns") is not None:
        options["columns"] = [*name_list(options["columns"]), *labels]
    loader = ExampleLoader(pattern, batch_size, shuffle=shuffle, **options)
    forms = {form.name: form for form in loader._forms}
    for name in labels:
        if name not in forms:
            raise OptionError(
                f'label names "{name}", which is not a feature. {suggest(name, forms)}'
            )
        if forms[name].shape is None or forms[name].has_mask:
            raise OptionError(
                f'The label "{name}" may be missing, or vary in length.\n'
                "Pass defaults for it, or leave such rows out when you convert (filters)."
            )
    layout = {
        name: own for form in forms.values() for name, own in form.arrays(loader._ragged).items()
    }
    packing, passes = _Packing(layout), 0
    rows = batch_size if options.get("drop_remainder") and loader._ragged == "padded" else None

    def generate() -> Iterator[tuple[Any, ...]]:
        nonlocal passes
        # Workers' shares fit together only within one epoch. So for them a pass counts when it
        # reaches its last batch, and one worker's look at the first changes nothing.
        epoch, counted_at = passes, len(loader) if loader._order.worker_count > 1 else 1
        for number, batch in enumerate(loader._batches(epoch, range(len(loader))), 1):
            if number == counted_at:
                passes = epoch + 1
            yield packing.packed(batch)

    def unpack(*tensors: tf.Tensor) -> Any:
        batch = packing.unpacked(tensors, rows)
        if label is None:
            return batch
        targets = {name: batch.pop(name) for name in labels}
        return batch, targets[label] if isinstance(label, str) else targets

    handed_over = from_generator(generate, packing.signature)
    batches = handed_over.prefetch(4).map(tf.autograph.experimental.do_not_convert(unpack))
    return batches.apply(tf.data.experimental.assert_cardinality(len(loader))).prefetch(2)


class _Packing:
    """Joins a batch's arrays of each type, since every tensor that crosses has a cost."""

    def __init__(self, layout: _Layout) -> None:
        self._layout = layout
        self._by_type: dict[np.dtype[Any], list[str]] = {}
        for name, (dtype, _) in layout.items():
            self._by_type.setdefault(dtype, []).append(name)
        self._strings = self._by_type.pop(np.dtype(object), [])
        types = [np.int64, np.int64, np.uint8, np.int64, *self._by_type]
        self.signature = tuple(tf.TensorSpec([None], tf.as_dtype(dtype)) for dtype in types)

    def _groups(self) -> list[list[str]]:
        return [*self._by_type.values(), *[self._strings] * bool(self._strings)]

    def packed(self, batch: Arrays) -> tuple[Any, ...]:
        """Returns the arrays' sizes and first dimensions, the strings, and each type's numbers."""
        shapes = [batch[name].shape for names in self._groups() for name in names]
        strings: list[ByteStrings] = [batch[name] for name in self._strings]
        data = [
            np.zeros(0, np.uint8),
            *(own.data[own.offsets[0] : own.offsets[-1]] for own in strings),
        ]
        lengths = [np.zeros(0, np.int64), *(own.offsets[1:] - own.offsets[:-1] for own in strings)]
        return (
            np.array(list(map(math.prod, shapes))),
            np.array([size for shape in shapes for size in (*shape, 0)[:2]]),
            np.concatenate(data),
            np.concatenate(lengths),
            *(
                np.concatenate([batch[name] for name in names], axis=None)
                for names in self._by_type.values()
            ),
        )

    def unpacked(self, tensors: Sequence[tf.Tensor], rows: int | None) -> dict[str, tf.Tensor]:
        sizes, dimensions, data, lengths, *flats = tensors
        groups = self._groups()
        counts = tf.split(sizes, list(map(len, groups)))
        parts = [
            part for number, flat in enumerate(flats) for part in tf.split(flat, counts[number])
        ]
        if self._strings:
            # Each column is cut out by itself, since splitting strings would copy them again.
            starts = tf.cumsum(lengths, exclusive=True) - tf.size(data, tf.int64)
            parts += cut(data, tf.split(starts, counts[-1]), tf.split(lengths, counts[-1]))
        batch = {}
        names = [name for group in groups for name in group]
        for number, (name, part) in enumerate(zip(names, parts, strict=True)):
            rest = self._layout[name][1][1:]
            if rest:
                is_padded = rest == (None,)
                part = tf.reshape(part, dimensions[2 * number :][:2] if is_padded else [-1, *rest])
            part.set_shape([rows, *rest])
            batch[name] = part
        return {name: batch[name] for name in self._layout}
