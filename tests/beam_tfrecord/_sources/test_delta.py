import datetime
import json
import random
import shutil
import string
import struct
import sys
import uuid
import zlib
from decimal import Decimal
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
from conversions import ids, on_beam, on_threads
from helpers import save
from tables import decoded, features, table_of

pytestmark = pytest.mark.system

DAY = datetime.date(2026, 3, 5)


@pytest.fixture
def deltalake():
    import deltalake

    return deltalake


def commit(*actions):
    number = len(list(Path("t/_delta_log").glob("*.json")))
    Path(f"t/_delta_log/{number:020d}.json").write_text("\n".join(map(json.dumps, actions)))


def needing(*names):
    features = {"readerFeatures": names, "writerFeatures": names}
    return {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}


def test_the_current_snapshot_with_its_partition_values(deltalake):
    rows = pa.table(
        {"id": range(4), "day": [DAY, DAY, None, DAY], "city": ["a b/%", "007", "é", "007"]}
    )
    deltalake.write_deltalake("t", rows, partition_by=["day", "city"])
    deltalake.DeltaTable("t").delete("id = 1")
    deltalake.DeltaTable("t").create_checkpoint()
    deltalake.DeltaTable("t").cleanup_metadata()
    added = pa.table({"id": [4], "day": [DAY], "city": ["007"], "new": [1.5]})
    deltalake.write_deltalake("t", added, mode="append", schema_mode="merge")
    expected = deltalake.DeltaTable("t").to_pyarrow_table().sort_by("id").to_pylist()
    assert table_of("t/").sort_by("id").to_pylist() == expected and len(expected) == 4
    assert sorted(
        table_of("t", ["id"], "day == '2026-03-05' and city == '007'")["id"].to_pylist()
    ) == [3, 4]
    on_threads("t", "o/x.gz", partition_by="day")
    assert bt.describe("o").schema.field("day").type == pa.date32() and len(decoded("o")) == 4


def test_a_table_with_no_rows_and_a_column_that_no_file_has(deltalake):
    deltalake.DeltaTable.create("t", pa.schema([("id", pa.int64())]))
    assert features("t") == []
    deltalake.write_deltalake("t", pa.table({"id": [1]}), mode="append")
    deltalake.DeltaTable("t").alter.add_columns(deltalake.Field("new", "string"))
    assert table_of("t", filters="new is None").to_pylist() == [{"id": 1, "new": None}]


def own_scan(deltalake):
    query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable("t"))
    return by_id(pa.table(query.execute("select * from t").read_all()))


def by_id(table):
    return sorted(table.to_pylist(), key=lambda row: row["id"])


def z85(data):
    letters = string.digits + string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#"
    words = struct.unpack(f">{-(-len(data) // 4)}I", data + bytes(-len(data) % 4))
    return "".join(letters[word // 85**n % 85] for word in words for n in range(4, -1, -1))


def vector(rows, storage):
    """A deletion vector of a few rows below 65,536: a 64-bit Roaring bitmap of one array."""
    data = struct.pack(
        f"<IQIIIHHI{len(rows)}H", 1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16, *rows
    )
    facts = {"storageType": storage, "sizeInBytes": len(data), "cardinality": len(rows)}
    if storage == "i":
        return facts | {"pathOrInlineDv": z85(data)}
    name = uuid.uuid4()
    framed = b"\1" + struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))
    path = Path(save(f"t/ab/deletion_vector_{name}.bin", framed))
    place = "ab" + z85(name.bytes) if storage == "u" else path.resolve().as_uri()
    return facts | {"pathOrInlineDv": place, "offset": 1}


def column(name, kind, number=None):
    notes = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"col-{number}"}
    return {"name": name, "type": kind, "nullable": True, "metadata": notes if number else {}}


def struct_of(*fields):
    return {"type": "struct", "fields": fields}


def start_table(fields, features=(), mode="none", partitions=()):
    Path("t/_delta_log").mkdir(parents=True)
    metadata = {
        "id": str(uuid.uuid4()),
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps(struct_of(*fields)),
        "partitionColumns": partitions,
        "configuration": {
            "delta.columnMapping.mode": mode,
            "delta.columnMapping.maxColumnId": "99",
        },
    }
    commit(needing(*features), {"metaData": metadata})


