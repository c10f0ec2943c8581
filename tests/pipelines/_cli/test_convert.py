import fcntl
import gzip
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import beam_tfrecord as bt
import oracle
from beam_tfrecord.pipelines._cli import main
from helpers import COMMAND, by_tensorflow, command, flip, frame, parquet, save, tree


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, which spares Beam's import. Gives code, output, errors."""

    def run(line, *more):
        capsys.readouterr()
        return main([*line.split(), *map(str, more)]), *capsys.readouterr()

    return run


def examples(path, **columns):
    with bt.TFRecordWriter(path) as writer:
        writer.write_batch(bt.encode_examples(pa.table(columns)))
    return path


def test_the_taxi_file_converts_and_tensorflow_reads_every_value(testdata):
    result = command("convert", testdata / "taxi" / "taxi.parquet", "out/taxi.tfrecord.gz")
    assert (result.returncode, result.stderr) == (0, "")
    summary = r"Wrote 10,000 rows to 1 file \([\d.]+ kB\) in [\d.]+ s: out/taxi.tfrecord@1.gz\n"
    assert re.fullmatch(summary, result.stdout)
    assert tree() == ["out/taxi.tfrecord-00000-of-00001.gz"]
    records, table = (
        by_tensorflow("out/*", "GZIP"),
        pq.read_table(testdata / "taxi" / "taxi.parquet"),
    )
    kinds = {
        pa.int64(): (tf.int64, int),
        pa.float64(): (tf.float32, np.float32),
        pa.string(): (tf.string, str.encode),
    }
    for field in table.schema:
        dtype, stored = kinds[field.type]
        parsed = tf.io.parse_example(records, {field.name: tf.io.RaggedFeature(dtype)})[field.name]
        assert parsed.to_list() == [
            [] if value is None else [stored(value)] for value in table[field.name].to_pylist()
        ]


def test_the_mappings_flags(cli):
    columns = {
        "a": [[1, None]],
        "b": [[None, "x"]],
        "c": [0.1],
        "t": pa.array([2000], pa.timestamp("ms")),
        "n": pa.nulls(1),
        "z": [0],
    }
    flags = (
        "--columns a,b --columns c,t,n --rename c=d --cast c=Bytes --null-items drop --time_unit "
        "S --nulls empty"
    )
    assert (
        cli(f"convert {parquet('x.parquet', columns)} o {flags}", "--null-items", "b=n/a, really")[
            0
        ]
        == 0
    )
    assert list(map(oracle.values, bt.read_records("o-*"))) == [
        {"a": [1], "b": [b"n/a, really", b"x"], "d": [b"0.1"], "t": [2], "n": None}
    ]


def test_splits_shuffle_shards_and_beams_own_options(cli):
    parquet("a.parquet", {"id": range(500)}), parquet("b.parquet", {"id": range(500, 1000)})
    line = (
        "convert --runner FnApiRunner a.parquet b.parquet --direct_num_workers 1 o/x.zst --level "
        "1 --shards 2"
    )
    code, output, _ = cli(f"{line} --split train=8,eval=2 --split-key id --shuffle --seed 0")
    assert code == 0 and output.startswith("Wrote 1,000 rows to 4 files")
    assert cli("count", output.split()[-1])[1] == "1000\n"
    train = [oracle.values(record)["id"][0] for record in bt.read_records("o/train/x@2.zst")]
    assert 750 < len(train) < 850 and train != sorted(train)


