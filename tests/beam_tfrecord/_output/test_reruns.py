"""What a rerun replaces, keeps and refuses."""

import datetime
import os
from functools import partial
from pathlib import Path

import pytest

import beam_tfrecord as bt
from beam_tfrecord.pipelines._cli import main
from conversions import ids, on_threads
from helpers import examples, parquet, pipeline, tree

SPLITS = {"a": "id < 2", "b": "True"}


def write(rows, output="o/x.gz", days=None, **options):
    columns = {"id": rows, "day": days or [1] * len(rows)}
    return on_threads(parquet("in.parquet", columns), output, **options)


def assert_whole(expected):
    assert sorted(ids("o")) == expected and main(["verify", "o"]) == 0
    assert not [name for name in tree("o") if "UNFINISHED" in name or ".beam" in name]


@pytest.mark.parametrize("if_exists", ["overwrite", "replace"])
@pytest.mark.parametrize("manifests", [(None, None), (True, None), (None, True), (True, True)])
def test_another_count_is_replaced_and_nothing_else_is_deleted(if_exists, manifests):
    others = ["x2-00000-of-00001.gz", "x.y-00000-of-00001.gz", "sub/x-00000-of-00001.gz"]
    for name in others:
        examples(f"o/{name}", id=[9])
    write([1, 2], "o/x@3.gz", manifest=manifests[0])
    write([3], "o/x@2.gz", manifest=manifests[1], if_exists=if_exists)
    assert sorted(ids("o")) == [3, 9, 9, 9]
    assert os.path.exists("o/_x.manifest.json") == bool(manifests[1])


@pytest.mark.parametrize("manifest", [None, True])
@pytest.mark.parametrize(
    ("output", "options"),
    [("o/x.gz", {}), ("o/x.zst", {}), ("o/x@2.gz", {"splits": {"c": 1}})],
)
def test_what_the_earlier_manifest_lists_is_replaced_in_any_folder(output, options, manifest):
    write([1, 2], splits=SPLITS, manifest=True)
    with pytest.raises(FileExistsError, match=r"o/a/x-00000-of-00001\.gz is there"):
        write([3], output, manifest=manifest, if_exists="error", **options)
    write([3], output, manifest=manifest, **options)
    assert_whole([3])
    assert not os.path.exists("o/a")


def test_without_a_manifest_other_codecs_and_splits_stay_with_a_warning(caplog):
    write([1]), write([2], "o/x.zst"), write([3], splits={"a": 1}), write([4], splits={"b": 1})
    assert sorted(ids("o", allow_incomplete=True)) == [1, 2, 3, 4]
    with pytest.raises(bt.DataError, match="two sets of one name"):
        ids("o")
    assert "o/x@1.gz is from another run" in caplog.text and "o/a/x@1.gz is from" in caplog.text


@pytest.mark.parametrize("splits", [None, SPLITS])
@pytest.mark.parametrize("keeps_manifest", [True, False])
def test_partitions_and_unpartitioned_shards_never_lie_side_by_side(splits, keeps_manifest):
    for folder, first, second in [("o", "day", None), ("p", None, "day")]:
        write([1, 2], f"{folder}/x.gz", partition_by=first, splits=splits, manifest=True)
        if not keeps_manifest:
            os.remove(f"{folder}/_x.manifest.json")
        before = tree(folder)
        with pytest.raises(bt.DataError, match="they are partitioned by"):
            write([3], f"{folder}/x.gz", partition_by=second, splits=splits)
        assert tree(folder) == before


@pytest.mark.parametrize("splits", [None, SPLITS])
def test_partitions_are_resharded_in_place_unless_rows_would_go(splits):
    write([1, 2], days=[1, 2], partition_by="day", splits=splits)
    with pytest.raises(bt.OptionError, match="a rerun would read it"):
        on_threads("o", "o/x@2.gz", filters="id == 1")
    with pytest.raises(bt.DataError, match="they are partitioned by"):
        on_threads("o", "o/x@2.gz", partition_by=[])
    assert len(on_threads("o", "o/x@2.zst")) == 4 and len(on_threads("o", "o/x.gz")) == 2
    assert_whole([1, 2])
    assert bt.describe("o").to_table().to_pydict() == {"id": [1, 2], "day": [1, 2]}


@pytest.mark.parametrize(
    ("pattern", "output", "options", "is_refused"),
    [
        ("d", "d/x.gz", {}, True),
        ("d", "d/deep/er/x.gz", {}, True),
        ("d/*", "d/sub/x.gz", {}, True),
        ("d/**", "d/x.gz", {"splits": {"a": 1}}, True),
        (".", "o/x.gz", {}, True),
        ("d/day=1", "d/x.gz", {"partition_by": "day"}, True),
        ("d/**.parquet", "d/x.gz", {}, False),
        ("d/day=1", "d/x.gz", {}, False),
        ("d", "d/_out/x.gz", {}, False),
        ("d", "d2/x.gz", {}, False),
    ],
)
def test_an_output_that_its_input_would_match_is_refused_on_the_first_run(
    pattern, output, options, is_refused
):
    parquet("d/day=1/a.parquet", {"id": [1]})
    if is_refused:
        with pytest.raises(bt.OptionError, match="a rerun would read it"):
            on_threads(pattern, output, **options)
        assert tree() == ["d/day=1/a.parquet"]
    else:
        assert [ids(on_threads(pattern, output, **options)) for _ in range(2)] == [[1], [1]]


