"""The files of failed tasks, which only Spark's and Databricks' lists tell from the others."""

import glob
import json
import os

import pytest

import beam_tfrecord as bt
from helpers import parquet, save
from tables import table_of


def ids(pattern):
    return sorted(table_of(pattern)["id"].to_pylist())


def log(name, *paths):
    lines = [json.dumps({"path": f"s3a://moved/t/{path}", "action": "add"}) for path in paths]
    save(f"t/_spark_metadata/{name}", "\n".join(["v1", *lines]).encode())


@pytest.fixture
def stream():
    for number in range(4):
        parquet(f"{os.getcwd()}/t/city=a b/part-{number}.parquet", {"id": [number]})
    log("8", "city=a%20b/part-3.parquet")
    log("9.compact", "city=a%20b/part-0.parquet")
    log("10", "city=a%20b/part-2.parquet")


@pytest.mark.parametrize("pattern", ["t", "t/*/*.parquet", "t/city=a b"])
def test_a_streams_log_decides(stream, pattern):
    assert ids(pattern) == [0, 2]


def test_what_contradicts_the_log_is_refused(stream):
    with pytest.raises(bt.DataError, match=r"part-1.parquet is of no finished task"):
        ids(sorted(glob.glob("t/*/*.parquet")))
    os.remove("t/city=a b/part-2.parquet")
    with pytest.raises(bt.DataError, match=r"part-2.parquet is missing, though t/_spark_metadata"):
        ids("t")
    log("12")
    with pytest.raises(bt.DataError, match="its batch 11 is missing"):
        ids("t")


def test_databricks_markers_decide():
    _, replaced, done, *_ = (
        os.path.basename(parquet(f"t/part-0000{n}-tid-{job}-a-c000.parquet", {"id": [n]}))
        for n, job in enumerate([1, 2, 3, 3, 4])
    )
    save("t/_started_3", b""), save("t/_started_4", b"")
    save("t/_committed_3", json.dumps({"added": [done], "removed": [replaced]}).encode())
    assert ids("t") == [0, 2]
