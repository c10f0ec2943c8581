"""TFRecord as a table format: `Dataset`, `ReadTableBatches` and conversions with every option."""

import datetime
import json
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
import oracle
from beam_tfrecord._files import storage
from beam_tfrecord._sources import tfrecord
from beam_tfrecord.pipelines._cli import main
from conversions import ids, on_beam, on_threads
from helpers import ARROW, collect, examples, flip, frame, needs_arrow, parquet, run, save, tree

DAYS = [datetime.date(2026, 3, 5), datetime.date(2026, 3, 6), None]
TABLE = pa.table(
    {
        "id": pa.array(range(6), pa.int16()),
        "at": pa.array(range(6), pa.timestamp("ms", "UTC")),
        "paid": [True, False] * 3,
        "price": [Decimal("1.25")] * 6,
        "user": [{"name": "Zoë", "age": n} for n in range(6)],
        "day": [day for day in DAYS for _ in range(2)],
    }
)
CAST = {"price": "bytes" if ARROW > 10 else "float"}  # pyarrow 10 makes no text of decimals.
MAPPING = {"rename": {"id": "key"}, "time_unit": "ms", "separator": "_", "cast": CAST}


@pytest.fixture
def data():
    on_threads(parquet("in.parquet", TABLE), "d/x.zst", partition_by="day", **MAPPING)
    return bt.describe("d")


@pytest.fixture
def opened(monkeypatch):
    paths, real = [], storage.open_for_reading
    monkeypatch.setattr(
        storage, "open_for_reading", lambda path, *_: paths.append(path) or real(path)
    )
    return paths


def test_a_data_set_is_the_table_that_it_was(data):
    assert data.to_table().equals(TABLE) and pa.Table.from_batches(data.to_batches()).equals(TABLE)
    assert data.to_table(["day", "id"], "user.age > 4").to_pylist() == [{"day": None, "id": 5}]
    assert data.to_table(["at"], "day < '2000-01-01'").equals(TABLE.select(["at"])[:0])
    batches = collect(lambda root: root | bt.ReadTableBatches(data, exclude=["user"]))
    assert pa.Table.from_batches(batches).sort_by("id").equals(TABLE.drop(["user"]))
    with pytest.raises(
        bt.OptionError, match=r'"prize", which is not a column. Did you mean "price"'
    ):
        data.to_batches(["prize"])


@pytest.mark.system
def test_duckdb_polars_and_pandas_query_it_with_its_types(data):
    import duckdb
    import pandas as pd
    import polars as pl

    found = duckdb.sql("select day, sum(price), max(user.age) from data where paid group by all")
    assert sorted(found.fetchall(), key=str)[1] == (DAYS[0], Decimal("1.25"), 0)
    types = list(map(str, duckdb.sql("from data").types))
    assert types[:4] == ["SMALLINT", "TIMESTAMP WITH TIME ZONE", "BOOLEAN", "DECIMAL(3,2)"]
    assert pl.DataFrame(data).equals(pl.DataFrame(TABLE))
    assert pl.DataFrame(data).schema["day"] == pl.Date
    frame = pd.DataFrame.from_arrow(data)
    assert frame.equals(TABLE.to_pandas()) and list(frame.query("paid")["id"]) == [0, 2, 4]


@needs_arrow(15)
def test_the_stream_starts_anew_and_reports_damage(data):
    assert pa.table(data).equals(TABLE) and pa.table(data).equals(TABLE)
    with open(data.files[1], "r+b") as file:
        file.write(b"\0" * 40)
    with pytest.raises(Exception, match="day=2026-03-06"):
        pa.table(data)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ("day == '2026-03-06'", [2, 3]),
        ("id > 2 and day > '2026-03-05'", [3]),
        ("not (id == 2 or day != '2026-03-06')", [3]),
        ("day is None and paid", [4]),
        ([("day", "in", [DAYS[0]]), ("id", ">", 0)], [1]),
        ((pc.field("day") == DAYS[1]) & pc.field("paid"), [2]),
    ],
)
def test_a_filter_opens_no_partition_that_it_rules_out(data, opened, filters, expected):
    assert data.to_table(["id"], filters)["id"].to_pylist() == expected
    assert len(set(opened)) == 1


