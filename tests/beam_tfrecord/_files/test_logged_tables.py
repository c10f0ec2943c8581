import os

import pytest

import beam_tfrecord as bt
from beam_tfrecord._files.patterns import match_files
from beam_tfrecord.pipelines._cli import main
from conversions import ids
from helpers import frame, parquet, save

# For each format: a file of its log, and the folder of its partitions.
TABLES = {
    "a Delta table": ("_delta_log/00000000000000000001.json", "t"),
    "an Iceberg table": ("metadata/00001-7f3a.metadata.json", "t/data"),
    "a Hudi table": (".hoodie/hoodie.properties", "t"),
}
DELTA = "a Delta table"


def table_after_a_delete(kind):
    log, data = TABLES[kind]
    save(f"t/{log}", b"{}")
    parquet(f"{data}/day=1/hour=2/old.parquet", {"id": [1, 2, 3]})
    parquet(f"{data}/day=1/hour=2/new.parquet", {"id": [1, 3]})
    return data


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize(
    "pattern",
    [
        "t",
        ".",
        "t/*",
        "?",
        "**.parquet",
        "{}",
        "{}/day=1",
        "{}/day=1/hour=2/",
        "{}/day=*/*/*.parquet",
        "{}/day=1/hour=2/o*",
        "other.parquet,{}/day=1",
        "links/latest",
        "links",
    ],
)
def test_a_table_with_a_log_is_refused_wherever_the_pattern_starts(kind, pattern):
    data = table_after_a_delete(kind)
    parquet("other.parquet", {"id": [0]})
    os.mkdir("links"), os.symlink(f"../{data}/day=1", "links/latest")
    way_out = "Give that folder alone" if kind == DELTA else "Export the table"
    with pytest.raises(bt.FileError, match=f"t/ belongs to {kind}.*\n{way_out}"):
        match_files(pattern.format(data))


def test_also_from_inside_a_partition(monkeypatch):
    table_after_a_delete(DELTA)
    monkeypatch.chdir("t/day=1")
    for pattern in (".", "*", "**"):
        with pytest.raises(bt.FileError, match=DELTA):
            match_files(pattern)


def test_a_hudi_partition_is_known_by_its_own_mark():
    parquet("t/2026/01/x.parquet", {"id": [1]}), save("t/2026/01/.hoodie_partition_metadata", b"#")
    with pytest.raises(bt.FileError, match="a Hudi table"):
        match_files("t/2026")


def test_the_transforms_and_the_command_refuse_it(capsys):
    table_after_a_delete(DELTA)
    with pytest.raises(bt.FileError, match=DELTA):
        bt.ReadParquetBatches("t")
    with pytest.raises(bt.FileError, match=DELTA):
        bt.ParquetToTFRecord("t", "o/x")
    assert main(["convert", "t/day=1", "o/x"]) == 1
    assert DELTA in capsys.readouterr().err and not os.path.exists("o")


@pytest.mark.parametrize("kind", TABLES)
def test_a_list_that_a_shells_glob_may_have_made_is_refused(kind, capsys):
    folder = f"{table_after_a_delete(kind)}/day=1/hour=2"
    current = [f"{folder}/new.parquet", parquet(f"{folder}/more.parquet", {"id": [4]})]
    assert main(["convert", *current, f"{folder}/old.parquet", "all/x"]) == 1
    assert f"belongs to {kind}, so the files that were named" in capsys.readouterr().err
    # The current files of a Delta table may hold deleted rows too.
    flags = ["--allow-incomplete"] * ("Delta" in kind)
    assert main(["convert", *current, "o/x", *flags]) == 0 and ids("o") == [1, 3, 4]


def test_what_only_lies_near_a_table_or_looks_like_one_is_read(caplog):
    table_after_a_delete(DELTA)
    save("t/records/x", frame([b"a"])), save("d/metadata/rides.metadata.json", b"{}")
    paths = [parquet(f"{folder}/x.parquet", {"id": [1]}) for folder in ("t2", "t/export", "d/data")]
    assert [file.path for file in match_files(["t2", "t/export", "d"])] == paths
    assert list(bt.read_records("t/rec*")) == [b"a"] and not caplog.text
