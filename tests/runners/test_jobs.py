"""The command and the ExampleGen, with workers in the launcher and apart from it."""

import os
import subprocess
import sys

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from tfx.types import standard_artifacts

import beam_tfrecord as bt
import loopback_only
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord.pipelines.example_gen import Executor, ParquetExampleGen
from bigquery_read import BigQueryRead, serving_tables
from conversions import as_transform, ids, on_threads
from helpers import COMMAND, ROOT, distributed_input, parquet, pipeline, save, tree
from servers import free_port, serving

BUILT = ROOT / "build" / "runners"
# What docs/runners.md says to pass. Beam then starts the engine itself.
RECIPES = {
    "prism": ["--runner=PrismRunner", f"--prism_location={BUILT}/prism"],
    "flink": ["--runner=FlinkRunner", f"--flink_job_server_jar={BUILT}/flink.jar"],
    "spark": ["--runner=SparkRunner", f"--spark_job_server_jar={BUILT}/spark.jar"],
}


def convert(*words):
    return subprocess.run(
        [sys.executable, loopback_only.__file__, COMMAND, "convert", *words],
        env={**os.environ, "SPARK_LOCAL_IP": "127.0.0.1"},
        capture_output=True,
        text=True,
        timeout=300,
    )


def example_gen(root, folder):
    artifact = standard_artifacts.Examples()
    artifact.uri = os.path.abspath(folder)
    properties = dict(ParquetExampleGen("in", seed=0, num_shards=2).exec_properties)
    Executor(Executor.Context(make_beam_pipeline_fn=lambda: root)).Do(
        {}, {"examples": [artifact]}, properties
    )


@pytest.mark.parametrize("flags", RECIPES.values(), ids=RECIPES)
def test_the_recipes(flags):
    folder, expected = distributed_input()
    on_threads(folder, "records/x@3.gz")
    result = convert("records", "o/x@2.zst", *flags)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("Wrote 20,000 rows to 2 files")
    assert ids("o") == list(range(20_000)) and sorted(bt.read_records("o")) == expected


def test_a_plain_pipeline_runs_on_prism():
    folder, expected = distributed_input()
    with beam.Pipeline(options=PipelineOptions([f"--prism_location={BUILT}/prism"])) as root:
        records = root | bt.ReadParquetBatches(folder) | bt.RecordBatchToExamples()
        records | bt.ShuffleRecords() | bt.WriteToTFRecord("o/x@2.gz")
    assert "portable_runner" in type(root.result).__module__
    assert sorted(bt.read_records("o")) == expected


def test_a_bad_row_gives_our_message_alone(runner):
    parquet("x.parquet", {"tags": [[1], [None]]})
    result = convert("x.parquet", "o/x.gz", *runner.flags())
    assert result.returncode == 1 and not os.path.exists("o")
    assert result.stderr.startswith('beam-tfrecord: x.parquet: column "tags", row 1: ')
    assert len(result.stderr) < 300


def test_the_example_gen(runner):
    _, expected = distributed_input()
    example_gen(runner.pipeline(), "there")
    example_gen(pipeline(), "here")
    assert tree("there") == tree("here") and len(tree("there")) == 4
    assert ids("there") == ids("here") and sorted(bt.read_records("there")) == expected

    parquet("in/z.parquet", {"id": [1], "tags": [[None, 1]]})
    with pytest.raises(bt.Error, match=r'^in/z\.parquet: column "tags", row 0: '):
        example_gen(runner.pipeline(), "failed")
    assert [name for name in tree("failed") if ".beam" in name] == []


def test_workers_that_share_only_folders(runner, tmp_path):
    folder, expected = distributed_input()
    port, here = free_port(), os.getcwd()
    pool = [sys.executable, loopback_only.__file__, "apache_beam.runners.worker.worker_pool_main"]
    flags = [f"--environment_config=localhost:{port}", f"--temp_location={here}/shared"]
    flags.append("--environment_cache_millis=60000")  # Or Spark starts a worker for each stage.
    sizes = Sizes(shard=100_000, bucket=50_000)
    os.mkdir("elsewhere")
    its_python = {**os.environ, "PATH": os.path.dirname(sys.executable)}
    log = tmp_path / "pool.log"
    with (
        serving_tables(BigQueryRead(pa.table({"id": range(100)}))) as endpoint,
        serving([*pool, f"--service_port={port}"], port, log, cwd="elsewhere", env=its_python),
        runner.pipeline(*flags, environment="EXTERNAL") as root,
    ):
        records = root | bt.ReadParquetBatches(folder) | bt.RecordBatchToExamples()
        records | bt.ShuffleRecords() | bt.WriteToTFRecord(f"{here}/steps/x@2.gz")
        root | "InOrder" >> as_transform(folder, f"{here}/one/x@1.gz", sizes)
        root | "Mixed" >> as_transform(folder, f"{here}/two/x@2.zst", sizes, shuffle=True, seed=0)
        save("in.csv", b"id,day\n" + b"".join(b"%d,%d\n" % (n, n % 3) for n in range(3000)))
        options = {"partition_by": "day", "splits": {"a": "id < 2000", "b": "id < 2900"}}
        root | bt.TableToTFRecord(f"{here}/in.csv", f"{here}/days/x@2.gz", **options)
        rows = root | bt.ReadBigQueryBatches("p.d.t", endpoint=endpoint)
        rows | bt.WriteDataset(f"{here}/bigquery/x")
    assert sorted(ids("bigquery")) == list(range(100))
    assert ids("days/b/day=2") == list(range(2000, 2900, 3))
    assert bt.describe("days").num_records == 2900
    assert sorted(bt.read_records("steps")) == expected and ids("one") == list(range(20_000))
    assert ids("two") == ids(on_threads(folder, "threads/x@2", sizes, shuffle=True, seed=0))
    assert list(map(len, map(tree, ["steps", "one", "two"]))) == [2, 1, 2]
    assert os.listdir("shared") == []
