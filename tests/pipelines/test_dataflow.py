"""Dataflow's job graphs as dry runs, and their steps on Beam's in-process runner."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.options.pipeline_options import PipelineOptions, SetupOptions
from apache_beam.options.value_provider import NestedValueProvider, RuntimeValueProvider
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner

import beam_tfrecord as bt
import loopback_only
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._conversion.options import ConvertOptions
from beam_tfrecord._conversion.tasks import Task
from beam_tfrecord._files import storage
from beam_tfrecord._options import flags_of
from beam_tfrecord._sources import shares
from beam_tfrecord._sources.text import csv_files
from beam_tfrecord.pipelines import flex_template
from beam_tfrecord.pipelines._cli import main
from beam_tfrecord.transforms._beam import grouped_shuffle, runners
from beam_tfrecord.transforms._beam.rounds import placed
from conversions import as_transform, ids, inputs_and_job, on_beam, on_threads, sized
from helpers import ROOT, collect, create, dataflow_flags, examples, parquet, run, save, tree

WHEEL = "beam_tfrecord-0.3.0-cp311-cp311-linux_x86_64.whl"
TWO_WORKERS = "--direct_num_workers=2"
PROCESSES = [TWO_WORKERS, "--direct_running_mode=multi_processing"]


@pytest.fixture
def graphs(monkeypatch):
    """The graph of each job that Dataflow would have been sent."""
    built, run_pipeline = [], DataflowRunner.run_pipeline

    def recording(runner, pipeline, options, *others):
        result = run_pipeline(runner, pipeline, options, *others)
        built.append(runner.job.proto_pipeline)
        return result

    monkeypatch.setattr(DataflowRunner, "run_pipeline", recording)
    yield built
    assert loopback_only.refused == []


@pytest.fixture
def as_on_dataflow(monkeypatch):
    """Builds Dataflow's steps for the in-process runner."""
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith("beam_tfrecord."):
            if "is_dataflow" in vars(module):
                monkeypatch.setattr(module, "is_dataflow", lambda runner: True)
            if "is_local" in vars(module):
                monkeypatch.setattr(module, "is_local", lambda runner, options: False)


@pytest.fixture
def launched_remotely(monkeypatch):
    monkeypatch.setattr("beam_tfrecord.pipelines._cli.on_beam.is_local", lambda *_: False)


def for_dataflow(*flags):
    return beam.Pipeline(options=PipelineOptions([*dataflow_flags(WHEEL), *flags]))


def steps(graph):
    return {step.unique_name: step for step in graph.components.transforms.values()}


def shards(count):
    record = Path(examples("one", id=[1])).read_bytes()
    return [save(f"in{count}/{'x' * 40}-{number}.tfrecord", record) for number in range(count)]


@pytest.mark.parametrize(
    "way", ["folder", "list", "Dataset", "ReadTableBatches", "ReadFromTFRecord"]
)
def test_the_graph_does_not_grow_with_the_number_of_files(way, graphs):
    for count in (400, 1600):
        files = shards(count)
        if way in ("folder", "list"):
            words = files if way == "list" else [f"in{count}"]
            assert main(["convert", *words, "o/x.gz", *dataflow_flags(WHEEL)]) == 0
            continue
        root, data = for_dataflow(), bt.describe(f"in{count}")
        root | (bt.TableToTFRecord(data, "o/x") if way == "Dataset" else getattr(bt, way)(data))
        root.run()
    assert abs(graphs[1].ByteSize() - graphs[0].ByteSize()) < 1000


def test_a_template_takes_a_path_that_a_lambda_makes(graphs):
    path = NestedValueProvider(RuntimeValueProvider("day", str, None), lambda day: f"in/{day}")
    root = for_dataflow()
    root | bt.ReadFromTFRecord(path)
    root | bt.ReadTableBatches(path)
    root | bt.TableToTFRecord(path, "o/x")
    root.run()
    assert {"ReadFromTFRecord", "ReadTableBatches", "TableToTFRecord"} <= set(steps(graphs[0]))


