import glob
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.runner import PipelineRunner
from apache_beam.transforms import trigger

import beam_tfrecord as bt
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord.pipelines._runners import check_runner
from beam_tfrecord.transforms import _shuffle
from conversions import sized
from helpers import LOCAL_RUNNER, collect, create, dataflow_flags, pipeline, run, tree

WORKER_POOL = ["--environment_type=EXTERNAL", "--environment_config=localhost:1"]
TWO_WORKERS = "--direct_num_workers=2"


@beam.ptransform_fn
def in_files(records, seed, bucket_bytes):
    with sized(Sizes(bucket=bucket_bytes)):
        return records | bt.ShuffleRecords(seed, shuffle_folder="spill")


@beam.ptransform_fn
def in_runner(records, seed, bucket_bytes):
    on_dataflow = patch("beam_tfrecord.transforms._beam.runners.is_dataflow", lambda runner: True)
    with sized(Sizes(bucket=bucket_bytes // 2)), on_dataflow:
        return records | bt.ShuffleRecords(seed)


each_way = pytest.mark.parametrize("way", [in_runner, in_files], ids=["in runner", "in files"])


def shuffled(shuffle, rows=40_000):
    tables = [pa.table({"id": part}) for part in np.split(np.arange(rows), 20)]
    steps = bt.RecordBatchToExamples() | shuffle | bt.WriteToTFRecord("x")
    paths, counters = run(lambda root: create(root, tables) | steps)
    return bt.decode_examples(list(bt.read_records(paths)))["id"].flatten().to_numpy(), counters


@each_way
@pytest.mark.parametrize("bucket_bytes", [1 << 27, 200_000, 20_000])
def test_sorted_input_is_mixed_uniformly(way, bucket_bytes):
    order, counters = shuffled(way(1, bucket_bytes))
    assert sorted(order) == list(range(40_000))
    assert abs(np.corrcoef(order, np.arange(40_000))[0, 1]) < 0.02  # Four standard deviations.
    assert (abs(np.diff(order)) == 1).sum() < 12  # Two are expected.
    assert 0.045 < (np.diff(order // 2000) == 0).mean() < 0.055  # From one input batch: 1 in 20.
    assert counters["batches_written"] == counters["shuffle_buckets"] < 100
    assert tree("spill") == []


@each_way
def test_a_bucket_does_not_grow_with_the_input(way):
    for rows in (8000, 80_000):
        counters = shuffled(way(0, 50_000), rows)[1]
        assert 40_000 < counters["bytes_before_compression"] / counters["shuffle_buckets"] <= 50_000


def test_a_seed_repeats_the_order_and_none_does_not():
    first, again, other, unseeded, unseeded_again = (
        shuffled(bt.ShuffleRecords(seed), 2000)[0].tolist() for seed in (1, 1, 2, None, None)
    )
    assert first == again != other and unseeded != unseeded_again


@pytest.mark.parametrize("in_a_group_by_key", [False, True])
def test_without_a_seed_the_same_graph_repeats_its_order(in_a_group_by_key, monkeypatch):
    where = "beam_tfrecord.transforms._shuffle.keeps_buckets_in_files"
    monkeypatch.setattr(where, lambda *_: not in_a_group_by_key)
    root, records = pipeline(), [b"%03d" % number for number in range(500)]
    create(root, records) | bt.ShuffleRecords() | bt.WriteToTFRecord("x")
    first, again = (root.run() and list(bt.read_records("x-*")) for _ in range(2))
    assert first == again != sorted(first) == records


@each_way
def test_equal_records_are_spread_too(way):
    order = collect(lambda root: create(root, [b"a"] * 2000 + [b"b"] * 2000) | way(0, 5000))
    assert 900 < Counter(order[:2000])[b"a"] < 1100


def test_empty_records_are_shuffled_too():
    records = [b""] * 900 + [b"a"] * 900
    assert sorted(collect(lambda root: create(root, records) | in_files(0, 1000))) == records


@each_way
def test_each_window_keeps_its_records_and_gets_an_order_of_its_own(way):
    def build(root):
        timed = create(root, range(60)) | beam.Map(
            lambda number: beam.window.TimestampedValue(b"%d" % number, number)
        )
        mixed = (
            (timed | bt.SplitExamples({"all": 1}))["all"]
            | beam.WindowInto(beam.window.SlidingWindows(20, 10))
            | way(0, 1 << 20)
        )
        return mixed | "Where" >> beam.Map(
            lambda record, window=beam.DoFn.WindowParam: (int(window.start), int(record))
        )

    found = collect(build)
    starts = range(-10, 60, 10)
    assert sorted(found) == [(at, n) for at in starts for n in range(60) if 0 <= n - at < 20]
    orders = {tuple(n - at for start, n in found if start == at) for at in starts}
    assert len(orders) == len(starts)


@pytest.mark.parametrize("mode", ["DISCARDING", "ACCUMULATING"])
def test_under_a_trigger_records_come_as_often_as_from_a_group_by_key(mode):
    def triggered(root):
        return create(root, [b"a", b"b", b"c"]) | beam.WindowInto(
            beam.window.GlobalWindows(),
            trigger=trigger.AfterWatermark(early=trigger.AfterCount(1)),
            accumulation_mode=getattr(trigger.AccumulationMode, mode),
        )

    grouping = beam.WithKeys(0) | beam.GroupByKey() | beam.FlatMap(lambda group: group[1])
    expected = Counter(collect(lambda root: triggered(root) | grouping))
    assert Counter(collect(lambda root: triggered(root) | bt.ShuffleRecords())) == expected


def test_tasks_of_two_plans_fail_the_job(monkeypatch):
    """As when a runner plans again, after an earlier step has repeated its work otherwise."""
    plan = _shuffle._plan

    def replanned(group, job):
        [(number, task)] = plan(group, job)
        return [(number, task), (number + 1, replace(task, plan=task.plan + 1))]

    monkeypatch.setattr(_shuffle, "_plan", replanned)
    with pytest.raises(bt.Error, match="Discard what this job wrote"):
        collect(lambda root: create(root, [b"a"]) | in_files(0, 1000))
    assert tree("spill") == []


def test_a_notebooks_graph_needs_no_folder_of_this_machine(monkeypatch):
    class Notebook(PipelineRunner):  # Beam's own does not import with every pandas.
        pass

    module = "apache_beam.runners.interactive.interactive_runner"
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(InteractiveRunner=Notebook))
    root = beam.Pipeline(Notebook(), PipelineOptions([]))
    check_runner(root.runner, root.options)
    create(root, [b"a"]) | bt.ShuffleRecords()
    assert "ShuffleRecords/Group" in root.applied_labels


def test_a_shuffle_folder_that_cannot_be_written_is_named():
    Path("no-folder").touch()
    with pytest.raises(bt.FileError, match=r"no-folder/.*Not a directory.\n.*shuffle_folder"):
        collect(lambda root: create(root, [b"a"]) | bt.ShuffleRecords(shuffle_folder="no-folder"))


def test_a_failed_local_job_leaves_no_spill_once_its_process_ends():
    code = f"""
import glob, apache_beam as beam, beam_tfrecord as bt
with beam.Pipeline(argv=["--runner={LOCAL_RUNNER}", "{TWO_WORKERS}"]) as root:
    mixed = root | beam.Create([b"a"]) | bt.ShuffleRecords()
    mixed | beam.Map(lambda _: print(len(glob.glob("temporary/.beam-tfrecord-*/*"))) / 0)
"""
    os.mkdir("temporary")
    environment = {**os.environ, "TMPDIR": os.path.abspath("temporary")}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, env=environment)
    assert (result.returncode, result.stdout) == (1, b"1\n")
    assert glob.glob("temporary/.beam-tfrecord-*") == []


@pytest.mark.parametrize(
    ("flags", "folder", "uses_files"),
    [
        (["--runner=PortableRunner", "--environment_type=LOOPBACK"], None, True),
        (["--runner=FlinkRunner"], None, True),
        (["--runner=FlinkRunner", "--flink_master=cluster"], None, False),
        (["--runner=FlinkRunner", "--flink_master=cluster"], "shared", True),
        (["--runner=PortableRunner", "--temp_location=s3://bucket/x"], None, True),
        (["--runner=PortableRunner", "--temp_location=/tmp"], None, False),
        (
            ["--runner=PortableRunner", "--temp_location=/a", *WORKER_POOL],
            None,
            True,
        ),
        ("dataflow", "shared", False),
    ],
)
def test_where_the_buckets_lie(flags, folder, uses_files):
    is_dataflow = flags == "dataflow"
    root = beam.Pipeline(options=PipelineOptions(dataflow_flags("x.whl") if is_dataflow else flags))
    create(root, [b"a"]) | bt.ShuffleRecords(shuffle_folder=folder)
    steps = {"ShuffleRecords/GatherHandles", "ShuffleRecords/Group"} & root.applied_labels
    assert steps == {"ShuffleRecords/GatherHandles" if uses_files else "ShuffleRecords/Group"}