def add_file(name, rows, partition=None, **more):
    rows = pa.table(rows)
    Path(f"t/{name}").parent.mkdir(exist_ok=True)
    pq.write_table(rows, f"t/{name}", row_group_size=10)
    facts = {"path": quote(name), "size": Path(f"t/{name}").stat().st_size, "modificationTime": 0}
    facts["stats"] = json.dumps({"numRecords": len(rows)})
    commit({"add": {**facts, "partitionValues": partition or {}, "dataChange": True, **more}})


@pytest.mark.parametrize("storage", "uip")
def test_deletion_vectors(deltalake, storage):
    start_table([column("id", "long")], ["deletionVectors"])
    deleted = sorted({*random.Random(0).sample(range(90), 25), *range(20, 30)})
    add_file("a b/100%.parquet", {"id": range(100)}, deletionVector=vector(deleted, storage))
    add_file("b.parquet", {"id": range(100, 110)})
    add_file("c.parquet", {"id": [110]}, deletionVector=vector([0], storage))
    left = [n for n in range(110) if n not in deleted]
    assert by_id(table_of("t")) == [{"id": n} for n in left] == own_scan(deltalake)
    for convert in (on_threads, on_beam):
        paths = sorted(convert("t", "o/x@3.gz", filters="id > 14"))
        sizes = [len(ids(path)) for path in paths]
        assert ids(paths) == [n for n in left if n > 14] and max(sizes) - min(sizes) <= 1


def test_a_deletion_vector_that_is_missing_or_wrong_is_an_error():
    start_table([column("id", "long")], ["deletionVectors"])
    add_file("a.parquet", {"id": range(9)}, deletionVector=vector([1], "u") | {"cardinality": 2})
    with pytest.raises(bt.DataError, match=r"Deletion vector cardinality.* file: a.parquet"):
        table_of("t")
    shutil.rmtree("t/ab")
    with pytest.raises(bt.DataError, match="deletion_vector_"):
        table_of("t")
    elsewhere = {"storageType": "p", "pathOrInlineDv": "s3://other/deletion_vector_1.bin"}
    add_file("b.parquet", {"id": [1]}, deletionVector=vector([0], "u") | elsewhere)
    with pytest.raises(bt.DataError, match=r"b.parquet: its deletion vector lies outside"):
        table_of("t")


@pytest.mark.parametrize("mode", ["name", "id"])
def test_column_mapping_at_every_depth(deltalake, mode):
    def stored(number, data_type):
        name = f"col-{number}" if mode == "name" else f"other-{number}"
        return pa.field(name, data_type, metadata={"PARQUET:field_id": str(number)})

    items = {
        "type": "array",
        "elementType": struct_of(column("unit price", "long", 4)),
        "containsNull": True,
    }
    pairs = {
        "type": "map",
        "keyType": "string",
        "valueType": struct_of(column("v", "long", 6)),
        "valueContainsNull": True,
    }
    fields = [
        column("id", "long", 1),
        column("user", struct_of(column("items", items, 3)), 2),
        column("m", pairs, 5),
    ]
    start_table(
        [*fields, column("day", "date", 7), column("new", "long", 9)],
        ["columnMapping"],
        mode,
        ["day"],
    )
    inner, value = stored(4, pa.int64()), stored(6, pa.int64())
    listed = stored(3, pa.list_(pa.struct([inner])))
    schema = pa.schema(
        [
            stored(8, pa.int64()),
            stored(1, pa.int64()),
            stored(2, pa.struct([listed])),
            stored(5, pa.map_(pa.string(), pa.struct([value]))),
        ]
    )
    values = [
        [0, 0],
        [1, 2],
        [{listed.name: [{inner.name: 5}]}, None],
        [[("k", {value.name: 6})], None],
    ]
    add_file("xy/a.parquet", pa.table(values, schema=schema), {"col-7": "2026-03-05"})
    rows = [
        {
            "id": 1,
            "user": {"items": [{"unit price": 5}]},
            "m": [("k", {"v": 6})],
            "day": DAY,
            "new": None,
        },
        {"id": 2, "user": None, "m": None, "day": DAY, "new": None},
    ]
    assert by_id(table_of("t")) == rows
    assert mode == "id" or own_scan(deltalake) == rows
    assert table_of("t", filters="id > 1 and day == '2026-03-05'").to_pylist() == rows[1:]
    assert features("t", columns=["user"])[0] == {"user/items/unit price": [5]}


