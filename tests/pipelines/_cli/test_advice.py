"""Whoever follows an error's advice gets past the error."""

import ast
import datetime
import decimal
import gzip
import json
import os
import re
import shlex

import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pytest

import beam_tfrecord as bt
from beam_tfrecord._conversion import runs
from beam_tfrecord._files import storage
from beam_tfrecord._sources.formats import TABLE_FORMATS
from beam_tfrecord.pipelines._cli.entry import parse
from helpers import ROOT, flip, frame, needs_arrow, parquet, save

NOON = datetime.datetime(2026, 3, 5, 12)
GO = "convert in o/x.gz"


def table(**columns):
    return lambda: parquet("in/x.parquet", {"id": range(1, 3), **columns})


def tables(first, second):
    return lambda: [
        parquet(f"in/{name}.parquet", {"id": [1], "v": own})
        for name, own in [("a", first), ("b", second)]
    ]


def files(**contents):
    """Takes each file's name with `_` for its dot."""
    return lambda: [
        save(f"in/{name.replace('_', '.')}", own if isinstance(own, bytes) else own.encode())
        for name, own in contents.items()
    ]


def arrow(column):
    def write():
        os.mkdir("in")
        pyarrow.feather.write_feather(pa.table({"id": [1], "v": column()}), "in/x.arrow")

    return write


def shards(output="in/x@2", then=lambda: None, columns=(), **options):
    def write():
        bt.convert(parquet("x.parquet", {"id": [1, 2], **dict(columns)}), output, **options)
        then()

    return write


def both(*steps):
    return lambda: [step() for step in steps]


def union():
    return pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])


def nested(depth):
    return 1 if depth == 0 else [nested(depth - 1)]


def late_orc():
    os.mkdir("in")
    pyarrow.orc.write_table(pa.table({"id": [1], "v": [NOON.replace(year=2500)]}), "in/x.orc")


def two_kinds():
    for name, value in {"a": 1, "b": 1.5}.items():
        bt.convert(parquet(f"{name}.parquet", {"id": [1], "v": [value]}), f"in/{name}.tfrecord")


def delta():
    import deltalake

    deltalake.write_deltalake("in", pa.table({"id": [1, 2], "day": [1, 2]}), partition_by=["day"])


def damage():
    [path] = [file.path for file in bt.describe("in").files][:1]
    with open(path, "rb") as file:
        save(path, flip(file.read(), 14))


