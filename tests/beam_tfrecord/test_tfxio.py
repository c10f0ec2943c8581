import pickle

import pyarrow as pa
import pytest
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.tfxio import dataset_options, tf_example_record

import beam_tfrecord as bt
from beam_tfrecord._example import decode
from beam_tfrecord.tfxio import TFExampleRecord
from helpers import collect, examples

TABLE = pa.table(
    {
        "id": range(7),
        "tags": [["a"], [], None] * 2 + [["b", ""]],
        "score": [None] * 6 + [0.0],
        "other": [1] * 7,
    }
)
SCHEMA = text_format.Parse(
    """
    feature { name: "tags" type: BYTES }
    feature { name: "id" type: INT shape { dim { size: 1 } } presence { min_fraction: 1 } }
    feature { name: "score" type: FLOAT }
    feature { name: "never" type: FLOAT }
    """,
    schema_pb2.Schema(),
)


def both(**options):
    for path in ("x.gz", "x.zst"):
        with bt.TFRecordWriter(path) as writer:
            writer.write_batch(bt.encode_examples(TABLE, nulls="empty"))
    options["telemetry_descriptors"] = ["test"]
    return TFExampleRecord("x.zst", **options), tf_example_record.TFExampleRecord(
        "./x.gz", **options
    )


@pytest.mark.parametrize("schema", [SCHEMA, None], ids=["schema", "none"])
@pytest.mark.parametrize("raw", ["raw", None])
def test_the_batches_are_tfx_bsls(schema, raw):
    ours, theirs = both(schema=schema, raw_record_column_name=raw)
    for size, theirs_size in [(3, 3), (7, 7), *([] if raw else [(None, 7)])]:
        expected = collect(lambda root, size=theirs_size: root | theirs.BeamSource(size))
        assert collect(lambda root, size=size: root | ours.BeamSource(size)) == expected
    options = dataset_options.RecordBatchesOptions(3, num_epochs=2, shuffle=False)
    assert list(ours.RecordBatches(options)) == list(theirs.RecordBatches(options))


def test_it_needs_a_choice_among_splits_and_refuses_a_gap():
    examples("d/Split-train/x-00000-of-00001", id=[1, 2])
    examples("d/Split-eval/x-00000-of-00002", id=[3])
    options = dataset_options.RecordBatchesOptions(9, num_epochs=1)

    def in_pipeline(source):
        return collect(lambda root: root | source.BeamSource())

    for read in (in_pipeline, lambda source: list(source.RecordBatches(options))):
        with pytest.raises(bt.OptionError, match="splits eval, train"):
            read(TFExampleRecord("d"))
        with pytest.raises(bt.FileError, match="x-00001-of-00002 is missing"):
            read(TFExampleRecord("d", split="eval"))
        assert sum(map(len, read(TFExampleRecord("d", split="train")))) == 2
        assert sum(map(len, read(TFExampleRecord("d", split="all", allow_incomplete=True)))) == 3


def test_without_a_batch_size_batches_are_bounded_in_cells(monkeypatch):
    monkeypatch.setattr(decode, "MAX_CELLS", len(SCHEMA.feature))
    ours, theirs = both(schema=SCHEMA, raw_record_column_name="raw")
    expected = collect(lambda root: root | theirs.BeamSource(1))
    assert collect(lambda root: root | ours.BeamSource()) == expected
    assert len(collect(lambda root: root | ours.BeamSource(7))) == 1


def test_projection_and_tensors_are_tfx_bsls():
    ours, theirs = (
        pickle.loads(pickle.dumps(item)).Project(["id", "tags"]) for item in both(schema=SCHEMA)
    )
    assert ours.ArrowSchema() == theirs.ArrowSchema()
    assert collect(lambda root: root | ours.BeamSource(7)) == collect(
        lambda root: root | theirs.BeamSource(7)
    )
    options = dataset_options.TensorFlowDatasetOptions(
        4, num_epochs=1, shuffle=False, label_key="id"
    )

    def tensors(tfxio):
        return [
            (found["tags"].values.numpy().tolist(), label.numpy().tolist())
            for found, label in tfxio.TensorFlowDataset(options)
        ]

    assert tensors(ours) == tensors(theirs) != []
