import datetime
import os
import random
import sqlite3
from decimal import Decimal

import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord._sources.filters.conditions import Condition
from helpers import parquet
from tables import read_batches, source, table_of

DAYS = [datetime.date(2026, 3, day) for day in (4, 5, 6)]
MIDNIGHTS = [datetime.datetime(2026, 3, day) for day in (4, 5, 6)]


def passing(condition, **columns):
    rows = len(next(iter(columns.values())))
    path = parquet("x.parquet", {"row": range(rows), **columns}, row_group_size=2)
    return table_of(path, ["row"], condition)["row"].to_pylist()


@pytest.mark.parametrize(
    "day",
    [
        pa.array(DAYS),
        pa.array(MIDNIGHTS, pa.timestamp("ms")),
        pa.array(MIDNIGHTS, pa.timestamp("ns", "UTC")),
        pa.array(map(str, DAYS)),
        pa.array(map(str, DAYS)).dictionary_encode(),
    ],
    ids=lambda array: str(array.type),
)
def test_one_text_fits_every_way_to_store_a_day(day):
    assert passing("day >= '2026-03-05'", day=day) == [1, 2]
    assert passing("'2026-03-04' < day <= '2026-03-05'", day=day) == [1]
    assert passing("day in ['2026-03-04', '2026-03-06']", day=day) == [0, 2]


def test_a_time_without_a_zone_is_in_the_columns():
    at = pa.array([0, 3600, 7200], pa.timestamp("s", "+01:00"))
    assert passing("at == '1970-01-01 02:00'", at=at) == [1]
    assert passing("at == '1970-01-01T02:00Z'", at=at) == [2]


@pytest.mark.parametrize(
    ("condition", "values", "expected"),
    [
        ("x > 1.5", [1, 2], [1]),
        ("x <= 1.5", [1, 2], [0]),
        ("x == 1.5", [1, 2], []),
        ("x != 1.5", [1, 2, None], [0, 1]),
        ("x < 1000", pa.array([1, None], pa.int8()), [0]),
        ("x > -1", pa.array([0, 2**64 - 1], pa.uint64()), [0, 1]),
        ("x < 1e999", [1], [0]),
        ("x == 9007199254740993", [2**53, 2**53 + 1], [1]),
        ("x == '7'", [7, 8], [0]),
        ("x == 0.1", pa.array([0.1, 0.2], pa.float32()), [0]),
        ("x in (0, 5)", [-0.0, 1.0], [0]),
        ("not x > 0", [float("nan"), 1.0, None], [0]),
        ("x >= 0.1", [Decimal("0.09"), Decimal("0.10")], [1]),
        ("x > '2026-03-05 12:00'", DAYS, [2]),
        ("x < '12:30:00'", [datetime.time(12), datetime.time(13)], [0]),
        ("x == 3", ["03", "3", "30"], [0, 1]),
        ("x == 'é'", ["é".encode(), b"e"], [0]),
        ("x", [True, False, None], [0]),
        ("~x", [True, False, None], [1]),
        ("x is None", [[1], None], [1]),
        ("x != None", [1, None], [0]),
        ("x in (1, None)", [1, 2, None], [0, 2]),
        ("x not in (1,)", [1, 2, None], [1]),
        ("x in ()", [1], []),
        ("x == 1 or x is None", pa.nulls(2), [0, 1]),
        ("x.y > 1 & `x/y` < 3", [{"y": 1}, {"y": 2}, None], [1]),
        ("x == 'a & `b` | c'", ["a & `b` | c", "a"], [0]),
        ("x > row", [1, 1], [0]),
        ("True", [1], [0]),
    ],
)
def test_literals_are_compared_exactly(condition, values, expected):
    assert passing(condition, x=values) == expected


def test_odd_names():
    columns = {"unit price": [1, 2], "a.b": [1, 2], "in": [1, 2], "\ufb01t": [1, 2]}
    assert passing("`unit price` > 1 and a.b > 1\nand `in` > 1 and \ufb01t > 1", **columns) == [1]


