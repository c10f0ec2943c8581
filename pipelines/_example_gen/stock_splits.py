"""Sends each row of a table to the split that TFX's own Parquet executor would choose."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import both, byte_strings, from_numbers, numbers
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import Records, as_records
from beam_tfrecord._conversion.routes import Routing, TableRoute
from beam_tfrecord._example.decode import parse
from beam_tfrecord._example.encode import encode, serialize
from beam_tfrecord._example.features import Feature, Kind, Level
from beam_tfrecord._example.flatten import fill_nulls, leaf_items, merged_offsets
from beam_tfrecord._example.leaves import Leaf, leaves_of
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._example.messages import sequence_example_class
from beam_tfrecord._example.splitter import key_bytes
from beam_tfrecord._example.values import to_values

# No value may fail here: the user's options may leave its column out, or cast it.
_LENIENT = ColumnMapping.of({"uint64": "bits"})


@dataclass(frozen=True)
class StockRoute(TableRoute):
    """Encodes rows as the user asks, and sends each where TFX's own Parquet executor would.

    That executor hashes an Example in which every falsy value is a feature of no kind, serialized
    in the installed protobuf's key order. Only the hash key copies those bytes.
    """

    def __call__(self, batch: Batch) -> Routing:
        # The stock executor knows nothing of pandas, and writes its index as any other column.
        metadata = dict(batch.data.schema.metadata or {})
        metadata.pop(b"pandas", None)
        return super().__call__(replace(batch, data=batch.data.replace_schema_metadata(metadata)))

    def hashed_bytes(self, batch: Batch, records: Records, key: tuple[str, ...]) -> Records:
        if not key:
            return stock_examples(batch)
        if key[0] in batch.data.schema.names:
            # The stock executor sees the column as it is in the file, whatever our options do.
            raw = replace(self.mapping, columns=key, exclude=(), separator="/")
            raw = replace(raw, rename={}, cast={}, shapes={}, fill_nulls={}, sequence_columns=())
            leaves = leaves_of(batch.data.schema, raw)
            if all(leaf.kind is not Kind.FLOAT for leaf in leaves):
                records = encode(batch.data, raw, leaves)
        return key_bytes(records, key)


def stock_examples(batch: Batch) -> Records:
    """Returns the bytes that the stock executor hashes, for every row that it can convert."""
    features: dict[str, Feature] = {}
    for name, column in zip(batch.data.schema.names, batch.data.columns, strict=True):
        if name in batch.absent_columns:  # The stock executor reads each file by itself.
            continue
        for number, leaf in enumerate(leaves_of(pa.schema([(name, column.type)]), _LENIENT)):
            # The stock executor fails on a struct unless it is null, and then writes one empty
            # feature under the column's name. The first leaf stands for that.
            key = f"{name}\0{number}" if number else name
            features[key] = replace(_stock_feature(column, leaf), name=key, keep_nulls=not number)
    return serialize([features[name] for name in protobuf_order(tuple(features))], len(batch))


def _stock_feature(column: pa.Array, leaf: Leaf) -> Feature:
    """Returns a leaf's feature as the stock executor writes it, with falsy values as nulls."""
    items, valid, levels, present = leaf_items(column, leaf)
    if leaf.kind is Kind.NONE:
        return Feature(
            "", leaf.kind, items, Level(len(column), np.zeros(len(column) + 1, np.int64))
        )
    kind = Kind.FLOAT if pa.types.is_decimal(items.type) else leaf.kind
    if pa.types.is_floating(items.type) or pa.types.is_temporal(items.type):
        stored = numbers(items)  # Compared before rounding: 1e-50 counts, yet becomes 0.0.
        with np.errstate(over="ignore", invalid="ignore"):
            values = from_numbers(stored.astype(np.float32 if kind is Kind.FLOAT else np.int64))
    else:
        values = to_values(items, valid, kind, _LENIENT)
        stored = np.diff(byte_strings(values)[0]) if kind is Kind.BYTES else numbers(values)
    if not levels:
        return Feature("", kind, values, Level(len(column), None, both(valid, stored != 0)))
    if valid is not None:  # The bytes under a null are arbitrary, and would move the hash.
        values = fill_nulls(values, valid, "zero")
    return Feature(
        "",
        kind,
        values,
        Level(len(column), merged_offsets(levels), both(present, np.diff(levels[0]) > 0)),
    )


@lru_cache(maxsize=64)
def protobuf_order(names: tuple[str, ...]) -> list[str]:
    """Returns the names in the order in which the installed protobuf writes them.

    That depends on its back end, so it is given a message to write, which our parser then reads.
    """
    message = sequence_example_class()()
    for name in names:
        message.context.feature[name].SetInParent()
    serialized = message.SerializeToString(deterministic=True)
    return [feature.name for feature in parse(as_records([serialized]), None, sequences=False)]