def test_workers_read_a_list_that_lies_beside_the_graph(as_on_dataflow):
    files, flags = shards(400), [TWO_WORKERS, "--staging_location=staging"]
    assert ids(on_beam(files, "o/x", flags=flags)) == [1] * 400 and len(tree("staging")) == 1
    assert len(collect(lambda root: root | bt.ReadFromTFRecord(files), *flags)) == 400
    batches = collect(lambda root: root | bt.ReadTableBatches(bt.describe(files)), *flags)
    assert sum(map(len, batches)) == 400


@pytest.mark.parametrize("name", ["x.csv", "x.jsonl", "x.arrow", "x.tfrecord"])
def test_the_launcher_opens_only_the_first_file(name, graphs, monkeypatch):
    save("x.csv", b"id\n1\n"), save("x.jsonl", b'{"id": 1}\n'), examples("x.tfrecord", id=[1])
    with pa.ipc.new_file("x.arrow", pa.schema({"id": pa.int64()})) as writer:
        writer.write_table(pa.table({"id": [1]}))
    paths = [save(f"in/{start}{name}", Path(name).read_bytes()) for start in "abc"]
    opened, real = set(), storage.open_for_reading
    monkeypatch.setattr(
        storage, "open_for_reading", lambda path, *_: opened.add(path) or real(path)
    )
    assert main(["convert", "in", "o/x", "--cast=id=float", *dataflow_flags(WHEEL)]) == 0
    assert opened == {paths[0]} and "Convert/Scan" in steps(graphs[0])


def test_a_few_footers_are_still_checked_before_the_job_is_submitted(graphs, capsys):
    words = [parquet("x.parquet", {"id": [1]}), "o/x", "--columns=di", *dataflow_flags(WHEEL)]
    assert main(["convert", *words]) == 2 and not graphs
    assert '"di"' in capsys.readouterr().err


@pytest.mark.parametrize("reads", [False, True], ids=["convert", "read"])
def test_workers_find_the_types_of_text_each_in_its_own_files(reads, monkeypatch):
    for name, row in {"a": "1,", "b": "2,007", "c": "3.5,8"}.items():
        save(f"in/day={name}/x.csv", f"id,code\n{row}\n".encode())
    scanned, scan_all = [], csv_files.scan_all
    monkeypatch.setattr(shares, "SHARE_BYTES", 1)
    monkeypatch.setattr(
        csv_files, "scan_all", lambda scan, files: scanned.append(files) or scan_all(scan, files)
    )
    if reads:
        batches = collect(lambda root: root | bt.ReadTableBatches("in"), TWO_WORKERS)
    else:
        batches = bt.describe(on_beam("in", "o/x", flags=[TWO_WORKERS], manifest=True)).to_batches()
    assert pa.Table.from_batches(batches).sort_by("id").to_pydict() == {
        "id": [1.0, 2.0, 3.5],
        "code": [None, "007", "8"],
        "day": ["a", "b", "c"],
    }
    assert list(map(len, scanned)) == [1, 1, 1]


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "tfrecord"])
@pytest.mark.parametrize(
    "options", [{}, {"filters": "id >= 15"}, {"partition_by": "day"}, {"columns": ["id"]}]
)
def test_shared_opening_gives_what_one_worker_does(kind, options, as_on_dataflow, monkeypatch):
    monkeypatch.setattr(shares, "SHARE_BYTES", 256)
    for number in range(4):
        columns = {"id": range(10 * number, 10 * number + 10), "day": [0, 1] * 5}
        columns |= {"late": [0.5] * 10} if number > 1 else {}
        lines = "".join(f"{json.dumps(row)}\n" for row in pa.table(columns).to_pylist())
        parquet(f"parquet/{number}.parquet", columns, row_group_size=4)
        save(f"jsonl/{number}.jsonl", lines.encode())
        os.makedirs("tfrecord", exist_ok=True), examples(f"tfrecord/{number}", **columns)
    options = {"manifest": True, "cast": {"id": "int64"}, **options}
    on_beam(kind, "shared/x@2", flags=[TWO_WORKERS], **options)
    on_threads(kind, "alone/x@2", **options)
    assert tree("shared") == tree("alone")
    for name in tree("alone"):
        assert Path("shared", name).read_bytes() == Path("alone", name).read_bytes()


