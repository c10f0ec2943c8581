"""Records that are decoded a tile at a time give what they give one by one, errors included."""

import random

import numpy as np
import pyarrow as pa
import pytest
from tensorflow.core.example.feature_pb2 import BytesList

import beam_tfrecord as bt
import oracle
from beam_tfrecord._arrow.arrays import allocate, byte_strings
from beam_tfrecord._kernels import decoder

REFUSALS = decoder.Malformed, decoder.WrongKind, decoder.HasFeatureLists
VALUES = [
    lambda rng: rng.randrange(100),
    lambda rng: rng.choice([1, -1]) * rng.getrandbits(rng.randrange(64)),
    lambda rng: rng.randrange(1000) / 8,
    lambda rng: rng.randbytes(rng.choice([0, 3, 16, 17, 110])),
    lambda rng: rng.randbytes(rng.randrange(200)),
    lambda rng: [rng.randrange(300) for _ in range(rng.choice([1] * 50 + [0, 2, 90]))],
]


def random_records(rng, rows):
    columns = {}
    for number in range(rng.randint(1, 12)):
        name = "k" * rng.choice([0, 0, 5, 10, 11, 27, 28, 29, 60, 110, 122, 123, 200]) + str(number)
        make, nulls = rng.choice(VALUES), rng.choice([0, 0, 0.2, 0.95])
        columns[name] = [None if rng.random() < nulls else make(rng) for _ in range(rows)]
    nulls = rng.choice(["omit", "omit", "empty"])
    return bt.encode_examples(pa.table(columns), nulls=nulls).to_pylist()


def present(features):
    return {name: values for name, values in features.items() if values is not None}


def reversed_entries(record):
    """Features has the form of a BytesList whose values are its entries, and so has an Example."""
    [features] = BytesList.FromString(record).value
    entries = BytesList(value=BytesList.FromString(features).value[::-1])
    return BytesList(value=[entries.SerializeToString()]).SerializeToString()


def outcome(records, wanted, use_tiles):
    buffers = byte_strings(pa.array(records, pa.large_binary()))
    try:
        return decoder.decode_records(*buffers, wanted, False, allocate, None, use_tiles)
    except REFUSALS as error:
        return type(error), error.args


@pytest.mark.parametrize("seed", range(60))
def test_tiles_change_nothing(seed):
    rng = random.Random(seed)
    records = random_records(rng, 300)
    rows = bt.decode_examples(records).to_pylist()
    assert list(map(present, rows)) == [present(oracle.values(record)) for record in records]
    for _ in range(25):
        changed = list(records)
        for _ in range(rng.randrange(3)):
            row = rng.randrange(len(records))
            flipped = bytearray(records[row])
            flipped[rng.randrange(len(flipped))] ^= 1 << rng.randrange(8)
            other_order = reversed_entries(records[row])
            changed[row] = rng.choice([bytes(flipped)] * 3 + [other_order, records[row] * 2, b""])
        for wanted in None, [(b"0", False, 0), (b"kkkkk1", False, 0)]:
            assert outcome(changed, wanted, True) == outcome(changed, wanted, False)


def test_the_order_of_the_keys_may_change_within_a_batch():
    table = pa.table({name: np.arange(1000) * ord(name) for name in "abcde"})
    records = bt.encode_examples(table).to_pylist()
    records[300:700] = map(reversed_entries, records[300:700])
    assert bt.decode_examples(records, table.schema).to_pydict() == table.to_pydict()
