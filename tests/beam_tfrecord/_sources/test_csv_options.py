"""Headers, quotes, escapes and nulls, as other tools write them."""

import csv
import datetime
import io
import random
import re
import shlex

import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord._sources.text import chunks
from beam_tfrecord.pipelines._cli import main
from conversions import on_beam
from helpers import save
from tables import features, table_of


def read(content, name="x.csv", **options):
    return table_of(save(name, content.encode()), **options).to_pydict()


def refused(message, content, name="x.csv", **options):
    with pytest.raises(bt.DataError, match=message):
        read(content, name, **options)


@pytest.mark.parametrize("first", ["1,2.5", "0,a", "a,-.5", "2026-03-05,a", "Al,1990", "0,1"])
def test_a_first_line_that_looks_like_data_needs_a_decision(first):
    content = f"{first}\n{first}\n"
    refused(r"line 1: .*may be a row of data(?s:.*)--column-names.*--skip-rows 0", content)
    assert len(read(content, column_names=["x", "y"])["x"]) == 2
    assert list(read(content, skip_rows=0)) == first.split(",")


@pytest.mark.parametrize(
    "header", ["0,1,2", ",0,1", "country,2019,2020", "2026-03-01,2026-03-02,2026-03-03"]
)
def test_headers_of_numbers_that_label_columns(header):
    assert list(read(f"{header}\n0,1,2\n").values()) == [[0], [1], [2]]


def test_column_names():
    expected = {"a": ["x", "y"], "b": [1, 2]}
    assert read("\ufeffx;1\ny;2", column_names="a, b") == expected
    assert read("old,names\nx,1\ny,2\n", column_names=["a", "b"], skip_rows=1) == expected
    assert read("", column_names=["a"]) == {"a": []}
    refused(r"line 1: it has 2 values, but column_names .* has 3", "x,1\n", column_names="a,b,c")


def test_a_part_without_the_header_is_refused():
    save("in/aa.csv", b"name,city\nAl,Rome\n"), save("in/ab.csv", b"Bo,Oslo\n")
    with pytest.raises(bt.DataError, match=r"in/ab.csv: its first line shares no name"):
        table_of("in")


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("header", ["a,b", '"a","b"', "a, b", ",b"])
def test_a_header_that_cat_repeats_is_no_row(start, header):
    assert list(read(f"{start}{header}\n1,2\n" * 3).values()) == [[1] * 3, [2] * 3]


def test_unnamed_columns_count_only_if_they_have_values():
    assert read("a,,,b,\n1,x,,2,\n") == {"a": [1], "Unnamed: 1": ["x"], "b": [2]}


@pytest.mark.parametrize("hint", ["sep=:\n", '\ufeff"sep=:"\r\n'])
def test_excels_hint_of_the_delimiter(hint):
    assert read(hint + "a:b,c\n1:2\n") == {"a": [1], "b,c": [2]}


def test_a_mark_inside_a_cell_stays_wherever_a_chunk_starts(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 16)
    assert read("a,b\n" + "\ufeffx,1\n" * 9)["a"] == ["\ufeffx"] * 9


def test_quotes_in_tsv():
    content = 'id\ttext\n1\t"Stop\n2\tplain\n3\tit is 12"\n'
    for options in ({}, {"skip_damaged": True}):
        refused("line 2: .*may be several rows(?s:.*)--quote-char ''", content, **options)
    assert read(content, quote_char="")["text"] == ['"Stop', "plain", 'it is 12"']
    assert read(content, quote_char='"')["id"] == [1]
    assert read('id\ttext\n1\t"two\nlines"\n')["text"] == ["two\nlines"]
    refused("line 2: a value starts with a quote(?s:.*)--quote-char", 'a\tb\n1\t"Hi" he said\n')


@pytest.mark.parametrize(
    ("dialect", "options"),
    [
        ({"quotechar": "'"}, {"quote_char": "'"}),
        (
            {"escapechar": "\\", "doublequote": False, "quoting": csv.QUOTE_ALL},
            {"escape_char": "\\"},
        ),
        (
            {"escapechar": "\\", "quotechar": None, "quoting": csv.QUOTE_NONE},
            {"escape_char": "\\", "quote_char": ""},
        ),
    ],
)
def test_what_pythons_writer_gives_in_any_dialect(monkeypatch, dialect, options):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 32)
    rng, output = random.Random(0), io.StringIO()
    rows = [
        ["".join(rng.choices("\"',\\\nx", k=rng.randrange(1, 6))) + "y" for _ in "ab"]
        for _ in range(300)
    ]
    csv.writer(output, **dialect).writerows([["a,'", "b"], *rows])
    table = read(output.getvalue(), delimiter=",", **options)
    assert (
        list(table) == ["a,'", "b"] and list(map(list, zip(*table.values(), strict=True))) == rows
    )


def test_a_quoted_empty_cell_is_empty_text_and_no_number():
    assert read('s,n\n"",""\n,1\nx,\n') == {"s": ["", None, "x"], "n": [None, 1, None]}


def test_null_values_in_any_column_and_in_quotes():
    content = 's,n\n?,-999\n"?","-999"\nNA,1\n'
    assert read(content, null_values=["?", "-999"]) == {
        "s": [None, None, "NA"],
        "n": [None, None, 1],
    }