def test_the_autoscaler_is_told_the_bytes_of_each_task(as_on_dataflow, monkeypatch):
    told, real = {}, runners._WeighFn.restriction_size

    def noting(step, element, restriction):
        if isinstance(element, Task):
            told.setdefault(element.number, real(step, element, restriction))
        return real(step, element, restriction)

    monkeypatch.setattr(runners._WeighFn, "restriction_size", noting)
    path = parquet("x.parquet", {"id": range(4000)}, row_group_size=1000)
    assert ids(on_beam(path, "o/x", Sizes(shard=50_000), [TWO_WORKERS])) == list(range(4000))
    written = sum(map(os.path.getsize, Path("o").iterdir()))
    assert len(told) == 3 and 0.5 < sum(told.values()) / written < 2


def test_dataflow_takes_the_weighing_steps_for_splittable(graphs):
    path, root = parquet("x.parquet", {"id": [1]}), for_dataflow()
    root | bt.ParquetToTFRecord(path, "o/x", partition_by="id")
    root | bt.ReadTableBatches(path), root | bt.ReadFromTFRecord(examples("t", id=[1]))
    root | bt.ReadBigQueryBatches(query="SELECT 1")
    root.run()
    weighing = [step for name, step in steps(graphs[0]).items() if name.endswith("BySize")]
    payloads = [beam_runner_api_pb2.ParDoPayload.FromString(own.spec.payload) for own in weighing]
    assert len(payloads) == 8 and all(payload.restriction_coder_id for payload in payloads)


@pytest.mark.parametrize(("given", "threads"), [(None, 1), (3, 3)])
def test_a_file_gets_one_thread_where_each_core_has_a_process(given, threads):
    _, job = inputs_and_job(parquet("x.parquet", {"id": [1]}), "o/x.gz", compression_threads=given)
    assert placed(job, for_dataflow()).destination.compression.threads == threads


