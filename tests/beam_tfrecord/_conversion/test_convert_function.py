"""`convert`, the function."""

import inspect
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
from beam_tfrecord._files import storage
from conversions import ids
from helpers import examples, frame, parquet, save, tree


@pytest.fixture(autouse=True)
def rows():
    parquet("in.parquet", {"id": pa.array(range(10), pa.int8()), "day": [1, 2] * 5})


def test_it_never_imports_beam_for_local_paths():
    code = """
import sys, beam_tfrecord as bt
bt.convert("in.parquet", "o/x.gz", shuffle=True, splits={"a": "id > 1"}, partition_by="day")
bt.convert("o", "p/x@2.zst"), bt.convert("o", "q/x.parquet")
assert "apache_beam" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "options", [{}, {"splits": {"a": 1, "b": 1}}, {"splits": {"a": 1}, "partition_by": "day"}]
)
def test_its_result_is_what_a_manifest_would_say_and_reads_no_shard(options, monkeypatch):
    opened, real = [], storage.open_for_reading
    monkeypatch.setattr(
        storage, "open_for_reading", lambda path, *_: opened.append(path) or real(path)
    )
    data = bt.convert("in.parquet", "o/x@2.gz", manifest=True, **options)
    assert isinstance(data, bt.Dataset) and data.num_records == 10
    assert data.schema.field("id").type == pa.int8() and not any("-of-" in path for path in opened)
    described = bt.describe("o")
    assert data.files == described.files
    assert data.schema.equals(described.schema, check_metadata=True)


def test_it_has_the_commands_defaults():
    data = bt.convert("in.parquet", "o/x.gz")
    assert tree("o") == ["x-00000-of-00001.gz"] and data.schema.field("id").type == pa.int8()
    assert (
        repr(data)
        == f"<Dataset: 10 records in 1 file, {data.files[0].size} bytes; columns: id, day>"
    )
    with pytest.raises(FileExistsError, match="is there from an earlier run"):
        bt.convert("in.parquet", "o/x.gz")
    assert inspect.signature(bt.convert).parameters["if_exists"].default == "error"
    assert ids(bt.convert("in.parquet", "o", if_exists="overwrite").files) == list(range(10))


def test_copied_records_need_not_be_examples_until_their_schema_is_asked_for():
    data = bt.convert(save("raw", frame([b"\xff", b"\xff"])), "o/x@2.zst")
    assert [file.records for file in data.files] == [1, 1] and "columns" not in repr(data)
    with pytest.raises(bt.DataError, match=r"not a tf\.Example"):
        _ = data.schema
    assert bt.convert(examples("plain", id=[1]), "p/x").schema.names == ["id"]


def test_parquet_is_one_of_its_outputs():
    bt.convert("in.parquet", "o/x.gz", manifest=True)
    assert bt.convert("o", "one.parquet") == ["one.parquet"]
    assert pq.read_table("one.parquet").equals(pq.read_table("in.parquet"))
    for count in (3, 2):
        paths = bt.convert("o", f"p/x@{count}.parquet", columns=["id"], if_exists="overwrite")
    assert paths == [f"p/{name}" for name in tree("p")] and len(paths) == 2
    assert pq.read_table("p").to_pydict() == {"id": list(range(10))}


def test_a_failure_leaves_nothing():
    parquet("bad.parquet", {"tags": [[None, 1]]})
    with pytest.raises(bt.DataError, match="holds a null"):
        bt.convert("bad.parquet", "new/o/x.gz", shuffle=True, splits={"a": 1})
    assert tree() == ["bad.parquet", "in.parquet"]


def test_an_option_that_the_input_would_ignore_is_an_error():
    with pytest.raises(bt.OptionError, match=r"skip_damaged \(--skip-damaged\) has no effect"):
        bt.convert("in.parquet", "o/x", skip_damaged=True)
    with pytest.raises(bt.OptionError, match='Did you mean "shuffle"'):
        bt.convert("in.parquet", "o/x", shufle=True)
