"""Opens the inputs of an ExampleGen, with TFX's conventions. This runs on Beam's workers."""

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from functools import partial

import pyarrow as pa
from apache_beam.metrics import Metrics

from beam_tfrecord._conversion.file_input import FileInput, Structure
from beam_tfrecord._conversion.inputs import Input, TableInput
from beam_tfrecord._conversion.options import ConvertOptions
from beam_tfrecord._conversion.routes import Route, Splits, TableRoute
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import FoundTable
from beam_tfrecord._example.leaves import Leaf
from beam_tfrecord._files.folder_columns import folder_values
from beam_tfrecord._files.patterns import Patterns
from beam_tfrecord._options import with_defaults
from beam_tfrecord._sources.formats import PARQUET, PARQUET_AS_STORED
from beam_tfrecord._sources.shares import Unopened
from beam_tfrecord.transforms._beam.metrics import count

from .payloads import Payload, keeping_to
from .stock_splits import RowHashRoute, StockRoute

# TFX writes nulls and empty lists as features of no kind.
STOCK_NULLS = {"nulls": "empty", "empty_lists": "null"}


class Likeness(Enum):
    """How closely a component follows TFX's own Parquet executor."""

    SPLITS = auto()  # Only its splits. The features are those of `convert`.
    FEATURES = auto()  # Its features too: pandas' index is one, and no field's metadata counts.
    DROP_IN = auto()  # And, as there, whole numbers may lose digits as floats.


class ExampleGenInput(FileInput):
    """The files of one of TFX's input splits. `splits` say how its rows are divided."""

    def __init__(
        self,
        options: ConvertOptions,
        splits: Splits | None = None,
        likeness: Likeness = Likeness.SPLITS,
        describes: bool = False,
    ) -> None:
        super().__init__(options, describes, splits, PARQUET_AS_STORED)
        self._likeness = likeness

    def new_table_input(self, found: FoundTable | Dataset, options: ConvertOptions) -> TableInput:
        if isinstance(found, Dataset):  # Records keep the features that they have.
            return super().new_table_input(found, options)
        options = _with_stock_nulls(options)
        if found.table.format_name != PARQUET.name:
            return super().new_table_input(found, options)
        if self._likeness is Likeness.SPLITS:
            table_input = super().new_table_input(found, options)
            table_input.route = RowHashRoute(**vars(table_input.route))
        else:
            table_input = _StockTableInput(options, self._splits)
            is_guarded = self._likeness is not Likeness.DROP_IN
            route = replace(table_input.route, refuses_rounded_ids=is_guarded)
            table_input.route = StockRoute(**vars(route))
        if table_input.route.splits.splitter:  # TFX's executor hashes every column.
            table_input.reader = replace(table_input.reader, columns=None, excluded=())
        return table_input

    def unopened_as(
        self,
        payload: Payload,
        found: FoundTable | Dataset,
        kept_folders: Mapping[str, str],
        patterns: Patterns,
    ) -> Unopened[list[Input]]:
        """Returns the input. `kept_folders` has the folder of each split that the input keeps."""
        unopened = self.unopened(found, Structure(tuple(kept_folders)), patterns)
        files = found.file_set.files if self.table_reader.partitions else ()
        keys = {key for file in files for key in folder_values(file)}
        return unopened.then(partial(_for_artifact, payload, kept_folders, keys))


def _for_artifact(
    payload: Payload, kept_folders: Mapping[str, str], folder_keys: set[str], inputs: list[Input]
) -> list[Input]:
    def routed(route: Route) -> TableRoute:
        assert isinstance(route, TableRoute)
        if kept_folders:
            route = replace(route, splits=Splits(only=kept_folders[route.splits.only]))
        return keeping_to(payload, route, folder_keys)

    return [replace(item, route=routed(item.route)) for item in inputs]


def _with_stock_nulls(options: ConvertOptions) -> ConvertOptions:
    """Returns the options with `STOCK_NULLS` as defaults, unless they make SequenceExamples."""
    if options["sequence_columns"]:  # TensorFlow cannot give such a context feature a default.
        return options
    given = {name: value for name, value in options.items() if value is not None}
    return with_defaults(ConvertOptions, {**STOCK_NULLS, **given})


class _StockTableInput(TableInput):
    def as_encoded(self, schema: pa.Schema) -> pa.Schema:
        """Removes all metadata, since TFX knows of neither pandas' index nor carried options."""
        return pa.schema(field.remove_metadata() for field in schema)

    def with_split_key(
        self, route: TableRoute, schema: pa.Schema, leaves: list[Leaf]
    ) -> TableRoute:
        return route  # `StockRoute` finds the key in each batch.


def count_for_tfx(namespace: str, name: str, amount: int) -> None:
    """Counts as our transforms do, and reports the rows under the stock executor's name too."""
    count(name, amount)
    if sign := {"rows_read": 1, "rows_in_no_split": -1}.get(name):
        Metrics.counter(namespace, "num_instances").inc(sign * amount)
