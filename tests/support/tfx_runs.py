"""Runs TFX components, and reads what they write."""

import glob
import os
import runpy

from apache_beam.metrics import MetricsFilter
from ml_metadata.metadata_store import metadata_store
from tfx import v1 as tfx
from tfx.types import standard_artifacts

import beam_tfrecord as bt
import oracle
from helpers import ROOT, pipeline

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "tfx_pipeline.py"))


def do(executor, component, folder, make_pipeline=pipeline):
    """Runs an executor on a component's properties. Gives the artifact and `num_instances`."""
    artifact, root = standard_artifacts.Examples(), make_pipeline()
    artifact.uri = os.path.abspath(folder)
    executor(executor.Context(make_beam_pipeline_fn=lambda: root)).Do(
        {}, {"examples": [artifact]}, dict(component.exec_properties)
    )
    if make_pipeline is not pipeline:
        return root
    counters = root.result.metrics().query(MetricsFilter().with_name("num_instances"))["counters"]
    assert {counter.key.metric.namespace for counter in counters} == {"tfx.ExampleGen"}
    return artifact, sum(counter.result for counter in counters)


def splits(folder):
    return {
        path.split("Split-")[1]: list(map(oracle.features, bt.read_records(path, "gzip")))
        for path in glob.glob(f"{folder}/Split-*")
    }


def run_locally(*components):
    """Gives the live Examples artifacts of all runs so far."""
    config = tfx.orchestration.metadata.sqlite_metadata_connection_config("root/metadata.db")
    definition = tfx.dsl.Pipeline(
        "p",
        os.path.abspath("root"),
        config,
        list(components),
        enable_cache=True,
        beam_pipeline_args=EXAMPLE["LOCAL_BEAM"],
    )
    tfx.orchestration.LocalDagRunner().run(definition)
    return live_examples()


def live_examples():
    store = metadata_store.MetadataStore(
        tfx.orchestration.metadata.sqlite_metadata_connection_config("root/metadata.db")
    )
    return [
        artifact
        for artifact in store.get_artifacts_by_type("Examples")
        if artifact.state == artifact.LIVE
    ]
