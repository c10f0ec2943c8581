"""Splits are found in every usual layout, and never mixed by accident."""

import os

import pyarrow.parquet as pq
import pytest

import beam_tfrecord as bt
from beam_tfrecord.tfdata import TFRecordDataset, load
from conversions import ids, on_beam, on_threads
from helpers import collect, examples, parquet, save, tree


def lay_out(paths, write=lambda path, number: examples(path, id=[number])):
    for number, path in enumerate(paths.split()):
        write(f"d/{path}", number)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("train/a eval/a", {"train": [0], "eval": [1]}),
        ("train/a train/b holdout/a", {"train": [0, 1], "holdout": [2]}),
        ("Train/day=1/a Test/day=1/a", {"Train": [0], "Test": [1]}),
        ("r1/test/a r1/validation/a r2/test/a", {"test": [0, 2], "validation": [1]}),
        ("Split-a/x Split-b/x", {"a": [0], "b": [1]}),
        ("train-00000-of-00001 validation-00000-of-00001", {"train": [0], "validation": [1]}),
        ("coco_train.record coco_val.record", {"train": [0], "val": [1]}),
        ("data/train-00000-of-00001 data/extra-00000-of-00001", {"train": [0], "extra": [1]}),
        ("test_a-00000-of-00001 train_a-00000-of-00001", {"test_a": [0], "train_a": [1]}),
        ("dev/a prod/a", {}),
        ("train/a train/b", {}),
        ("contest.a latest.b constraint.c", {}),
        ("data/morning-00000-of-00001 data/noon-00000-of-00001", {}),
        ("split=train/a split=test/a", {}),
    ],
)
def test_layouts(paths, expected):
    lay_out(paths)
    assert {name: ids(own) for name, own in bt.describe("d").splits.items()} == expected


def rows_of(transform):
    return sorted(
        n for batch in collect(lambda root: root | transform) for n in batch["id"].to_pylist()
    )


def decoded(records):
    return [own[0] for own in bt.decode_examples(list(records))["id"].to_pylist()]


FEEDERS = {
    "loader": lambda *p, **o: next(iter(bt.ExampleLoader(*p, 9, **o)))["id"].tolist(),
    "load": lambda *p, **o: next(iter(load(*p, 9, **o)))["id"].numpy().tolist(),
    "source": lambda *p, **o: decoded(bt.RecordSource(*p, **o)),
    "tf": lambda *p, **o: decoded(TFRecordDataset(*p, **o).as_numpy_iterator()),
    "table": lambda *p, **o: rows_of(bt.ReadTableBatches(*p, **o)),
}


@pytest.mark.parametrize("name", FEEDERS)
def test_what_feeds_a_model_needs_a_choice(name):
    feed = FEEDERS[name]
    splits = {"fit": "id < 2", "check": "True"}
    on_threads(parquet("in.parquet", {"id": [0, 1, 2]}), "d/x", splits=splits, manifest=True)
    data = bt.describe("d")
    for pattern in ("d", "d/*/x-*", ["d/fit", "d/check"], data):
        with pytest.raises(bt.OptionError, match="splits check, fit, which would be mixed"):
            feed(pattern)
        assert feed(pattern, split="fit") == [0, 1]
    assert feed("d/check") == feed(data.splits["check"]) == [2]
    assert sorted(feed("d", split="all")) == [0, 1, 2]
    with pytest.raises(bt.OptionError, match=r'no split "fitt". Did you mean "fit"'):
        feed("d", split="fitt")


def test_what_looks_at_files_gives_everything():
    lay_out("train/a test/a")
    data = bt.describe("d")
    assert ids("d") == data.to_table()["id"].to_pylist() == [1, 0]
    assert len(collect(lambda root: root | bt.ReadFromTFRecord("d"))) == 2
    assert data.to_table(split="train").to_pylist() == [{"id": 0}]
    assert "2 records in 2 files" in repr(data) and "splits: test, train" in repr(data)
    assert FEEDERS["loader"]("d/train", split="train") == [0]
    with pytest.raises(bt.OptionError, match=r'no split "train". Leave split out'):
        bt.ExampleLoader("d/test", 1, split="train")


