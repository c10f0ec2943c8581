"""Google's real clients against bqemulator, which runs the SQL that they send."""

import datetime
import random
from decimal import Decimal

import apache_beam as beam
import pyarrow as pa
import pytest
from google.auth.credentials import AnonymousCredentials
from google.cloud import bigquery

import beam_tfrecord as bt
import oracle
from beam_tfrecord._sources.bigquery.sql import restriction
from beam_tfrecord._sources.filters.conditions import Condition
from beam_tfrecord._sources.filters.row_filter import passing_rows
from conversions import ids, on_threads
from helpers import ROOT, collect
from servers import free_port, serving

pytestmark = pytest.mark.system

ROWS = """SELECT n AS id, IF(MOD(n, 7) = 0, NULL, MOD(n, 5)) AS few, MOD(n, 2) = 0 AS even,
  IF(MOD(n, 3) = 0, 'it\\'s', 'x') AS text,
  DATE_ADD(DATE '2026-03-01', INTERVAL MOD(n, 9) DAY) AS day
  FROM UNNEST(GENERATE_ARRAY(0, 199)) AS n"""


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    python, rest, port = ROOT / "build/bqemulator/bin/python", free_port(), free_port()
    assert python.exists(), "run: make build/bqemulator/built"
    words = [python, ROOT / "tests/support/bigquery_emulator.py", f"--rest-port={rest}"]
    log = tmp_path_factory.mktemp("bigquery") / "log"
    with serving([*words, f"--grpc-port={port}"], port, log), pytest.MonkeyPatch.context() as patch:
        patch.setenv("BIGQUERY_EMULATOR_HOST", f"http://127.0.0.1:{rest}")
        client = bigquery.Client("p", AnonymousCredentials())
        client.create_dataset("d")
        client.query(f"CREATE TABLE p.d.rows AS {ROWS}").result()
        client.endpoint = f"127.0.0.1:{port}"
        yield client


def read(emulator, *arguments, flags=(), then=None, **options):
    reading = bt.ReadBigQueryBatches(*arguments, project="p", endpoint=emulator.endpoint, **options)
    batches = collect(lambda root: root | reading | (then or beam.Map(lambda own: own)), *flags)
    return pa.Table.from_batches(batches) if batches else None


def tables(emulator):
    datasets = [own.dataset_id for own in emulator.list_datasets()]
    return {name: [own.table_id for own in emulator.list_tables(name)] for name in datasets}


def test_every_type(emulator):
    time, day = datetime.datetime(1970, 1, 2, 0, 0, 1), datetime.date(1970, 1, 2)
    cases = {
        "i": ("9007199254740993", 2**53 + 1, {"i": [2**53 + 1]}),
        "f": ("1.5", 1.5, {"f": [1.5]}),
        "b": ("TRUE", True, {"b": [1]}),
        "s": ("'é'", "é", {"s": ["é".encode()]}),
        "y": ("b'x'", b"x", {"y": [b"x"]}),
        "n": ("NUMERIC '2.25'", Decimal("2.25"), {"n": [2.25]}),
        "bn": ("CAST('1.5' AS BIGNUMERIC)", Decimal("1.5"), {"bn": [1.5]}),
        "j": ("""JSON '{"a":1}'""", '{"a":1}', {"j": [b'{"a":1}']}),
        "d": ("DATE '1970-01-02'", day, {"d": [1]}),
        "t": ("TIME '00:00:01'", time.time(), {"t": [10**6]}),
        "dt": ("DATETIME '1970-01-02 00:00:01'", time, {"dt": [86_401 * 10**6]}),
        "ts": (
            "TIMESTAMP '1970-01-02 00:00:01+00'",
            time.replace(tzinfo=datetime.timezone.utc),
            {"ts": [86_401 * 10**6]},
        ),
        "v": (
            "INTERVAL 3 DAY",
            {"months": 0, "days": 3, "nanoseconds": 0},
            {"v/months": [0], "v/days": [3], "v/nanoseconds": [0]},
        ),
        "r": (
            "RANGE(DATE '1970-01-01', DATE '1970-01-02')",
            {"start": datetime.date(1970, 1, 1), "end": day},
            {"r/start": [0], "r/end": [1]},
        ),
        "l": ("[1, 2]", [1, 2], {"l": [1, 2]}),
        "st": ("[STRUCT(1 AS a, 'x' AS b)]", [{"a": 1, "b": "x"}], {"st/a": [1], "st/b": [b"x"]}),
    }
    values = ", ".join(f"{sql} AS {name}" for name, (sql, _, _) in cases.items())
    emulator.query(f"CREATE TABLE p.d.types AS SELECT {values}").result()
    assert read(emulator, "p:d.types").to_pylist() == [
        {name: own[1] for name, own in cases.items()}
    ]
    [record] = bt.read_records(on_threads(f"bq://p.d.types?endpoint={emulator.endpoint}", "o/x"))
    assert oracle.values(record) == {k: v for _, _, own in cases.values() for k, v in own.items()}


