"""Every reader gives a whole data set, or an error."""

import glob
import json
import os
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord._files.markers import UnfinishedSet
from beam_tfrecord._output.manifest import read_manifest
from beam_tfrecord.pipelines._cli import main
from beam_tfrecord.tfdata import TFRecordDataset, load
from conversions import ids, on_beam, on_threads
from helpers import collect, create, examples, frame, parquet, save, tree

SHARD = "o/x-00001-of-00003.zst"
MANIFEST = "o/_x.manifest.json"


def write(output="o/x@3.zst", **options):
    columns = {"id": range(9), "day": [1, 2, 3] * 3}
    return on_threads(parquet("in.parquet", columns), output, **options)


def in_pipeline(transform, length=lambda _: 1):
    return sum(map(length, collect(lambda root: root | transform)))


def read_all(pattern, **options):
    return len(collect(lambda root: create(root, [pattern]) | bt.ReadAllFromTFRecord(**options)))


# Each returns the number of records.
READERS = {
    "records": lambda *p, **o: len(list(bt.read_records(*p, **o))),
    "batches": lambda *p, **o: sum(map(len, bt.read_record_batches(*p, **o))),
    "describe": lambda *p, **o: len(bt.describe(*p, **o).to_table()),
    "loader": lambda *p, **o: len(list(bt.ExampleLoader(*p, 1, **o))),
    "load": lambda *p, **o: len(list(load(*p, 1, **o))),
    "source": lambda *p, **o: len(bt.RecordSource(*p, **o)),
    "tf": lambda *p, **o: len(list(TFRecordDataset(*p, **o))),
    "beam": lambda *p, **o: in_pipeline(bt.ReadFromTFRecord(*p, **o)),
    "late": lambda *p, **o: in_pipeline(bt.ReadFromTFRecord(*p, validate=False, **o)),
    "all": read_all,
    "table": lambda *p, **o: in_pipeline(bt.ReadTableBatches(*p, **o), len),
    "transform": lambda *p, **o: len(ids(on_beam(*p, "beam/x", **o))),
    "convert": lambda *p, **o: bt.convert(*p, "copy/x", **o).num_records,
}


def mark_unfinished(shard):
    [shards] = UnfinishedSet.of_shards([shard])
    save(shards.marker, shards.content)


# The harm, whether there is a manifest, the error, and the records that are left.
HARMS = {
    "gap": (lambda: os.remove(SHARD), None, f"{SHARD} is missing", 6),
    "twice": (lambda: examples("o/x-00000-of-00001.zst", id=[0]), None, "two sets of one", 10),
    "unfinished": (lambda: mark_unfinished(SHARD), None, "is unfinished", 9),
    "deleted": (lambda: os.remove(SHARD), True, f"stale: {SHARD} is missing", 6),
    "replaced": (lambda: examples(SHARD, id=[0]), True, f"stale: {SHARD} has", 7),
    "broken": (lambda: os.truncate(MANIFEST, 9), True, "manifest is broken", 9),
}


@pytest.mark.parametrize("harm", HARMS)
def test_every_reader_refuses_unless_it_is_allowed(harm, capsys):
    do_harm, manifest, message, left = HARMS[harm]
    write(manifest=manifest)
    do_harm()
    for name, read in READERS.items():
        with pytest.raises(Exception, match=f"{message}(?s:.*)allow_incomplete=True"):
            read("o")
        assert read("o", allow_incomplete=True) == left, name
    for words in (["head"], ["count"], ["inspect"], ["index"], ["convert", "--preview"]):
        words += ["o", "new/x"] if "convert" in words else ["o"]
        assert main(words) == 1 and message in capsys.readouterr().err
        assert main([*words, "--allow-incomplete"]) == ("index" in words)  # zstd has no index.
    assert main(["verify", "o"]) == 1 and main(["verify", "o", "--allow-incomplete"]) == 0


@pytest.mark.parametrize("manifest", [None, True])
@pytest.mark.parametrize(
    ("pattern", "records"),
    [
        ("o/x-0000[02]-*", 6),
        (["o/x-00000-of-00003.zst", "o/x-00002-of-00003.zst"], 6),
        ("o/x-00000-of-00003.zst,o/x-00002-of-00003.zst", 6),
        ("o/x-00002-of-00003.zst", 3),
        ("o/*", None),
        ("**/x-*", None),
        ("o/x@3.zst", None),
    ],
)
def test_a_pattern_that_asks_for_a_part_gets_it(pattern, records, manifest):
    write(manifest=manifest)
    os.remove(SHARD)
    for read in (READERS["records"], READERS["describe"], READERS["convert"]):
        if records is None:
            with pytest.raises(bt.FileError, match=f"{SHARD} is missing"):
                read(pattern)
        else:
            assert read(pattern) == records


