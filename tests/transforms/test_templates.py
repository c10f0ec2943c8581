"""Graphs that are built once and run many times."""

import os

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.options.value_provider import RuntimeValueProvider
from apache_beam.testing.util import assert_that, equal_to

import beam_tfrecord as bt
from beam_tfrecord._files import storage
from conversions import ids
from helpers import by_tensorflow, create, parquet, pipeline, tree


class TemplateOptions(PipelineOptions):
    @classmethod
    def _add_argparse_args(cls, parser):
        for name in ("parquet", "records", "copy"):
            parser.add_value_provider_argument(f"--template_{name}")


def test_paths_may_be_given_when_the_job_runs(monkeypatch):
    options = PipelineOptions([]).view_as(TemplateOptions)
    first, second = pipeline(), pipeline()
    first | bt.ParquetToTFRecord(options.template_parquet, options.template_records)
    assert_that(
        first | bt.ReadParquetBatches(options.template_parquet) | beam.Map(len), equal_to([3])
    )
    (
        second
        | bt.ReadFromTFRecord(options.template_records)
        | bt.WriteToTFRecord(options.template_copy, compression_level=0)
    )
    values = {
        "template_parquet": parquet("in.parquet", {"a": [1, 2, 3]}),
        "template_records": "x@2.zst",
        "template_copy": "y.gz",
    }
    monkeypatch.setattr(RuntimeValueProvider, "runtime_options", values)
    monkeypatch.setattr(RuntimeValueProvider, "set_runtime_options", lambda _: None)
    first.run().wait_until_finish()
    second.run().wait_until_finish()
    assert [len(list(bt.read_records(f"x-0000{n}-of-00002.zst"))) for n in (0, 1)] == [2, 1]
    assert len(by_tensorflow("y.gz-*", "GZIP")) == 3


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("is_saved", [False, True])
def test_each_run_has_a_unique_id_and_staging_folders_of_its_own(is_saved, workers, monkeypatch):
    options = PipelineOptions([]).view_as(TemplateOptions)
    values = {"template_records": "a/x", "template_copy": "b/x"}
    first, second = (
        values.values() if is_saved else (options.template_records, options.template_copy)
    )
    root = pipeline(f"--direct_num_workers={workers}", *["--template_location=unused"] * is_saved)
    create(root, [b"a", b"b"]) | bt.WriteToTFRecord(first, num_shards=2, shard_name_template="-U-S")
    root | bt.ParquetToTFRecord(parquet("x.parquet", {"id": range(9)}), second, shuffle=True)
    folders, create_file = set(), storage.create

    def noting(path):
        if ".beam-tfrecord-" in path:
            folders.add(os.path.dirname(path))
        return create_file(path)

    monkeypatch.setattr(storage, "create", noting)
    monkeypatch.setattr(RuntimeValueProvider, "runtime_options", values)
    monkeypatch.setattr(RuntimeValueProvider, "set_runtime_options", lambda _: None)
    for _ in range(2):
        root.run().wait_until_finish()
    unique_ids = [name.split("-")[1] for name in tree("a")]
    assert len(unique_ids) == 4 and len(set(unique_ids)) == 2 and len(folders) == 6
    assert sorted(ids("b")) == list(range(9)) and len(tree("b")) == 1
