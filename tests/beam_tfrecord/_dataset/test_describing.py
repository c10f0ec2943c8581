import datetime
import json
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

import beam_tfrecord as bt
import oracle
from beam_tfrecord._files import storage
from beam_tfrecord._output.manifest import ListedFile, read_manifest
from beam_tfrecord.pipelines._cli import main
from conversions import on_threads
from helpers import ROOT, collect, create, examples, parquet, tree
from tables import decoded

TABLE = pa.table(
    {
        "id": pa.array(range(6), pa.int16()),
        "at": pa.array(range(6), pa.timestamp("ms", "UTC")),
        "user": [{"name": "Zoë", "ok": True}, None] * 3,
        "grid": [[[1.5, 2.5], [3.5, 4.5]]] * 6,
    }
)
OPTIONS = {
    "rename": {"id": "key"},
    "time_unit": "ms",
    "separator": "_",
    "shapes": {"grid": [2, 2]},
    "cast": {"grid": "raw"},
}
MANIFEST = "o/_x.tfrecord.manifest.json"


def write(output="o/x.tfrecord@2.gz", table=TABLE, **options):
    return on_threads(parquet("in.parquet", table), output, manifest=True, **options)


def test_a_manifest_gives_the_rows_back_without_reading_a_shard_after_a_move(monkeypatch):
    write(splits={"train": "id < 4", "eval": "True"}, **OPTIONS)
    os.rename("o", "moved [1]")
    assert decoded("moved [1]/train").to_pylist() == TABLE[:4].to_pylist()
    opened, real = [], storage.open_for_reading
    monkeypatch.setattr(
        storage, "open_for_reading", lambda path, *_: opened.append(path) or real(path)
    )
    described = bt.describe("moved [1]")
    assert described.num_records == 6 and described.schema.types[:3] == TABLE.schema.types[:3]
    assert [(file.split, file.records) for file in described.files] == [("eval", 1)] * 2 + [
        ("train", 2)
    ] * 2
    assert [os.path.basename(path) for path in opened] == ["_x.tfrecord.manifest.json"]
    os.chdir("moved [1]/eval")
    for pattern in (".", "*.gz", "x.tfrecord@2.gz", described.files[0].path.split("/")[-1]):
        assert bt.describe(pattern).schema.equals(described.schema, check_metadata=True)


@pytest.mark.parametrize("seed", range(25))
def test_random_tables_decode_as_with_their_own_schema(seed):
    rows, schema = oracle.random_rows(random.Random(seed), inner_nulls=False)
    table = pa.Table.from_pylist(rows, schema)
    with pa.ipc.new_stream("in.arrows", schema) as writer:
        writer.write_table(table)
    on_threads("in.arrows", "o/x", manifest=True)
    expected = bt.decode_examples(bt.encode_examples(table), schema)
    found = decoded("o")
    assert repr(found.to_pydict()) == repr(
        {name: expected[name].to_pylist() for name in found.schema.names}
    )
    assert bt.encode_examples(found) == bt.encode_examples(expected)


@pytest.mark.parametrize(
    ("column", "options", "expected"),
    [
        ([{"a": 1, "b": 2}], {"exclude": ["x/a"]}, [{"b": 2}]),
        ([[{"a": 1, "b": 2}]], {"columns": ["x/a"], "cast": {"x/b": "float"}}, [[{"a": 1}]]),
        (pa.array([None, 200], pa.uint8()), {"fill_nulls": {"x": -1}}, [-1, 200]),
        (pa.nulls(1), {"fill_nulls": {"x": "?"}}, [b"?"]),
        ([None, 1.5], {"fill_nulls": {"x": float("inf")}}, [float("inf"), 1.5]),
        ([[None, b"a"]], {"null_items": {"x": b"\xff"}}, [[b"\xff", b"a"]]),
        (pa.array([[1, None]], pa.list_(pa.int8(), 2)), {"null_items": "drop"}, [[1]]),
        ([[[1], [2, 3]]], {"sequence_columns": ["x"]}, [[[1], [2, 3]]]),
        ([0.1], {"cast": {"x": "bytes"}}, [0.1]),
    ],
)
def test_the_schema_allows_for_what_the_options_did(column, options, expected):
    write(table={"x": column}, **options)
    assert decoded("o")["x"].to_pylist() == expected


