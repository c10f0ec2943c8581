"""Converts TFRecord files to one Parquet file. A first pass finds the schema, a second writes."""

import time
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from beam_tfrecord._arrow.nested import spread
from beam_tfrecord._arrow.records import Records
from beam_tfrecord._errors import DataError, OptionError, RowError
from beam_tfrecord._example.decode import Wanted, as_list_array, column_name, parse
from beam_tfrecord._example.features import Feature, Kind
from beam_tfrecord._example.survey import FeatureFacts, Survey
from beam_tfrecord._files import storage
from beam_tfrecord._files.matching import Match
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._files.staging import staged
from beam_tfrecord._output.destination import OutputExists
from beam_tfrecord._sources.tfrecord import log_damage
from beam_tfrecord._tfrecord.ranges import FileRange
from beam_tfrecord._tfrecord.reader import Reader, without_damage

from .terminal import print_summary, progress_bar

_ROW_GROUP_BYTES = 64 << 20
_CELLS_PER_BATCH = 1 << 24  # Sparse records make many more cells than they have bytes.


def write_parquet(
    files: list[Match],
    output: str,
    reader: Reader,
    columns: list[str] | None,
    overwrite: bool,
    started: float,
) -> None:
    if ShardNames.from_spec(output):
        raise OptionError(f"{output}: Parquet output is one file. Leave the @N out.")
    if not overwrite and storage.find_file(output):
        raise OutputExists(
            f"{output} is there already.\nPass --overwrite to replace it, or use another name."
        )
    features, rows = _survey(files, reader, columns)
    context = {name for name, is_list in features if not is_list}
    schema = pa.schema(
        (column_name(*key, context), _column_type(facts)) for key, facts in features.items()
    )
    wanted = [(*key, next(iter(facts.kinds), Kind.NONE)) for key, facts in features.items()]
    with (
        progress_bar(rows) as advance,
        staged(output) as temporary,
        storage.create(temporary) as file,
        pq.ParquetWriter(file, schema) as writer,
    ):
        for group in _row_groups(_decoded(files, reader, wanted, schema)):
            writer.write_table(pa.Table.from_batches(group))
            advance(sum(map(len, group)))
    written = storage.find_file(output)
    print_summary(rows, 1, written.size if written else 0, time.monotonic() - started, output)


def _decoded(
    files: list[Match], reader: Reader, wanted: list[Wanted], schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    step = max(1, _CELLS_PER_BATCH // len(schema))
    for _, _, records in _batches(files, reader):
        for start in range(0, len(records), step):
            found = parse(records[start : start + step], wanted, sequences=True)
            columns = list(map(_column, found, schema.types))
            yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        size += batch.nbytes
        if size >= _ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _batches(files: list[Match], reader: Reader) -> Iterator[tuple[str, int, Records]]:
    """Yields `(path, number of the first record, batch)` for each batch of each file."""
    for file in files:
        first = 0
        for records in without_damage(reader.read(FileRange(file.path)), log_damage):
            yield file.path, first, records
            first += len(records)


def _survey(
    files: list[Match], reader: Reader, columns: list[str] | None
) -> tuple[dict[tuple[str, bool], FeatureFacts], int]:
    """Returns what is known of each feature that becomes a column, and the number of records."""
    survey, rows = Survey(columns), 0
    for path, first, records in _batches(files, reader):
        try:
            survey.add(records, path)
        except RowError as error:
            raise error.moved(first + error.row, path) from None
        rows += len(records)
    for (name, _), facts in survey.features.items():
        if len(facts.kinds) > 1:
            kinds = " but ".join(f"{kind.label} in {path}" for kind, path in facts.kinds.items())
            raise DataError(
                f'The feature "{name}" is {kinds}, and a column has one type.\n'
                "Leave it out (--columns)."
            )
    for name in set(columns or ()) - {name for name, _ in survey.features}:
        raise OptionError(
            f'--columns names "{name}", which no record has. `beam-tfrecord inspect` lists them.'
        )
    if not survey.features:
        raise DataError(
            f"{files[0].path}: the input has no features, and a Parquet file needs a column."
        )
    return dict(sorted(survey.features.items())), rows


def _column_type(facts: FeatureFacts) -> pa.DataType:
    """Returns a scalar type if there is always one value, and a string if all bytes are UTF-8."""
    kind = next(iter(facts.kinds), Kind.NONE)
    data_type = kind.arrow_type
    if kind is Kind.BYTES:
        data_type = pa.string() if facts.is_text else pa.binary()
    if kind is not Kind.NONE and (facts.steps or (facts.values.least, facts.values.most) != (1, 1)):
        data_type = pa.list_(data_type)
    return pa.list_(data_type) if facts.steps else data_type


def _column(feature: Feature, data_type: pa.DataType) -> pa.Array:
    if pa.types.is_list(data_type) or feature.kind is Kind.NONE:
        return as_list_array(feature).cast(data_type)
    present = feature.cells.present
    return (feature.values if present is None else spread(feature.values, present)).cast(data_type)