def test_columns_and_a_restriction(emulator):
    table = read(emulator, "p.d.rows", columns=["text", "id"], row_restriction="id < 4 AND even")
    assert table.sort_by("id").to_pydict() == {"text": ["it's", "x"], "id": [0, 2]}
    assert read(emulator, "p.d.rows", row_restriction="id < 0") is None


def test_a_filter_that_is_pushed_down_keeps_the_rows_that_it_keeps_here(emulator):
    [rows] = read(emulator, "p.d.rows").sort_by("id").combine_chunks().to_batches()
    tests = ["few < 3", "2 <= few", "few in (1, 2)", "few != 4", "few is None", "even", "id > 99.5"]
    tests += ['text == "it\'s"', "text != 'x'", "day > '2026-03-04'", "day == '2026-03-02'"]
    rng, pushed = random.Random(0), 0

    def condition(depth):
        if not depth:
            return f"{rng.choice(['', 'not '])}{rng.choice(tests)}"
        both = f"({condition(depth - 1)} {rng.choice(['and', 'or'])} {condition(depth - 1)})"
        return rng.choice(["", "not "]) + both

    for text in [*tests, *(condition(rng.choice([1, 2])) for _ in range(25))]:
        paths = on_threads(f"bq://p.d.rows?endpoint={emulator.endpoint}", "o/x", filters=text)
        assert sorted(ids(paths)) == passing_rows(Condition(text), rows).nonzero()[0].tolist(), text
        pushed += restriction(Condition(text), rows.schema) is not None
    assert pushed > 20


@pytest.mark.parametrize("temp_dataset", [None, "d", "p:d"])
@pytest.mark.parametrize("flags", [[], ["--direct_num_workers=2"]])
def test_a_query_is_read_and_its_table_is_deleted(emulator, temp_dataset, flags):
    before = tables(emulator)
    query = "-- {0} %s\nWITH w AS (SELECT * FROM p.d.rows) SELECT id FROM w WHERE id < 9; -- end"
    table = read(emulator, query=query, temp_dataset=temp_dataset, flags=flags)
    assert sorted(table["id"].to_pylist()) == list(range(9)) and tables(emulator) == before


@pytest.mark.parametrize("temp_dataset", [None, "d"])
def test_a_query_with_no_rows_or_a_wrong_column_leaves_nothing(emulator, temp_dataset):
    before, given = tables(emulator), {"temp_dataset": temp_dataset}
    assert read(emulator, query="SELECT id FROM p.d.rows WHERE id < 0", **given) is None
    with pytest.raises(Exception, match=r'cannot read it: .*"absent"'):
        read(emulator, query="SELECT 1 AS id", columns=["absent"], **given)
    assert tables(emulator) == before


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT 1 AS a; SELECT 2 AS a", "must be one SELECT statement"),
        ("DELETE FROM p.d.rows WHERE TRUE", "must be one SELECT statement"),
        ("SELECT * FROM p.d.absent", "The query: cannot run it: Not found: Table"),
    ],
)
def test_a_wrong_query_changes_nothing(emulator, query, message):
    before = tables(emulator)
    with pytest.raises(Exception, match=message):
        read(emulator, query=query)
    assert tables(emulator) == before and len(read(emulator, "p.d.rows")) == 200


def test_the_name_of_a_dataset_stays_a_name(emulator):
    before = tables(emulator)
    with pytest.raises(Exception, match="The query: cannot run it"):
        read(emulator, query="SELECT 1 AS a", temp_dataset="d` AS SELECT 1; DROP TABLE `rows")
    assert tables(emulator) == before
