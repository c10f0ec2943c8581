import random

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from beam_tfrecord._sources.filters import row_filter
from beam_tfrecord._sources.parquet import row_groups as parquet_format
from helpers import parquet
from tables import source, source_rows

TEXTS = ["", "a", "b", "é", "a" * 5000, "z" * 5000, None]


@pytest.mark.parametrize(
    ("values", "data_type"),
    [(TEXTS, pa.string()), ([-5, 0, 7, None], pa.int8()), ([0, 7, 2**32 - 1, None], pa.uint32())],
)
def test_statistics_never_rule_out_a_row_that_passes(values, data_type):
    column = pa.array(random.Random(0).choices(values, k=120), data_type)
    table = pa.table({"id": range(120), "x": column})
    path, x = parquet("x.parquet", table, row_group_size=2), pc.field("x")
    conditions = [x.is_null(), x.is_valid()]
    for value in (pa.scalar(value, data_type) for value in values[:-1]):
        listed = x.isin(pa.array([value.as_py()], data_type))
        with_null = x.isin(pa.array([value.as_py(), None], data_type))
        conditions += [x == value, x != value, x > value, x <= value, listed, ~listed, with_null]
    for condition in conditions:
        found = [row["id"] for row in source_rows(path, columns=["id"], condition=condition)]
        assert found == table.filter(condition)["id"].to_pylist(), str(condition)[:50]


def test_strings_of_ordinary_length_still_rule_row_groups_out():
    path = parquet("x.parquet", {"x": ["a", "b", "c", "d"]}, row_group_size=2)
    assert [
        section.number for section in source(path, condition=pc.field("x") == "d").sections
    ] == [1]


@pytest.mark.parametrize(
    "condition",
    [
        pc.multiply(pc.field("x"), pc.field("x")) > 2**33,
        pc.field("x") * pc.field("x") > 2**33,
        pc.negate(pc.field("u")) < 0,
    ],
)
def test_a_files_narrower_type_rules_no_row_out(condition):
    for name, x, u in [("a", pa.int32(), pa.uint8()), ("b", pa.int64(), pa.int64())]:
        parquet(f"in/{name}.parquet", {"x": pa.array([100_000], x), "u": pa.array([5], u)})
    assert len(source_rows("in", condition=condition)) == 2


def calls_of(module, name, monkeypatch):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(given) or real(*given))
    return calls


def test_a_filters_columns_are_found_in_few_tries(monkeypatch):
    schema = pa.schema([(f"c{number}", pa.int64()) for number in range(1024)])
    tries = calls_of(row_filter, "_bind", monkeypatch)
    condition = (pc.field("c900") > 1) | (pc.field("c7") < pc.field("c8"))
    assert row_filter.filtered_columns(condition, schema) == ["c7", "c8", "c900"]
    assert len(tries) < 60


def test_the_rows_that_pass_are_counted_for_each_row_group_in_one_pass(monkeypatch):
    passes = [random.Random(row).random() < 0.3 for row in range(3000)]
    path = parquet("x.parquet", {"id": range(3000), "passes": passes}, row_group_size=7)
    whole = source(path, condition=pc.field("passes"))
    planned = whole.with_sections(whole.sections[3:400])
    reads = calls_of(parquet_format.ParquetFile, "batches", monkeypatch)
    counts = {piece: sum(passes[7 * piece : 7 * piece + 7]) for piece in range(3, 400)}
    assert {
        section.number: section.rows for section in planned.surveyed(True, lambda: None).sections
    } == {piece: rows for piece, rows in counts.items() if rows}
    assert len(reads) == 1
