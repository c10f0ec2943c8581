"""Each field carries its own mapping, and whatever else its metadata says."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
from beam_tfrecord._output.manifest import read_manifest
from beam_tfrecord.tfdata import feature_spec
from helpers import collect, create, parquet

TABLE = pa.table(
    {
        "fare": [1.5, None],
        "at": pa.array([5, 6], pa.timestamp("ms")),
        "user": pa.array(
            [{"id": 2**63, "name": "a"}, {"id": 1, "name": None}],
            pa.struct({"id": pa.uint64(), "name": pa.string()}),
        ),
        "grid": [[[1, 2], [3, 4]]] * 2,
        "steps": [[1], []],
    },
)
OPTIONS = {
    "rename": {"fare": "label", "user/name": "who"},
    "time_unit": "ms",
    "separator": "_",
    "uint64": "bits",
    "nulls": "empty",
    "shapes": {"grid": [2, 2]},
    "cast": {"grid": "raw"},
    "sequence_columns": ["steps"],
}


def written(folder="o", table=TABLE, **options):
    bt.convert(parquet(f"{folder}.parquet", table), f"{folder}/x", manifest=True, **options)
    return list(bt.read_records(folder)), bt.describe(folder).schema


@pytest.mark.parametrize("name", TABLE.column_names)
def test_one_field_decodes_under_any_name(name):
    records, schema = written(**OPTIONS)
    for field in (schema.field(name), schema.field(name).with_name("other")):
        assert bt.decode_examples(records, pa.schema([field]))[0].equals(TABLE[name].chunk(0))


def test_decoded_rows_become_the_same_records_by_every_way():
    records, schema = written(**OPTIONS)
    rows = bt.decode_examples(records, schema)
    assert bt.encode_examples(rows).to_pylist() == records
    assert collect(lambda root: create(root, [rows]) | bt.RecordBatchToExamples()) == records
    collect(lambda root: root | bt.ReadTableBatches("o") | bt.WriteDataset("again/x"))
    bt.convert(bt.convert("o", "back.parquet"), "through/x", manifest=True)
    for folder in ("again", "through"):
        assert list(bt.read_records(folder)) == records
        assert bt.describe(folder).to_table().to_pydict() == TABLE.to_pydict()


def test_a_users_options_and_names_come_first():
    records, schema = written(
        table=TABLE.select(["fare", "at"]), rename={"fare": "label"}, time_unit="ms"
    )
    rows = pa.Table.from_batches([bt.decode_examples(records[:1], schema)])

    def encoded(rows, **options):
        return bt.decode_examples(bt.encode_examples(rows, **options)).to_pylist()[0]

    assert encoded(rows, time_unit="us", rename={"fare": "y"}) == {"at": [5000], "y": [1.5]}
    assert encoded(rows.rename_columns(["price", "at"])) == {"at": [5], "price": [1.5]}


def test_columns_keep_their_own_units_beside_others():
    records, schema = written(table=TABLE.select(["at"]), time_unit="ms")
    rows = pa.Table.from_batches([bt.decode_examples(records, schema)])
    rows = rows.append_column("new", TABLE["at"])
    assert bt.decode_examples(bt.encode_examples(rows)).to_pylist()[0] == {"at": [5], "new": [5000]}
    collect(lambda root: create(root, [rows]) | bt.WriteDataset("both/x"))
    assert bt.describe("both").to_table().equals(rows)
    assert "column_options" in read_manifest("both/_x.manifest.json").mapping
    assert "column_options" not in read_manifest("o/_x.manifest.json").mapping


def test_files_whose_columns_carry_different_options_need_a_choice():
    written(table=TABLE.select(["at"]), time_unit="ms")
    paths = [*bt.convert("o", "decoded.parquet"), "o.parquet"]
    with pytest.raises(bt.DataError, match=r"with one time_unit in decoded.parquet"):
        bt.convert(paths, "p/x")
    assert (
        bt.convert(paths, "p/x", time_unit="us").to_table()["at"].cast("int64").to_pylist()
        == [5, 6] * 2
    )


def test_rows_carry_no_claim_about_the_files_that_they_came_from():
    written(table=pa.table({"id": [1], "day": [1]}), partition_by="day")
    [path] = bt.convert("o", "back.parquet")
    assert type(feature_spec(bt.describe("o").schema)["id"]).__name__ == "FixedLenFeature"
    spec = feature_spec(pq.read_schema(path))
    assert {name: type(own).__name__ for name, own in spec.items()} == dict.fromkeys(
        ["id", "day"], "VarLenFeature"
    )


def test_a_step_between_reading_and_decoding_cannot_lose_a_partition_column():
    _, schema = written(table=pa.table({"id": [1], "day": [1]}), partition_by="day")

    def decoded(transform):
        return collect(
            lambda root: root | bt.ReadFromTFRecord("o") | bt.ShuffleRecords() | transform
        )

    for transform in (bt.ExamplesToRecordBatches, bt.ExamplesToRows):
        with pytest.raises(bt.OptionError, match=r"ReadTableBatches.*exclude=\['day'\]"):
            decoded(transform(schema))
        assert len(decoded(transform(schema, exclude=["day"]))) == 1


def test_a_feature_list_as_release_0_2_0_marked_it_in_parquet():
    mark = {"beam_tfrecord.feature_list": "rgb"}
    schema = pa.schema(
        [("rgb", pa.int64()), pa.field("feature_lists/rgb", pa.list_(pa.int64()), metadata=mark)]
    )
    bt.convert(parquet("in.parquet", pa.table([[1], [[2, 3]]], schema)), "o/x")
    assert bt.decode_sequence_examples(list(bt.read_records("o"))).to_pylist() == [
        {"feature_lists/rgb": [[2], [3]], "rgb": [1]}
    ]


@pytest.mark.parametrize("text", ["{", "[]", '{"column": 1}', '{"column": "x", "time_unit": "h"}'])
def test_broken_metadata_is_an_error(text):
    schema = pa.schema([pa.field("x", pa.int64(), metadata={"beam_tfrecord.encoding": text})])
    with pytest.raises(bt.DataError, match='column "x" has broken metadata'):
        bt.encode_examples(pa.table([[1]], schema))


def test_a_users_own_field_metadata_survives():
    schema = pa.schema([pa.field("x", pa.int64(), metadata={"unit": "km"})])
    written(table=pa.table([[1]], schema))
    [path] = bt.convert("o", "back.parquet")
    assert pq.read_schema(path).field("x").metadata == {b"unit": b"km"}


@pytest.mark.system
def test_class_names_come_back_unless_files_disagree_on_them():
    import datasets

    def save(path, names):
        label = datasets.ClassLabel(names=names)
        features = datasets.Features(
            label=label, tags=datasets.List(label), id=datasets.Value("int8")
        )
        datasets.Dataset.from_dict({"label": [0], "tags": [[1]], "id": [1]}, features).to_parquet(
            path
        )
        return features

    features = save("a.parquet", ["cat", "dog"])
    bt.convert("a.parquet", "o/x.gz", manifest=True)
    collect(lambda root: root | bt.ReadTableBatches("o") | bt.WriteDataset("p/x.gz"))
    collect(lambda root: root | bt.ReadTableBatches("a.parquet") | bt.WriteDataset("q/x.gz"))
    for folder in "opq":
        [path] = bt.convert(folder, f"{folder}.parquet")
        assert datasets.Features.from_arrow_schema(pq.read_schema(path)) == features
        assert (
            datasets.Dataset(bt.describe(folder).to_table(["label"])).features["label"]
            == features["label"]
        )
    save("b.parquet", ["dog", "cat"])
    both = bt.convert("a.parquet,b.parquet", "r/x.gz").to_table()
    assert datasets.Dataset(both).features["label"] == datasets.Value("int64")
