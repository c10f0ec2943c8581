"""The bytes that an ExampleGen hashes for a record. This needs no TFX."""

import random

import pytest
import tensorflow as tf

from beam_tfrecord._arrow.records import as_records
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord.pipelines._example_gen.stock_splits import RecordHashRoute


def fill(feature, rng):
    kind = rng.choice(["int64_list", "float_list", "bytes_list", None])
    feature.SetInParent()
    if kind:
        getattr(feature, kind).SetInParent()
        getattr(feature, kind).value.extend(
            [b"x" if kind == "bytes_list" else 1] * rng.randrange(3)
        )


@pytest.mark.parametrize("has_lists", [False, True])
def test_they_depend_on_neither_a_records_neighbours_nor_its_key_order(has_lists):
    rng, records, reversed_records = random.Random(0), [], []
    for _ in range(300):
        parts = []
        for name in rng.sample(["a", "ab", "b", "é"], rng.randrange(4)):
            parts.append(part := tf.train.SequenceExample())
            if has_lists and rng.random() < 0.3:
                steps = part.feature_lists.feature_list[name]
                steps.SetInParent()
                for _ in range(rng.randrange(3)):
                    steps.feature.add().int64_list.value.extend([1] * rng.randrange(2))
            else:
                fill(part.context.feature[name], rng)
        records.append(b"".join(part.SerializeToString() for part in parts))
        reversed_records.append(b"".join(part.SerializeToString() for part in parts[::-1]))
    route = RecordHashRoute(ColumnMapping.of({}), has_feature_lists=has_lists)

    def hashed(some):
        return route.hashed_bytes(None, as_records(some), ()).to_pylist()

    together = hashed(records)
    assert together == [hashed([record])[0] for record in reversed_records]
    assert len(set(together)) > 100
