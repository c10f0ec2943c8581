import gzip
import json
import random

import pytest

import beam_tfrecord as bt
from beam_tfrecord._sources.text import chunks
from beam_tfrecord.pipelines._cli import main
from conversions import as_transform, ids, on_threads
from helpers import collect, parquet, run, save
from tables import table_of

FORMATS = {
    "x.csv": (
        [b"id,s"],
        b"%d,x",
        [b"3", b"1,2,3", b'1,"a"b', b'1,"open', b"1,\xff", b"one,x"],
    ),
    "x.jsonl": (
        [],
        b'{"id": %d, "s": "x"}',
        [
            b'{"id": ',
            b"{",
            b"[1]",
            b"null",
            b'{"s": "open',
            b'{"s": "\xff"}',
            b'{"id": 1} x',
            b'{"id": "one"}',
            b'{"id": {}}',
            b'{"s": "\\ud800"}',
            b'{"id": 1, "id": 2}',
            b'{"new": 01}',
        ],
    ),
}


def damaged(name, seed, ending=b"\n"):
    """Saves 200 rows among bad lines. Returns the number and the bytes of each of those."""
    (lines, row, faults), rng, bad = FORMATS[name.removesuffix(".gz")], random.Random(seed), []
    lines = list(lines)
    for number in range(201):
        while rng.random() < 0.15 or len(bad) < number // 100:
            lines.append(rng.choice(faults))
            bad.append((len(lines), lines[-1]))
        lines += [row % number] * (number < 200)
    data = ending.join(lines)
    save(name, gzip.compress(data) if name.endswith(".gz") else data)
    return bad


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["x.csv", "x.csv.gz", "x.jsonl", "x.jsonl.gz"])
def test_exactly_the_bad_lines_are_skipped_and_reported(name, seed, monkeypatch, caplog):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", [50, 333, 1 << 20, 97][seed])
    monkeypatch.setattr(chunks, "SECTION_BYTES", 500)
    bad = damaged(name, seed, [b"\n", b"\r\n"][seed % 2])
    paths = on_threads(name, "o/x@4", skip_damaged=True, schema="id:INTEGER")
    assert ids(paths) == list(range(200)) and {len(ids(path)) for path in paths} == {50}
    *lines, total = caplog.messages
    assert [own.split(": ")[1:3] for own in lines] == [[name, f"line {line}"] for line, _ in bad]
    assert total == f"{len(bad)} bad lines were skipped."
    assert bt.describe("o").schema.names == ["id", "s"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_pipeline_gets_them_as_its_second_output_or_counts_them(name):
    bad = damaged(name, 0)
    reader = bt.ReadTableBatches(name, schema="id:INTEGER")
    (good, lines), counters = run(lambda root: root | reader.with_exception_handling())
    assert sum(map(len, good)) == 200 and counters["bad_rows"] == len(bad)
    assert [(row, reason.split(": ")[:2]) for row, (_, reason, _) in lines] == [
        (row, [name, f"line {line}"]) for line, row in bad
    ]
    with pytest.raises(Exception, match="over the threshold"):
        collect(lambda root: root | reader.with_exception_handling(threshold=0.01))
    options = {"schema": "id:INTEGER", "skip_damaged": True}
    for step in (bt.ReadTableBatches(name, **options), as_transform(name, "o/x", **options)):
        assert run(lambda root, step=step: root | step)[1]["damage_skipped"] == len(bad)


def test_other_formats_have_no_bad_lines():
    path = parquet("x.parquet", {"id": [1]})
    good, bad = collect(lambda root: root | bt.ReadTableBatches(path).with_exception_handling())
    assert (len(good), bad) == (1, [])
    with pytest.raises(bt.OptionError, match=r"skip_damaged .* has no effect on Parquet"):
        table_of(path, skip_damaged=True)


def test_the_errors_advice_works(capsys):
    save("x.csv", b"id,s\n1,x\n2\n")
    assert main(["convert", "x.csv", "o/x"]) == 1 and "--skip-damaged" in capsys.readouterr().err
    assert main(["convert", "x.csv", "o/x", "--skip-damaged"]) == 0 and ids("o") == [1]
    assert "x.csv: line 3: it has 1 values" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [json.dumps([{"id": 1}, {"id": 2}], indent=0), '{\n "a": [\n {"id": 1}\n ],\n oops\n}\n'],
)
def test_the_lines_of_a_larger_value_never_pass_for_rows(content):
    with pytest.raises(bt.DataError, match=r"x.json: line 1: "):
        table_of(save("x.json", content.encode()), skip_damaged=True)
