import os
from pathlib import Path

import pytest

import beam_tfrecord as bt
from helpers import collect, frame, parquet, save


def make(*names):
    for name in names:
        save(name, frame([os.fsencode(name)]))


def matched(pattern):
    return list(map(os.fsdecode, bt.read_records(pattern)))


def test_every_form_of_pattern():
    make("d/x-00000-of-00002.gz", "d/x-00001-of-00002.gz", "d/deep/y", "e")
    shards = ["d/x-00000-of-00002.gz", "d/x-00001-of-00002.gz"]
    assert (
        matched("d") == matched("d/") == matched("d/*") == matched("d/**") == ["d/deep/y", *shards]
    )
    assert (
        matched("d/x@2.gz")
        == matched("d/*.gz")
        == matched("**.gz")
        == matched("d/**/x-*")
        == shards
    )
    assert matched("e, d/x@2.gz") == matched([Path("e"), "d/x-0000[01]-*", "./e"]) == ["e", *shards]
    assert matched("d/x@2.gz,e") == [*shards, "e"]
    assert matched(f"file://{os.getcwd()}/e") == ["e"]


@pytest.mark.parametrize(
    "name", ["a,b", "x@2.gz", "x[1]", "what?", "_x", ".x", "x.idx", "données 1.TFRECORD", "\udce9"]
)
def test_a_path_that_exists_wins(name):
    make(name, "a", "b", "x1", "whats")
    assert matched(name) == [name]


def test_a_folder_with_brackets_can_hold_a_glob():
    make("run[1]/a.gz", "run1/b.gz")
    assert matched("run[1]/*.gz") == matched("run[1]") == ["run[1]/a.gz"]


def test_marker_hidden_and_side_files_are_skipped():
    others = [
        "_SUCCESS",
        ".part-0.crc",
        "_temporary/0/part-0",
        "beam-temp-x-1/a",
        "part-0.idx",
    ]
    make(*(f"d/{name}" for name in others))
    save("d/dataset_info.json", b'{"name": "x"}'), save("d/features.json", b"{}")
    for pattern in ("d", "d/*"):
        with pytest.raises(FileNotFoundError, match="no data files match"):
            matched(pattern)
    make("d/part-0")
    assert matched("d") == matched("d/*") == ["d/part-0"]
    assert matched("d/_temp*") == ["d/_temporary/0/part-0"]


def test_a_link_back_up_does_not_repeat_files():
    make("d/x")
    os.symlink("..", "d/up")
    os.symlink("d", "latest")
    assert matched(".") == ["d/x"]


@pytest.mark.parametrize("pattern", ["train", "train/*", "train/**"])
def test_a_link_to_a_folder_above_does_not_bring_in_its_neighbours(pattern, caplog):
    make("train/x", "eval/y")
    os.symlink("..", "train/up")
    assert matched(pattern) == ["train/x"]
    assert "train/up is skipped, as it is a link to a folder above it" in caplog.text


def test_links_to_elsewhere_are_followed_and_loops_end(caplog):
    make("a/x", "b/y", "z")
    for link, target in {"a/b": "../b", "b/a": "../a", "a/z": "../z", "a/.loop": ".loop"}.items():
        os.symlink(target, link)
    assert matched("a") == ["b/y", "a/x", "z"] and not caplog.text
    os.symlink("loop", "a/loop")
    with pytest.raises(bt.FileError, match="a/loop: cannot read it: Too many levels"):
        matched("a")


def test_a_file_and_a_link_to_it_count_once(caplog):
    make("d/x")
    os.symlink("x", "d/latest")
    assert matched("d") == matched("d/latest,d/x") == matched("d/latest") == ["d/x"]
    assert "d/latest is skipped, as it is a link to d/x" in caplog.text


def test_two_links_into_a_cache_both_count(caplog):
    make("blob")
    os.mkdir("d"), os.symlink("../blob", "d/a"), os.symlink("../blob", "d/b")
    assert matched("d") == ["blob", "blob"]
    assert "d/a and d/b are links to one file" in caplog.text


def test_a_linked_partition_keeps_its_column():
    parquet("d/day=1/x.parquet", {"id": [1]}), parquet("d/day=2/x.parquet", {"id": [2]})
    os.symlink("day=2", "d/current")
    batches = collect(lambda root: root | bt.ReadParquetBatches("d"))
    assert sorted(day for batch in batches for day in batch["day"].to_pylist()) == [1, 2]


def test_a_missing_shard_is_named_before_any_record_is_read():
    make("x.tfrecord-00000-of-00003.gz", "x.tfrecord-00002-of-00003.gz")
    with pytest.raises(bt.FileError, match=r"x\.tfrecord-00001-of-00003\.gz is missing"):
        bt.read_records("x.tfrecord@3.gz")


def test_the_name_that_was_given_to_convert_leads_to_its_shards():
    make("x.tfrecord-00000-of-00001.gz")
    with pytest.raises(bt.FileError, match=r'use "x\.tfrecord-\*\.gz"'):
        matched("x.tfrecord.gz")


def test_an_unknown_scheme_is_named():
    with pytest.raises(bt.FileError, match="no file system for ftp://"):
        matched("ftp://localhost/x")