@pytest.mark.parametrize("convert", [on_threads, on_beam])
@pytest.mark.parametrize(
    ("paths", "write"),
    [
        ("train/a.gz test/a.gz", lambda path, n: examples(path, id=[n])),
        ("train.csv test.csv", lambda path, n: save(path, b"id\n%d\n" % n)),
        (
            "data/train-00000-of-00001.parquet data/test-00000-of-00001.parquet",
            lambda path, n: parquet(path, {"id": [n]}),
        ),
    ],
)
def test_a_conversion_keeps_its_inputs_splits(paths, write, convert):
    lay_out(paths, write)
    convert("d", "kept/x@2", shuffle=True)
    assert (ids("kept/train"), ids("kept/test"), len(tree("kept"))) == ([0], [1], 4)
    assert convert("d", "one/x", input_split="test") == ["one/x-00000-of-00001"]
    assert ids("one") == [1] and len(convert("d", "all/x", input_split="all")) == 1
    with pytest.raises(bt.OptionError, match=r"would be mixed.*\n.*--input-split"):
        convert("d", "new/x", splits={"a": 1})
    convert("d", "new/x", splits={"a": 1}, input_split="all")
    convert("d", "carved/x", splits={"a": 1}, input_split="train")
    assert sorted(ids("new/a")) == [0, 1] and ids("carved/a") == [0]


def test_a_lone_split_is_kept_only_from_above_its_folder():
    on_threads(parquet("train.parquet", {"id": [1]}), "d/x", splits={"fit": 1}, manifest=True)
    assert on_threads("d", "a/x") == ["a/fit/x-00000-of-00001"]
    assert on_threads("d/fit", "b/x") == ["b/x-00000-of-00001"]
    assert on_threads("train.parquet", "c/x") == ["c/x-00000-of-00001"]


def test_a_file_in_no_split_is_not_put_in_one():
    lay_out("train.tfrecord test.tfrecord notes.tfrecord")
    with pytest.raises(bt.OptionError, match=r"d/notes\.tfrecord is in no split"):
        on_threads("d", "o/x")
    assert ids(on_threads("d", "o/x", input_split="train")) == [0]


def test_a_pipeline_that_has_not_seen_its_input_does_not_drop_its_structure():
    lay_out("train/day=1/a test/day=1/a")
    with pytest.raises(bt.OptionError, match=r"splits \['test', 'train'\], which were not known"):
        on_beam("d", "o/x", validate=False)
    with pytest.raises(bt.OptionError, match=r"partitioned by \['day'\], which was not known"):
        on_beam("d", "o/x", validate=False, input_split="all")
    assert not os.path.exists("o")
    paths = on_beam("d", "o/x", validate=False, input_split="all", partition_by="day")
    assert paths == ["o/day=1/x-00000-of-00001"]


def test_parquet_output_gets_a_split_column():
    lay_out("train/a test/a")
    [both], [one] = bt.convert("d", "both.parquet"), bt.convert("d/train", "one.parquet")
    assert pq.read_table(both).to_pydict() == {"id": [1, 0], "split": ["test", "train"]}
    assert pq.read_table(one).to_pydict() == {"id": [0]}
    examples("d/train/b", split=["mine"])
    with pytest.raises(bt.OptionError, match='also a column "split"'):
        bt.convert("d", "clash.parquet")


@pytest.mark.system
def test_the_layouts_that_hugging_face_writes():
    import datasets

    rows = {"train": [1, 2], "unsupervised": [3], "other": [4]}
    data = datasets.DatasetDict({k: datasets.Dataset.from_dict({"id": v}) for k, v in rows.items()})
    data.save_to_disk("saved")
    for name, split in data.items():
        split.to_parquet(f"hub/data/{name}-00000-of-00001.parquet")
    data.pop("train")
    data.save_to_disk("unusual")
    for folder in ("saved", "hub", "unusual"):
        found = bt.convert(folder, f"{folder}-out/x.gz").splits
        assert {name: ids(own) for name, own in found.items()} == {
            name: own for name, own in rows.items() if (folder, name) != ("unusual", "train")
        }


@pytest.mark.parametrize("start", ["test_data-", "dev-clean-"])
def test_a_usual_word_that_all_names_share_is_no_split(start):
    examples(f"in/{start}train.tfrecord", id=[1]), examples(f"in/{start}test.tfrecord", id=[2])
    assert {name: ids(own) for name, own in bt.describe("in").splits.items()} == {
        "test": [2],
        "train": [1],
    }


def test_a_split_that_is_split_again_fills_every_new_one_or_warns(caplog):
    weights = {"train": 4, "eval": 1}
    first = bt.convert(parquet("x.parquet", {"id": range(2000)}), "o/x", splits=weights)
    again = bt.convert("o", "p/x", splits=weights, input_split="train")
    assert again.num_records == first.splits["train"].num_records and not caplog.records
    assert 0.16 < again.splits["eval"].num_records / again.num_records < 0.24
    bt.convert("o/train", "q/x", splits=weights)
    assert 'The split "eval" got none' in caplog.text and "--input-split" in caplog.text
    advised = bt.convert("o/train", "r/x", splits=weights, input_split="train")
    assert advised.splits["eval"].num_records == again.splits["eval"].num_records