def test_an_earlier_run_is_kept_until_overwrite_has_a_whole_new_one(cli):
    parquet("x.parquet", {"a": [[1], [2]]}), parquet("bad.parquet", {"a": [[None, 1]]})
    assert cli("convert x.parquet o/x@3.gz")[0] == 0
    before = tree("o")
    code, _, errors = cli("convert x.parquet o/x.gz")
    assert code == 1 and "--overwrite" in errors
    assert cli("convert bad.parquet o/x.gz --overwrite")[0] == 1
    assert tree("o") == before and len(list(bt.read_records("o"))) == 2
    assert cli("convert x.parquet o/x.gz --overwrite")[0] == 0
    assert tree("o") == ["x-00000-of-00001.gz"]
    assert cli("convert x.parquet o")[0] == 0
    assert "data.tfrecord-00000-of-00001" in tree("o")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.parquet o/x", "absent.parquet: no such file"),
        ("cut.parquet o/x", "cut.parquet: the Parquet file has no footer"),
        ("text.csv o/x", "text.csv: this is not a Parquet file: it looks like a text file"),
        ("x.parquet cut.parquet o/x", "cut.parquet: "),
        ("text.tfrecord o/x", "text.tfrecord: .*not a TFRecord file"),
        ("x.parquet o/x", 'x.parquet: column "tags", row 1: a list holds a null'),
        (
            "x.parquet o/x --shuffle --direct_running_mode multi_threading",
            'x.parquet: column "tags", row 1: .*\n.*a fill value.$',
        ),
        ("x.parquet o/x --rename id=tags", 'x.parquet: columns "id" and "tags" both map'),
        ("x.parquet o/x --columns idd", 'Did you mean "id"'),
        ("x.parquet o/x.gz --level 12", "gzip takes levels from -1 to 9"),
        ("x.parquet text.csv/x --columns id", "text.csv/x: cannot write it: Not a directory"),
        ("x.parquet o/x --shufle", 'Unknown flag --shufle. Did you mean "--shuffle"'),
        ("x.parquet o/x --direct_num_worker=2", 'Did you mean "--direct_num_workers"'),
        ("x.parquet o/x --split train", "does not look like train=8,eval=2"),
        ("x.parquet o/x --split a=1,a=2", "the same name twice"),
        ("x.parquet o/x --split a=1 --split-key nope", 'split key "nope" is not a feature'),
        ("x.parquet o/x --split-key id", "no effect without"),
        ("x.parquet o/x@2 --max-bytes-per-shard 1MB", "contradict"),
        ("x.parquet o/x --null-items 0", "COLUMN=VALUE"),
        ("x.parquet o/x --runner DaskRunner", "DaskRunner is not supported"),
        ("x.parquet o/x --runner NoSuchRunner --sdk_container_image x", "The job failed"),
        (
            "x.parquet o/x --runner DataflowRunner",
            "Nothing would install beam-tfrecord.*\nPass --extra_package",
        ),
        ("x.parquet o/y.parquet", "the input is Parquet too"),
        ("x.parquet o/x --dry_run=true", "would run the job"),
        ("x.parquet o/x.csv", "writes TFRecord files"),
        ("records o/x.parquet@2", "writes TFRecord files"),
        ("x.parquet o/x --filter id>3", "Unknown flag --filter. See --help"),
        ("x.parquet o/x --split a=0.8", "with whole numbers"),
        ("records text.tfrecord", "text.tfrecord exists, and would be taken for OUTPUT"),
        ("x.parquet", "needs an INPUT and an OUTPUT"),
        ("records o/x --cast a=bytes", "--cast has no effect on TFRecord input"),
        ("records o/x.parquet --shuffle", "--shuffle has no effect on Parquet output"),
        ("records o/x.parquet", "records: record 0: the bytes are not a tf.Example"),
    ],
)
def test_bad_input_gives_two_lines_at_most_and_leaves_nothing(cli, line, message):
    data = Path(parquet("x.parquet", {"id": [1, 2], "tags": [[1], [None]]})).read_bytes()
    (
        save("cut.parquet", data[:-9]),
        save("text.csv", b"a,b\n1,2\n"),
        save("text.tfrecord", b"a,b\n" * 9),
        save("records", frame([b"\xff"])),
    )
    before = tree()
    code, output, errors = cli(f"convert {line}")
    assert code in (1, 2) and not output
    assert re.search(message, errors) and errors.count("\n") <= 2
    assert tree() == before


@pytest.mark.parametrize("mode", ["in_memory", "multi_threading", "multi_processing"])
def test_no_traceback_escapes_from_any_kind_of_worker(mode):
    result = command(
        "convert", parquet("x.parquet", {"x": [1e300]}), "o/x", f"--direct_running_mode={mode}"
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(
        r'beam-tfrecord: x.parquet: column "x", row 0: .*\nCast the column.*exactly.\n',
        result.stderr,
    )
    assert tree() == ["x.parquet"]


def test_a_wrong_option_exits_with_two_and_a_wrong_file_with_one(cli):
    path = parquet("x.parquet", {"a": [1]})
    lines = [f"{path} o --seed 3", f"{path} o --cast a=float64", f"{path} o --nope", "absent o"]
    assert [cli(f"convert {line}")[0] for line in lines] == [2, 2, 2, 1]


def test_a_shell_glob_without_an_output_is_refused(cli):
    assert cli(f"convert {parquet('x.parquet', {'a': [1, 2, 3]})} g/x@3.gz")[0] == 0
    code, _, errors = cli("convert --overwrite", *(f"g/{name}" for name in tree("g")))
    assert code == 2 and "Add an OUTPUT" in errors and len(tree("g")) == 3


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        ("k/x.gz", "k/x.zst", "k/x@1.gz is from another run"),
        ("k/x.gz", "k/x.gz --split a=1", "k/x@1.gz is from another run"),
        ("k/x --split a=1", "k/x --split b=1", "k/a/x@1 is from another run"),
        ("k/x --split a=1,b=1,c=1", "k/x --split a=1,b=1", "k/c/x@1 is from another run"),
        ("k/x --split a=1,b=1", "k/x --split a=1,b=1", ""),
        ("k/x.gz", "k/x@2.gz", ""),
        ("k/x-y.gz", "k/x.gz", ""),
        ("k/x@1.labels", "k/x@1.gz", ""),
    ],
)
def test_shards_that_another_run_left_get_a_warning(cli, first, second, warning):
    path = parquet("x.parquet", {"a": [1]})
    assert cli(f"convert {path} {first}")[0] == 0
    code, _, errors = cli(f"convert {path} {second} --overwrite")
    assert code == 0 and warning in errors and bool(errors) == bool(warning)


