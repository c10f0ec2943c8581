"""Opens the inputs of an ExampleGen, with TFX's conventions. This runs on Beam's workers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import pyarrow as pa
from apache_beam.metrics import Metrics

from beam_tfrecord._conversion.file_input import FileInput, Structure
from beam_tfrecord._conversion.inputs import Input, TableInput
from beam_tfrecord._conversion.options import ConvertOptions
from beam_tfrecord._conversion.routes import Splits, TableRoute
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._dataset.finder import FoundTable
from beam_tfrecord._example.leaves import Leaf
from beam_tfrecord._files.patterns import Patterns
from beam_tfrecord._options import with_defaults
from beam_tfrecord._sources.formats import PARQUET, PARQUET_AS_STORED
from beam_tfrecord._sources.shares import Unopened
from beam_tfrecord.transforms._beam.metrics import count

from .payloads import Payload, keeping_to
from .stock_splits import StockRoute

# TFX writes nulls and empty lists as features of no kind.
STOCK_NULLS = {"nulls": "empty", "empty_lists": "null"}


class ExampleGenInput(FileInput):
    """The files of one of TFX's input splits. `splits` say how its rows are divided.

    With `rounds_ids`, whole numbers may lose digits as floats, as they do in TFX's own executor.
    """

    def __init__(
        self, options: ConvertOptions, splits: Splits | None = None, rounds_ids: bool = False
    ) -> None:
        super().__init__(options, splits=splits, parquet=PARQUET_AS_STORED)
        self._rounds_ids = rounds_ids

    def new_table_input(self, found: FoundTable | Dataset, options: ConvertOptions) -> TableInput:
        if isinstance(found, Dataset):  # Records keep the features that they have.
            return super().new_table_input(found, options)
        table = _StockTableInput(_with_stock_nulls(options), self._splits)
        table.route = StockRoute(**vars(table.route))
        table.route = replace(table.route, refuses_rounded_ids=not self._rounds_ids)
        if table.route.splits.splitter and found.table.format_name == PARQUET.name:
            # TFX's executor hashes every column. It reads no other format that we do, and there a
            # column may be left out because it is costly, forbidden or broken.
            table.reader = replace(table.reader, columns=None, excluded=())
        return table

    def unopened_as(
        self,
        payload: Payload,
        found: FoundTable | Dataset,
        kept_folders: Mapping[str, str],
        patterns: Patterns,
    ) -> Unopened[list[Input]]:
        """Returns the input. `kept_folders` has the folder of each split that the input keeps."""
        unopened = self.unopened(found, Structure(tuple(kept_folders)), patterns)
        return unopened.then(partial(_for_artifact, payload, kept_folders))


def _for_artifact(
    payload: Payload, kept_folders: Mapping[str, str], inputs: list[Input]
) -> list[Input]:
    def routed(route: object) -> TableRoute:
        assert isinstance(route, TableRoute)
        if kept_folders:
            route = replace(route, splits=Splits(only=kept_folders[route.splits.only]))
        return keeping_to(payload, route)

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
