import os
from contextlib import nullcontext
from types import SimpleNamespace

import apache_beam as beam
import pyarrow as pa
import pytest
from apache_beam.metrics.execution import MetricKey, MetricResult
from apache_beam.metrics.metricbase import MetricName
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.testing.test_stream import TestStream as Stream
from apache_beam.transforms.window import FixedWindows

import beam_tfrecord as bt
import loopback_only
from beam_tfrecord._arrow.origin import Batch, Origin
from beam_tfrecord._sources.source import Section
from beam_tfrecord.pipelines._cli import main
from beam_tfrecord.pipelines._cli.on_beam import _counters, useful_workers
from beam_tfrecord.pipelines._runners import check_runner
from beam_tfrecord.transforms._beam.blocks import BatchCoder, Block, BlockCoder, RecordBatchCoder
from beam_tfrecord.transforms._beam.runners import is_local
from helpers import (
    JOB_FLAGS,
    assert_round_trip,
    create,
    dataflow_flags,
    distributed_input,
    parquet,
    pipeline,
    save,
    tree,
)

WHEEL = "beam_tfrecord-0.2.0-cp311-cp311-linux_x86_64.whl"


def test_several_worker_processes():
    assert_round_trip("--direct_running_mode=multi_processing", "--direct_num_workers=2")


@pytest.mark.parametrize(
    ("sizes", "cores", "workers"),
    [([1] * 9, 8, 1), ([2**40], 8, 1), ([2**28] * 3, 8, 3), ([2**28] * 30, 8, 8)],
)
def test_more_workers_start_only_for_input_that_gains(sizes, cores, workers):
    assert useful_workers([Section("p", 1, size) for size in sizes], 2**28, cores) == workers


def test_the_dataflow_job_graph_of_convert(monkeypatch, capsys):
    jobs, run_pipeline = [], DataflowRunner.run_pipeline

    def recording(runner, *arguments):
        result = run_pipeline(runner, *arguments)
        jobs.append(runner.job)
        return result

    monkeypatch.setattr(DataflowRunner, "run_pipeline", recording)
    folder, _ = distributed_input()
    assert main(["convert", folder, "o/x.gz", *JOB_FLAGS, *dataflow_flags(WHEEL)]) == 0
    assert capsys.readouterr().out == "The job graph was built, and not run.\n"
    components = jobs[0].proto_pipeline.components
    steps = {step.unique_name: step for step in components.transforms.values()}
    assert {f"Convert/{name}" for name in ("Plan", "Group", "Write", "Publish")} <= set(steps)
    assert any(b"o/x.gz" in item.payload for item in steps["Convert/Publish"].display_data)
    assert all(
        WHEEL in str(environment.dependencies) for environment in components.environments.values()
    )
    assert loopback_only.refused == [] and not os.path.exists("o")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--runner=DirectRunner"], True),
        (["--runner=PrismRunner"], True),
        (["--runner=FlinkRunner"], True),
        (["--runner=SparkRunner"], True),
        (["--runner=SparkRunner", "--spark_master_url=local"], True),
        (["--runner=FlinkRunner", "--flink_master=cluster", "--environment_type=LOOPBACK"], True),
        (["--runner=FlinkRunner", "--flink_master=cluster"], False),
        (["--runner=FlinkRunner", "--output_executable_path=x.jar"], False),
        (["--runner=SparkRunner", "--spark_master_url=spark://cluster"], False),
        (["--runner=PrismRunner", "--environment_type=DOCKER"], False),
        (["--runner=PortableRunner"], False),
    ],
)
def test_only_workers_on_this_machine_need_no_package(flags, expected):
    root = beam.Pipeline(options=PipelineOptions(flags))
    assert is_local(root.runner, root.options) == expected
    with (
        nullcontext() if expected else pytest.raises(bt.OptionError, match="Nothing would install")
    ):
        check_runner(root.runner, root.options)


@pytest.mark.parametrize("environment", ["LOOPBACK", "EXTERNAL"])
@pytest.mark.parametrize("state", ["RUNNING", None, "FAILED", "CANCELLED"])
def test_a_launcher_cleans_up_only_after_a_final_state(state, environment, monkeypatch, capsys):
    class Result:
        def wait_until_finish(self):
            raise ConnectionError("no answer")

        @property
        def state(self):
            return state or self.wait_until_finish()

    def submit(runner, graph, options):
        save("o/.beam-tfrecord-0/run", b"a piece")
        return Result()

    monkeypatch.setattr("beam_tfrecord._output.destination.new_token", lambda: "0")
    monkeypatch.setattr(PortableRunner, "run_pipeline", submit)
    flags = ["--runner=PortableRunner", f"--environment_type={environment}"]
    flags += ["--environment_config=localhost:1"] * (environment == "EXTERNAL")
    assert main(["convert", parquet("x.parquet", {"id": [1]}), "o/x", *flags]) == 1
    goes_on, message = state in ("RUNNING", None), capsys.readouterr().err
    assert len(tree("o")) == goes_on == ("If it fails, delete o/.beam-tfrecord-" in message)
    assert "no answer" in message


def test_a_counter_without_a_value_counts_as_zero():
    key = MetricKey("step", MetricName("beam_tfrecord", "records_written"))
    counters = [MetricResult(key, value, value) for value in (None, 3, 0)]
    result = SimpleNamespace(
        metrics=lambda: SimpleNamespace(query=lambda _: {"counters": counters})
    )
    assert _counters(result) == {"records_written": 3}


@pytest.mark.parametrize("shards", [0, 2])
def test_publishing_takes_a_side_input_that_one_bundle_made(shards):
    root = pipeline("--direct_num_workers=2")
    paths = create(root, [b"a"]) | bt.WriteToTFRecord("x", num_shards=shards)
    [side_input] = paths.producer.side_inputs
    [grouped] = side_input.pvalue.producer.inputs
    assert isinstance(grouped.producer.transform, beam.GroupByKey)


def test_no_record_is_pickled_on_its_way_through_a_group_by_key():
    root = pipeline("--streaming")
    records = root | Stream(coder=beam.coders.BytesCoder()) | beam.WindowInto(FixedWindows(9))
    records | bt.ShuffleRecords() | bt.WriteToTFRecord("x@2")
    coders = {}

    class Visitor(beam.pipeline.PipelineVisitor):
        def visit_transform(self, node):
            if isinstance(node.transform, beam.GroupByKey):
                coders[node.full_label] = beam.coders.registry.get_coder(
                    node.inputs[0].element_type
                )

    root.visit(Visitor())
    for label in ("ShuffleRecords/Group", "WriteToTFRecord/GroupByShard"):
        assert isinstance(coders[label].value_coder(), BlockCoder)


def test_a_slice_crosses_without_its_parent():
    records = pa.array([b"%05d" % number for number in range(10_000)], pa.large_binary())
    for part in (records[5000:5002], records[:0]):
        encoded = BlockCoder().encode(Block(part))
        assert len(encoded) < 50 and BlockCoder().decode(encoded).records == part
    rows = pa.RecordBatch.from_pydict({"x": records})[5000:5002]
    for coder, batch in [(RecordBatchCoder(), rows), (BatchCoder(), Batch(rows, Origin("x", 7)))]:
        assert len(coder.encode(batch)) < 800 and coder.decode(coder.encode(batch)) == batch
