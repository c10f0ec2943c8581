"""The subcommands that only look at files."""

import base64
import gzip
import json
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

import pyarrow as pa
import pytest
import tensorflow as tf
from tensorflow.core.util.event_pb2 import Event
from tensorflow_serving.apis.input_pb2 import ExampleListWithContext

import beam_tfrecord as bt
from beam_tfrecord._dataset import surveys
from beam_tfrecord._tfrecord.reader import Reader
from helpers import (
    COMMAND,
    by_tensorflow,
    examples,
    flip,
    frame,
    save,
    tree,
    zstd_frames,
)


def test_head_is_json_lines_that_cannot_steer_a_terminal(cli):
    examples(
        "a", **{"t\x1b": ["é\x1b[2J\x7f\x9b\u202e"], "raw": [b"\x8d"], "f": [[0.1, float("nan")]]}
    )
    save("b", frame([b"\xff\x00", b"plain text", b"unread"]))
    code, output, _ = cli("head a b -n 3")
    assert code == 0 and output.replace("\n", "").isprintable()
    assert list(map(json.loads, output.splitlines())) == [
        {"f": [0.1, "NaN"], "raw": [{"base64": "jQ=="}], "t\x1b": ["é\x1b[2J\x7f\x9b\u202e"]},
        {"base64": "/wA="},
        "plain text",
    ]


def example_of(**features):
    record = bt.encode_examples(pa.table({name: [value] for name, value in features.items()}))[0]
    return tf.train.Example.FromString(record.as_py())


OTHER_MESSAGES = {
    "a ranking list": ExampleListWithContext(
        examples=[example_of(doc="a", grade=1)] * 2, context=example_of(query="q")
    ),
    "one with no context": ExampleListWithContext(examples=[example_of(grade=1)]),
    "one that protobuf refuses": ExampleListWithContext(examples=[example_of(score=0.7)]),
    "a TensorBoard event": Event(wall_time=1.5, step=3, file_version="brain.Event:2"),
    "a nested message": tf.compat.v1.Summary(value=[{"simple_value": 1}]),
}


@pytest.mark.parametrize("message", OTHER_MESSAGES.values(), ids=OTHER_MESSAGES)
def test_records_of_another_message_are_said_to_be_no_examples(cli, message):
    record = message.SerializeToString()
    save("x", frame([example_of(a=1).SerializeToString(), record, record]))
    problem = "x: record 1: the bytes are not a tf.Example or tf.SequenceExample."

    for flags in ("", "--columns a"):
        code, _, errors = cli(f"convert x x.parquet {flags}")
        assert code == 1 and re.search(r"x: record 1: .* not a tf\.Example", errors)
    assert tree() == ["x"]

    report = json.loads(cli("inspect x --json")[1])
    assert (report["record_type"], report["features"]) == ("other", [])
    assert report["problem"] == problem and problem in cli("inspect x")[1]

    code, output, errors = cli("head x")
    first, shown, _ = map(json.loads, output.splitlines())
    assert (code, first) == (0, {"a": [1]})
    assert record == (shown.encode() if type(shown) is str else base64.b64decode(shown["base64"]))
    [warning] = errors.splitlines()
    assert "x: record 1 is not a tf.Example or tf.SequenceExample" in warning


def test_examples_with_no_values_or_with_unknown_fields_are_still_examples(cli):
    no_kind = bt.encode_examples(pa.table({"a": pa.nulls(1)}), nulls="empty")[0].as_py()
    extended = b"\x18\x05" + example_of(a=1).SerializeToString()
    save("x", frame([b"", b"\x0a\x00", no_kind, extended]))
    assert cli("head x")[1:] == ('{}\n{}\n{"a": null}\n{"a": [1]}\n', "")
    assert "4 tf.Examples, 1 feature" in cli("inspect x")[1]
    assert cli("convert x x.parquet")[0] == 0


def test_count_and_inspect(cli):
    examples("a.gz", x=[[1], None, [1, 2, 3]], y=[1.0] * 3), examples("b.zst", y=["text"])
    assert cli("count a.gz b.zst")[1] == "4\n"
    assert [file["records"] for file in json.loads(cli("count * --json")[1])["files"]] == [3, 1]
    report = json.loads(cli("inspect * --json")[1])
    assert report["files"][0] == {
        "path": "a.gz",
        "codec": "gzip",
        "records": 3,
        "bytes": os.path.getsize("a.gz"),
        "uncompressed_bytes": len(gzip.decompress(Path("a.gz").read_bytes())),
        "tensorflow": {"readable": True, "compression_type": "GZIP", "reason": None},
    }
    keys = "name", "kind", "present", "min_length", "max_length"
    assert [tuple(map(item.get, keys)) for item in report["features"]] == [
        ("x", "int64", 2, 1, 3),
        ("y", "bytes/float", 4, 1, 1),
    ]
    assert "no: it lacks zstd" in cli("inspect b.zst")[1]
    assert (
        "No features are listed: raw: record 1"
        in cli("inspect", save("raw", frame([b"", b"\xff"])))[1]
    )


