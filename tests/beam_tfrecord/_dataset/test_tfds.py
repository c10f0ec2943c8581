"""TensorFlow Datasets' folders, in both directions, against the real package."""

import datetime
import os
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import beam_tfrecord as bt
from beam_tfrecord.pipelines._cli import main
from conversions import on_threads
from helpers import examples, parquet

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def tfds():
    import tensorflow_datasets
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    return tensorflow_datasets


def kinds(tfds):
    """Each feature, a value for it, and what that is as a column."""
    f, box = tfds.features, tfds.features.BBox(0.0, 0.0, 1.0, 0.5)
    pairs = np.arange(6).reshape(3, 2)
    return {
        "small": (np.int8, -3, -3),
        "huge": (np.uint64, 2**63 + 5, 2**63 + 5),
        "flag": (np.bool_, True, True),
        "real": (f.Scalar(np.float64), 0.5, 0.5),
        "text": (f.Text(), "é", "é"),
        "label": (f.ClassLabel(names=["cat", "dog"]), "dog", 1),
        "grid": (f.Tensor(shape=(3, 2), dtype=np.int64), pairs, pairs.tolist()),
        "pairs": (f.Tensor(shape=(None, 2), dtype=np.int64), pairs, pairs.tolist()),
        "raw": (f.Tensor(shape=(3, 2), dtype=np.int64, encoding="bytes"), pairs, pairs.tolist()),
        "one": (f.Sequence(np.int64), [7], [7]),
        "two": (f.Sequence(f.Text(), length=2), ["a", "b"], ["a", "b"]),
        "ragged": (f.Sequence(f.Sequence(f.Text())), [["a"], [], ["b"]], [["a"], [], ["b"]]),
        "objects": (
            f.Sequence({"kind": f.ClassLabel(names=["x", "y"]), "box": f.BBoxFeature()}),
            [{"kind": "y", "box": box}],
            {"box": [list(box)], "kind": [1]},
        ),
        "a/b": (np.int64, 4, 4),
        "words": (f.Translation(["de", "en"]), {"de": "a", "en": "b"}, {"de": "a", "en": "b"}),
        "sound": (f.Audio(), np.array([1, 2]), [1, 2]),
        "image": (f.Image(shape=(2, 2, 3)), np.ones((2, 2, 3), np.uint8), None),
        "zipped": (f.Tensor(shape=(3, 2), dtype=np.int64, encoding="zlib"), pairs, None),
        "free": (f.Tensor(shape=(None, None), dtype=np.int64, encoding="bytes"), pairs, None),
    }


@pytest.fixture
def toy(tfds):
    class Toy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {name: own[0] for name, own in kinds(tfds).items()}
            return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples(3), "unlabelled": self._generate_examples(1)}

        def _generate_examples(self, count):
            return ((n, {name: own[1] for name, own in kinds(tfds).items()}) for n in range(count))

    builder = Toy(data_dir="tfds")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return os.fspath(builder.data_dir)


def loaded(tfds, folder, split="train"):
    builder = tfds.builder_from_directory(folder)
    return builder.info, list(tfds.as_numpy(builder.as_dataset(split=split)))


def test_its_folder_opens_with_splits_types_and_shapes_and_reads_no_shard(tfds, toy, monkeypatch):
    import datasets

    with monkeypatch.context() as patch:
        patch.delattr("beam_tfrecord._tfrecord.reader.Reader.read")
        data = bt.describe(toy)
        assert {name: own.num_records for name, own in data.splits.items()} == {
            "train": 3,
            "unlabelled": 1,
        }
        assert data.schema.field("small").type == pa.int8()
    table = data.to_table(split="unlabelled")
    expected = {name: own[2] for name, own in kinds(tfds).items() if own[2] is not None}
    assert table.select(expected).to_pylist() == [expected]
    assert table["image"][0].as_py().startswith(b"\x89PNG")
    features = datasets.Features.from_arrow_schema(table.select(["label"]).schema)
    assert features["label"].names == ["cat", "dog"]
    [batch] = bt.ExampleLoader(toy, 9, split="train", columns=["grid", "raw", "label"])
    assert {name: own.shape for name, own in batch.items()} == {
        "grid": (3, 3, 2),
        "raw": (3, 3, 2),
        "label": (3,),
    }


@pytest.mark.parametrize("options", [{}, {"exclude": ["sound"]}])
def test_it_loads_its_own_data_again_after_a_conversion(tfds, toy, options):
    bt.convert(toy, "o/x@2", manifest=True, **options)
    assert main(["manifest", "o", "--tfds"]) == main(["verify", "o"]) == 0
    for split in ("train", "unlabelled"):
        (info, rows), (original, expected) = loaded(tfds, "o", split), loaded(tfds, toy, split)
        for row in expected:
            row.pop("sound", None) if options else None
        assert repr(rows) == repr(expected)
    assert info.features["objects"]["kind"].names == ["x", "y"]
    assert repr(info.features["image"]) == repr(original.features["image"])


def test_a_deleted_split_or_a_changed_shard_is_noticed(toy):
    train, other = sorted(map(str, Path(toy).glob("*.tfrecord-*")))
    os.remove(other)
    with pytest.raises(bt.DataError, match=r"unlabelled.* is missing, though .*dataset_info"):
        bt.describe(toy)
    assert len(bt.RecordSource(toy, split="train")) == 3
    examples(train, id=[1])
    with pytest.raises(bt.DataError, match=r"has 1 records, but .*dataset_info\.json lists 3"):
        bt.RecordSource(toy, split="train")
    assert bt.describe(toy, allow_incomplete=True).to_table().to_pylist() == [{"id": 1}]