DAYS = table(day=[1, 2])
NUMBERS = "".join(f"{n},{n}\n" for n in range(30))
MANY_KEYS = "".join(json.dumps({"id": n, "v": {f"k{n}": 1}}) + "\n" for n in range(10_001))
# Each case has what makes its input, the command that fails, and each way to follow the advice.
# Those are flags to add or, with a `!`, to leave out; or commands to run in place of the first.
CASES = {
    "a null in a list": (table(v=[[1, None], []]), GO, "--null-items drop", "--null-items v=-1"),
    "a null in a list of structs": (
        table(v=[[{"a": None, "b": 1}], [{"a": 1}]]),
        GO,
        "--null-items zero",
    ),
    "a null in a list of no type": (
        table(v=[[None], []]),
        f"{GO} --null-items zero",
        "--cast v=int64",
    ),
    "a large uint64": (table(v=pa.array([1, 2**63], pa.uint64())), GO, "--uint64 bits"),
    "ids as floats": (table(v=[2.0**24 + 1, 1.0]), GO, "--cast v=int64", "--cast v=float"),
    "a huge float": (table(v=[1e300, 0.5]), GO, "--cast v=bytes"),
    "a huge decimal": (table(v=[decimal.Decimal(10**30)] * 2), GO, "--cast v=bytes"),
    "a far time": (
        table(v=[NOON.replace(year=9000)] * 2),
        f"{GO} --time-unit ns",
        "--time-unit us",
    ),
    "a union": (arrow(union), GO, "--columns id"),
    "deep lists": (arrow(lambda: [nested(33)]), GO, "--columns id"),
    "one name twice": (table(v=[{"a": 1}] * 2, **{"v/a": [1, 2]}), GO, "--columns id"),
    "one new name twice": (
        table(v=[1, 2]),
        f"{GO} --rename v=id",
        "--rename id=key",
        "--columns v",
    ),
    "a scalar as a feature list": (
        table(),
        f"{GO} --sequence-columns=id",
        "!--sequence-columns=id",
    ),
    "a scalar with a shape": (table(), f"{GO} --shape=id=2", "!--shape=id=2"),
    "raw lists of lists": (table(v=[[[1, 2]]] * 2), f"{GO} --cast v=raw", "--shape v=1x2"),
    "a short shape": (table(v=[[[1, 2]]] * 2), f"{GO} --shape=v=2", "!--shape=v=2 --shape v=1x2"),
    "a row of another shape": (
        table(v=[[1, 2], [1]]),
        f"{GO} --shape v=2",
        "--filter 'len(v) == 2'",
    ),
    "files of two kinds": (tables([1], [1.5]), GO, "--cast v=float"),
    "dates beside times": (tables([NOON], [NOON.date()]), GO, "--exclude v"),
    "records of two kinds": (two_kinds, f"{GO} --rename id=key", "--cast v=float"),
    "a late time in ORC": (late_orc, GO, "--exclude v"),
    "a folder of another type": (
        lambda: parquet("in/day=x/x.parquet", {"id": [1]}),
        f"{GO} --partition-type=day=int64",
        "!--partition-type=day=int64 --partition-type day=string",
    ),
    "text in order of a number": (
        lambda: parquet("in/month=03/x.parquet", {"id": [1]}),
        f"{GO} --filter 'month > 2'",
        "--partition-type month=int64",
    ),
    "CSV text in order of a number": (
        files(x_csv="v\n03\n"),
        f"{GO} --filter 'v > 2'",
        "--schema v:int64",
    ),
    "a seed alone": (table(), f"{GO} --seed 1", "--shuffle"),
    "a key alone": (table(), f"{GO} --split-key id", "--split a=1,b=1"),
    "weights and conditions": (table(), f"{GO} --split=a=1 --split-where b=True", "!--split=a=1"),
    "a sample in per cent": (table(), f"{GO} --sample 50", "--sample 0.5"),
    "a huge block": (table(), f"{GO} --block-bytes 2GiB", "--block-bytes 1GiB"),
    "nothing to replace": (DAYS, f"{GO} --replace-where 'day > 0'", "--partition-by day"),
    "a row outside": (
        DAYS,
        f"{GO} --partition-by day --replace-where 'day == 1'",
        "--filter 'day == 1'",
    ),
    "an earlier run": (both(table(), shards("o/x.gz")), GO, "--overwrite"),
    "earlier partitions": (
        both(DAYS, shards("o/x.gz", columns={"day": [1, 3]}, partition_by="day")),
        f"{GO} --overwrite",
        "--partition-by day",
    ),
    "an earlier kind": (
        both(
            table(day=[1, 2]),
            shards("o/x.gz", columns={"id": [0.5, 1], "day": [3, 4]}, partition_by="day"),
        ),
        f"{GO} --partition-by day",
        "--cast id=float",
    ),
    "splits to deal anew": (
        files(train_csv="id\n1\n", test_csv="id\n2\n"),
        f"{GO} --split a=1,b=1",
        "--input-split all",
        "--input-split train",
    ),
    "a file in no split": (
        files(train_csv="id\n1\n", test_csv="id\n2\n", x_csv="id\n3\n"),
        GO,
        "--input-split all",
    ),
    "a column named split": (
        shards(columns={"split": [1, 2]}, splits={"train": "id < 2", "eval": "True"}),
        "convert in o.parquet",
        "--input-split all",
    ),
    "a missing shard": (
        shards(then=lambda: os.remove("in/x-00001-of-00002")),
        GO,
        "--allow-incomplete",
    ),
    "damage": (shards(then=damage), GO, "--skip-damaged"),
    "a large record": (
        shards(),
        f"{GO} --max-record-bytes 5",
        "--max-record-bytes 1MB",
        "--skip-damaged",
    ),
    "text of no format": (files(x_txt="id\n1\n"), GO, "--format csv"),
    "text of two suffixes": (files(a_csv="id\n1\n", b_txt="id\n2\n"), GO, "--format csv"),
    "another encoding": (files(x_csv="city\nKöln\n".encode("cp1252")), GO, "--encoding cp1252"),
    "no header": (files(x_csv="7,2\n3,4.5\n"), GO, "--column-names a,b", "--skip-rows 0"),
    "a title": (files(x_csv="March\nid,v\n1,2\n"), GO, "--skip-rows 1"),
    "all rows skipped": (files(x_csv="id\n1\n"), f"{GO} --skip-rows 5", "--skip-rows 0"),
    "too few names": (files(x_csv="1,2\n"), f"{GO} --column-names=a", "--column-names b"),
    "another delimiter": (files(x_csv="id:v\n1:2\n3:4\n"), GO, "--delimiter :"),
    "a decimal comma": (files(x_csv="id;v\n1;1,5\n"), GO, "--decimal-point ,", "--schema v:STRING"),
    "an odd cell": (
        files(x_csv=f"id,v\n{NUMBERS}0,?\n"),
        GO,
        "'--null-value=?'",
        "--schema v:STRING",
    ),
    "a cell against the schema": (
        files(x_csv="id;v\n1;1,5\n"),
        f"{GO} --schema v:FLOAT",
        "--decimal-point ,",
        "--null-value 1,5",
        "--schema v:STRING",
    ),
    "an escaped quote": (
        files(x_csv='id,v\n1,"a \\"b\\" c"\n'),
        GO,
        "--quote-char ''",
        "--escape-char '\\'",
    ),
    "a quote in TSV": (
        files(x_tsv='id\tv\n1\t"a\n2\tb"\n'),
        GO,
        "--quote-char ''",
        "--quote-char '\"'",
    ),
    "a short line": (files(x_csv="id,v\n1,2\n3\n4,5\n"), GO, "--skip-damaged"),
    "a key of two types": (
        files(x_jsonl='{"id":1,"v":1}\n{"v":"x"}\n'),
        GO,
        "--schema v:STRING",
        "--exclude v",
    ),
    "a value against the schema": (
        files(x_jsonl='{"v":"x"}\n'),
        f"{GO} --schema v:int64",
        "--schema v:STRING",
    ),
    "ids as keys": (files(x_jsonl=MANY_KEYS), GO, "--exclude v", "--schema v:STRING"),
    "a Delta partition": (delta, "convert in/day=1 o/x.gz", f"{GO} --filter 'day == 1'"),
    "no Delta partitions": (delta, f"{GO} --no-partitions", "!--no-partitions --exclude day"),
    "a preview of Parquet": (shards(), "convert in o.parquet --preview", "!--preview"),
    "one index for two": (shards(), "index in --output=x.idx", "!--output=x.idx"),
}
MARKS = {
    "a huge decimal": needs_arrow(11),
    "a Delta partition": pytest.mark.system,
    "no Delta partitions": pytest.mark.system,
}
# For TensorFlow Datasets the advice is to convert again, with these flags.
TFDS_CASES = {
    "a missing scalar": ({"v": [1, None]}, {}, "--fill-nulls v=0", "--exclude v"),
    "a missing tensor": (
        {"v": pa.array([[1], None], pa.list_(pa.int8(), 1))},
        {},
        "--filter 'v is not None'",
    ),
    "another separator": ({"v": [[[1]], [[2], []]]}, {"separator": "_"}, "--separator /"),
}
WARNING_CASES = {
    "null_items on a scalar": (
        table(v=[1, None]),
        "--null-items=v=0",
        "--fill-nulls v=0",
        "--nulls empty",
    ),
    "fill_nulls on a list": (table(v=[[1], []]), "--fill-nulls=v=0", "--null-items v=0"),
}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*(?![\w-])", text))


