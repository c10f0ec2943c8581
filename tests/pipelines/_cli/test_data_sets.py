"""The command on other formats, and with conditions, partitions and manifests."""

import datetime
import glob
import gzip
import json
import os
import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
import oracle
from beam_tfrecord._tfrecord.reader import Reader
from conversions import ids
from helpers import examples, parquet, save, tree

TABLE = pa.table(
    {
        "day": [datetime.date(2026, 3, 4 + row // 2) for row in range(6)],
        "id": pa.array(range(6), pa.int8()),
        "user": [{"name": "Zoë", "ok": True}, None] * 3,
        "v": [[[1.5], [2.5]]] * 6,
    }
)


@pytest.fixture(autouse=True)
def table():
    parquet("in.parquet", TABLE)


@pytest.mark.parametrize(
    "engine", [[], ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]]
)
def test_csv_to_partitions_of_splits(cli, engine):
    save(
        "in.txt",
        "Title\nday;n;tip;é\n1;1;1,5;a\n2;2;;b\n2;3;2;c\n3;4;1;d\n4;5;1;e\n".encode("cp1252"),
    )
    code, output, errors = cli(
        "convert in.txt o/x.gz --format csv --encoding cp1252 --skip-rows 1 --decimal-point ,",
        *(
            "--schema",
            "n:FLOAT",
            "--exclude",
            "é",
            "--fill-nulls",
            "tip=-1",
            "--partition-by",
            "day",
        ),
        *("--filter", "n < 5", "--filter", "é != 'c' or n > 9"),
        *("--split-where", "train=day == 1", "--split-where", "eval = day<=2", *engine),
    )
    assert code == 0 and output.startswith("Wrote 2 rows to 2 files") and output.endswith(": o/\n")
    assert errors.count("were not written: 1.") == 1
    assert list(map(oracle.values, bt.read_records("o/eval/day=2"))) == [
        {"n": [2.0], "tip": [-1.0]}
    ]


def test_to_parquet_gives_the_original_types_and_the_partitions_back(cli):
    flags = "--partition-by day --separator _ --shape v=2x1 --cast v=raw --rename id=key"
    assert cli(f"convert in.parquet o/x.zst {flags}")[0] == cli("convert o back.parquet")[0] == 0
    assert pq.read_table("back.parquet").equals(pq.read_table("in.parquet"))
    assert cli("convert o/day=2026-03-05 some@2.parquet --columns day,id")[0] == 0
    assert (
        pq.read_table(sorted(glob.glob("some-*"))[1]).to_pylist()
        == TABLE.select(["day", "id"])[3:4].to_pylist()
    )
    assert cli("convert o days.parquet --columns day")[0] == 0
    assert pq.read_table("days.parquet").equals(TABLE.select(["day"]))


def test_sequence_examples_and_records_with_a_manifest(cli):
    assert cli("convert in.parquet o/x.gz --manifest --sequence-columns v")[0] == 0
    assert cli("convert o p/x@2.zst --manifest")[0] == cli("convert p back.parquet")[0] == 0
    assert pq.read_table("back.parquet").to_pylist() == TABLE.to_pylist()
    assert cli("convert back.parquet q/x")[0] == 0
    assert list(bt.read_records("q")) == list(bt.read_records("o"))
    assert cli("convert q r/x --manifest")[0] == 0 and bt.describe("r").num_records == 6


def test_count_reads_no_shard(cli, monkeypatch):
    cli("convert in.parquet o/x@2.gz --manifest --split a=1,b=1")
    monkeypatch.setattr(Reader, "read", None)
    assert cli("count o") == cli("count", *glob.glob("o/*")) == (0, "6\n", "")
    shutil.rmtree("o/b")
    assert cli("count o/a")[0] == 0
    for words in (["o"], glob.glob("o/*")):
        code, _, errors = cli("count", *words)
        assert code == 1 and "The manifest is stale: o/b/x-00000-of-00002.gz is missing" in errors


def exchange():
    first, second = (Path(f"o/x-0000{number}-of-00002") for number in (0, 1))
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda: os.remove("o/x-00001-of-00002"), "o/x-00001-of-00002 is missing"),
        (lambda: shutil.copy("o/x-00001-of-00002", "o/extra"), "o/extra is extra"),
        (
            lambda: os.truncate("o/x-00001-of-00002", os.path.getsize("o/x-00001-of-00002") // 3),
            "but o/_x.manifest.json lists",
        ),
        (exchange, "o/x-00001-of-00002 has been changed or exchanged"),
        (lambda: os.truncate("o/_x.manifest.json", 9), "the manifest is broken"),
    ],
)
def test_verify(cli, harm, message):
    cli("convert in.parquet o/x@2 --manifest --columns id")
    assert cli("verify o") == (0, "OK; 6 good records in 2 files\n", "")
    harm()
    code, output, _ = cli("verify o")
    assert code == 1 and message in output