def test_statistics_of_a_dropped_column_do_not_count_for_its_namesake():
    old = column("x", "long", 1)
    old["metadata"]["delta.columnMapping.physicalName"] = "id"
    start_table([old, column("id", "long", 2)], ["columnMapping"], "name")
    add_file("a.parquet", {"id": [1], "col-2": [50]})
    assert table_of("t", filters="id > 10").to_pylist() == [{"x": 1, "id": 50}]


def test_widened_types_beside_a_deletion_vector():
    lists = {"type": "array", "elementType": "double", "containsNull": True}
    kinds = {"id": "long", "at": "timestamp_ntz", "price": "decimal(12,2)", "v": lists}
    start_table(
        [column(*own) for own in kinds.items()], ["deletionVectors", "timestampNtz", "typeWidening"]
    )
    small = pa.array([1, 2], pa.int8())
    old = {
        "id": small,
        "at": [DAY, DAY],
        "price": small,
        "v": pa.array([[1], [2]], pa.list_(pa.int32())),
    }
    add_file("a.parquet", old, deletionVector=vector([0], "i"))
    assert features("t") == [{"id": [2], "at": [1772668800 * 10**6], "price": [2.0], "v": [2.0]}]
    assert table_of("t", filters="at < '2026-03-05 01:00'").schema.field("id").type == pa.int64()


def test_the_log_decides_names_and_partition_values():
    start_table([column("userId", "long"), column("k", "long")], partitions=["k"])
    add_file("a.parquet", {"userid": [1], "k": [0]}, {"k": "7"})
    assert table_of("t", filters="k == 7 and userId == 1").to_pylist() == [{"userId": 1, "k": 7}]


@pytest.mark.parametrize(
    "values",
    [
        pa.array([True, False]),
        pa.array([-1, 2], pa.int8()),
        pa.array([0.1, -2.5e10]),
        pa.array([Decimal("1.50"), Decimal("0.01")], pa.decimal128(5, 2)),
        pa.array([b"\0\xff", b"ab"]),
        pa.array([1772668800123456, 0], pa.timestamp("us")),
        pa.array([1772668800123456, 0], pa.timestamp("us", "UTC")),
    ],
    ids=lambda values: str(values.type),
)
def test_partition_values_of_every_type(deltalake, values):
    rows = pa.table({"id": [1, 2, 3], "k": pa.concat_arrays([values, pa.nulls(1, values.type)])})
    deltalake.write_deltalake("t", rows, partition_by=["k"])
    assert by_id(table_of("t")) == rows.to_pylist() and len(features("t")) == 3


def test_an_unknown_feature_is_refused(deltalake):
    deltalake.write_deltalake("t", pa.table({"id": [1]}))
    commit(needing("timeTravelling"))
    with pytest.raises(bt.DataError, match="timeTravelling"):
        table_of("t")


def test_ways_out(deltalake, monkeypatch):
    deltalake.write_deltalake("t", pa.table({"id": [1], "day": [1]}), partition_by=["day"])
    for read in (lambda: bt.ReadParquetBatches("t"), lambda: table_of("t/day=1")):
        with pytest.raises(bt.FileError, match="Give that folder alone to TableToTFRecord"):
            read()
    Path(f"t/_delta_log/{1:020d}.json").write_text('{"add": ')
    with pytest.raises(bt.DataError, match="cannot read the Delta table's log"):
        table_of("t")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(bt.FileError, match=r"beam-tfrecord\[delta\]"):
        table_of("t")


def test_partition_columns_are_left_out_by_name(deltalake):
    deltalake.write_deltalake("t", pa.table({"id": [1], "day": [DAY]}), partition_by=["day"])
    with pytest.raises(bt.OptionError, match=r"partitions=False.*\n.*--exclude"):
        features("t", partitions=False)
    assert features("t", exclude=["day"]) == [{"id": [1]}]