def test_features_that_are_unknown_here_are_found_in_the_records(toy):
    Path(toy, "features.json").write_text('{"type": "old.FeaturesDict", "content": {}}')
    data = bt.describe(toy)
    assert data.schema.field("small").type == pa.int64() and len(data.splits) == 2


def test_it_loads_a_table_that_we_converted(tfds):
    import datasets

    label = datasets.Dataset.from_dict({"label": [1, 0]}).cast_column(
        "label", datasets.ClassLabel(names=["no", "yes"])
    )
    table = label.data.table
    columns = {
        "id": pa.array([1, 2], pa.uint8()),
        "day": [datetime.date(1970, 1, 3)] * 2,
        "user": [{"name": "é", "ok": True}] * 2,
        "tags": [["a"], ["b", "c"]],
        "nested": [[[1], [2, 3]], []],
        "grid": [[[1.5, 2.5]]] * 2,
        "raw": pa.array([[1, 2]] * 2, pa.list_(pa.int16())),
        "tip": [None, 0.5],
    }
    for name, values in columns.items():
        table = table.append_column(name, pa.array(values))
    options = {"shapes": {"grid": [1, 2]}, "cast": {"raw": "raw"}, "fill_nulls": {"tip": -1}}
    splits = {"train": "id == 1", "eval": "True"}
    on_threads(
        parquet("in.parquet", table),
        "My data/x@3",
        splits=splits,
        rename={"id": "key"},
        manifest=True,
        **options,
    )
    assert main(["manifest", "My data", "--tfds"]) == 0
    info, [row] = loaded(tfds, "My data")
    assert info.splits["eval"].num_examples == 1 and info.features["label"].names == ["no", "yes"]
    assert row.pop("nested").to_list() == [[1], [2, 3]]
    assert row.pop("user") == {"name": "é".encode(), "ok": True}
    assert (row["key"].dtype, row["raw"].dtype) == (np.uint8, np.int16)
    assert {name: own.tolist() for name, own in row.items()} == {
        "label": 1,
        "key": 1,
        "day": 2,
        "tags": [b"a"],
        "grid": [[1.5, 2.5]],
        "raw": [1, 2],
        "tip": -1,
    }
    on_threads("in.parquet", "My data/x", manifest=True)
    assert not os.path.exists("My data/dataset_info.json")


@pytest.mark.parametrize(
    "paths",
    [
        ["one.tfrecord"],
        ["part-00000", "part-00001"],
        ["a", "b"],
        ["x-00000-of-00001.gz"],
        ["day=1/a", "day=2/a"],
    ],
)
def test_any_shards_load_as_they_are_or_after_the_command_that_the_error_gives(tfds, paths, capsys):
    for number, path in enumerate(paths):
        examples(f"my d/{path}", id=[number])
    folder = "my d"
    if main(["manifest", folder, "--tfds"]):
        assert "part" not in paths[0] and "one" not in paths[0]
        for command in capsys.readouterr().err.strip().split("\n")[-1].split(" && "):
            assert main(shlex.split(command)[1:]) == 0
        folder = "my d-tfds"
    rows = loaded(tfds, folder)[1]
    assert sorted(row["id"] for row in rows) == list(range(len(paths)))
    assert ("day" in rows[0]) == ("=" in paths[0])


@pytest.mark.parametrize(
    ("column", "options", "cause"),
    [
        ([1, None], {}, "some records lack it"),
        (pa.nulls(2), {}, "it has no values"),
        ([[1], [2]], {"sequence_columns": ["x"]}, "it is a feature list"),
        ([[[1]], [[2]]], {"separator": "_"}, "its lists of lists"),
    ],
)
def test_what_it_cannot_express_is_an_error_that_names_the_column(column, options, cause, capsys):
    on_threads(parquet("in.parquet", {"id": [1, 2], "x": column}), "o/x", manifest=True, **options)
    assert main(["manifest", "o", "--tfds"]) == 1
    assert f'column "x" cannot be given to TensorFlow Datasets: {cause}' in capsys.readouterr().err
    assert not os.path.exists("o/dataset_info.json")


def test_an_optional_feature_may_be_absent_and_an_extra_shard_may_not_be_there(tfds):
    class Gaps(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"a": tfds.features.Scalar(np.int64, optional=True), "b": np.int64}
            return self.dataset_info_from_configs(features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return enumerate([{"a": 5, "b": 1}, {"a": None, "b": 2}])

    builder = Gaps(data_dir="tfds")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    [batch] = bt.ExampleLoader(builder.data_dir, 2)
    assert sorted(batch) == ["a", "a_mask", "b"] and batch["a_mask"].sum() == 1
    examples(f"{builder.data_dir}/gaps-extra.tfrecord-00000-of-00001", b=[3])
    with pytest.raises(bt.DataError, match="is extra"):
        bt.describe(builder.data_dir)


def test_a_refreshed_manifest_takes_our_metadata_along(tfds):
    examples("o/x-00000-of-00001", id=[1, 2])
    assert main(["manifest", "o", "--tfds"]) == 0
    examples("o/x-00000-of-00001", id=[3])
    assert main(["manifest", "o"]) == 0 and loaded(tfds, "o")[1] == [{"id": 3}]