def test_random_conditions_agree_with_sqlite():
    rng = random.Random(0)
    columns = {name: rng.choices([0, 1, 2, None], k=40) for name in "ab"}
    database = sqlite3.connect(":memory:")
    database.execute("create table t (row, a, b)")
    database.executemany(
        "insert into t values (?, ?, ?)", zip(range(40), *columns.values(), strict=True)
    )

    def condition(depth):
        if depth:
            joined = f"({condition(depth - 1)} {rng.choice(['and', 'or'])} {condition(depth - 1)})"
            return rng.choice(["", "not "]) + joined
        tests = ["< 1", ">= 0.5", "== 2", "!= 1", "in (0, 2)", "not in (1, 2)", "is None", "<= b"]
        return f"{rng.choice('ab')} {rng.choice(tests)}"

    for text in (condition(rng.randrange(3)) for _ in range(60)):
        rows = database.execute(f"select row from t where {text.replace('None', 'null')}")
        assert passing(text, **columns) == [row for (row,) in rows], text


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("", "is empty"),
        ("x = 1", "Compare with =="),
        ("x > 2026-03-05", "Put a date in quotes"),
        ("x > 2026-11-15", "Put a date in quotes"),
        ("x > 1 AND x < 3", "lower case"),
        ("x < None", "has no order"),
        ("x + 1 > 2", r"x \+ 1 is not a column's name"),
        ("__import__('os').mkdir('ran')", "is not a column's name"),
        ("x == __import__('os').mkdir('ran')", "is not a number"),
        ("not " * 5000 + "x", "nested too deeply|cannot be understood"),
        ("x in (" + "1, " * 50_000 + ")", "over 100,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_syntax_is_refused_at_once_and_nothing_is_evaluated(condition, message):
    with pytest.raises(bt.OptionError, match=message):
        Condition(condition)
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    ("condition", "values", "message"),
    [
        ("X > 1", [1], 'no column "X". Did you mean "x"'),
        ("x == US", ["US"], "Text needs quotes"),
        ("x > 'many'", [1], "int64, which cannot be compared with 'many'"),
        ("x > 20260305", DAYS, "Write a time in quotes"),
        ("x > 9", ["09"], "partition_types"),
        ("x", [1], "not true or false"),
        ("x == 1", [[1]], "is None"),
    ],
)
def test_a_condition_that_does_not_fit(condition, values, message):
    with pytest.raises(bt.OptionError, match=message):
        passing(condition, x=values)


def test_thousands_of_alternatives():
    assert passing(" or ".join(f"x == {value}" for value in range(3000)), x=[-1, 2999]) == [1]


def test_folders_and_row_groups_are_skipped_and_files_may_differ():
    parquet("t/month=09/x.parquet", {"id": range(10), "s": [{"a": 1}] * 10}, row_group_size=5)
    parquet("t/month=10/x.parquet", {"id": [7], "s": [{"b": 2}]})
    parts = source("t", condition=Condition("month == '09' and id > 6")).sections
    assert [(part.path, part.number) for part in parts] == [("t/month=09/x.parquet", 1)]
    assert table_of("t", ["id"], "s.b == 2 and id < 300")["id"].to_pylist() == [7]
    [batch] = read_batches(
        "t", filters="month > 9", exclude=["s"], partition_types={"month": "int8"}
    )
    assert batch.to_pylist() == [{"id": 7, "month": 10}] and batch["month"].type == pa.int8()


def test_columns_of_large_numbers_compare_across_types():
    assert passing("a > b", a=pa.array([2**64 - 1, 0, 0], pa.uint64()), b=[-1, 2**62, -1]) == [0, 2]
    assert passing("a > b", a=[2**62 + 1, 1], b=[0.5, 1.5]) == [0]


def test_a_comment_ends_with_its_line():
    assert passing("a > 0  # no refunds, 'ever\nand s == '#'", a=[1, 2, 0], s=["#", "x", "#"]) == [
        0
    ]


def test_lists_are_tested_by_their_length():
    tags = [[1, 2], [], None]
    assert passing("len(tags) > 0", tags=tags) == [0] and passing("0 == len(tags)", tags=tags) == [
        1
    ]
    assert passing("len(user.tags) in (1, 2)", user=[{"tags": own} for own in tags]) == [0]
    for condition in ("tags != []", "tags == ()", "tags == [1, 2]"):
        with pytest.raises(bt.Error, match=r"len\("):
            passing(condition, tags=tags)


def test_a_literal_with_a_point_is_exact():
    money = pa.array([Decimal("1.000000000000000001"), Decimal(1)], pa.decimal128(38, 18))
    assert passing("m == 1.000000000000000001", m=money) == [0]
    assert passing("m < 1.0000000000000000005", m=money) == [1]
    assert passing("n == 9007199254740993.0", n=[2**53, 2**53 + 1]) == [1]


def test_a_time_without_a_zone_needs_one_zone_in_all_files():
    for number, zone in enumerate(["UTC", "America/New_York"]):
        parquet(f"t/{number}.parquet", {"at": pa.array([1772676000], pa.timestamp("s", zone))})
    with pytest.raises(bt.Error, match="zone"):
        table_of("t", filters="at >= '2026-03-05'")
    assert len(table_of("t", [], "at >= '2026-03-05 00:00Z'")) == 2


@pytest.mark.parametrize(("term", "word", "rows"), [("a!={}", "and", [1]), ("a=={}", "or", [0])])
def test_thousands_of_terms(term, word, rows):
    assert passing(f" {word} ".join(map(term.format, range(7500))), a=[1, -1]) == rows
