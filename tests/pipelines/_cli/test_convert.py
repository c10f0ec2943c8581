import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import beam_tfrecord as bt
import oracle
from helpers import (
    COMMAND,
    by_tensorflow,
    command,
    distributed_input,
    examples,
    flip,
    frame,
    parquet,
    save,
    tree,
)


def test_the_taxi_file_converts_and_tensorflow_reads_every_value(testdata):
    words = ["convert", testdata / "taxi" / "taxi.parquet", "out/taxi.tfrecord.gz"]
    assert "--cast dropoff_census_tract=int64" in command(*words).stderr and not tree()
    result = command(*words, "--cast", "dropoff_census_tract=float")
    assert result.returncode == 0 and not result.stderr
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
        (
            "text.csv o/x --format parquet",
            "text.csv: this is not a Parquet file: it looks like a text file",
        ),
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
        ("x.parquet o/x --shuffle-folder s", "no effect without shuffle"),
        ("x.parquet text.csv/x --direct_running_mode multi_processing", "Not a directory"),
        ("x.parquet o/x --null-items 0", "COLUMN=VALUE"),
        ("x.parquet o/x --runner DaskRunner", "DaskRunner is not supported"),
        (
            "x.parquet o/x --runner NoSuchRunner --sdk_container_image x",
            "--runner NoSuchRunner: Unexp",
        ),
        (
            "x.parquet o/x --runner DataflowRunner",
            "Nothing would install beam-tfrecord.*\nPass --extra_package",
        ),
        ("x.parquet o/y.parquet", "only TFRecord is converted to Parquet"),
        ("x.parquet o/x --dry_run=true", "would run the job"),
        ("x.parquet o/x.csv", "names another format"),
        ("records o/x.parquet@2", "names another format"),
        ("x.parquet o/x --where id>3", "Unknown flag --where. See --help"),
        ("x.parquet o/x --split a=0.8", "with whole numbers"),
        ("records text.tfrecord", "text.tfrecord exists, and would be taken for OUTPUT"),
        ("x.parquet", "needs an INPUT and an OUTPUT"),
        ("records o/x --cast a=bytes", "records: record 0: the bytes are not a tf.Example"),
        ("records o/x.parquet --shuffle", "--shuffle\\) has no effect on Parquet output"),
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
    assert "a rerun would read it" in cli("convert d d/all.gz")[2] and tree("d") == ["a"]
    assert cli("convert --job_name d -- d/a d/all.gz")[0] == 0
    assert "a rerun would read it" in cli("convert d d/all.gz --overwrite")[2]
    assert cli("convert d/all-* d/all@2.gz --overwrite")[1].startswith("Wrote 2 rows to 2 files")


@pytest.mark.parametrize(
    "paths",
    [
        "link d/all.gz",
        "d link/all.gz",
        "d link/../d/./all.gz",
        "d/a,last d/all.gz",
        "d link/all.gz --split s=1",
    ],
)
def test_an_output_among_the_inputs_is_refused_under_any_spelling(cli, paths):
    examples("d/a", x=[1, 2])
    os.symlink("d", "link")
    os.symlink("d/all-00000-of-00001.gz", "last")
    assert cli(f"convert d/a {paths.split(maxsplit=1)[1]}")[0] == 0
    code, _, errors = cli(f"convert {paths} --overwrite")
    assert (code, cli("count d")[1]) == (2, "4\n") and "a rerun would read it" in errors


def test_a_copy_of_the_output_may_be_among_the_inputs(cli):
    assert cli(f"convert {examples('d/a', x=[1, 2])} o/x")[0] == 0
    os.link("o/x-00000-of-00001", "d/x-00000-of-00001")
    assert cli("convert d o/x --overwrite")[1].startswith("Wrote 4 rows")


@pytest.mark.parametrize("count", [1, 3, 4])
def test_overwriting_shards_removes_their_indexes(cli, count):
    parquet("x.parquet", {"a": range(2)})
    assert cli("convert x.parquet o/x@3.tfrecord")[0] == cli("convert x.parquet o/y")[0] == 0
    assert cli("index o")[0] == 0
    os.rename("o/x-00000-of-00003.tfrecord.idx", "o/x-00000-of-00003.index")
    assert cli(f"convert x.parquet o/x@{count}.tfrecord --overwrite --rename a=longer")[0] == 0
    shards = [f"x-0000{number}-of-0000{count}.tfrecord" for number in range(count)]
    assert tree("o") == [*shards, "y-00000-of-00001", "y-00000-of-00001.idx"]


@pytest.mark.parametrize("output", ["o/{}.gz", "o/{}@2", "{0}{0}/x", "o/{0}{0}.parquet"])
def test_a_name_too_long_once_numbered_fails_before_the_input_is_read(cli, output):
    code, _, errors = cli("convert", save("cut", frame([b"a"])[:-1]), output.format("é" * 121))
    assert code == 1 and "the name is too long" in errors and tree() == ["cut"]


def test_the_longest_name_that_fits_is_written(cli):
    name = "x" * (os.pathconf(".", "PC_NAME_MAX") - len("-00000-of-00002"))
    assert cli("convert", examples("a", x=[1, 2]), f"o/{name}@2")[0] == 0
    assert cli("count o")[1:] == ("2\n", "")


def test_local_files_convert_without_beam_or_pandas():
    script = """
import sys
from beam_tfrecord.pipelines._cli import main
assert main(["convert", "x.parquet", "o/x.gz", "--shuffle", "--split=a=1,b=1"]) == 0
assert main(["convert", "o", "--", "y@2.zst"]) == 0
assert not {"apache_beam", "pandas", "tensorflow"} & set(sys.modules)
"""
    parquet("x.parquet", {"a": [1, 2], "text": ["x", None], "list": [[1.5], []]})
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "flags",
    ["", "--shards 3", "--max-records-per-shard 7000", "--split a=3,b=1 --shuffle --seed 5"],
)
def test_threads_and_beam_write_the_same_bytes(cli, flags):
    folder, _ = distributed_input()

    def files(line, output):
        assert cli(f"convert {line} {output}/x.gz {flags}")[0] == 0
        return {name: Path(output, name).read_bytes() for name in tree(output)}

    assert files(folder, "threads") == files(f"{folder} --runner FnApiRunner", "beam") != {}
    assert files("threads", "again") == files("--direct_num_workers 2 threads", "beam-again")


@pytest.mark.parametrize("flags", ["", "--runner FnApiRunner"])
def test_input_is_listed_once_and_a_footer_is_read_to_plan_and_to_convert(cli, flags, monkeypatch):
    for name in "abc":
        parquet(f"in/{name}.parquet", {"id": [1]})
    listed, opened, scandir, parquet_file = [], [], os.scandir, pq.ParquetFile

    class Counted(parquet_file):
        def __init__(self, source, *, metadata=None, **options):
            opened.extend([source] if metadata is None else [])
            super().__init__(source, metadata=metadata, **options)

    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    monkeypatch.setattr(pq, "ParquetFile", Counted)
    assert cli(f"convert in o/x {flags}")[0] == 0
    assert listed.count(os.path.realpath("in")) == 1 and len(opened) == 2 * 3


def test_a_missing_split_key_in_records_is_named_with_its_file(cli):
    examples("a", id=[1, 2]), examples("b", id=[3, 4, None])
    errors = cli("convert a b o/x --split x=1,y=1 --split-key id")[2]
    assert errors.startswith('beam-tfrecord: b: split key "id", record 2: it is missing')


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
