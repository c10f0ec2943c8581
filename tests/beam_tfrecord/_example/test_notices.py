import datetime
import logging
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord._counters import tallied
from beam_tfrecord._example import notices
from helpers import collect, create, parquet, run


@pytest.fixture
def warned(caplog, monkeypatch):
    """Returns the library's warnings so far, as a new process would give them."""
    monkeypatch.setattr(notices, "_logged", set())
    caplog.set_level(logging.WARNING, "beam_tfrecord")
    return lambda: [text for name, _, text in caplog.record_tuples if name == "beam_tfrecord"]


def rounded(column, **mapping):
    _, amounts = tallied(lambda: bt.encode_examples(pa.table({"id": column}), **mapping))
    return amounts["whole_numbers_rounded"]


def test_each_transform_counts_a_rounded_number_once():
    for part in range(3):
        parquet(f"in/{part}.parquet", {"id": [2.0**24 + 1, 5.0], "bad": [[1], [None]]})
    encode = bt.RecordBatchToExamples
    for step in (
        bt.ParquetToTFRecord("in", "out/x", columns=["id"], cast={"id": "float"}),
        bt.ReadParquetBatches("in") | encode(columns=["id"], cast={"id": "float"}),
    ):
        assert run(lambda root, step=step: root | step)[1]["whole_numbers_rounded"] == 3
    _, counters = run(
        lambda root: (
            root
            | bt.ReadParquetBatches("in")
            | encode(cast={"id": "float"}).with_exception_handling()
        )
    )
    assert (counters["whole_numbers_rounded"], counters["bad_rows"]) == (3, 3)


@pytest.mark.parametrize("seed", range(5))
def test_exactly_the_whole_numbers_that_change_are_counted(seed):
    rng = random.Random(seed)
    whole = [rng.getrandbits(rng.randint(20, 40)) * rng.choice([1, -1]) for _ in range(200)]
    lost = sum(int(np.float32(number)) != number for number in whole)
    others = [None, float("nan"), float("inf"), 2**24 + 0.5, 1e30]
    assert 0 < lost == rounded([*map(float, whole), *others])
    assert lost == rounded([[{"a": float(number)}] for number in [*whole, 0.5]])
    assert lost == rounded(whole, cast={"id": "float"})
    assert lost == rounded(list(map(str, whole)), cast={"id": "float"})
    for decimal in (pa.decimal128(38, 9), pa.decimal256(76, 38)):
        assert lost == rounded(pa.array(map(Decimal, whole), decimal), cast={"id": "float"})
    assert rounded([2**60 + 1], cast={"id": "float"}) == 1


def test_floats_that_keep_their_whole_numbers_give_no_warning(warned):
    hidden = pa.array(np.array([2.0**24 + 1, 1]), mask=np.array([True, False]))
    for column in (hidden, [0.1, 2.0**24, 2.0**40, 1e30], np.array([1e9], np.float32)):
        assert rounded(column) == 0
    assert not warned()


@pytest.mark.parametrize("sets_aside", [False, True])
def test_rows_that_a_float32_schema_rounds_are_counted_once(warned, sets_aside):
    schema = pa.schema([("id", pa.float32()), ("ids", pa.list_(pa.float32()))])
    rows = [{"id": 2**24 + 1, "ids": np.arange(2**24, 2**24 + 4)}] * 5
    step = bt.RowsToRecordBatches(schema)
    if sets_aside:
        rows, step = [*rows[:2], {"ids": "bad"}, *rows[2:]], step.with_exception_handling()
    _, counters = run(lambda root: create(root, rows) | step)
    assert counters["whole_numbers_rounded"] == 15
    assert not warned()


TABLE = pa.table(
    {
        "id": [None, 1],
        "user": [{"age": 1, "tags": [None, 2]}, None],
        "day": [datetime.date(1970, 1, 2)] * 2,
    }
)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (["id"], {"null_items": {"id": -1}}, 'null_items has no effect on "id", which is not a'),
        (["id"], {"null_items": {"id": "error"}}, "pass fill_nulls"),
        (["id"], {"null_items": "zero"}, "null_items has no effect, as no column is a list"),
        (["user/age"], {"null_items": {"user": 0}}, 'on "user", which is not a list'),
        (["id"], {"rename": {"day": "d"}}, 'rename has no effect on "day", which is not written'),
        (["user/age"], {"cast": {"user/tags": "float"}}, 'cast has no effect on "user/tags"'),
        (["day"], {"time_unit": "s"}, "time_unit has no effect on dates"),
    ],
)
def test_an_option_that_has_no_effect_gives_one_warning(warned, columns, options, message):
    plain = bt.encode_examples(TABLE, columns=columns)
    for _ in range(2):
        assert bt.encode_examples(TABLE, columns=columns, **options) == plain
    [found] = warned()
    assert message in found


def test_a_sequence_column_that_is_left_out_gives_a_warning(warned):
    bt.encode_sequence_examples(TABLE, ["user/tags"], columns=["id"], cast={"id": "float"})
    [message] = warned()
    assert message.startswith('sequence_columns has no effect on "user/tags"')


def test_options_that_can_have_an_effect_give_no_warning(warned):
    for null_items in ("zero", "drop", {"user": 0}, {"user/tags": 0}):
        bt.encode_examples(TABLE, null_items=null_items, rename={"user": "u"})
    bt.encode_examples(pa.table({"tags": [None]}), null_items={"tags": 0}, time_unit="s")
    assert not warned()


def test_an_idle_option_gives_one_warning_in_a_job_too(warned):
    parquet("in/a.parquet", {"id": [1, None]})
    parquet("in/b.parquet", {"id": [2], "tags": [[1, None]]})
    options = {"null_items": {"id": -1, "tags": -1}}
    collect(lambda root: root | bt.ParquetToTFRecord("in", "out/x@2", **options))
    collect(lambda root: root | bt.ReadParquetBatches("in") | bt.RecordBatchToExamples(**options))
    assert [message.split(",")[0] for message in warned()] == [
        'null_items has no effect on "id"'
    ] * 2


def test_an_option_for_a_column_that_a_conversion_does_not_read_gets_a_warning(caplog):
    bt.convert(parquet("in.parquet", {"a": [1], "b": [2]}), "o/x", columns=["a"], rename={"b": "c"})
    assert 'rename has no effect on "b", which is not written' in caplog.text
