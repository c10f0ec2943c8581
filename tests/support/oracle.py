"""A slow reference encoder for tests to compare with, and random tables to feed it.

It implements the type mapping independently, one value at a time, with TensorFlow's protobuf
classes.
"""

import datetime
import decimal

import numpy as np
import pyarrow as pa
from tensorflow.core.example import example_pb2, feature_pb2

EPOCH = datetime.datetime(1970, 1, 1)
MICROSECOND = datetime.timedelta(microseconds=1)


def features(record):
    """Returns a record's features as {name: (kind, values)}, as protobuf reads them."""
    example = example_pb2.Example.FromString(record)
    return {name: kind_and_values(feature) for name, feature in example.features.feature.items()}


def values(record):
    """Returns a record's features as {name: values}."""
    return {name: found for name, (_, found) in features(record).items()}


def kind_and_values(feature):
    kind = feature.WhichOneof("kind")
    return kind, list(getattr(feature, kind).value) if kind else None


def _delimited(tag, body):
    # A BytesList of one value is a tag, a length and a body, with protobuf's own varint.
    return bytes([tag]) + feature_pb2.BytesList(value=[body]).SerializeToString()[1:]


def serialize(row, schema):
    """Returns the exact bytes that a row should encode to, with nulls in lists as zeros."""
    found = {}
    for field in schema:
        for path, leaf, depth in _leaves(field.type, (field.name,), 0):
            nested = _project(row[field.name], field.type, path[1:])
            if nested is not None:
                found.update(_leaf_features("/".join(path), nested, leaf, depth))
    entries = [
        _delimited(
            0x0A,
            _delimited(0x0A, name.encode()) + _delimited(0x12, found[name].SerializeToString()),
        )
        for name in sorted(found, key=str.encode)
    ]
    return _delimited(0x0A, b"".join(entries))


def _items(data_type):
    if pa.types.is_map(data_type):
        return pa.struct([("key", data_type.key_type), ("value", data_type.item_type)])
    return data_type.value_type if "list" in str(data_type).split("<")[0] else None


def _leaves(data_type, path, depth):
    if pa.types.is_dictionary(data_type):
        yield from _leaves(data_type.value_type, path, depth)
    elif _items(data_type) is not None:
        yield from _leaves(_items(data_type), path, depth + 1)
    elif pa.types.is_struct(data_type):
        for child in data_type:
            yield from _leaves(child.type, (*path, child.name), depth)
    else:
        yield path, data_type, depth


def _project(value, data_type, path):
    """Returns a value with each struct replaced by its child on `path`, keeping the lists."""
    if value is None:
        return None
    if pa.types.is_map(data_type):
        value = [{"key": key, "value": item} for key, item in value]
    if _items(data_type) is not None:
        return [_project(item, _items(data_type), path) for item in value]
    if pa.types.is_struct(data_type):
        return _project(value[path[0]], data_type[path[0]].type, path[1:])
    return value


def _leaf_features(name, nested, leaf, depth):
    items = nested if depth else [nested]
    for level in range(depth - 1):
        items = [item or [] for item in items]
        yield (
            f"{name}/ragged_row_lengths_{level}",
            _feature([len(item) for item in items], pa.int64()),
        )
        items = [inner for item in items for inner in item]
    yield name + ("/ragged_flat_values" if depth > 1 else ""), _feature(items, leaf)


def _feature(items, leaf):
    if "string" in str(leaf) or "binary" in str(leaf):
        encoded = [item.encode() if isinstance(item, str) else item or b"" for item in items]
        return feature_pb2.Feature(bytes_list={"value": encoded})
    if pa.types.is_floating(leaf) or (pa.types.is_decimal(leaf) and leaf.scale):
        floats = [0.0 if item is None else float(item) for item in items]
        return feature_pb2.Feature(float_list={"value": floats})
    return feature_pb2.Feature(int64_list={"value": list(map(_integer, items))})


def _integer(item):
    if isinstance(item, datetime.datetime):
        return (item.replace(tzinfo=None) - EPOCH) // MICROSECOND
    if isinstance(item, datetime.date):
        return (item - EPOCH.date()).days
    if isinstance(item, datetime.time):
        return _integer(datetime.datetime.combine(EPOCH, item))
    return item // MICROSECOND if isinstance(item, datetime.timedelta) else int(item or 0)


def _whole(rng, bits, signed=True):
    magnitude = rng.getrandbits(rng.randint(1, bits - 1))
    return -magnitude - 1 if signed and rng.random() < 0.3 else magnitude


