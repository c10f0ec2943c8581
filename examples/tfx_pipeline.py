"""A table through ExampleGen, StatisticsGen and SchemaGen: tfx_pipeline.py FOLDER ROOT."""

import os
import sys

from tfx import v1 as tfx

from beam_tfrecord.pipelines.example_gen import TableExampleGen

LOCAL_BEAM = [
    # DirectRunner would try to download Prism.
    "--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner",
    # Unused locally. Without it TFX packages itself for the workers, once for each component.
    "--sdk_container_image=none",
]


def build(input_folder: str, root: str) -> tfx.dsl.Pipeline:
    example_gen = TableExampleGen(input_base=input_folder)
    statistics_gen = tfx.components.StatisticsGen(examples=example_gen.outputs["examples"])
    schema_gen = tfx.components.SchemaGen(statistics=statistics_gen.outputs["statistics"])
    metadata = tfx.orchestration.metadata.sqlite_metadata_connection_config(f"{root}/metadata.db")
    return tfx.dsl.Pipeline(
        pipeline_name="table",
        pipeline_root=root,
        components=[example_gen, statistics_gen, schema_gen],
        metadata_connection_config=metadata,
        beam_pipeline_args=LOCAL_BEAM,
    )


if __name__ == "__main__":
    tfx.orchestration.LocalDagRunner().run(build(*map(os.path.abspath, sys.argv[1:])))
