import bz2
import csv
import datetime
import gzip
import io
import lzma
import random
import zlib

import pandas as pd
import pyarrow as pa
import pytest
import zstandard

import beam_tfrecord as bt
from beam_tfrecord._kernels import csv_rows
from beam_tfrecord._sources.text import chunks
from conversions import ids, on_beam, on_threads
from helpers import save
from tables import features, table_of

CLEAN = 'id,name,price\n1,"Zoë, ""Z""",1.5\n2,"two\nlines",\n3,5" disk,3\n'
ROWS = {"id": [1, 2, 3], "name": ['Zoë, "Z"', "two\nlines", '5" disk'], "price": [1.5, None, 3.0]}
SEMICOLONS = 'id;name;price\n1;"Zoë, ""Z""";1,5\n2;"two\nlines";\n3;5" disk;3\n'


def read(content, name="x.csv", **options):
    return table_of(
        save(name, content.encode() if isinstance(content, str) else content), **options
    )


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 32)
    monkeypatch.setattr(chunks, "SECTION_BYTES", 200)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        (CLEAN[:-1], {}),
        ("\ufeff" + CLEAN, {}),
        (CLEAN.replace("\n", "\r\n").replace("two\r", "two"), {}),
        (CLEAN.replace("\n", "\r").replace("two\r", "two\n"), {}),
        ("\n,,\n" + CLEAN.replace("\n3", "\n\n,,\n  \n3") + ",,\n\n", {}),
        (CLEAN.replace("id,name,price", ' id , "name","price"'), {}),
        (CLEAN.replace("\n", ",\n").replace("two,", "two"), {}),
        (CLEAN.replace(",\n", ",NA\n"), {}),
        ('Sales "March\n\n' + CLEAN, {"skip_rows": 1}),
        (SEMICOLONS, {"decimal_point": ","}),
        (SEMICOLONS.replace("1,5", "1.5").replace(";", "\t"), {}),
        (SEMICOLONS.replace("1,5", "1.5").replace(";", "|"), {}),
        (SEMICOLONS.replace("1,5", "1.5").replace(";", ":"), {"delimiter": ":"}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "UTF16"}),
        (gzip.compress(CLEAN.encode(), mtime=0), {}),
    ],
)
def test_files_as_people_save_them_give_the_clean_result(content, options, caplog):
    assert read(content, **options).to_pydict() == ROWS and not caplog.messages


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("x.CSV.gz", gzip.compress),
        ("x.csv.zst", zstandard.compress),
        ("x.csv.bz2", bz2.compress),
        ("x.csv.xz", lzma.compress),
        ("x.csv.deflate", zlib.compress),
    ],
)
def test_compressed_files_and_their_cuts(name, compress):
    assert read(compress(CLEAN.encode()), name).to_pydict() == ROWS
    with pytest.raises(bt.DataError, match="so the file is cut"):
        read(compress(CLEAN.encode())[:-3], name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Sales\n" + CLEAN, "line 2: it has 3 values, but the header has 1(?s:.*)--skip-rows"),
        ("Sales,,\n" + CLEAN, "only the first of its columns has a name(?s:.*)--skip-rows"),
        ("Sales\na;b\n1;2\n", "line 1: the header has one column(?s:.*)--skip-rows.*--delimiter"),
        ("a b\n1 2\n", "the lines have ' ' in them(?s:.*)--delimiter"),
        ("a,b\n" + "1,2\n" * 20 + "Total,40\n", 'column "a" has "Total"(?s:.*)--null-value=Total'),
        (SEMICOLONS, 'column "price" has "1,5"(?s:.*)--decimal-point ,'),
        ('a,b\n"1,234.5",1\n', "separates its thousands"),
        (CLEAN.encode("cp1252"), 'line 2: column "name": it is not UTF-8(?s:.*)--encoding'),
        (CLEAN.encode("utf-16"), "--encoding"),
        ("größe,b\n1,2\n".encode("cp1252"), "line 1: the header is not UTF-8"),
        (CLEAN + "4,x\n", "line 6: it has 2 values, but the header has 3: '4,x'"),
        ('a,b\n1,x\n2,"open\n3,y\n', "line 3: this row does not end before the file does"),
        ('a,b\n1,"open\n2,"y"\n', "line 2: a value starts with a quote"),
        ("a,a\n1,2\n", 'two columns are named "a"'),
        ("", "it is empty"),
        (b"PK\x03\x04\x14\x00", "it looks like a zip archive"),
    ],
)
def test_what_is_ambiguous_or_broken_names_the_cause_and_the_flag(content, message):
    with pytest.raises(bt.DataError, match=f"^x.csv: .*{message}|^x.csv: (?s:.*){message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n" + "1,2\n" * 9 + "A1,2\nB2,2\nC3,2\n", '"A1", so all of it is read as text'),
        ("a,b\n05.03.2026,1\n5 Mar 2026,1\n", "Only dates such as 2026-03-05"),
        (
            "a;b\n$1.50;1\n1 200,5;1\n7;1\n",
            'has "$1.50", so all of it is read as text. Numbers must',
        ),
        ("a, b\n1, x\n", "a space after each delimiter"),
    ],
)
def test_what_is_likely_a_mistake_gets_a_warning(content, message, caplog):
    read(content)
    assert message in caplog.text


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1 -2 NA", pa.array([1, -2, None])),
        ("1 2.5 1e3 +.5 -inf", pa.array([1, 2.5, 1000, 0.5, -float("inf")])),
        ("007 12", None),
        ("01.5 2", None),
        ("+4930123 12", None),
        ("0x10 1", None),
        ("9223372036854775808 1", None),
        ("12e3456 1", None),
        ("NA DE", None),
        ("NA", None),
        ("TRUE false", pa.array([True, False])),
        ("true 1", None),
        ("2026-03-05", pa.array([datetime.date(2026, 3, 5)])),
        ("2026-13-45", None),
        ("03/05/2026", None),
        (
            "1970-01-02 1970-01-01T00:00:01.5",
            pa.array([86_400_000_000, 1_500_000], pa.timestamp("us")),
        ),
        ("1970-01-01T01:00:00+01:00", pa.array([0], pa.timestamp("us", "UTC"))),
        ("1970-01-01T00:00:00.000000001", pa.array([1], pa.timestamp("ns"))),
        ("1970-01-01T00:00:00 1970-01-01T00:00:00Z", None),
    ],
)
def test_types(cells, expected):
    column = read("x\n" + "\n".join(cells.split()))["x"].combine_chunks()
    assert column.equals(pa.array(cells.split()) if expected is None else expected)