def test_a_set_whose_shards_are_all_gone_is_missed_by_its_manifest():
    write("o/a.gz", manifest=True), write("o/b.gz", manifest=True)
    os.remove("o/b-00000-of-00001.gz")
    for pattern in ("o", "o/*", glob.glob("o/*")):
        with pytest.raises(bt.DataError, match=r"b-00000-of-00001\.gz is missing"):
            ids(pattern)
    assert len(ids("o/a*")) == 9


def test_a_run_without_splits_beside_one_with_them_is_two_sets():
    write("o/x.gz"), write("o/x.gz", splits={"train": 1})
    with pytest.raises(bt.DataError, match="two sets of one name"):
        ids("o")
    assert len(ids("o/train")) == 9


def test_a_stream_that_is_still_filling_its_window_is_read():
    examples("o/x-[0.0, 5.0)-00000-of-00002", id=[1])
    examples("o/x-[1970-01-01T00-00-05, 1970-01-01T00-00-10)-00001-of-00002.gz", id=[2])
    assert sorted(ids("o")) == [1, 2]


def test_tables_are_refused_too_as_far_as_they_are_selected():
    parquet("t/day=1/a-00000-of-00002.parquet", {"id": [1]})
    parquet("t/day=2/a-00000-of-00001.parquet", {"id": [2]})
    with pytest.raises(bt.FileError, match=r"a-00001-of-00002\.parquet is missing"):
        bt.ReadParquetBatches("t")
    assert ids(on_threads("t", "o/x", filters="day == 2")) == [2]
    assert ids(on_threads("t", "o/x", allow_incomplete=True)) == [1, 2]


@pytest.mark.parametrize("harm", [os.remove, mark_unfinished])
def test_only_what_is_selected_is_checked(harm):
    write("o/x.gz", partition_by="day", splits={"train": "id < 6", "eval": "True"})
    harm("o/eval/day=3/x-00000-of-00001.gz")
    assert len(ids("o/*/day=[12]")) == len(ids("o/train")) == 6
    assert READERS["loader"]("o", split="train") == 6
    assert READERS["table"]("o", filters="day < 3 and id >= 0", split="all") == 6
    assert READERS["convert"]("o", filters=[("day", "<", 3), ("id", ">=", 0)]) == 6
    for options in ({"split": "eval"}, {"split": "all", "filters": "day > 1 or id == 0"}):
        with pytest.raises(bt.DataError, match="day=3"):
            bt.ReadTableBatches("o", **options)


def test_skipping_damage_accepts_a_cut_shard_but_no_missing_one():
    write(manifest=True)
    os.truncate(SHARD, 5)
    assert len(ids("o", on_damage=print)) == READERS["convert"]("o", skip_damaged=True) == 6
    os.remove(SHARD)
    with pytest.raises(bt.DataError, match="is missing"):
        ids("o", on_damage=print)


def test_a_partitioned_set_with_no_rows_is_empty_for_every_reader():
    write("o/x.gz", partition_by="day", filters="id < 0")
    assert tree("o") == ["_x.manifest.json"]
    assert bt.describe("o").to_table().column_names == ["id", "day"]
    assert {name: read("o") for name, read in READERS.items() if name != "transform"} == {
        name: 0 for name in READERS if name != "transform"
    }


@pytest.mark.parametrize("records", [0, 4, "3", -3, 3.0, True])
def test_a_wrong_count_in_a_manifest_is_found(records, capsys):
    write(manifest=True)
    facts = json.loads(Path(MANIFEST).read_text())
    del facts["crc32"]
    facts["files"][1]["records"] = records
    facts["crc32"] = zlib.crc32(json.dumps(facts, sort_keys=True, separators=(",", ":")).encode())
    Path(MANIFEST).write_text(json.dumps(facts))
    assert main(["verify", "o"]) == 1 and MANIFEST in capsys.readouterr().out
    with pytest.raises(bt.DataError, match=r"has changed since|manifest is broken"):
        bt.describe("o").to_table()


@pytest.mark.parametrize("folder", ["o", "o/eval"])
def test_the_command_that_the_error_names_makes_the_manifest_true_again(folder):
    write(
        "o/x@2.gz",
        partition_by="day",
        splits={"train": "id < 3", "eval": "True"},
        rename={"id": "key"},
    )
    shutil.rmtree("o/eval/day=3"), os.remove("o/eval/day=2/x-00001-of-00002.gz")
    with pytest.raises(bt.DataError, match="`beam-tfrecord manifest o/`"):
        bt.describe("o")
    assert main(["manifest", folder]) == main(["verify", "o"]) == 0
    assert bt.describe("o").to_table(["id"], split="eval")["id"].to_pylist() == [3, 6, 4]
    assert len(bt.describe("o").splits["train"].files) == 6


