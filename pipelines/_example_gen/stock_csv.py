"""Reads CSV as TFX's own `CsvExampleGen` does, so that the features and the splits are the same.

That executor takes a cell for a number if Python's `int` or `float` does. So `007`, ` 7 ` and `1_0`
are integers. This module runs on workers, and so imports nothing of TFX.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import Records
from beam_tfrecord._conversion.inputs import Input
from beam_tfrecord._conversion.routes import Splits, TableRoute
from beam_tfrecord._dataset.finder import unopened_table
from beam_tfrecord._errors import DataError
from beam_tfrecord._example.encode import flatten, leaves_to_encode, serialize
from beam_tfrecord._example.mapping import TYPED_NULLS, ColumnMapping
from beam_tfrecord._example.splitter import key_bytes
from beam_tfrecord._files.patterns import Match
from beam_tfrecord._sources.schemas import FileSchemas
from beam_tfrecord._sources.shares import Unopened
from beam_tfrecord._sources.table_file import Table
from beam_tfrecord._sources.table_reader import TableReader
from beam_tfrecord._sources.text.chunks import Text, TextFile
from beam_tfrecord._sources.text.csv_files import Convention, scan_csv
from beam_tfrecord._sources.text.csv_header import Header, take_line
from beam_tfrecord._sources.text.csv_types import CellType, CellTypes, Seen
from beam_tfrecord._sources.text.options import TextOptions

from .stock_splits import protobuf_order

_READER = TableReader(partitions=False)
_SPACE = " \t\n\r\f\v"
_DIGITS = "[0-9]+(_[0-9]+)*"
_INTEGER = rf"^[-+]?{_DIGITS}$"
_FLOAT = (
    rf"^[-+]?(({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})([eE][-+]?{_DIGITS})?|(?i:nan|inf|infinity))$"
)
_TYPES = {CellType.TEXT: pa.binary(), CellType.FLOAT: pa.float32(), CellType.INTEGER: pa.int64()}


class _StockConvention(Convention):
    def header(self, file: TextFile, text: Text) -> Header | None:
        """Reads the header as the stock executor does: quotes and a byte order mark are text."""
        line = take_line(text)
        try:
            return line and Header(str(line.text, "utf-8").strip().split(","), ",")
        except UnicodeError:
            raise file.error(0, "the header is not UTF-8. Save the file as that.") from None

    def cell_types(self, cells: pa.StringArray, path: str) -> CellTypes:
        form = _form_of(cells[:64])
        form = form if form is CellType.TEXT else _form_of(cells)
        return {} if form is None else {form: Seen(len(cells), "", path)}

    def type_of(self, name: str, forms: CellTypes, cast: str | None) -> pa.DataType:
        return next((data_type for form, data_type in _TYPES.items() if form in forms), pa.null())

    def converted(self, field: pa.Field, cells: pa.BinaryArray) -> pa.Array:
        data_type = field.type
        if data_type in (pa.null(), pa.binary()):
            return cells if data_type == pa.binary() else pa.nulls(len(cells))
        wide = _parsed(
            cells.view(pa.string()), pa.float64() if data_type == pa.float32() else data_type
        )
        return wide.cast(data_type, safe=False)


def _form_of(cells: pa.StringArray) -> CellType | None:
    values = pc.ascii_trim(pc.unique(cells.drop_null()), _SPACE)
    if not len(values):
        return None
    is_integer = pc.match_substring_regex(values, _INTEGER)
    try:
        _parsed(values.filter(is_integer), pa.int64())
    except pa.ArrowInvalid:  # One is too large.
        return CellType.TEXT
    others = values.filter(pc.invert(is_integer))
    if not len(others):
        return CellType.INTEGER
    return (
        CellType.FLOAT
        if pc.all(pc.match_substring_regex(others, _FLOAT)).as_py()
        else CellType.TEXT
    )


def _parsed(text: pa.StringArray, data_type: pa.DataType) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        return text.cast(data_type)
    return pc.replace_substring_regex(pc.ascii_trim(text, _SPACE), r"^\+|_", "").cast(data_type)


@dataclass(frozen=True)
class _CsvRoute(TableRoute):
    def hashed_bytes(self, batch: Batch, records: Records, key: tuple[str, ...]) -> Records:
        if key:
            return key_bytes(records, key)
        names = tuple(batch.data.schema.names)
        if protobuf_order(names) == sorted(names, key=str.encode):
            return records
        features = flatten(
            batch.data, leaves_to_encode(batch.data.schema, self.mapping), self.mapping
        )
        by_name = {feature.name: feature for feature in features}
        return serialize([by_name[name] for name in protobuf_order(names)], len(batch))


def _refuse_other_headers(schemas: FileSchemas) -> None:
    first, *others = (path for path, schema in schemas.items() if len(schema))
    if others:
        raise DataError(
            f"{others[0]}: its header differs from that of {first}.\n"
            "Give all the files of a split one header."
        )


def stock_csv_table(files: Sequence[Match]) -> Table:
    """Returns one input split's files. As in the stock executor, each split has its own types."""
    convention = _StockConvention(TextOptions(pa.schema([])), is_tidy=False)
    return Table("CSV", files, scan_csv(convention))


def unopened_csv(table: Table, splits: Splits) -> Unopened[list[Input]]:
    return unopened_table(table, _READER).then(partial(_open, splits))


def _open(splits: Splits, table: Table) -> list[Input]:
    mapping = replace(ColumnMapping.of({}), nulls=TYPED_NULLS)
    return [Input(_READER.open(table, _refuse_other_headers), _CsvRoute(mapping, splits))]
