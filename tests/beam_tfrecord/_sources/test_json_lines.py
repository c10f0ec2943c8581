import contextlib
import datetime
import gzip
import json
import random

import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord._sources.text import chunks
from conversions import ids, on_threads
from helpers import save
from tables import features, table_of

ROWS = [{"id": 1, "tags": ["a", '}"'], "user": {"age": 3}}, {"id": 2, "tags": [], "user": None}]
CLEAN = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(content, name="x.jsonl", **options):
    return table_of(
        save(name, content.encode() if isinstance(content, str) else content), **options
    )


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 64)
    monkeypatch.setattr(chunks, "SECTION_BYTES", 300)


@pytest.mark.parametrize(
    ("content", "name", "options"),
    [
        (CLEAN, "x.ndjson", {}),
        (CLEAN[:-1], "x.JSON", {}),
        ("\ufeff\n" + CLEAN.replace("\n", "\r\n \r\n"), "x.jsonl", {}),
        ("".join(json.dumps(row, indent=2) for row in ROWS), "x.jsonl", {}),
        (gzip.compress(CLEAN.encode(), mtime=0), "x.jsonl.gz", {}),
        (CLEAN.encode("utf-16"), "part-0", {"format": "jsonl", "encoding": "utf-16"}),
    ],
)
def test_files_as_people_save_them_give_the_clean_result(content, name, options):
    assert read(content, name, **options).to_pylist() == ROWS


def test_types_come_from_all_chunks_of_all_files(tiny_chunks):
    save("in/a.jsonl", b'{"n": 1, "day": "2026-03-05", "l": [], "s": {"a": null}}\n' * 50)
    save("in/b.jsonl", b'{"n": 1.5, "day": "soon", "l": [1], "s": {"b": "007"}}\n{}\n')
    rows = features("in")
    assert rows[0] == {"n": [1.0], "day": [b"2026-03-05"], "l": []} and len(rows) == 52
    assert rows[-2:] == [{"n": [1.5], "day": [b"soon"], "l": [1], "s/b": [b"007"]}, {}]


def test_a_schema_gives_some_types():
    schema = {
        "id": pa.uint64(),
        "day": pa.date32(),
        "v": pa.list_(pa.float32(), 2),
        "no": pa.int8(),
    }
    table = read(
        '{"id": 18446744073709551615, "day": "2026-03-05", "v": [1, 2], "x": 1}', schema=schema
    )
    assert table.to_pylist() == [
        {"id": 2**64 - 1, "day": datetime.date(2026, 3, 5), "v": [1.0, 2.0], "x": 1, "no": None}
    ]
    with pytest.raises(bt.DataError, match=r'x.jsonl: column "a", row 1: 1.5 is not int64'):
        read('{"a": 1}\n{"a": 1.5}\n', schema="a:INTEGER")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(ROWS), "line 1: this is a JSON list"),
        (CLEAN + "null\n", "line 3: this is no JSON object"),
        (CLEAN + '{"id": 3', "line 3: this row does not end before the file does"),
        (CLEAN + '{"id": "3\n' + CLEAN, "line 3: a string is not closed"),
        (CLEAN + '\n{"id": 3,}\n', "line 4: this is not valid JSON"),
        (CLEAN + '{"id": "3"}\n', 'line 3: "id" is a string, but a number in line 1'),
        ('{"a": ' + "[" * 100_000, "line 1: it nests over 64"),
        ('{"a": "é"}'.encode("cp1252"), "line 1: it is not UTF-8.*--encoding"),
        (
            "".join(f'{{"k{n}": 1}}\n' for n in range(30_000)),
            "there are over 10,000 different keys",
        ),
        ("\n", "it has no keys"),
    ],
    ids=range(10),
)
def test_bad_input_names_its_line(content, message):
    with pytest.raises(bt.DataError, match=f"^x.jsonl: {message}"):
        read(content)


def test_files_that_disagree_are_refused_unless_the_key_is_left_out():
    save("in/a.jsonl", b'{"id": 1, "x": 1}\n'), save("in/b.jsonl", b'{"id": 2, "x": "1"}\n')
    with pytest.raises(bt.DataError, match=r'in/b.jsonl: line 1: "x" is a string, but .* of in/a'):
        table_of("in")
    assert features("in", exclude=["x"]) == [{"id": [1]}, {"id": [2]}]


def test_workers_share_one_file_and_a_filter_may_use_only_folders(tiny_chunks):
    save("in/day=1/x.jsonl", b"".join(b'{"id": %d}\n' % n for n in range(300)))
    paths = on_threads("in", "o/x@3", filters="day == 1")
    assert ids(paths) == list(range(300)) and {len(ids(path)) for path in paths} == {100}