def test_inspect_is_right_about_tensorflow(cli, testdata):
    records = [bytes(300_000), b"x"]
    for suffix in ("", ".gz", ".zlib", ".snappy"):
        with bt.TFRecordWriter(f"good{suffix}") as writer:
            writer.write_batch(records)
    tf.data.experimental.TFRecordWriter("large-block", "SNAPPY").write(
        tf.data.Dataset.from_tensor_slices(records)
    )
    save("two.zlib", zlib.compress(frame(records)) * 2)
    save("three.gz", b"".join(map(gzip.compress, [frame([b"a"] * 5), b"", frame([b"b"] * 5)])))
    save("spark", (testdata / "hadoop" / "10x100.snappy").read_bytes())
    for file in json.loads(cli("inspect . --json")[1])["files"]:
        try:
            found = by_tensorflow(file["path"], file["codec"].upper().replace("NONE", ""))
        except tf.errors.OpError:
            found = None
        assert (
            file["tensorflow"]["readable"]
            == (found == list(bt.read_records(file["path"])))
            == ("good" in file["path"])
        )


def test_verify_lists_all_damage_and_missing_shards(cli):
    data = frame([b"a"] * 4)
    for number in (0, 1, 3):
        save(f"x-0000{number}-of-00004", data)
    assert cli("verify x-00001-of-00004")[:2] == (0, "OK; 4 good records in 1 file\n")
    save("x-00003-of-00004", flip(flip(data, 12), 34)[:-1])
    for pattern in ("x@4", "x-*"):
        code, output, _ = cli("verify", pattern)
        assert code == 1
        assert [line.split(": ")[:2] for line in output.splitlines()] == [
            ["x-00002-of-00004 is missing."],
            *(
                ["x-00003-of-00004", f"record {record}, offset {17 * record}"]
                for record in (0, 2, 3)
            ),
            ["FAILED", "4 problems; 9 good records in 3 files"],
        ]


def test_index_writes_dalis_lines_and_then_shows_a_cut_between_records(cli):
    save("x.tfrecord", frame([b"a", b"", b"ccc"]))
    assert cli("index x.tfrecord")[0] == cli("verify .")[0] == 0
    assert Path("x.tfrecord.idx").read_text() == "0 17\n17 16\n33 19\n"
    save("x.tfrecord", frame([b"a", b""]))
    assert "lists 3 records" in cli("verify x.tfrecord")[1]
    assert "only an uncompressed file" in cli("index", examples("y.gz", a=[1]))[2]
    assert "would replace the file itself" in cli("index x.tfrecord -o ./x.tfrecord")[2]
    assert tree() == ["x.tfrecord", "x.tfrecord.idx", "y.gz"]


def test_looking_at_local_files_loads_neither_beam_nor_tensorflow():
    script = """
import sys
from beam_tfrecord.pipelines._cli import main
assert not any(main([name, "x"]) for name in ("head", "count", "inspect", "index", "verify"))
assert not {"apache_beam", "tensorflow"} & set(sys.modules)
"""
    examples("x", a=[1])
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_closed_pipe_is_no_error_message():
    examples("x", a=range(100_000))
    result = subprocess.run(
        f"{COMMAND} head -n 100000 x | head -n 1", shell=True, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ('{"a": [0]}\n', "")


def test_count_believes_our_zstd_table_unless_asked_what_can_be_read(cli):
    data = zstd_frames([b"row %d" % number for number in range(1000)], 4000)
    whole = json.loads(cli("count --json --skip-damaged", save("x.zst", data))[1])
    assert json.loads(cli("count --json x.zst")[1]) == whole and whole["records"] == 1000
    save("x.zst", flip(data, 100))
    assert cli("count x.zst")[1] == "1000\n"
    assert int(cli("count x.zst --skip-damaged")[1]) < 1000 and cli("verify x.zst")[0] == 1
    for cut_or_joined, expected in [(data[:-1], (1, "")), (data + data, (0, "2000\n"))]:
        assert cli("count", save("x.zst", cut_or_joined))[:2] == expected


@pytest.mark.parametrize("name", ["x", "x.zst"])
@pytest.mark.parametrize("last", [[], [b"\x08\x01"]], ids=["examples", "another message"])
def test_inspect_finds_the_same_in_ranges_as_in_the_whole(cli, monkeypatch, name, last):
    lists = [[row] * (row // 900) if row % 3 else None for row in range(3000)]
    early, late = pa.table({"a": lists, "b": ["x"] * 3000}), pa.table({"b": [1.5], "c": [1]})
    records = [*bt.encode_examples(early).to_pylist(), *bt.encode_examples(late).to_pylist(), *last]
    save(name, zstd_frames(records, 4000) if name == "x.zst" else frame(records))
    monkeypatch.setattr(surveys, "usable_cores", lambda: 3)
    whole = cli("inspect --json", name)
    monkeypatch.setattr(surveys, "SPLIT_BYTES", 8000)
    assert len(Reader().split(name, os.path.getsize(name), 8000)) > 5
    assert cli("inspect --json", name) == whole
    assert ("record 3001" in whole[1]) == bool(last)