def test_a_rerun_does_not_read_its_own_output_but_may_reshard_in_place(cli):
    examples("d/a", x=[1, 2])
    assert cli("convert --job_name d -- d d/all.gz")[0] == 0
    assert "records would come twice" in cli("convert d d/all.gz --overwrite")[2]
    assert cli("convert d/all-* d/all@2.gz --overwrite")[1].startswith("Wrote 2 rows to 2 files")


def test_a_terminal_gets_a_progress_bar():
    leader, follower = pty.openpty()
    fcntl.ioctl(follower, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run(
        [COMMAND, "convert", parquet("x.parquet", {"a": range(5000)}), "x"],
        stderr=follower,
        check=True,
    )
    assert re.search(r"%\|.*/5.00k", os.read(leader, 9999).decode())


def test_tfrecord_to_tfrecord_keeps_bytes_and_order(cli, testdata):
    spark = testdata / "hadoop" / "10x100.snappy"
    assert cli("convert", spark, "x@3.snappy")[0] == 0
    assert by_tensorflow("x-*", "SNAPPY") == list(bt.read_records(spark))
    assert [len(by_tensorflow(path, "SNAPPY")) for path in tree()] == [4, 3, 3]


def test_convert_can_salvage_a_damaged_file(cli):
    save("x", flip(frame([b"a", b"b", b"c"]), 29))
    assert cli("convert x y@1.gz")[0] == 1
    code, _, errors = cli("convert x y@1.gz --skip-damaged")
    assert (code, by_tensorflow("y-*", "GZIP")) == (0, [b"a", b"c"])
    assert (
        errors
        == "beam-tfrecord: warning: skipped: x: record 1, offset 17: the record's CRC is wrong\n"
    )


def test_the_parquet_schema_covers_every_record(cli):
    examples("a.gz", one=[1, None], grows=[1.5, 2.5], text=["a", "b"], raw=[b"a", b"b"])
    examples("b.zst", one=[3], grows=[[1.5, 2.5]], raw=[b"\x8d"], late=["é"])
    assert cli("convert a.gz,b.zst o/x.parquet")[0] == 0
    assert pq.read_table("o/x.parquet").to_pydict() == {
        "grows": [[1.5], [2.5], [1.5, 2.5]],
        "late": [None, None, "é"],
        "one": [1, None, 3],
        "raw": [b"a", b"b", b"\x8d"],
        "text": ["a", "b", None],
    }
    assert "--overwrite" in cli("convert a.gz o/x.parquet")[2]
    assert (
        '"one" is int64 in a.gz but float in c'
        in cli("convert a.gz", examples("c", one=[1.5]), "y.parquet")[2]
    )
    assert cli("convert a.gz c y.parquet --columns text")[0] == 0
    assert pq.read_table("y.parquet").to_pydict() == {"text": ["a", "b", None]}


def test_tfxs_taxi_shards_survive_a_trip_through_parquet(cli, testdata):
    shards = testdata / "taxi" / "data_tfrecord@2.gz"
    assert cli("convert", shards, "x.parquet")[0] == cli("convert x.parquet back")[0] == 0

    def present(pattern):
        return [
            {name: item for name, item in oracle.features(record).items() if item[0]}
            for record in bt.read_records(pattern)
        ]

    assert present("back-*") == present(shards)


def test_sequence_examples_on_the_command_line(cli):
    table = pa.table({"id": [1], "steps": [[[1], [2, 3]]]})
    assert cli(f"convert {parquet('x.parquet', table)} s@1 --sequence-columns steps")[0] == 0
    assert json.loads(cli("head s@1")[1]) == {
        "context": {"id": [1]},
        "feature_lists": {"steps": [[1], [2, 3]]},
    }
    assert re.search(
        r"1 tf.SequenceExample,.*steps +int64 +1 \(100%\) +1 to 2 in each of 2 steps",
        cli("inspect s@1")[1],
        re.S,
    )
    assert cli("convert s@1 back.parquet")[0] == 0
    assert pq.read_table("back.parquet").to_pydict() == table.to_pydict()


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