def following(command, advice):
    words = shlex.split(advice)
    if not advice.startswith(("-", "!", "'")):
        return words
    dropped = [word[1:] for word in words if word.startswith("!")]
    kept = [word for word in shlex.split(command) if word not in dropped]
    return kept + [word for word in words if not word.startswith("!")]


@pytest.mark.parametrize(
    ("make", "command", "advice"),
    [
        pytest.param(make, command, way, id=f"{name}: {way}", marks=MARKS.get(name, []))
        for name, (make, command, *ways) in CASES.items()
        for way in ways
    ],
)
def test_the_advice_of_an_error_works(cli, make, command, advice):
    make()
    code, _, error = cli("", *shlex.split(command))
    assert code != 0 and flags_in(advice) <= flags_in(error), error
    code, _, error = cli("", *following(command, advice))
    assert code == 0, error


@pytest.mark.parametrize(
    ("columns", "options", "advice"),
    [(columns, options, way) for columns, options, *ways in TFDS_CASES.values() for way in ways],
)
def test_the_advice_for_tensorflow_datasets_works(cli, columns, options, advice):
    bt.convert(parquet("x.parquet", {"id": [1, 2], **columns}), "in/x", manifest=True, **options)
    code, _, error = cli("manifest in --tfds")
    assert code != 0 and flags_in(advice) <= flags_in(error), error
    assert cli("convert in new/x", *shlex.split(advice))[0] == cli("manifest new --tfds")[0] == 0