@pytest.mark.parametrize("column", ["int8", "vector"])
def test_buckets_are_sized_by_the_records_and_not_by_arrow(column, as_on_dataflow):
    values = pa.FixedSizeListArray.from_arrays(np.full(400 * 500, -1, np.int8), 500)
    if column == "vector":
        fields = {"type": pa.int8(), "size": pa.int32()}
        fields |= {"indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
        vector = {"type": 0, "size": 2000, "indices": [1], "values": [1.0]}
        values = pa.array([vector] * 400, pa.struct(fields))
    path = parquet("x.parquet", {"id": range(400), "x": values})
    cast = {"x": "dense"} if column == "vector" else None
    transform = as_transform(path, "o/x", Sizes(bucket=100_000), shuffle=True, cast=cast)
    _, counters = run(lambda root: root | transform, TWO_WORKERS)
    assert 150_000 < counters["bytes_before_compression"] / counters["shuffle_buckets"] <= 200_000


@pytest.mark.parametrize("way", ["convert", "ShuffleRecords"])
def test_a_bucket_far_over_its_size_is_mixed_in_files(way, as_on_dataflow, monkeypatch):
    monkeypatch.setattr(grouped_shuffle, "_MOST_BUCKETS", 2)
    held, permute = [], grouped_shuffle.permute
    monkeypatch.setattr(grouped_shuffle, "permute", lambda *own: held.append(1) or permute(*own))
    path = parquet("x.parquet", {"id": range(20_000)}, row_group_size=2000)
    with sized(Sizes(bucket=20_000, most_buckets=16)):
        if way == "convert":
            on_beam(path, "o/x", Sizes(bucket=20_000, most_buckets=16), [TWO_WORKERS], shuffle=True)
        else:
            shuffle = (
                bt.ReadTableBatches(path)
                | bt.RecordBatchToExamples()
                | bt.ShuffleRecords(shuffle_folder="o")
            )
            collect(lambda root: root | shuffle | bt.WriteToTFRecord("o/x@1"), TWO_WORKERS)
    found = ids("o")
    assert (
        sorted(found) == list(range(20_000)) and abs(np.corrcoef(found, range(20_000))[0, 1]) < 0.05
    )
    assert not held and os.listdir("o") == ["x-00000-of-00001"]


def test_the_shuffles_shards_do_not_depend_on_the_runners_bundles(as_on_dataflow):
    path = parquet("x.parquet", {"id": range(4000)}, row_group_size=500)
    sizes, flags = Sizes(bucket=5000), ["--direct_num_workers=4"]
    assert len(on_beam(path, "a/x", sizes, flags, shuffle=True)) == 1
    paths = on_beam(path, "b/x", sizes, flags, shuffle=True, max_records_per_shard=1500)
    assert [len(ids(path)) for path in sorted(paths)] == [1500, 1500, 1000]


def test_many_planners_share_the_partitions_of_a_sink(as_on_dataflow):
    batches = [pa.table({"id": range(n, 400, 4), "day": range(100)}) for n in range(4)]
    write = bt.WriteDataset("o/x", partition_by="day", shuffle=True)
    collect(lambda root: root | beam.Create(batches) | write, TWO_WORKERS)
    table = bt.describe("o").to_table().sort_by("id")
    assert table.to_pydict() == {"id": list(range(400)), "day": [n // 4 for n in range(400)]}
    assert (
        collect(
            lambda root: create(root, []) | bt.WriteDataset("p/x", partition_by="day"), TWO_WORKERS
        )
        == []
    )


@pytest.mark.system
@pytest.mark.parametrize(
    ("source", "output", "flags", "wanted"),
    [
        ("delta", "o/x", [], ["deltalake>=1.7", "pyarrow>=14"]),
        ("x.avro", "s3://b/x", [], ["apache-beam[aws]", "jetliner>=0.2"]),
        ("x.avro", "o/x", ["--requirements_file=own.txt"], ["own", "jetliner>=0.2"]),
        ("x.avro", "o/x", ["--sdk_container_image=a/b"], None),
        ("x.parquet", "gs://b/x", [], None),
    ],
)
def test_workers_that_get_only_the_wheel_install_what_the_job_needs(source, output, flags, wanted):
    import deltalake

    deltalake.write_deltalake("delta", pa.table({"id": [1]}))
    save("x.avro", b"Obj\x01\0"), save("own.txt", b"own"), parquet("x.parquet", {"id": [1]})
    root = for_dataflow(*flags)
    root | bt.TableToTFRecord(source, output)
    root | bt.ReadTableBatches(source)
    path = root.options.view_as(SetupOptions).requirements_file
    assert (path and sorted(Path(path).read_text().split())) == (wanted and sorted(wanted))
    assert Path("own.txt").read_text() == "own"


def test_the_command_stages_those_requirements(graphs):
    assert main(["convert", save("x.avro", b"Obj\x01\0"), "o/x", *dataflow_flags(WHEEL)]) == 0
    environments = graphs[0].components.environments.values()
    assert all("requirements.txt" in str(own.dependencies) for own in environments)


def test_what_worker_processes_warn_of_and_count_reaches_the_command(launched_remotely, capfd):
    save("in/a.csv", b"id\n1\n2,3\n4\n"), save("in/b.csv", b"id\n5\n")
    words = ["in", "o/x", "--skip-damaged", "--split-where=a=id < 5", *PROCESSES]
    assert main(["convert", *words]) == 0 and ids("o") == [1, 4]
    shown = capfd.readouterr().err
    for text in (
        "in/a.csv: line 3",
        "1 bad line was skipped",
        "were not written: 1.",
        "rows_read 3\n",
    ):
        assert shown.count(text) == 1, shown
    assert os.listdir("o") == ["a"]


def test_an_error_in_a_worker_that_reads_types_reaches_the_command(launched_remotely, capfd):
    assert main(["convert", save("a.csv", b"id\n1\n2,3\n"), "o/x", *PROCESSES]) == 1
    assert capfd.readouterr().err.startswith("beam-tfrecord: a.csv: line 3: ")
    assert not os.path.exists("o")


def test_the_templates_metadata_has_every_option():
    printed = subprocess.check_output([sys.executable, "-m", flex_template.__name__])
    parameters = {own["name"]: own for own in json.loads(printed)["parameters"]}
    declared = {own.names[-1][2:].replace("-", "_") for own in flags_of(ConvertOptions).values()}
    assert set(parameters) == {"input", "output", "split_where", *declared}
    assert [name for name, own in parameters.items() if not own.get("isOptional")] == [
        "input",
        "output",
    ]
    assert parameters["shuffle"]["paramType"] == "BOOLEAN"
    beams = PipelineOptions([]).get_all_options().keys()
    assert beams.isdisjoint(parameters)


@pytest.mark.system
def test_googles_own_message_takes_the_templates_metadata():
    from google.cloud.dataflow_v1beta3 import TemplateMetadata

    parsed = TemplateMetadata.from_json(json.dumps(flex_template.metadata()))
    assert len(parsed.parameters) == len(flex_template.metadata()["parameters"])
    assert all(own.help_text and own.label for own in parsed.parameters)


def launch(monkeypatch, *words):
    monkeypatch.setattr("sys.argv", ["main.py", *words])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(ROOT / "flex-template" / "main.py"))
    return ended.value.code


def test_the_templates_entry_point_builds_the_job_graph(graphs, monkeypatch):
    flags = [own for own in dataflow_flags(WHEEL) if not own.startswith("--extra_package")]
    flags += ["--template_location=job", "--sdk_container_image=a/b", "--job_name=rides"]
    parameters = [f"--input={save('x.csv', b'id')}", "--output=o/x.gz", "--shuffle=true"]
    assert launch(monkeypatch, *parameters, *flags) == 0
    assert {"Convert/Scan", "Convert/Group", "Convert/Publish"} <= set(steps(graphs[0]))
    assert not os.path.exists("o")


def test_the_templates_parameters_mean_what_the_flags_do(monkeypatch, capsys):
    save("-x.csv", b'id,text\n1,"a\n2,NA\n3,-\n')
    parameters = {"input": "-x.csv", "output": "o/x", "overwrite": "True", "shuffle": "false"}
    parameters |= {"seed": "", "quote_char": "''", "null_value": '["NA", "-"]', "manifest": "true"}
    parameters |= {"split_where": '["a=id in (1, 2)", "b=True"]'}
    words = [f"--{name}={value}" for name, value in parameters.items()]
    assert launch(monkeypatch, *words) == 0
    assert bt.describe("o").to_table(split="a")["text"].to_pylist() == ['"a', None]
    for wrong, message in [("--shuffle=yes", "true or false"), ("--null_value=NA", "a JSON list")]:
        assert launch(monkeypatch, *words, wrong) == 2 and message in capsys.readouterr().err


def test_the_templates_dockerfile_copies_only_what_exists():
    lines = (ROOT / "flex-template" / "Dockerfile").read_text().splitlines()
    copies = [
        line.split()[1:-1] for line in lines if line.startswith("COPY") and "--from" not in line
    ]
    assert copies and all((ROOT / name).exists() for names in copies for name in names)