def test_types_come_from_all_chunks_of_all_files(tiny_chunks):
    save("in/day=1/a.csv", b"zip,size,note\n" + b"10115,1,\n" * 500 + b"10115,1.5,\n")
    save("in/day=2/b.tsv.gz", gzip.compress(b"size\tzip\tnote\n2\t01067\thi\n"))
    save("in/day=2/empty.csv", b"")
    rows = features("in")
    assert rows[0] == {"zip": [b"10115"], "size": [1.0], "day": [1]} and len(rows) == 502
    assert rows[-1] == {"zip": [b"01067"], "size": [2.0], "note": [b"hi"], "day": [2]}


def test_a_schema_gives_some_types_and_its_errors_name_the_row(tiny_chunks):
    table = read("a,b,c\n007,1,2\n", schema={"a": "int8", "b": pa.string()})
    assert table.equals(pa.table({"a": pa.array([7], pa.int8()), "b": ["1"], "c": [2]}))
    with pytest.raises(bt.DataError, match=r"""x.csv: column "a", row 100: 'x' is not int64"""):
        read("a\n" + "1\n" * 100 + "x\n", schema="a:INTEGER")
    with pytest.raises(bt.DataError, match="row 1: it is empty, but the schema requires it"):
        read("a,b\n1,1\n,2\n", schema="a:INTEGER:REQUIRED")
    with pytest.raises(bt.OptionError, match='Did you mean "a"'):
        read("a\n1\n", schema="A:INTEGER")


