"""What the ExampleGen has its workers call. It imports nothing of TFX, which they may lack."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from apache_beam.metrics import Metrics

from beam_tfrecord._conversion.inputs import Input
from beam_tfrecord._files.matching import Match
from beam_tfrecord._sources.formats import PARQUET_AS_STORED
from beam_tfrecord._sources.schema_checks import check_encodable
from beam_tfrecord._sources.table_reader import TableReader
from beam_tfrecord.transforms._beam.counters import count

from ._stock_split import StockRoute


def open_inputs(
    files: Sequence[Sequence[Match]], route: StockRoute, partitions: bool
) -> list[Input]:
    """Opens each input split's files.

    TFX has either one input, which the route splits, or an input for each of its folders.
    """
    routes = [route]
    columns = None  # The stock executor's hash covers every column, even those left out.
    if route.splitter is None:
        routes = [replace(route, folders=(folder,)) for folder in route.folders]
        columns = route.mapping.columns
    reader = TableReader(PARQUET_AS_STORED, columns, partitions=partitions)
    check = partial(check_encodable, mapping=route.mapping)
    return [Input(reader.open(own, check), to) for own, to in zip(files, routes, strict=True)]


def count_for_tfx(namespace: str, name: str, amount: int) -> None:
    """Counts as our transforms do, and reports the rows under the stock executor's name too."""
    count(name, amount)
    if name == "rows_read":
        Metrics.counter(namespace, "num_instances").inc(amount)
