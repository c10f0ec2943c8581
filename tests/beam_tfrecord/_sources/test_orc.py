import datetime as dt
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import orc

import beam_tfrecord as bt
from conversions import ids, on_beam, on_threads
from helpers import save
from tables import features, table_of


def write(path, columns, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    orc.write_table(pa.table(columns), path, **options)
    return path


@pytest.mark.parametrize("codec", ["uncompressed", "zlib", "snappy", "lz4", "zstd"])
def test_types_and_codecs_under_hives_names(codec):
    columns = {
        "a.b": pa.array([1, None], pa.int8()),
        "text": ["Zoë", None],
        "blob": [b"\xff", b""],
        "price": pa.array([Decimal("1.25"), None], pa.decimal128(20, 2)),
        "day": [dt.date(1, 1, 1), None],
        "at": [dt.datetime(2026, 3, 5, 1, 2, 3, 4), None],
        "user": [{"tags": [[1.5], []]}, None],
        "counts": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int64())),
    }
    write("000000_0", columns, compression=codec)
    assert table_of("000000_0").to_pydict() == pa.table(columns).to_pydict()
    assert table_of("000000_0", ["user", "a.b"]).to_pydict() == {
        "user": columns["user"],
        "a.b": [1, None],
    }
    assert features("000000_0")[0]["at"] == [1772672523000004]


@pytest.mark.parametrize("convert", [on_threads, on_beam])
def test_workers_share_a_file_by_stripe(convert):
    columns = {"text": [f"row {n * 7919}" for n in range(6000)], "id": range(6000)}
    write("in/day=1/x.orc", columns, stripe_size=1024, batch_size=500)
    write("in/day=1/y.orc", {"id": pa.array([], pa.int32())})
    assert orc.ORCFile("in/day=1/x.orc").nstripes > 3
    paths = sorted(convert("in", "o/x@3.gz", filters="id >= 600 and day == 1"))
    assert ids(paths) == list(range(600, 6000)) and {len(ids(path)) for path in paths} == {1800}
    assert features("in", columns=["day"]) == [{"day": [1]}] * 6000


def test_a_time_that_nanoseconds_cannot_hold_is_never_misread():
    write("x.orc", {"id": [1], "until": pa.array([dt.datetime(9999, 12, 31)], pa.timestamp("s"))})
    with pytest.raises(bt.DataError, match=r"x.orc: .*1678 to 2261(?s:.*)--exclude"):
        features("x.orc")
    assert features("x.orc", exclude=["until"]) == [{"id": [1]}]


def test_hives_transactional_files_are_refused():
    names = ["operation", "originalTransaction", "bucket", "rowId", "currentTransaction"]
    write("bucket_00000", {**dict.fromkeys(names, (0,)), "row": [{"id": 1}]})
    with pytest.raises(bt.DataError, match="transactional Hive table"):
        table_of("bucket_00000")


def test_cut_and_foreign_files():
    data = Path(write("x.orc", {"id": range(100)})).read_bytes()
    for size in range(0, len(data), 7):
        with pytest.raises(bt.DataError, match=r"^cut.orc: "):
            table_of(save("cut.orc", data[:size]))
    with pytest.raises(bt.DataError, match="not an ORC file: it looks like a text file"):
        table_of(save("y.orc", b"some words\n"))
    assert table_of(save("x.csv", b"ORCID,n\na,1\n")).to_pylist() == [{"ORCID": "a", "n": 1}]


def test_a_dot_in_a_name_is_no_nesting():
    write("x.orc", {"a.b": [1], "a": [{"b": 2, "c": 3}]})
    assert table_of("x.orc", ["a.b"]).to_pylist() == [{"a.b": 1}]