def test_a_column_that_is_left_out_cannot_fail():
    save("x.csv", 'id,price,name\n1,"1,5",é\n'.encode("cp1252"))
    assert (
        features("x.csv", exclude=["price", "name"])
        == features("x.csv", columns=["id"])
        == [{"id": [1]}]
    )


def test_pandas_index_and_its_missing_value_in_a_single_column():
    frame = pd.DataFrame({"a": [1.5, None]})
    assert read(frame.to_csv()).to_pydict() == {"Unnamed: 0": [0, 1], "a": [1.5, None]}
    assert read(frame.to_csv(index=False)).to_pydict() == {"a": [1.5, None]}


@pytest.mark.parametrize("seed", range(10))
def test_random_text_survives_any_chunking(seed, tiny_chunks):
    rng, output = random.Random(seed), io.StringIO()
    rows = [
        ["t" + "".join(rng.choices('",\n\r x;é', k=rng.randrange(30))) for _ in "ab"]
        for _ in range(60)
    ]
    rows = [[cell[::-1] for cell in row] if rng.random() < 0.5 else row for row in rows]
    csv.writer(output).writerows([["a", "b"], *rows])
    assert [list(row.values()) for row in read(output.getvalue()).to_pylist()] == rows


def test_the_kernel_finds_the_rows_that_pythons_reader_does():
    rng, dialect = random.Random(0), (ord(","), ord('"'), -1, False, False)
    for _ in range(3000):
        sample = "".join(rng.choices('",\nx', k=rng.randrange(12)))
        end, _ = csv_rows.rows_end(sample.encode(), dialect)
        ends = [
            at + 1
            for at, letter in enumerate(sample)
            if letter == "\n"
            and list(csv.reader(io.StringIO(sample[: at + 1] + "END")))[-1] == ["END"]
        ]
        assert end == max(ends, default=0), sample
        assert csv_rows.rows_end(sample.encode(), dialect, True)[0] == min(ends, default=0)


def test_workers_share_one_file_and_shards_are_even(tiny_chunks):
    save("x.csv", b"id,odd\n" + b"".join(b"%d,%d\n" % (n, n % 2) for n in range(1000)))
    for convert in (on_threads, on_beam):
        paths = sorted(convert("x.csv", "o/x@4.gz", filters="odd == 1"))
        assert ids(paths) == list(range(1, 1000, 2)) and {len(ids(path)) for path in paths} == {125}


def test_only_files_that_say_csv_are_read_as_it():
    save("in/a.csv", b"a\n1\n"), save("in/notes.txt", b"a\n2\n")
    with pytest.raises(bt.DataError, match=r"in/notes.txt: its name does not say CSV"):
        table_of("in")
    with pytest.raises(bt.DataError, match="--format"):
        table_of("in/notes.txt")
    assert table_of("in", format="CSV")["a"].to_pylist() == [1, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "::"},
        {"encoding": "klingon"},
        {"encoding": "base64"},
        {"skip_rows": -1},
        {"format": "xls"},
    ],
)
def test_wrong_options_fail_before_any_file_is_read(options):
    with pytest.raises(bt.OptionError, match=next(iter(options))):
        bt.ReadTableBatches("missing.csv", **options)


def test_a_row_has_a_limit(monkeypatch):
    monkeypatch.setattr(chunks, "MAX_ROW_BYTES", 4 << 20)
    with pytest.raises(bt.DataError, match="line 2: this row does not end within 4 MiB"):
        read(b'a\n"' + b"x\n" * (3 << 20))


def test_a_misfit_in_another_encoding_is_still_shown():
    with pytest.raises(bt.DataError, match=r"line 3: it has 3 values.*Zo.,3,4"):
        read("a,b\n1,2\nZoë,3,4\n".encode("cp1252"), delimiter=",")


@pytest.mark.parametrize("options", [{}, {"decimal_point": ","}])
def test_no_decimal_point_is_advised_for_separated_thousands(options):
    with pytest.raises(bt.DataError, match=r'"1.234,5", which separates its thousands'):
        read("a;b\n1;1.234,5\n", **options)
