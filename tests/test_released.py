"""What release 0.3.0 stored still opens. The tests of each format open the older files."""

import datetime
import json
import shutil
import zlib

import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord.pipelines._cli import main
from helpers import ROOT, parquet

RELEASED = ROOT / "tests/released/0.3.0"
OPTIONS = {
    "partition_by": "day",
    "splits": {"train": "id < 30", "eval": "True"},
    "sequence_columns": ["clicks"],
    "cast": {"pixels": "raw"},
    "time_unit": "s",
    "rename": {"id": "key"},
    "block_bytes": 500,
}


def rows(ids):
    start = datetime.datetime(2026, 3, 5)
    columns = {
        "id": pa.array(ids, pa.int16()),
        "at": pa.array([start + datetime.timedelta(hours=n) for n in ids], pa.timestamp("ms")),
        "user": [{"name": f"user {n}", "vip": n % 3 == 0} for n in ids],
        "pixels": pa.array([[n, 255] for n in ids], pa.list_(pa.uint8(), 2)),
        "clicks": pa.array([list(range(n % 3)) for n in ids], pa.list_(pa.int32())),
        "day": [start.date() + datetime.timedelta(days=n // 24) for n in ids],
    }
    return pa.table(columns)


def stored(folder):
    return bt.describe(folder).to_table().sort_by("id").to_pydict()


@pytest.mark.parametrize("codec", ["gz", "zst"])
def test_a_data_set_opens_whole_and_takes_a_later_day(codec):
    shutil.copytree(RELEASED / f"data_set_{codec}", "o")
    assert stored("o") == rows(range(40)).to_pydict()
    assert len(bt.RecordSource("o", split="eval")) == 10
    bt.convert(parquet("later.parquet", rows(range(48, 50))), f"o/x.tfrecord.{codec}", **OPTIONS)
    assert stored("o") == rows([*range(40), 48, 49]).to_pydict() and main(["verify", "o"]) == 0


def test_rows_in_parquet_carry_their_mapping():
    bt.convert(RELEASED / "decoded.parquet", "o/x", exclude=["day"])
    records = bt.read_records(RELEASED / "data_set_zst/eval")
    assert list(bt.read_records("o")) == list(records)


@pytest.mark.parametrize("saved", json.loads((RELEASED / "states.json").read_text()))
def test_a_loaders_state_finishes_its_epoch_in_its_order(saved):
    loader = bt.ExampleLoader(RELEASED.with_name("0.2.0-loader") / "data", **saved["options"])
    loader.load_state_dict(saved["state"])
    ids = [row for batch in loader for row in batch["id"].tolist()]
    assert (len(ids), zlib.crc32(json.dumps(ids).encode())) == (saved["records"], saved["crc32"])
