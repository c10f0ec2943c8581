"""`ReadTableRows`, and Beam YAML's ways to name our transforms."""

import datetime

import apache_beam as beam
import pyarrow as pa
import pyarrow.feather
import pytest
from apache_beam.options.value_provider import RuntimeValueProvider

import beam_tfrecord as bt
from helpers import collect, needs_arrow, parquet, pipeline, save


def test_rows_have_the_merged_schema_and_the_folders_columns():
    day = datetime.date(2026, 3, 5)
    parquet("in/k=1/x.parquet", {"id": pa.array([1], pa.int8()), "day": [day], "tags": [["a"]]})
    parquet("in/k=2/x.parquet", {"id": [2, 3], "user": [{"age": 7}, None]})
    rows = collect(lambda root: root | bt.ReadTableRows("in", filters="id < 3") | beam.Map(repr))
    assert sorted(row.partition("(")[2].replace("np.int64", "") for row in rows)[0] == (
        "id=1, day='2026-03-05', tags=['a'], user=None, k=1)"
    )
    ages = collect(
        lambda root: (
            root
            | bt.ReadTableRows("in", ["user"])
            | beam.Map(lambda row: row.user and row.user.age)
        )
    )
    assert sorted(ages, key=str) == [7, None, None]


def test_bad_lines_are_set_aside():
    save("x.csv", b"id,v\n1,2\n3\n")
    reading = bt.ReadTableRows("x.csv").with_exception_handling()
    assert collect(lambda root: (root | reading).good | beam.Map(tuple)) == [(1, 2)]


def test_a_schema_that_is_not_known_or_has_changed_is_refused():
    with pytest.raises(bt.OptionError, match="no ValueProvider"):
        pipeline() | bt.ReadTableRows(RuntimeValueProvider("input", str, None))
    root = pipeline()
    root | bt.ReadTableRows(parquet("x.parquet", {"id": [1]}))
    parquet("x.parquet", {"id": ["text"]})
    with pytest.raises(bt.DataError, match="other columns or types than the input had"):
        root.run()


def read(column, **options):
    pyarrow.feather.write_feather(pa.table({"id": range(len(column)), "v": column}), "x.arrow")
    reading = bt.ReadTableRows("x.arrow", **options)
    return [row[1] for row in sorted(collect(lambda root: root | reading | beam.Map(tuple)))]


@needs_arrow(16)
def test_list_views_keep_their_values():
    column = pa.ListViewArray.from_arrays([2, 0, 1, 3], [1, 1, 0, 1], [10, 20, 30, 40])
    assert read(column) == [[30], [10], [], [40]] and read(column, filters="id < 2") == [[30], [10]]


@needs_arrow(13)
def test_a_time_whose_zone_had_seconds_is_given_in_utc():
    column = pa.array([-3_000_000_000], pa.timestamp("s", "Europe/Amsterdam"))
    assert read(column) == ["1874-12-07 18:40:00Z"]


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (pa.array([[("a", 1), ("a", 2)]], pa.map_(pa.string(), pa.int8())), "a map with one key"),
        (pa.array([2**63 - 1], pa.timestamp("us")), "a time too far off"),
        (pa.array([2**63], pa.uint64()), "a number too large"),
        (pa.array([{}], pa.struct([])), "the type struct<>"),
        (pa.array([(1, 2, 3)], pa.month_day_nano_interval()), "the type month_day_nano"),
    ],
)
def test_what_a_row_cannot_hold_is_refused_by_name(column, cause):
    with pytest.raises(Exception, match=f'"v" has {cause}'):
        read(column)


def test_a_column_whose_name_is_no_identifier_can_be_renamed():
    path = parquet("x.parquet", {"unit price": [1], "id": [2]})
    with pytest.raises(bt.OptionError, match='"unit price": "other_name"'):
        pipeline() | bt.ReadTableRows(path)
    reading = bt.ReadTableRows(path, rename={"unit price": "price"})
    assert collect(lambda root: root | reading | beam.Map(lambda row: row.price)) == [1]
    for rename, message in [({"unit price": "id"}, "Two fields"), ({"x": "y"}, "is not read")]:
        with pytest.raises(bt.OptionError, match=message):
            pipeline() | bt.ReadTableRows(path, rename=rename)


PROVIDER = "[{type: python, config: {}, transforms: {Convert: beam_tfrecord.TableToTFRecord}}]"
BY_CONSTRUCTOR = """
  transforms:
    - type: PyTransform
      name: Read
      input: {}
      config: {constructor: beam_tfrecord.ReadTableBatches, kwargs: {pattern: x.parquet}}
    - type: PyTransform
      input: Read
      config: {constructor: beam_tfrecord.WriteDataset, kwargs: {output: o/x.gz}}
"""


@pytest.mark.system
@pytest.mark.parametrize(
    "definition",
    [
        f"pipeline: {BY_CONSTRUCTOR}",
        "pipeline: {transforms: [{type: Convert, config: {pattern: x.parquet, output: o/x.gz}}]}\n"
        f"providers: {PROVIDER}",
    ],
)
def test_yaml_names_our_transforms(definition):
    from apache_beam.yaml.yaml_transform import expand_pipeline

    parquet("x.parquet", {"id": [1, 2]})
    with pipeline() as root:
        expand_pipeline(root, definition)
    assert bt.describe("o").to_table()["id"].to_pylist() == [1, 2]