def test_preview_writes_nothing(cli):
    code, output, _ = cli(
        "convert in.parquet o/x@2.gz --preview --split a=1 --exclude user --shape v=2,1"
    )
    assert code == 0 and tree() == ["in.parquet"]
    assert output.splitlines() == [
        "feature  kind   values  from",
        "day      int64  1       day (date32[day])",
        "id       int64  1       id (int8)",
        "v        float  2x1     v (double)",
        "",
        "6 rows of 1 file would go to:",
        "  o/a/x-00000-of-00002.gz",
        "  o/a/x-00001-of-00002.gz",
        "Nothing was written.",
    ]
    output = cli("convert in.parquet o/x.gz --preview --partition-by day --filter id>2")[1]
    assert "Up to 6 rows" in output and "o/day=*/x-*.gz\n  o/_x.manifest.json" in output
    assert "o/x-00000-of-00001.gz" in cli("convert in.parquet o/x.gz --preview")[1]


def test_records_named_as_text_are_still_records(cli):
    save("x.csv.gz", gzip.compress(Path(examples("plain", id=[7])).read_bytes()))
    assert cli("convert x.csv.gz o/x")[0] == 0 and ids("o") == [7]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("in.parquet o/x --split-where id<3", "does not look like"),
        ("in.parquet o/x --split-where a=id<3 --split b=1", "take no weights"),
        ("in.parquet o/x --shape v=two", "does not look like"),
        ("in.parquet o/x --delimiter ;", "has no effect on Parquet input"),
        ("in.parquet o/x --partition-type day=int64", "which no folder gives"),
        ("records o/x --delimiter ;", "(--delimiter) has no effect on TFRecord input"),
        ("records o.parquet --manifest", "(--manifest) has no effect on Parquet output"),
    ],
)
def test_wrong_flags(cli, line, message):
    examples("records", id=[1])
    code, _, errors = cli(f"convert {line}")
    assert code == 2 and message in errors


def test_head_skips_chooses_and_shortens_on_a_terminal(cli, monkeypatch):
    for name, start in (("a", 0), ("b", 2)):
        examples(f"o/{name}", id=[start, start + 1], s=[{"t": "x" * 100, "l": [7] * 20}] * 2)
    assert cli("head o --skip 1 -n 2 --columns id") == (0, '{"id": [1]}\n{"id": [2]}\n', "")
    assert json.loads(cli("head o --skip 3 --columns s")[1]) == {
        "s/l": [7] * 20,
        "s/t": ["x" * 100],
    }
    assert 'Did you mean "id"' in cli("head o --columns ID")[2]
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: True)
    assert json.loads(cli("head o -n 1 --columns s")[1]) == {
        "s/l": [7] * 12 + ["... 8 more"],
        "s/t": ["x" * 80 + "... 20 more characters"],
    }


def test_inspect_gives_ranges_nans_and_few_values(cli):
    for name, start in (("a", -5), ("b", 2**60)):
        floats = [float("nan"), 0.1, float("inf")] * 2
        examples(
            f"o/{name}",
            id=range(start, start + 6),
            f=floats,
            kind=[name, None] * 3,
            long=["x" * 200] * 6,
        )
    found = {item["name"]: item for item in json.loads(cli("inspect o --json")[1])["features"]}
    assert [found["id"][key] for key in ("min", "max", "values")] == [-5, 2**60 + 5, None]
    assert [found["f"][key] for key in ("min", "max", "nan_count")] == [0.1, "Infinity", 4]
    assert found["kind"]["values"] == [{"value": "a", "count": 3}, {"value": "b", "count": 3}]
    assert found["long"]["values"] is None
    output = cli("inspect o")[1]
    assert f"-5 to {2**60 + 5}\n" in output and '"a", "b"\n' in output and "4 NaN\n" in output


def test_verify_reports_the_shards_of_a_run_with_other_folders(cli):
    cli("convert in.parquet o/x --split a=1,b=1")
    assert cli("convert in.parquet o/x --manifest")[0] == 0
    code, output, _ = cli("verify o")
    assert code == 1 and "o/a/x" in output and "is extra: o/_x.manifest.json has other" in output