def test_a_cast_that_joins_unlike_files():
    parquet("in/a.parquet", {"x": [1]}), parquet("in/b.parquet", {"x": ["b"]})
    on_threads("in", "o/x", manifest=True, cast={"x": "bytes"})
    assert decoded("o")["x"].to_pylist() == [b"1", b"b"]


def test_without_a_manifest_the_records_give_the_same_facts():
    columns = {"id": [1, 2], "name": ["a", None], "tags": [[b"\xff"], []]}
    examples("o/day=7/x.zst", **columns)
    described = bt.describe("o")
    types = [pa.int64(), pa.string(), pa.list_(pa.binary()), pa.int64()]
    assert described.schema == pa.schema(zip([*columns, "day"], types, strict=True))
    [file] = described.files
    assert (file.records, file.size, file.partition) == (2, os.path.getsize(file), {"day": "7"})
    assert decoded(described.files).to_pydict() == columns
    with bt.TFRecordWriter("other") as writer:
        writer.write(b"\xff\xff")
    with pytest.raises(bt.DataError, match=r"other: record 0: the bytes are not a tf.Example"):
        bt.describe("other")


def edit(change):
    facts = json.loads(Path(MANIFEST).read_text())
    change(facts)
    Path(MANIFEST).write_text(json.dumps(facts))


SHARD = "o/x.tfrecord-00001-of-00002.gz"


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: os.remove(SHARD), f"stale: {SHARD} is missing"),
        (lambda: os.truncate(SHARD, 9), f"stale: {SHARD} has 9 bytes"),
        (lambda: shutil.copy(SHARD, SHARD.replace("2.gz", "3.gz")), "stale: .*3.gz is extra"),
        (lambda: shutil.copy(SHARD, "o/copy.gz"), "o/copy.gz is in no manifest"),
        (lambda: os.truncate(MANIFEST, 99), "the manifest is broken"),
        (lambda: Path(MANIFEST).write_text("[]"), "the manifest is broken"),
        (lambda: edit(lambda facts: facts["files"][0].update(records=9)), "broken: its checksum"),
        (lambda: edit(lambda facts: facts.update(version=2)), "has version 2(?s:.*)Upgrade"),
        (
            lambda: replace(read_manifest(MANIFEST), files=[ListedFile("../x", 1, 1, 1)]).write(),
            "broken: '../x' is not in its folders",
        ),
    ],
)
def test_a_stale_or_broken_manifest_is_an_error(harm, message):
    write()
    edit(lambda facts: None)  # Other spacing does no harm.
    assert bt.describe("o").num_records == 6
    harm()
    for pattern in ("o", "o/*"):
        with pytest.raises(bt.DataError, match=message):
            bt.describe(pattern)
    assert len(list(bt.read_records("o/x.tfrecord-00000-of-00002.gz"))) == 3


def test_a_rerun_leaves_no_old_shard_and_one_without_a_manifest_removes_it(caplog):
    write(splits={"a": 1, "b": 1})
    write("o/x.tfrecord.zst")
    assert tree("o") == ["_x.tfrecord.manifest.json", "x.tfrecord-00000-of-00001.zst"]
    on_threads("in.parquet", "o/other.zst")
    assert os.path.exists(MANIFEST)
    collect(lambda root: create(root, [b""]) | bt.WriteToTFRecord("o/x.tfrecord@1.zst"))
    assert not os.path.exists(MANIFEST) and f"{MANIFEST} is removed" in caplog.text
    os.remove("o/x.tfrecord-00000-of-00001.zst")
    write(splits={"a": 1})
    on_threads("in.parquet", "o/a/x.tfrecord@2.gz")
    assert not os.path.exists(MANIFEST)