def test_long_numbers_are_exact():
    content = '{"x": 12345678901234567.89}\n{"x": 1}\n'
    values = read(content, schema={"x": pa.decimal128(20, 2)})["x"].to_pylist()
    assert list(map(str, values)) == ["12345678901234567.89", "1.00"]
    assert read('{"x": 1e3}\n{"x": 9007199254740993}\n', schema="x:INTEGER")["x"].to_pylist() == [
        1000,
        2**53 + 1,
    ]
    for number in (2**63, -(2**63) - 1, 10**30):
        with pytest.raises(bt.DataError, match=f"{number}.* is not int64"):
            read(f'{{"x": 1.0}}\n{{"x": {number}}}', schema="x:INTEGER")
    assert read('{"x": 1.0}\n{"x": 2}\n', schema={"x": pa.int8()})["x"].to_pylist() == [1, 2]


@pytest.mark.parametrize("schema", [None, {"x": pa.list_(pa.string())}])
def test_lists_of_nothing_but_nulls(schema):
    rows = [{"x": [None, None]}, {"x": []}, {"x": None}, {"x": [None]}]
    table = read("\n".join(map(json.dumps, rows)), schema=schema)
    table.validate(full=True)
    assert table.to_pylist() == rows


MIXED = r"""
{"id": 1, "s": 1.50, "m": {"y": 2020, "k": 1}}
{"id": 2, "s": [true, "\n"], "m": {"y": "n/a"}}
"""


def test_a_key_of_two_types_can_be_left_out_or_kept_as_text():
    save("x.jsonl", MIXED.encode())
    assert features("x.jsonl", columns=["id"]) == [{"id": [1]}, {"id": [2]}]
    assert features("x.jsonl", exclude=["s", "m/y"]) == [{"id": [1], "m/k": [1]}, {"id": [2]}]
    table = table_of("x.jsonl", schema={"s": pa.string(), "m": pa.struct({"y": pa.string()})})
    assert table["s"].to_pylist() == ["1.50", '[true, "\\n"]']
    assert table["m"].to_pylist() == [{"y": "2020"}, {"y": "n/a"}]


def test_ids_as_keys_can_be_left_out_or_kept_as_text():
    save("x.jsonl", b"".join(b'{"id": 1, "seen": {"u%d": 1}}\n' % n for n in range(50_000)))
    assert len(table_of("x.jsonl", ["id"])) == 50_000
    assert table_of("x.jsonl", schema="seen:STRING")["seen"][7].as_py() == '{"u7": 1}'


def test_json_files_of_rows_are_read_whatever_their_names():
    for name in ("features.json", "labels.json", "metadata.json"):
        save(f"in/{name}", b'{"a": 1}\n{"a": 2}\n')
    save("in/last.json", b'{"a": 3}'), save("in/old.json.gz", gzip.compress(b'{"a": 4}'))
    assert len(table_of("in")) == 8
    save("in/stats.json", b'{\n  "rows": 8\n}')
    with pytest.raises(bt.DataError, match=r"in/stats.json: it is one object, with other keys"):
        table_of("in")


def random_value(rng, depth=0):
    kind = rng.randrange(7 if depth < 3 else 5)
    if kind < 5:
        letters = "".join(rng.choices('a"\\/\né😀\0', k=rng.randrange(12)))
        return [
            None,
            True,
            rng.getrandbits(70) - 2**69,
            rng.uniform(-1, 1) * 10 ** rng.randrange(-30, 30),
            letters,
        ][kind]
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return items if kind == 5 else dict(zip(['k"', "é"], items, strict=False))


@pytest.mark.parametrize("seed", range(3))
def test_the_lines_that_are_taken_are_those_of_pythons_parser(seed, tiny_chunks):
    rng, lines, expected = random.Random(seed), [], []
    for _ in range(400):
        line = json.dumps({"v": [random_value(rng)]}, ensure_ascii=rng.random() < 0.5)
        at = rng.randrange(7, len(line) - 1)
        line = line[:at] + rng.choice([line[at], line[at], *'",:]0.e-\\ ', ""]) + line[at + 1 :]
        lines.append(line)
        with contextlib.suppress(ValueError):
            row = json.loads(line)
            json.dumps(row, ensure_ascii=False).encode()  # It refuses half a surrogate pair.
            expected.append(row["v"])
    table = read("\n".join(lines), schema="v:STRING", skip_damaged=True)
    assert list(map(json.loads, table["v"].to_pylist())) == expected and 100 < len(expected) < 350


@pytest.mark.parametrize("between", ["", " "])
def test_objects_that_no_line_break_separates(between, tiny_chunks):
    content = between.join(f'{{"id": {n}}}' for n in range(300))
    assert read(content)["id"].to_pylist() == list(range(300))
    assert len(read(content, schema="id:STRING", skip_damaged=True)) == 300


@pytest.mark.parametrize(
    ("data_type", "good", "bad"),
    [
        (pa.list_(pa.int64()), [1], {"x": 1}),
        (pa.struct({"x": pa.int64()}), {"x": 1}, [{"x": 1}]),
        (pa.list_(pa.int64()), [1], 1),
    ],
)
def test_a_value_of_another_shape_than_the_schemas_is_a_bad_line(data_type, good, bad):
    content = "\n".join(json.dumps({"a": own}) for own in (good, bad))
    with pytest.raises(bt.DataError, match='line 2: "a" is not'):
        read(content, schema={"a": data_type})
    assert read(content, schema={"a": data_type}, skip_damaged=True).to_pylist() == [{"a": good}]
