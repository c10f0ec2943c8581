"""A `Dataset` that is given to a reader keeps what it knows, and is checked again."""

import datetime
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
from conversions import ids, on_beam, on_threads
from helpers import collect, examples, parquet


@pytest.mark.parametrize("convert", [on_threads, on_beam])
def test_its_splits_and_types_need_no_manifest(convert):
    at = datetime.datetime(2026, 3, 5)
    rows = {
        "id": range(40),
        "at": pa.array([at] * 40, pa.timestamp("ms")),
        "u": pa.array([2**63] * 40, pa.uint64()),
    }
    data = bt.convert(
        parquet("x.parquet", rows), "g/x", splits={"fit": 1, "holdout": 1}, uint64="bits"
    )
    with pytest.raises(bt.OptionError, match="the splits fit, holdout"):
        bt.ReadTableBatches(data)
    batches = collect(lambda root: root | bt.ReadTableBatches(data, split="fit"))
    assert sum(map(len, batches)) == data.splits["fit"].num_records
    convert(data, "h/x", filters="u > 0")
    assert ids("h/fit") == ids("g/fit") and ids("h/holdout") == ids("g/holdout")
    [path] = bt.convert(data, "c.parquet", columns=["at", "u"], input_split="all")
    assert pq.read_table(path).to_pylist() == [{"at": at, "u": 2**63}] * 40


@pytest.mark.parametrize("read", [lambda data: next(iter(bt.read_records(data))), bt.RecordSource])
def test_one_that_has_gone_stale_is_refused(read):
    examples("o/a", id=[1]), examples("o/b", id=[2])
    data = bt.describe("o")
    examples("o/b", id=[2, 3])
    with pytest.raises(bt.DataError, match="o/b has changed since this Dataset was made"):
        read(data)
    os.remove("o/b")
    with pytest.raises(bt.DataError, match="o/b has gone"):
        read(data)


def test_a_sample_is_the_same_however_the_rows_are_named():
    rows = {"id": range(600), "d": [1, 2, 3] * 200}
    bt.convert(parquet("x.parquet", rows), "p/x", partition_by="d")
    ways = [
        ("p", "d == 2"),
        (bt.describe("p"), "d == 2"),
        ("p/d=2", None),
        (bt.describe("p/d=2").files, None),
    ]
    kept = [
        ids(on_threads(own, f"o{n}/x", filters=test, sample=0.2, seed=1))
        for n, (own, test) in enumerate(ways)
    ]
    assert kept[0] and kept == [kept[0]] * 4