def test_nor_does_it_without_a_manifest_unless_the_records_have_that_column(opened):
    examples("d/day=1/a", id=[1]), examples("d/day=2/a", id=[2])
    save("d/day=3/a", frame([b"\xff"]))
    assert ids(on_threads("d", "o/x", filters="day == 2 and id > 0", rename={"id": "id"})) == [2]
    assert "d/day=3/a" not in opened
    examples("own/day=1/a", id=[1], day=[2]), examples("own/day=2/a", id=[2], day=[2])
    assert bt.describe("own").to_table(["id"], "day == 2")["id"].to_pylist() == [1, 2]
    assert sorted(ids(on_threads("own", "p/x", filters="day == 2"))) == [1, 2]


@pytest.mark.parametrize("convert", [on_threads, on_beam])
@pytest.mark.parametrize("has_manifest", [True, False])
def test_recompressing_keeps_everything_and_decodes_nothing(convert, has_manifest, monkeypatch):
    options = {"partition_by": "day", "splits": {"train": "id < 5", "eval": "True"}}
    on_threads(parquet("in.parquet", TABLE), "d/x.zst", **options, **MAPPING)
    if not has_manifest:
        storage.delete(["d/_x.manifest.json"])
    with monkeypatch.context() as patch:
        patch.delattr("beam_tfrecord._kernels.decoder.decode_records")
        convert("d", "o/x.gz")
    before, after = bt.describe("d"), bt.describe("o")
    assert [f.path[1:-4] for f in before.files] == [f.path[1:-3] for f in after.files]
    assert list(bt.read_records("o")) == list(bt.read_records("d"))
    assert after.schema.equals(before.schema, True) and after.to_table().equals(before.to_table())
    assert main(["verify", "o"]) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"filters": "paid and day is not None"},
        {"columns": ["id", "user/age"]},
        {"exclude": ["user", "day"]},
        {"rename": {"id": "n", "paid": "label"}, "time_unit": "us"},
        {"cast": {"id": "float"}, "partition_by": []},
        {"partition_by": ["paid"], "shuffle": True, "seed": 1},
        {"splits": {"a": 1, "b": 1}, "split_key": "key"},
        {"splits": {"a": 1, "b": 1}, "split_key": "user_age", "num_shards": 2},
        {"splits": {"a": "user.age < 3", "b": "day is None"}},
        {"replace_where": "day is None", "filters": "day is None"},
    ],
)
def test_every_option_does_to_records_what_it_does_to_their_table(data, options):
    direct = {**MAPPING, "partition_by": "day", **options}
    for name in ("rename", "cast"):
        direct[name] = {**MAPPING[name], **options.get(name, {})}
    if "columns" in options or "exclude" in options:
        direct["partition_by"] = None
    expected = bt.convert("in.parquet", "e/x", manifest=True, **direct)
    found = bt.convert("d", "f/x", manifest=True, **options)
    assert [file.path[1:] for file in found.files] == [file.path[1:] for file in expected.files]
    assert sorted(bt.read_records("f")) == sorted(bt.read_records("e"))
    rows = [bt.describe(folder).to_table().sort_by("id") for folder in "ef"]
    assert rows[0].equals(rows[1])


def test_a_filter_copies_records_with_all_that_no_schema_has():
    records = [bt.encode_examples(pa.table({"id": [n]}))[0].as_py() + b"\x18\x01" for n in range(4)]
    on_threads(save("in", frame(records)), "o/x@2", filters="id != 1")
    assert list(bt.read_records("o")) == [records[0], *records[2:]]


def test_an_output_inside_a_partitions_folder_gets_no_second_one(data):
    assert on_threads("d/day=2026-03-05", "o/day=2026-03-05/x") == [
        "o/day=2026-03-05/x-00000-of-00001"
    ]
    assert list(bt.read_records("o")) == list(bt.read_records("d/day=2026-03-05"))


def test_the_options_for_folders_apply(data):
    [path] = bt.convert("d", "text.parquet", columns=["day"], partition_types={"day": "string"})
    assert pq.read_table(path)["day"][0].as_py() == "2026-03-05"
    assert "day" not in bt.convert("d", "o/x", partitions=False).schema.names
    assert tree("o") == ["x-00000-of-00001"]


def test_parquet_output_takes_the_options_that_a_table_can(data):
    options = {"exclude": ["user/name", "at", "price"], "cast": {"paid": "float"}}
    [path] = bt.convert("d", "o.parquet", filters="id == 2", rename={"id": "n"}, **options)
    assert pq.read_table(path).to_pylist() == [
        {"n": 2, "paid": 1.0, "user": {"age": 2}, "day": DAYS[1]}
    ]
    with pytest.raises(bt.OptionError, match='two columns the name "at"'):
        bt.convert("d", "p.parquet", rename={"id": "at"})