def test_several_manifests_must_agree():
    write("o/a.gz", {"x": pa.array([1], pa.int8())}), write("o/b.gz", {"x": [2], "y": [3]})
    assert decoded("o").to_pydict() == {"x": [1, 2], "y": [None, 3]}
    write("o/c.gz", {"x": ["3"]})
    with pytest.raises(bt.DataError, match="describe different data"):
        bt.describe("o")


def test_the_released_manifest_opens():
    folder = str(ROOT / "tests/released/0.2.0/data_set")
    schema = bt.describe(folder).schema
    batches = collect(
        lambda root: root | bt.ReadFromTFRecord(folder) | bt.ExamplesToRecordBatches(schema)
    )
    days = [datetime.date(2026, 3, 5), None] * 3
    assert pa.Table.from_batches(batches).sort_by("id").to_pydict() == {
        **TABLE.to_pydict(),
        "day": days,
    }


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_released_data_set_takes_a_later_day(by_hand):
    shutil.copytree(ROOT / "tests/released/0.2.0/data_set", "o")
    released = bt.describe("o")
    later = TABLE[:2].append_column("day", [[datetime.date(2026, 3, 6)] * 2])
    mapping = json.loads(Path("o/_x.tfrecord.manifest.json").read_text())["mapping"]
    options = {"partition_by": "day", "splits": {"train": 1}, **mapping}
    if by_hand:
        collect(lambda root: create(root, [later]) | bt.WriteDataset("o/x.tfrecord.gz", **options))
    else:
        bt.convert(parquet("later.parquet", later), "o/x.tfrecord.gz", **options)
    now = bt.describe("o")
    assert now.num_records == released.num_records + 2 and set(released.files) < set(now.files)
    assert now.schema.equals(released.schema) and main(["verify", "o"]) == 0


def test_folders_above_the_manifests_are_columns():
    for day in ("09", "10"):
        write(f"o/day={day}/x", {"id": [int(day)], "k": [1]}, partition_by="k")
    described = bt.describe("o")
    assert described.schema.names == ["id", "k", "day"]
    assert described.files[1].partition == {"day": "10", "k": "1"}
    [batch] = bt.ExampleLoader("o/day=10", 5)
    assert {name: values.tolist() for name, values in batch.items()} == {
        "id": [10],
        "k": [1],
        "day": [b"10"],
    }


def write_day(day, columns, **options):
    return write("o/x", {"day": [day], **columns}, partition_by="day", **options)


def test_a_fill_or_a_shape_of_one_run_promises_nothing_of_another():
    write_day(1, {"x": pa.array([None], pa.int64()), "id": [1]})
    columns = {"x": pa.array([None], pa.int64()), "id": [2], "v": [[1, 2]]}
    write_day(2, columns, fill_nulls={"x": -1}, shapes={"v": [2]})
    [batch] = bt.ExampleLoader("o", 5)
    assert batch["x_mask"].tolist() == batch["v_mask"].tolist() == [False, True]
    assert decoded("o").to_pydict() == {"x": [None, -1], "id": [1, 2], "v": [None, [1, 2]]}


@pytest.mark.parametrize(
    ("first", "second", "kind", "expected"),
    [(1.5, 2, "float", [1.5, 2.0]), ("a", 2, "bytes", ["a", "2"]), (1, 2.0, "int64", [1, 2])],
)
def test_a_cast_fits_a_run_to_the_earlier_ones(first, second, kind, expected):
    write_day(1, {"x": [first]})
    with pytest.raises(bt.DataError, match=r"would change its kind.*\n.*--cast"):
        write_day(2, {"x": [second]})
    write_day(2, {"x": [second]}, cast={"x": kind})
    assert decoded("o")["x"].to_pylist() == expected


def test_a_manifest_whose_shards_are_all_deleted_binds_no_run():
    write_day(1, {"x": [1]})
    with pytest.raises(bt.DataError, match=r"partitioned by.*\n.*--partition-by"):
        write("o/x", {"x": [1]})
    shutil.rmtree("o/day=1")
    write_day(2, {"x": ["a"]})
    assert decoded("o")["x"].to_pylist() == ["a"]