def _text(rng):
    return "".join(rng.choices("aé\0雪", k=rng.choice([0, 1, 3, 50, 130])))


def _float(rng):
    return rng.choice([0.0, float("inf"), float(np.float32(rng.gauss(0, 1e6)))])


# Only values that float32 holds, so that a round trip is exact.
SCALARS = {
    pa.bool_(): lambda rng: rng.random() < 0.5,
    pa.int8(): lambda rng: _whole(rng, 8),
    pa.uint16(): lambda rng: _whole(rng, 17, signed=False),
    pa.int32(): lambda rng: _whole(rng, 32),
    pa.int64(): lambda rng: _whole(rng, 64),
    pa.uint64(): lambda rng: _whole(rng, 64, signed=False),
    pa.float32(): _float,
    pa.float64(): _float,
    pa.decimal128(19, 0): lambda rng: decimal.Decimal(_whole(rng, 64)),
    pa.decimal256(9, 2): lambda rng: decimal.Decimal(_whole(rng, 18)).scaleb(-2),
    pa.string(): _text,
    pa.large_string(): _text,
    pa.binary(): lambda rng: rng.randbytes(rng.choice([0, 5, 200])),
    pa.binary(3): lambda rng: rng.randbytes(3),
    pa.timestamp("s"): lambda rng: EPOCH + datetime.timedelta(seconds=_whole(rng, 32)),
    pa.timestamp("us"): lambda rng: EPOCH + MICROSECOND * _whole(rng, 50),
    pa.date32(): lambda rng: EPOCH.date() + datetime.timedelta(_whole(rng, 16)),
    pa.date64(): lambda rng: EPOCH.date() + datetime.timedelta(_whole(rng, 16)),
    pa.time32("ms"): lambda rng: datetime.time(rng.randrange(24), 5, 6, 7000),
    pa.duration("ms"): lambda rng: datetime.timedelta(milliseconds=_whole(rng, 40)),
    pa.dictionary(pa.int8(), pa.string()): lambda rng: rng.choice(["", "red", "green"]),
}
NAMES = ["a", "B", "cat_1", "cat_10", "é", "a.b", "n" * 29, "long" * 33]


def random_type(rng, depth=0):
    shape = rng.choice(["list", "large", "fixed", "struct", "map", *["scalar"] * (4 + 2 * depth)])
    if shape == "scalar" or depth == 4:
        # Old pyarrow cannot build a dictionary inside another type.
        return rng.choice(list(SCALARS)[: -1 if depth else None])
    if shape == "struct":
        return pa.struct([(name, random_type(rng, depth + 1)) for name in rng.sample(NAMES, 2)])
    inner = random_type(rng, depth + 1)
    if shape == "map":
        return pa.map_(pa.string(), inner)
    return (
        pa.large_list(inner) if shape == "large" else pa.list_(inner, 2 if shape == "fixed" else -1)
    )


def random_value(rng, data_type, nulls, inner_nulls):
    """Returns a random Python value of an Arrow type, or None with the probability `nulls`.

    `inner_nulls` is that probability inside lists and structs, where tf.Example cannot hold a null.
    """
    if rng.random() < nulls:
        return None
    if pa.types.is_struct(data_type):
        return {
            child.name: random_value(rng, child.type, inner_nulls, inner_nulls)
            for child in data_type
        }
    if data_type in SCALARS:
        return SCALARS[data_type](rng)
    fixed = pa.types.is_fixed_size_list(data_type)
    size = data_type.list_size if fixed else rng.choice([0, 1, 2, 4])
    if pa.types.is_map(data_type):
        return [
            (_text(rng), random_value(rng, data_type.item_type, inner_nulls, inner_nulls))
            for _ in range(size)
        ]
    if data_type.value_type in SCALARS and not fixed and rng.random() < 0.1:
        size = 150
    return [random_value(rng, data_type.value_type, inner_nulls, inner_nulls) for _ in range(size)]


def random_rows(rng, inner_nulls):
    """Returns random Python rows, and their random schema."""
    schema = pa.schema([(name, random_type(rng)) for name in rng.sample(NAMES, rng.randint(1, 5))])
    nulls = rng.choice([0, 0.3])
    rows = [
        {field.name: random_value(rng, field.type, nulls, inner_nulls) for field in schema}
        for _ in range(rng.randint(1, 24))
    ]
    return rows, schema
