"""Puts each row in the split where TFX's own Parquet executor puts it.

That executor hashes an Example in which every falsy value is a feature of no kind, serialized in
the installed protobuf's key order. Only the hash key copies those bytes. This module runs on
workers, and so imports nothing of TFX.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa

from beam_tfrecord._arrow.arrays import both, byte_strings, from_numbers, numbers
from beam_tfrecord._arrow.origin import Origin
from beam_tfrecord._arrow.records import Records, as_records
from beam_tfrecord._example.decode import parse
from beam_tfrecord._example.encode import encode, naming_the_file, serialize
from beam_tfrecord._example.features import Feature, Kind, Level
from beam_tfrecord._example.flatten import fill_nulls, leaf_items, spanning
from beam_tfrecord._example.leaves import Leaf, leaves_of
from beam_tfrecord._example.mapping import Mapping
from beam_tfrecord._example.messages import sequence_example_class
from beam_tfrecord._example.split import Splitter, key_bytes
from beam_tfrecord._example.values import to_values
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._output.publishing import Output
from beam_tfrecord.transforms._beam.conversion import with_size_limit
from beam_tfrecord.transforms._write import OutputOptions

# No value may fail here: the user's options may leave its column out, or cast it.
_LENIENT = Mapping(uint64="bits")


def split_outputs(options: OutputOptions, folders: list[str]) -> list[Output]:
    """Named as the stock executor names them."""
    names = [ShardNames(f"{folder}/data_tfrecord", ".gz") for folder in folders]
    return [with_size_limit(options.at(item)) for item in names]


@dataclass(frozen=True)
class StockRoute:
    mapping: Mapping
    splitter: Splitter | None

    def __call__(self, batch: pa.RecordBatch) -> list[Records]:
        # The stock executor knows nothing of pandas, and writes its index as any other column.
        metadata = {
            key: value for key, value in (batch.schema.metadata or {}).items() if key != b"pandas"
        }
        batch = batch.replace_schema_metadata(metadata)
        records = encode(batch, self.mapping)
        if self.splitter is None:
            return [records]
        with naming_the_file(batch):
            return self.splitter.split(records, self._keys(batch, records, self.splitter.key))

    def _keys(self, batch: pa.RecordBatch, records: Records, key: tuple[str, ...]) -> Records:
        if not key:
            return stock_examples(batch)
        if key[0] in batch.schema.names:
            # The stock executor sees the column as it is in the file, whatever our options do.
            raw = replace(self.mapping, columns=key, rename={}, cast={})
            leaves = leaves_of(batch.schema, raw)
            if all(leaf.kind is not Kind.FLOAT for leaf in leaves):
                records = encode(batch, raw, leaves)
        return key_bytes(records, key)


def stock_examples(batch: pa.RecordBatch) -> Records:
    """The bytes that the stock executor hashes, for every row that it can convert."""
    origin = Origin.of(batch)
    added = () if origin is None else origin.added_columns
    features: dict[str, Feature] = {}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name in added:
            continue
        for number, leaf in enumerate(leaves_of(pa.schema([(name, column.type)]), _LENIENT)):
            # It converts a struct only where that is null, and then it has the column's name.
            key = f"{name}\0{number}" if number else name
            features[key] = replace(_stock_feature(column, leaf), name=key, keep_nulls=not number)
    return serialize([features[name] for name in _protobuf_order(tuple(features))], len(batch))


def _stock_feature(column: pa.Array, leaf: Leaf) -> Feature:
    items, valid, levels, present = leaf_items(column, leaf)
    if leaf.kind is Kind.NONE:
        return Feature(
            "", leaf.kind, items, Level(len(column), np.zeros(len(column) + 1, np.int64))
        )
    kind = Kind.FLOAT if pa.types.is_decimal(items.type) else leaf.kind
    if pa.types.is_floating(items.type) or pa.types.is_temporal(items.type):
        stored = numbers(items)  # Tested before rounding: 1e-50 is a value, and becomes 0.0.
        with np.errstate(over="ignore", invalid="ignore"):
            values = from_numbers(stored.astype(np.float32 if kind is Kind.FLOAT else np.int64))
    else:
        values = to_values(items, valid, kind, _LENIENT)
        stored = np.diff(byte_strings(values)[0]) if kind is Kind.BYTES else numbers(values)
    if not levels:
        return Feature("", kind, values, Level(len(column), None, both(valid, stored != 0)))
    if valid is not None:  # What lies under a null may differ from run to run.
        values = fill_nulls(values, valid, "zero")
    return Feature(
        "",
        kind,
        values,
        Level(len(column), spanning(levels), both(present, np.diff(levels[0]) > 0)),
    )


@lru_cache(maxsize=64)
def _protobuf_order(names: tuple[str, ...]) -> list[str]:
    """It depends on the back end, so ask it. Our parser lists keys as it meets them."""
    message = sequence_example_class()()
    for name in names:
        message.context.feature[name].SetInParent()
    serialized = message.SerializeToString(deterministic=True)
    return [feature.name for feature in parse(as_records([serialized]), None, sequences=False)]