def test_mysqls_nulls_and_escapes():
    options = {"escape_char": "\\", "quote_char": "", "null_values": "\\N"}
    table = read("a\tb\n\\N\t\\N\nN\t\\\\N\nx\\\ty\ta\\\nb\n", **options)
    assert table == {"a": [None, "N", "x\ty"], "b": [None, "\\N", "a\nb"]}


@pytest.mark.parametrize(
    ("usual", "odd", "count", "value"),
    [
        ("2026-03-05", "0000-00-00", 1, datetime.date(2026, 3, 5)),
        ("2026-03-05", "2026-02-30", 1, datetime.date(2026, 3, 5)),
        ("2026-03-05 00:00", "2026-03-05 00:00Z", 2, datetime.datetime(2026, 3, 5)),
        ("1.5", "?", 40, 1.5),
        ("true", "unknown", 3, True),
    ],
)
def test_odd_cells_are_an_error_whose_advice_works(usual, odd, count, value):
    content = "x,n\n" + f"{odd},1\n" * count + f"{usual},1\n" * 100
    refused(f'column "x" has "{odd}"(?s:.*)--null-value.*--schema x:STRING', content)
    assert read(content, null_values=[odd])["x"] == [None] * count + [value] * 100
    assert read(content, schema="x:STRING")["x"][0] == odd


def test_codes_among_digits_stay_text():
    assert read("zip,n\n" + "10115,1\n" * 30 + "01067,1\nN1 9GU,1\n")["zip"][-2:] == [
        "01067",
        "N1 9GU",
    ]


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl"])
def test_long_ids_never_pass_through_a_float(name):
    def values(*numbers, **options):
        lines = ["id", *numbers] if name == "x.csv" else [f'{{"id": {own}}}' for own in numbers]
        return [row["id"][0] for row in features(save(name, "\n".join(lines).encode()), **options)]

    long = str(2**53 + 1)
    assert values(long, "5.0") == [2**53 + 1, 5]
    assert values(long, "1e3", cast={"id": "int64"}) == [2**53 + 1, 1000]
    assert values(long, "2.5", cast={"id": "bytes"}) == [long.encode(), b"2.5"]
    assert values(long, "2.5") == [2.0**53, 2.5]
    assert values(str(2**63 + 1), "5") == [b"%d" % (2**63 + 1), b"5"]
    with pytest.raises(bt.DataError, match=r"row 1: .*2\.5.* is not int64"):
        values(long, "2.5", cast={"id": "int64"})


def test_a_separator_of_thousands_is_no_decimal_point():
    refused("'5.000' is not int64", "a;b\n5.000;1\n", schema="a:INTEGER")


def test_bigquerys_bytes_are_base64():
    assert read("a,b\naGk=,1\n,2\n", schema="a:BYTES")["a"] == [b"hi", None]
    assert read("a,b\naGk=,1\n", schema={"a": pa.binary()})["a"] == [b"aGk="]
    assert read('{"a": ["aGk="]}', "x.jsonl", schema="a:BYTES:REPEATED")["a"] == [[b"hi"]]
    refused(r'column "a", row 0: .*base64', "a,b\nhi!,1\n", schema="a:BYTES")


@pytest.mark.parametrize(
    "options",
    [
        {"quote_char": "''"},
        {"escape_char": '"'},
        {"delimiter": ";", "quote_char": ";"},
        {"column_names": ["a", "a"]},
        {"column_names": []},
        {"null_values": -999},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(bt.OptionError, match=list(options)[-1]):
        bt.ReadTableBatches("x.csv", validate=False, **options)


def test_the_command_and_the_transform_take_the_options():
    save("x.csv", b"'a,\\'b',-\nc,-1\n")
    flags = ["--column-names", "s,n", "--quote-char", "'", "--escape-char", "\\"]
    assert main(["convert", "x.csv", "a/x", *flags, "--null-value=-", "--null-value", "c"]) == 0
    options = {"column_names": ["s", "n"], "quote_char": "'", "escape_char": "\\"}
    on_beam("x.csv", "b/x", null_values=["-", "c"], **options)
    for folder in "ab":
        assert bt.describe(folder).to_table().to_pydict() == {"n": [None, -1], "s": ["a,'b", None]}


@pytest.mark.parametrize(
    ("name", "content"),
    [("x.csv", '"Price, US$",n\n1,1\n2,1\nx,1'), ("x.jsonl", '{"dc:it\'s": 1}\n{"dc:it\'s": "x"}')],
)
def test_the_advice_to_keep_text_works_for_any_name(name, content):
    with pytest.raises(bt.DataError) as caught:
        read(content, name)
    flag = shlex.split(re.search(r"--schema '.*\]'", str(caught.value))[0])
    assert main(["convert", name, "o/x", *flag]) == 0


def test_only_decimal_digits_make_an_integer():
    refused("'0xFFFFFFFFFFFFFFFF' is not int64", "a,b\n0xFFFFFFFFFFFFFFFF,1\n", schema="a:int64")
    with pytest.raises(bt.DataError, match="cannot be read as int64"):
        features("x.csv", cast={"a": "int64"})
    assert read("a,b\n1234567890123456,1\n5.000,2\n")["a"] == [1234567890123456.0, 5.0]