def test_a_refreshed_manifest_has_the_counts_and_the_gaps_of_a_new_shard(capsys):
    write(manifest=True)
    old = read_manifest(MANIFEST)
    replace(old, files=[file._replace(records=7) for file in old.files]).write()
    examples(SHARD, id=[1, 2])
    assert main(["manifest", "o"]) == main(["verify", "o"]) == 0
    [batch] = bt.ExampleLoader("o", 99)
    assert batch["day_mask"].sum() == 6 and len(batch["id"]) == 8 and "id_mask" not in batch
    for columns in ({"id": [1.5]}, {"new": [1]}, {"id": [[1, 2]]}):
        examples(SHARD, **columns)
        assert main(["manifest", "o"]) == 1 and "does not fit" in capsys.readouterr().err


@pytest.mark.parametrize(
    "paths",
    [
        ["part-0.gz", "part-1.gz"],
        ["x-00000-of-00002", "x-00001-of-00002"],
        ["train-00000-of-00001", "test-00000-of-00001"],
        ["train/day=1/a", "eval/day=2/b"],
        ["Split-train/a", "Split-eval/b"],
        ["2026/01/a", "day=1/deep/b"],
    ],
)
def test_another_tools_shards_get_a_manifest(paths, monkeypatch):
    for number, path in enumerate(paths):
        examples(f"o/{path}", id=[number], tags=[["a"] * (number + 1)])
    before = bt.describe("o")
    assert main(["manifest", "o"]) == main(["manifest", "o"]) == main(["verify", "o"]) == 0
    with monkeypatch.context() as patch:
        patch.delattr("beam_tfrecord._tfrecord.reader.Reader.read")
        after = bt.describe("o")
        assert after.files == before.files and after.schema.equals(before.schema, True)
    assert after.to_table().equals(before.to_table())
    os.remove(f"o/{paths[1]}")
    with pytest.raises(bt.DataError, match="is missing"):
        ids("o")


def test_records_that_are_no_examples_get_a_manifest_that_only_lists_them():
    save("o/a", frame([b"\xff"])), save("o/b", frame([b"\xfe"] * 2))
    assert main(["manifest", "o"]) == main(["verify", "o"]) == 0
    assert [file.records for file in read_manifest("o/_.manifest.json").files] == [1, 2]
    with pytest.raises(bt.DataError, match=r"not a tf\.Example"):
        bt.describe("o")


@pytest.mark.parametrize("harm", ["gap", "twice", "unfinished", "broken"])
def test_no_manifest_is_written_over_what_it_would_hide(harm, capsys):
    do_harm, manifest, message, _ = HARMS[harm]
    write(manifest=manifest)
    do_harm()
    before = tree("o")
    assert main(["manifest", "o"]) == 1 and message in capsys.readouterr().err
    assert tree("o") == before
    assert main(["manifest", "o", "--allow-incomplete"]) == (harm != "gap")


def test_a_manifest_for_any_names_hides_neither_an_extra_file_nor_a_gap(capsys):
    examples("in/p0", id=[0]), examples("in/p1", id=[1])
    assert main(["manifest", "in"]) == 0
    examples("in/z-00000-of-00002", id=[2])
    with pytest.raises(bt.DataError, match="z-00000-of-00002 is extra"):
        ids("in")
    assert (
        main(["manifest", "in"]) == 1 and "z-00001-of-00002 is missing" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("path", "misfit"),
    [("d=1", {"s": [b"\xff"]}), ("d=1", {"v": [[1, 2, 3]]}), ("d=1", {"n": [1000]}), ("d=abc", {})],
)
def test_a_new_shard_must_fit_the_manifests_types(path, misfit):
    rows = {
        "s": ["a"],
        "v": pa.array([[1, 2]], pa.list_(pa.int64(), 2)),
        "n": pa.array([1], pa.int8()),
    }
    bt.convert(parquet("x.parquet", {**rows, "d": [0]}), "o/x", partition_by="d")
    before = Path(MANIFEST).read_bytes()
    examples(f"o/{path}/x-00000-of-00001", **{**rows, **misfit})
    assert main(["manifest", "o"]) == 1 and Path(MANIFEST).read_bytes() == before


def test_a_renamed_split_stays_one():
    splits = {"train": "id > 0", "eval": "id == 0"}
    bt.convert(parquet("x.parquet", {"id": [0, 1]}), "o/x", splits=splits, manifest=True)
    os.rename("o/eval", "o/holdout")
    assert main(["manifest", "o"]) == 0
    assert {name: ids(own) for name, own in bt.describe("o").splits.items()} == {
        "holdout": [0],
        "train": [1],
    }
