import datetime as dt
import random
import sys
import uuid
from decimal import Decimal
from pathlib import Path

import fastavro
import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord._sources.avro import blocks
from conversions import ids, on_beam, on_threads
from helpers import save
from tables import features, table_of

pytestmark = pytest.mark.system

NOON = dt.datetime(2026, 3, 5, 12, 0, 0, 123000)
UTC_NOON = NOON.replace(tzinfo=dt.timezone.utc)
LAST = dt.datetime(9999, 12, 31, tzinfo=dt.timezone.utc)
ID = str(uuid.UUID(int=7))


def record(name="Row", **types):
    fields = [{"name": key, "type": own} for key, own in types.items()]
    return {"type": "record", "name": name, "fields": fields}


def logical(base, name, /, **more):
    return {"type": base, "logicalType": name, **more}


def write(path, schema, rows, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        fastavro.writer(file, schema, rows, **options)
    return path


def numbered(path="x.avro", count=300, **options):
    rows = [{"id": n, "text": f"row {n}"} for n in range(count)]
    return write(path, record(id="long", text="string"), rows, sync_interval=100, **options)


TYPES = {
    "boolean": ("boolean", True),
    "int": ("int", -7),
    "long": ("long", 2**63 - 1),
    "float": ("float", 1.5),
    "double": ("double", 0.1),
    "bytes": ("bytes", b"\xff\0"),
    "string": ("string", "Zoë"),
    "enum": ({"type": "enum", "name": "E", "symbols": ["A", "B"]}, "B"),
    "fixed": ({"type": "fixed", "name": "F", "size": 2}, b"ab"),
    "date": (logical("int", "date"), dt.date(1, 1, 1)),
    "time-millis": (logical("int", "time-millis"), NOON.time()),
    "time-micros": (logical("long", "time-micros"), NOON.time()),
    "timestamp-millis": (logical("long", "timestamp-millis"), UTC_NOON),
    "timestamp-micros": (logical("long", "timestamp-micros"), LAST),
    "local-timestamp": (logical("long", "local-timestamp-micros"), NOON),
    "NUMERIC": (logical("bytes", "decimal", precision=38, scale=9), Decimal("-1.000000001")),
    "BIGNUMERIC": (logical("bytes", "decimal", precision=77, scale=38), Decimal("-12.5")),
    "fixed decimal": (
        logical("fixed", "decimal", name="D", size=4, precision=7, scale=2),
        Decimal("1.25"),
    ),
    "uuid": (logical("string", "uuid"), ID),
    "unknown logical type": (logical("string", "varchar", maxLength=5), "a"),
    "array": ({"type": "array", "items": ["null", "long"]}, [1, None]),
    "map": ({"type": "map", "values": record("V", a=["null", "int"])}, {"k": {"a": 1}}),
    "record": (
        record("R", a={"type": "array", "items": record("S", b="string")}),
        {"a": [{"b": "c"}]},
    ),
}


@pytest.mark.parametrize("name", TYPES)
def test_each_type_alone_and_in_unions_with_null(name):
    kind, value = TYPES[name]
    expected = list(value.items()) if name == "map" else value
    for own, values in [
        (kind, [value]),
        ([kind], [value]),
        (["null", kind], [None, value]),
        ([kind, "null"], [value, None]),
    ]:
        table = table_of(write("x.avro", record(x=own), [{"x": item} for item in values]))
        assert table["x"].to_pylist() == [item and expected for item in values]
        assert len(features("x.avro", null_items="drop")) == len(values)


def test_bigquerys_datetime_is_a_time():
    kind = logical("string", "datetime")
    schema = record(a=["null", kind], b={"type": "array", "items": kind})
    write(
        "x.avro",
        schema,
        [{"a": NOON.isoformat(), "b": ["2026-03-05T12:00:00"]}, {"a": None, "b": []}],
    )
    assert table_of("x.avro").to_pylist() == [
        {"a": NOON, "b": [NOON.replace(microsecond=0)]},
        {"a": None, "b": []},
    ]


def test_a_decimal_of_77_digits_is_refused():
    write(
        "x.avro",
        record(x=TYPES["BIGNUMERIC"][0]),
        [{"x": Decimal("5" + "0" * 38 + "." + "0" * 38)}],
    )
    with pytest.raises(bt.DataError, match=r"x.avro: .*precision"):
        table_of("x.avro")


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
def test_codecs_and_a_name_that_says_nothing(codec):
    assert table_of(numbered("part-0", codec=codec))["id"].to_pylist() == list(range(300))


@pytest.mark.parametrize("convert", [on_threads, on_beam])
def test_workers_share_a_file_by_block(monkeypatch, convert):
    monkeypatch.setattr(blocks, "SECTION_BYTES", 600)
    numbered("in/day=1/x.avro", codec="deflate")
    write("in/day=1/y.avro", record(id="int", new="string"), [])
    paths = sorted(convert("in", "o/x@3.gz", filters="id >= 30 and day == 1", columns=["id"]))
    assert ids(paths) == list(range(30, 300)) and {len(ids(path)) for path in paths} == {90}
    assert features("in", columns=["day"]) == [{"day": [1]}] * 300


def test_plain_values_and_a_default_that_does_not_fit():
    assert table_of(write("x.avro", "string", ["a"])).to_pylist() == [{"value": "a"}]
    schema = record(a=["string", "null"])
    schema["fields"][0]["default"] = None
    assert table_of(write("x.avro", schema, [{"a": "b"}])).to_pylist() == [{"a": "b"}]


def test_named_types_may_be_used_again():
    enum = {"type": "enum", "name": "E", "namespace": "a.b", "symbols": ["X", "Y"]}
    lists = {"type": "array", "items": {"type": "map", "values": "a.b.E"}}
    write(
        "x.avro",
        record(a=record("a.b.R", e=enum, f="E"), b="a.b.R", c=lists, d=["null"]),
        [{"a": {"e": "X", "f": "Y"}, "b": {"e": "Y", "f": "X"}, "c": [{"k": "Y"}], "d": None}],
    )
    assert table_of("x.avro").to_pylist() == [
        {"a": {"e": "X", "f": "Y"}, "b": {"e": "Y", "f": "X"}, "c": [[("k", "Y")]], "d": None}
    ]


def test_decimals_of_every_length_and_sign():
    rng = random.Random(0)
    values = [Decimal(rng.choice([1, -1]) * rng.getrandbits(bits)) for bits in range(1, 250)]
    kind = ["null", logical("bytes", "decimal", precision=76)]
    assert table_of(write("x.avro", record(x=kind), [{"x": x} for x in [None, *values, None]]))[
        "x"
    ].to_pylist() == [None, *values, None]


def test_unions_of_several_types_and_recursive_types_are_refused():
    write("x.avro", record(either=["null", "long", "string"]), [{"either": "a"}])
    with pytest.raises(bt.DataError, match=r'x.avro: .*column "either" is a union'):
        features("x.avro")
    write("x.avro", record(next=["null", "Row"]), [{"next": None}])
    with pytest.raises(bt.DataError, match=r"x.avro: .*holds itself"):
        features("x.avro")


def test_a_cut_file_is_refused_unless_it_ends_with_a_block():
    data = Path(numbered(count=40, codec="snappy")).read_bytes()
    for size in range(len(data)):
        if not data[:size].endswith(data[-16:]):
            with pytest.raises(bt.DataError, match=r"^cut.avro: "):
                table_of(save("cut.avro", data[:size]))


def test_damage_is_mostly_seen_and_never_crashes():
    data, rng = Path(numbered(count=40, codec="deflate")).read_bytes(), random.Random(0)
    refused = 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(data.index(data[-16:]), len(data))] ^= 1 << rng.randrange(8)
        try:
            table_of(save("y.avro", bytes(damaged))).validate(full=True)
        except bt.DataError:
            refused += 1
    assert refused > 100


def test_large_rows_come_in_small_batches():
    write("x.avro", record(image="bytes"), [{"image": bytes(1 << 20)}] * 64, codec="deflate")
    table = table_of("x.avro")
    assert len(table) == 64 and max(map(len, table.to_batches())) <= 16
    assert table.schema.field("image").type == pa.large_binary()


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jetliner", None)
    with pytest.raises(bt.FileError, match=r"beam-tfrecord\[avro\]"):
        table_of(numbered())