@pytest.mark.parametrize(
    ("make", "idle", "advice"),
    [(make, idle, way) for make, idle, *ways in WARNING_CASES.values() for way in ways],
)
def test_the_advice_of_a_warning_works(cli, make, idle, advice):
    make()
    assert flags_in(advice) <= flags_in(cli(GO, idle)[2])
    code, _, warnings = cli(GO, "--overwrite", *shlex.split(advice))
    assert (code, warnings) == (0, "")


def test_another_shuffle_folder_gets_past_a_full_one(cli, monkeypatch):
    table()()
    create = storage.create

    def on_a_full_disk(path):
        if "shuffle" in path and not path.startswith("roomy/"):
            raise bt.FileError(f"{path}: cannot write it: No space left on device.")
        return create(path)

    monkeypatch.setattr(runs.storage, "create", on_a_full_disk)
    assert "--shuffle-folder" in cli(f"{GO} --shuffle")[2]
    assert cli(f"{GO} --shuffle --shuffle-folder roomy")[0] == 0


def test_a_manifest_on_both_sides_lets_copied_partitions_join_described_ones(cli):
    shards("o/x.gz", columns={"day": [1, 2]}, partition_by="day")()
    bt.convert(parquet("new.parquet", {"id": [3]}), "in/day=3/x.gz")
    assert "--manifest" in cli(GO)[2]
    assert cli(GO, "--manifest")[0] == 0 and bt.describe("o").num_records == 3


@pytest.mark.parametrize(
    ("make", "command", "advice"),
    [
        (files(x_csv=""), GO, "not even a header. Write it again, or remove it."),
        (files(x_jsonl="{}"), GO, "no columns. Write it again, or remove it."),
        (files(x_parquet_gz=gzip.compress(b"PAR1" + bytes(40))), GO, "file.\nUnpack it first."),
        (files(x_zip=b"PK\3\4\0"), GO, "a zip archive.\nUnpack it first."),
        (files(x_parquet="version https://git-lfs.github.com"), GO, "with `git lfs pull`."),
        (both(table(), files(y_csv="id\n1\n")), GO, "a text file.\nNarrow the pattern"),
        (table(), "count in", "a Parquet file.\nNarrow the pattern to leave it out, or read it"),
        (lambda: save("in/x", frame([b""])), f"{GO} --format orc", "which find its format."),
        (table(), f"{GO} --filter id%2==0", "A condition only compares a column"),
        (table(), f"{GO} --filter id.isin([1])", "filter in a step of your own"),
        (table(), f"{GO} --filter id>>", "Write it as in Python"),
        (table(), f"{GO} --delimiter ;", "It is for CSV input, so leave it out."),
        (table(), f"{GO} --skip-damaged", "It is for CSV or JSON Lines or TFRecord input"),
        (shards(), "convert in o.parquet --shuffle", "It is for TFRecord output"),
    ],
)
def test_advice_without_a_flag_fits_the_cause(cli, make, command, advice):
    make()
    assert advice in cli(command)[2]


def test_every_flag_that_a_message_names_has_a_case_here():
    """Beam's own flags are left to the tests of runners and object stores."""
    ours = flags_in(parse(["convert"]).parser.format_help()) - {"--help", "--runner", "--verbose"}
    named = set()
    for folder in "beam_tfrecord", "transforms", "pipelines":
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    named |= flags_in(" ".join(re.findall(r"[(,] ?--\S+", node.value)))
    with open(__file__) as file:
        assert len(named & ours) > 25 and named & ours <= flags_in(file.read())


@pytest.mark.parametrize("name", TABLE_FORMATS)
def test_each_table_format_is_known_to_the_errors_of_other_readers_and_writers(cli, name):
    table_format = TABLE_FORMATS[name]
    assert name in parse(["convert"]).parser.format_help()
    for suffix in table_format.suffixes:
        with pytest.raises(bt.OptionError):
            bt.TFRecordWriter(f"x{suffix}")
    head = next(iter(table_format.magics), b"some text ") * 9
    assert "which find its format" in cli("count", save("x", head))[2]