def test_an_output_may_replace_its_whole_input():
    write([1, 2, 3], "o/x@3.gz", splits=SPLITS, manifest=True)
    on_threads("o", "o/x@2.zst", manifest=True)
    assert_whole([1, 2, 3])


def test_outputs_of_different_names_in_one_folder_are_one_data_set():
    write([1], "o/morning.gz", partition_by="day"), write([2], "o/noon.gz", partition_by="day")
    write([3], "o/noon.gz", partition_by="day")
    assert_whole([1, 3])
    assert bt.describe("o").num_records == 2


@pytest.mark.parametrize(
    ("days", "condition"),
    [
        ([1, 2, 3], "day >= 2"),
        (["a", "b/c", None], "day == 'b/c' or day is None"),
        ([datetime.date(2026, 3, day) for day in (4, 5, 6)], "day > '2026-03-04'"),
    ],
)
def test_replace_where_replaces_partitions_that_get_no_rows(days, condition):
    options = {"partition_by": "day", "splits": SPLITS}
    write([1, 2, 3], days=days, **options)
    write([4], days=days[1:2], replace_where=condition, if_exists="error", **options)
    assert_whole([1, 4])
    assert len(os.listdir("o/b")) == 1 and bt.describe("o").num_records == 2
    with pytest.raises(bt.DataError, match=r"in\.parquet: A row with day = .* lies outside"):
        write([5, 6], days=days[1::-1], replace_where=condition, **options)
    write([5], days=days[:1], replace_where=condition, filters="id < 0", **options)
    assert_whole([1])


def test_with_skip_if_empty_an_empty_run_changes_nothing():
    write([1], manifest=True)
    assert write([2], manifest=True, filters="id < 0", skip_if_empty=True) == []
    assert_whole([1])


@pytest.mark.parametrize("output", ["o/x@2.gz", "o/x@1.gz", "o/x.parquet"])
def test_new_shards_reach_the_disk_before_old_ones_go(output, monkeypatch):
    events, source = [], examples("in", id=[1, 2])

    def noting(name, real, first, *others):
        events.append((name, (os.fstat if name == "fsync" else os.stat)(first).st_ino))
        return real(first, *others)

    for name in ("fsync", "replace", "remove"):
        monkeypatch.setattr(os, name, partial(noting, name, getattr(os, name)))
    bt.convert(source, "o/x@2.gz" if "gz" in output else output)
    assert "fsync" not in dict(events)  # A first run has nothing to lose.
    old, events[:] = {path.stat().st_ino for path in Path("o").iterdir()}, []
    bt.convert(source, output, if_exists="replace")
    first_rename = [name for name, _ in events].index("replace")
    for path in Path("o").iterdir():
        assert ("fsync", path.stat().st_ino) in events[:first_rename]
    folder_synced = events.index(("fsync", os.stat("o").st_ino), first_rename)
    assert not old & {inode for name, inode in events[:folder_synced] if name == "remove"}


def test_the_count_may_move_within_the_name():
    write([1, 2], "o/x.tfrecord.gz"), write([3], "o/x@2.tfrecord.gz")
    assert_whole([3])


def test_splits_with_a_manifest_never_lie_beside_shards_in_no_split():
    write([1])
    with pytest.raises(bt.DataError, match="they are in no split"):
        write([2], splits=SPLITS, manifest=True)
    assert_whole([1])


def test_a_set_is_not_replaced_by_a_part_of_itself():
    write([1, 2], "o/x@2.gz")
    with pytest.raises(bt.OptionError, match=r"x-00001-of-00002\.gz would be deleted unread"):
        bt.convert("o/x-00000-of-00002.gz", "o/x.gz", if_exists="replace")
    assert_whole([1, 2])


@pytest.mark.parametrize(
    ("template", "prefix", "other"),
    [
        ("SSSSS-of-NNNNN", "day1", "day1000000-of-00001"),
        ("SSSSS-of-NNNNN", "day1", "day1100000-of-00001"),
        ("SSSSS-of-NNNNN", "day-1", "day-200000-of-00001"),
        ("-SSSSS", "x", "x-20260101"),
    ],
)
def test_a_name_that_only_runs_into_the_numbers_is_another_name(template, prefix, other):
    examples(f"o/{other}", id=[1])
    assert main(["index", f"o/{other}"]) == 0
    with pipeline() as root:
        records = root | bt.ReadFromTFRecord(f"o/{other}")
        records | bt.WriteToTFRecord(f"o/{prefix}", shard_name_template=template)
    assert {other, f"{other}.idx"} < set(tree("o")) and ids("o") == [1, 1]