def test_records_that_are_no_examples_are_resharded_shuffled_sampled_and_recompressed():
    records = [b"\xff%d" % number for number in range(1000)]
    save("d/day=1/a", frame(records[:500])), save("d/day=2/a", frame(records[500:]))
    on_threads("d", "o/x@3.gz", shuffle=True, manifest=True)
    assert sorted(bt.read_records("o")) == sorted(records) and len(tree("o")) == 7
    on_threads("o", "p/x@2.zst", sample=0.2, seed=1, filters="day == 2")
    assert 60 < len(kept := set(bt.read_records("p"))) < 140 and kept < set(records[500:])
    assert main(["verify", "p"]) == main(["convert", "d", "q/x", "--preview"]) == 0


@pytest.mark.parametrize("suffix", [".parquet", ".zst", ""])
def test_a_sample_is_the_same_however_the_work_is_divided(suffix, monkeypatch):
    monkeypatch.setattr(tfrecord, "SPLIT_BYTES", 1 << 20)
    for start in (0, 40_000):
        columns = {"id": range(start, start + 40_000), "pad": [b"-" * 120] * 40_000}
        path = f"d/{start}{suffix}"
        parquet(path, columns, row_group_size=7000) if "par" in suffix else examples(
            path, **columns
        )
    kept = ids(on_threads("d", "o/x", sample=0.1, seed=5))
    assert 7600 < len(kept) < 8400 and len({n % 40_000 for n in kept}) > 0.9 * len(kept)
    even = on_beam("d", "p/x@4", sample=0.1, seed=5)
    assert (
        ids(sorted(even)) == kept
        and len({len(ids(path)) - len(kept) // 4 for path in even} - {0, 1}) == 0
    )
    batches = collect(lambda root: root | bt.ReadTableBatches("d", ["id"], sample=0.1, seed=5))
    assert sorted(n for batch in batches for n in batch["id"].to_pylist()) == kept
    assert ids(on_threads("d", "o/x", sample=0.1, seed=6)) != kept
    assert 7600 < len(ids(on_threads("d", "o/x@3", sample=0.1))) < 8400


@pytest.mark.parametrize("sample", [0, 1.5, -1, "0.1", True, float("nan")])
def test_a_sample_is_a_share(sample):
    with pytest.raises(bt.OptionError, match="must be above 0 and at most 1"):
        bt.ReadTableBatches("d", sample=sample)


def test_workers_share_a_large_file(monkeypatch):
    monkeypatch.setattr(tfrecord, "SPLIT_BYTES", 1 << 20)
    examples("x", id=range(30_000), pad=[b"-" * 100] * 30_000)
    batches, counters = run(lambda root: root | bt.ReadTableBatches("x", ["id"]))
    assert len(batches) > 3 and counters["rows_read"] == 30_000


@pytest.mark.parametrize("in_one_file", [False, True])
def test_a_feature_of_two_kinds_stops_only_a_read_that_needs_it(in_one_file):
    examples("a", id=[1], score=[0.5]), examples("b", id=[2], score=[3])
    pattern = save("both", frame(list(bt.read_records("a,b")))) if in_one_file else "a,b"
    assert bt.describe(pattern).to_table(["id"])["id"].to_pylist() == [1, 2]
    for options in ({"columns": ["id"]}, {"exclude": ["score"]}):
        assert next(iter(bt.ExampleLoader(pattern, 2, **options)))["id"].tolist() == [1, 2]
        assert ids(on_threads(pattern, "o/x", manifest=True, **options)) == [1, 2]
        assert (
            len(collect(lambda root, own=options: root | bt.ReadTableBatches(pattern, **own))) > 0
        )
    for read in (
        lambda: bt.describe(pattern).schema,
        lambda: bt.ExampleLoader(pattern, 2),
        lambda: on_threads(pattern, "p/x", filters="score > 1"),
    ):
        with pytest.raises(bt.DataError, match=r'"score" is float in .* but int64 in .*\n.*--cast'):
            read()
    assert bt.convert(pattern, "c/x", cast={"score": "float"}).to_table()["score"].to_pylist() == [
        0.5,
        3.0,
    ]
    [path] = bt.convert(pattern, "text.parquet", cast={"score": "bytes"})
    assert pq.read_table(path)["score"].to_pylist() == [b"0.5", b"3"]


def test_the_values_of_other_features_are_not_checked():
    records = bt.encode_examples(pa.table({"a": [300] * 200, "b": range(200)})).to_pylist()
    broken = [record.replace(b"\xac\x02", b"\xac\x82") for record in records]
    assert bt.decode_examples(broken, {"b": "int64"})["b"].to_pylist() == list(range(200))
    with pytest.raises(bt.DataError, match=r"not a tf\.Example"):
        bt.decode_examples(broken, {"a": "int64"})


def test_a_late_surprise_changes_no_result_of_a_conversion():
    examples("a", id=[1], v=[1]), examples("b", id=[2], v=[[2, 3]], new=["x"])
    data = bt.convert("a,b", "o/x", rename={"v": "w"})
    assert data.to_table().to_pydict() == {"id": [1, 2], "new": [None, "x"], "v": [[1], [2, 3]]}


def test_damage_is_skipped_in_a_table_too():
    records = bt.encode_examples(pa.table({"id": range(100)})).to_pylist()
    save("x", flip(frame(records), 13))
    batches = collect(lambda root: root | bt.ReadTableBatches("x", skip_damaged=True))
    assert sum(map(len, batches)) == 99
    assert ids(on_threads("x", "o/x@2", skip_damaged=True, filters="id < 5")) == [1, 2, 3, 4]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_sequence_examples_are_a_table_and_stay_what_they_are(has_manifest):
    columns = {"id": [1, 2], "n": [7, 8], "steps": [[[1], [2, 3]], []]}
    options = {"sequence_columns": ["steps"], "manifest": has_manifest or None}
    on_threads(parquet("in.parquet", columns), "d/x", **options)
    assert bt.describe("d").to_table().to_pydict() == columns
    assert bt.describe("d").to_table(["id"], "n == 8").to_pydict() == {"id": [2]}
    assert next(iter(bt.ExampleLoader("d", 2, columns=["id"])))["id"].tolist() == [1, 2]
    expected = bt.encode_sequence_examples(pa.table(columns).drop(["n"]), ["steps"])
    assert list(bt.read_records(on_threads("d", "o/x", exclude=["n"]))) == expected.to_pylist()


@pytest.mark.parametrize("seed", range(20))
def test_random_tables_come_back_and_encode_to_the_same_records(seed):
    rng = random.Random(seed)
    rows, schema = oracle.random_rows(rng, inner_nulls=False)
    with pa.ipc.new_stream("in.arrows", schema) as writer:
        writer.write_table(pa.Table.from_pylist(rows, schema))
    options = {"separator": rng.choice("/_"), "nulls": rng.choice(["omit", "empty"])}
    data = bt.convert("in.arrows", "d/x", manifest=True, time_unit="ns", **options)
    records, table = list(bt.read_records("d")), bt.describe("d").to_table()
    assert repr(table.to_pydict()) == repr(bt.decode_examples(records, data.schema).to_pydict())
    assert bt.encode_examples(table).to_pylist() == records


def test_a_feature_with_a_folders_name_is_what_options_mean():
    examples("in/day=1/a", id=[], day=[])
    examples("in/day=1/b", id=[1], day=[7]), examples("in/day=2/b", id=[2], day=[1])
    assert ids(on_threads("in", "o/x", filters="day == 1")) == [2]
    records = bt.read_records(on_threads("in", "p/x", exclude=["day"]))
    assert list(map(oracle.values, records)) == [{"id": [1]}, {"id": [2]}]
    [record] = bt.read_records(on_threads("in/day=2", "q/day=2/x"))
    assert oracle.values(record) == {"id": [2], "day": [1]}
    with pytest.raises(bt.OptionError, match=r"Choose from: day, id"):
        on_threads("in/day=2/b", "r/x", filters="unknown > 0", partitions=False)


def test_class_names_outlive_the_other_parts_of_their_struct():
    features = {
        "s": {
            "c": {"names": ["a"], "_type": "ClassLabel"},
            "x": {"dtype": "int64", "_type": "Value"},
        }
    }
    rows = pa.table(
        {"s": [{"c": 0, "x": 1}]},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    bt.convert(parquet("x.parquet", rows), "o/x", manifest=True)
    [path] = bt.convert("o", "y.parquet", exclude=["s/x"])
    assert json.loads(pq.read_schema(path).metadata[b"huggingface"])["info"]["features"] == {
        "s": {"c": features["s"]["c"]}
    }
