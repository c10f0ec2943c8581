"""Sends each row to the split that TFX's own executors would choose."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import both, byte_strings, from_numbers, numbers
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import Records, as_records, join
from beam_tfrecord._conversion.routes import Routing, TableRoute
from beam_tfrecord._example.decode import (
    in_slices,
    parse,
    parse_slice,
)
from beam_tfrecord._example.encode import encode, serialize
from beam_tfrecord._example.features import Feature, Kind, Level, absent_feature
from beam_tfrecord._example.flatten import fill_nulls, leaf_items, merged_offsets
from beam_tfrecord._example.leaves import Leaf, leaves_of
from beam_tfrecord._example.mapping import ColumnMapping
from beam_tfrecord._example.messages import sequence_example_class
from beam_tfrecord._example.values import to_values

# No value may fail here: the user's options may leave its column out, or cast it.
_LENIENT = ColumnMapping.of({"uint64": "bits"})


@dataclass(frozen=True)
class RecordHashRoute(TableRoute):
    """Hashes a record as `ImportExampleGen` does: parsed, and then serialized in one fixed way.

    Equal Examples may have different bytes, and would otherwise land in different splits.
    """

    has_feature_lists: bool = False
    unhashed: frozenset[str] = frozenset()  # the features that come from folders' names

    def hashed_bytes(self, batch: Batch, records: Records, key: tuple[str, ...]) -> Records:
        if key:
            return super().hashed_bytes(batch, records, key)
        return join(list(in_slices(records, self._canonical)))

    def _canonical(self, records: Records) -> Records:
        found = parse_slice(records, None)
        names = sorted(name for name, is_list in found if not (is_list or name in self.unhashed))
        features = [found[name, False] for name in protobuf_order(tuple(names))]
        if self.has_feature_lists:  # A record's bytes must not depend on its neighbours' lists.
            features.append(absent_feature("", True, Kind.INT64, len(records)))
        features += [found[name, is_list] for name, is_list in sorted(found) if is_list]
        return serialize(list(map(_with_offsets, features)), len(records))


def _with_offsets(feature: Feature) -> Feature:
    """Returns the feature with explicit offsets, which the encoder needs if it has no kind."""
    return replace(feature, cells=replace(feature.cells, offsets=feature.cells.explicit_offsets()))


@dataclass(frozen=True)
class RowHashRoute(TableRoute):
    """Encodes rows as the user asks, and hashes each as TFX's own Parquet executor does.

    That executor hashes an Example in which every falsy value is a feature of no kind, serialized
    in the installed protobuf's key order. Only the hash key copies those bytes.
    """

    def hashed_bytes(self, batch: Batch, records: Records, key: tuple[str, ...]) -> Records:
        return super().hashed_bytes(batch, records, key) if key else stock_examples(batch)


@dataclass(frozen=True)
class StockRoute(RowHashRoute):
    """Also treats pandas' index and the partition feature as TFX's own Parquet executor does."""

    def __call__(self, batch: Batch) -> Routing:
        # The stock executor knows nothing of pandas, and writes its index as any other column.
        metadata = dict(batch.data.schema.metadata or {})
        metadata.pop(b"pandas", None)
        return super().__call__(replace(batch, data=batch.data.replace_schema_metadata(metadata)))

    def hashed_bytes(self, batch: Batch, records: Records, key: tuple[str, ...]) -> Records:
        if key and key[0] in batch.data.schema.names:
            # The stock executor sees the column as it is in the file, whatever our options do.
            raw = replace(self.mapping, columns=key, exclude=(), separator="/")
            raw = replace(raw, rename={}, cast={}, shapes={}, fill_nulls={})
            leaves = leaves_of(batch.data.schema, raw)
            if all(leaf.kind is not Kind.FLOAT for leaf in leaves):
                records = encode(batch.data, raw, leaves)
        return super().hashed_bytes(batch, records, key)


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
