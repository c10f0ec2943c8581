"""The options that decide a batch's keys, types and shapes."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import beam_tfrecord as bt
from conversions import on_threads
from helpers import examples, parquet

SEQUENCES = pa.table(
    {
        "id": [1, 2, 3],
        "scores": [[0.5, 1.5], [], None],
        "pairs": pa.array(
            [[["a", "b"], ["c", "d"]], [["e", "f"]], []], pa.list_(pa.list_(pa.string(), 2))
        ),
        "items": [[[1, 2], []], [[3]], []],
    }
)


def only_batch(pattern, **options):
    [batch] = bt.ExampleLoader(pattern, 10, **options)
    return {name: array.tolist() for name, array in batch.items()}


@pytest.fixture
def sequences():
    path = parquet("in.parquet", SEQUENCES)
    on_threads(path, "o/x", sequence_columns=SEQUENCES.schema.names[1:], manifest=True)


def test_feature_lists_padded(sequences):
    assert only_batch("o", required=["pairs", "items"]) == {
        "id": [1, 2, 3],
        "scores": [[0.5, 1.5], [0, 0], [0, 0]],
        "scores_lengths": [2, 0, 0],
        "scores_mask": [True, True, False],
        "pairs": [[[b"a", b"b"], [b"c", b"d"]], [[b"e", b"f"], [b"", b""]], [[b"", b""]] * 2],
        "pairs_lengths": [2, 1, 0],
        "items": [[[1, 2], [0, 0]], [[3, 0], [0, 0]], [[0, 0], [0, 0]]],
        "items_lengths": [2, 1, 0],
        "items_step_lengths": [[2, 0], [1, 0], [0, 0]],
    }


def test_feature_lists_with_offsets(sequences):
    loader = bt.ExampleLoader("o", 1, columns=["pairs", "items"], required=True, ragged="offsets")
    assert {name: array.tolist() for name, array in list(loader)[1].items()} == {
        "pairs": [[b"e", b"f"]],
        "pairs_offsets": [0, 1],
        "items": [3],
        "items_offsets": [0, 1],
        "items_step_offsets": [0, 1],
    }


def test_a_steps_shape_can_be_pinned(sequences):
    assert only_batch("o", columns="pairs", shapes={"pairs": [2, 1]})["pairs"][1][0] == [
        [b"e"],
        [b"f"],
    ]
    with pytest.raises(
        bt.DataError, match=r'00001: feature "items", record 0: a step holds 0 values'
    ):
        only_batch("o", shapes={"items": [2]})
    with pytest.raises(bt.DataError, match=r'00001: feature "scores", record 2: it is missing'):
        only_batch("o", required=True)


def test_a_feature_list_beside_a_context_feature_of_its_name():
    table = pa.table({"x": [1], "steps": [[2, 3]]})
    with bt.TFRecordWriter("x") as writer:
        writer.write_batch(bt.encode_sequence_examples(table, ["steps"], rename={"steps": "x"}))
    batch = only_batch("x")
    assert (batch["x"], batch["feature_lists/x"]) == ([1], [[[2], [3]]])


def test_pins_hold_when_a_partition_is_added_and_that_run_says_so(caplog):
    def add(day, tip, items):
        table = {"day": [day], "tip": pa.array([tip], pa.float32()), "items": [items]}
        on_threads(parquet("in.parquet", table), "o/x", partition_by="day")
        return [record.getMessage() for record in caplog.records if "To pin" in record.getMessage()]

    pins = {"required": ["tip"], "shapes": {"items": [2]}}
    assert add(1, 0.5, [1, 2]) == add(2, 1.5, [3, 4]) == []
    before = only_batch("o")
    assert before == only_batch("o", **pins) and set(before) == {"day", "tip", "items"}
    assert only_batch("o", shapes={"items": [None]})["items_lengths"] == [2, 2]
    [warning] = add(3, None, [5])
    assert '"tip" was in every record, and is now missing from some records' in warning
    assert (
        '"items" was in every record, with 2 values, and is now in every record, with len'
        in warning
    )
    assert set(only_batch("o")) == {*before, "tip_mask", "items_lengths"}
    assert only_batch("o", filters="day < 3", **pins) == before
    for pin, problem in [
        ("required", '"tip", record 0: it is missing'),
        ("shapes", '"items".*needs 2'),
    ]:
        with pytest.raises(bt.DataError, match=f"o/day=3/x-00000-of-00001: feature {problem}"):
            only_batch("o", **{pin: pins[pin]})


@pytest.mark.parametrize("manifest", [False, True])
def test_filters_choose_partitions_and_nothing_else(manifest):
    for day in (1, 2, 3):
        examples(f"o/day={day}/x", id=[day] * day)
    if manifest:
        bt.convert("o", "p/x")
    folder = "p" if manifest else "o"
    for filters in ("day != 2", [("day", "in", [1, 3])], pc.bit_wise_and(pc.field("day"), 1) == 1):
        loader = bt.ExampleLoader(folder, 1, filters=filters)
        assert len(loader) == 4 and [int(batch["id"][0]) for batch in loader] == [1, 3, 3, 3]
    for filters in ("id > 1", "day > 1 and id > 1", pc.field("id") > 1):
        with pytest.raises(bt.OptionError, match="take only the columns of partitions"):
            bt.ExampleLoader(folder, 1, filters=filters)
    with pytest.raises(bt.OptionError, match="No partition passes"):
        bt.ExampleLoader(folder, 1, filters="day > 3")


@pytest.mark.parametrize("manifest", [False, True])
def test_the_mapping_options_give_keys_and_kinds(manifest):
    table = {"user": [{"age": 3}], "fare": [7], "code": ["12"]}
    on_threads(parquet("in.parquet", table), "o/x", manifest=manifest, rename={"code": "zip"})
    options = {"separator": "_", "rename": {"fare": "y", "zip": "z"}}
    options["cast"] = {"fare": "float", "zip": "int64"}
    [batch] = bt.ExampleLoader("o", 1, **options)
    assert {name: (array.dtype.name, array.tolist()) for name, array in batch.items()} == {
        "user_age": ("int64", [3]),
        "y": ("float32", [7]),
        "z": ("int64", [12]),
    }
    assert only_batch("o", columns=["y"], **options) == {"y": [7]}
    for wrong, message in [
        ({"rename": {"far": "y"}}, '"fare"'),
        ({"cast": {"zip": "raw"}}, "schema"),
    ]:
        with pytest.raises(bt.OptionError, match=message):
            bt.ExampleLoader("o", 1, **wrong)


def test_a_value_that_a_cast_cannot_take_names_its_file():
    with pytest.raises(bt.DataError, match=r'x: feature "v", record 1: 2\.5 is not an int64'):
        only_batch(examples("x", v=[[1.0, 2.0], [2.5]]), cast={"v": "int64"})


def test_without_a_manifest_the_options_say_how_a_schemas_rows_were_encoded():
    pixels = pa.array([[[1, 2], [3, 4]]], pa.list_(pa.list_(pa.uint16())))
    table = pa.table({"image": pixels, "user": [{"age": 3}], "fare": [7]})
    options = {"cast": {"image": "raw", "fare": "float"}, "shapes": {"image": [2, 2]}}
    options |= {"separator": ".", "rename": {"fare": "y"}}
    with bt.TFRecordWriter("x") as writer:
        writer.write_batch(bt.encode_examples(table, **options))
    found = only_batch("x", schema=table.schema, required=True, **options)
    assert found == {"image": [[[1, 2], [3, 4]]], "user.age": [3], "y": [7]}
