"""These run on real TFX, by `make test-tfx`."""

import datetime
import glob
import os
import random
from collections import Counter

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow_data_validation as tfdv
from tfx import v1 as tfx
from tfx.components import FileBasedExampleGen
from tfx.components.example_gen.custom_executors import parquet_executor
from tfx.dsl.components.base.executor_spec import BeamExecutorSpec
from tfx.orchestration.experimental.interactive.interactive_context import InteractiveContext
from tfx.proto import example_gen_pb2

import beam_tfrecord as bt
import loopback_only
from beam_tfrecord.pipelines.example_gen import CsvExampleGen, Executor, ParquetExampleGen
from beam_tfrecord.tfxio import TFExampleRecord
from helpers import collect, dataflow_flags, parquet, save, tree
from tables import decoded
from tfx_runs import EXAMPLE, do, live_examples, run_locally, splits

THREE_WAYS = {
    "splits": [
        {"name": name, "hash_buckets": weight}
        for name, weight in [("train", 3), ("eval", 2), ("test", 1)]
    ]
}


def as_stock_writes(row):
    return repr(
        sorted(
            (name, item if item[1] not in ([0], [b""]) else (None, None))
            for name, item in row.items()
        )
    )


def assert_same_splits(folder, split_config=None):
    config = example_gen_pb2.Output(split_config=split_config) if split_config else None
    component = FileBasedExampleGen(folder, output_config=config)
    theirs, their_count = do(parquet_executor.Executor, component, "theirs")
    ours, our_count = do(Executor, component, "ours")
    assert (our_count, tree("ours")) == (their_count, tree("theirs"))
    ours.uri = theirs.uri
    assert ours.mlmd_artifact == theirs.mlmd_artifact
    found, expected = splits("ours"), splits("theirs")
    for name, rows in expected.items():
        assert Counter(map(as_stock_writes, found[name])) == Counter(map(as_stock_writes, rows))
    return found


@pytest.mark.parametrize(
    "config", [None, {**THREE_WAYS, "partition_feature_name": "trip_start_timestamp"}]
)
def test_each_taxi_row_lands_in_the_stock_executors_split_and_keeps_its_zeros(testdata, config):
    os.mkdir("in")
    os.symlink(testdata / "taxi" / "taxi.parquet", "in/taxi.parquet")
    rows = [row for rows in assert_same_splits("in", config).values() for row in rows]
    assert sum(found == [0] for row in rows for _, found in row.values()) == 10_040


def test_splits_match_on_every_type_and_key_order_that_the_stock_executor_takes():
    rng = random.Random(0)
    choices = {
        "cat_1": [0, 1, -5, None],
        "cat_10": ["", "é", None],
        "cat": [True, False, None],
        "Z": [0.0, float("nan"), 0.1, None],
        "é": [b"", b"bytes", None],
        "ints": [[], [0], [0, 0], None],
        "texts": [[""], ["a", "b"], None],
    }
    columns = {name: rng.choices(values, k=400) for name, values in choices.items()}
    columns["category"] = pa.array(columns["cat_10"]).dictionary_encode()
    columns["no_time"] = pa.nulls(400, pa.timestamp("ms"))
    columns["no_type"] = pa.nulls(400)
    parquet("in/a.parquet", columns)
    parquet("in/old/ignored.parquet", columns)
    found = assert_same_splits("in", THREE_WAYS)
    assert {row["ints"] for rows in found.values() for row in rows if not row["ints"][1]} == {
        (None, None)
    }


def test_our_options_and_other_files_columns_do_not_move_a_row():
    columns = {
        "id": range(1, 301),
        "tiny": [1e-50, -0.0, 1e300] * 100,
        "user": pa.nulls(300, pa.struct([("a", pa.int8()), ("b", pa.int8())])),
    }
    parquet("in/day=1/a.parquet", columns)
    parquet(
        "in/day=2/b.parquet", {"id": pa.array(range(301, 601), pa.int32()), "added": ["x"] * 300}
    )
    inputs = example_gen_pb2.Input(splits=[{"name": "all", "pattern": "*/*"}])
    do(parquet_executor.Executor, FileBasedExampleGen("in", inputs), "theirs")
    do(
        Executor,
        ParquetExampleGen(
            "in", inputs, columns=["id", "day"], rename={"id": "key"}, partitions=True
        ),
        "ours",
    )
    for name, rows in splits("theirs").items():
        assert sorted(row["id"] for row in rows) == sorted(
            row["key"] for row in splits("ours")[name]
        )
    assert set(splits("ours")["eval"][0]) == {"key", "day"}
    do(Executor, ParquetExampleGen("in", inputs, cast={"tiny": "bytes"}), "plain")
    assert "day" not in splits("plain")["eval"][0]


def test_input_splits_keep_their_order_without_the_shuffle_and_take_every_type():
    second = datetime.datetime(1970, 1, 1, 0, 0, 1)
    for name in ("train", "eval"):
        columns = {
            "id": range(500),
            "raw": [b"\x8d"] * 500,
            "at": [second] * 500,
            "s": [{"l": [[None, name]]}] * 500,
        }
        parquet(f"in/{name}/x.parquet", columns, row_group_size=50)
    inputs = example_gen_pb2.Input(
        splits=[{"name": name, "pattern": f"{name}/*"} for name in ("train", "eval")]
    )
    options = {"null_items": {"s/l": b"\xff"}, "compression_level": 1, "max_records_per_shard": 300}
    assert (
        do(Executor, ParquetExampleGen("in", inputs, shuffle=False, **options), "ordered")[1]
        == 1000
    )
    assert tree("ordered/Split-eval") == [
        "data_tfrecord-00000-of-00002.gz",
        "data_tfrecord-00001-of-00002.gz",
    ]
    rows = splits("ordered")["eval"]
    assert [row["id"][1] for row in rows] == [[number] for number in range(500)]
    assert [rows[0][name][1] for name in ("raw", "at", "s/l/ragged_flat_values")] == [
        [b"\x8d"],
        [10**6],
        [b"\xff", b"eval"],
    ]
    do(Executor, ParquetExampleGen("in", inputs, **options), "mixed")
    assert (
        splits("mixed")["eval"]
        != rows
        == sorted(splits("mixed")["eval"], key=lambda row: row["id"])
    )
    assert (
        do(
            Executor,
            ParquetExampleGen("in", example_gen_pb2.Input(splits=inputs.splits[:1]), **options),
            "hashed",
        )[1]
        == 500
    )


def test_what_later_components_cannot_read_is_refused():
    with pytest.raises(bt.OptionError, match="read gzip alone"):
        ParquetExampleGen("in", compression_type="zstd")
    with pytest.raises(bt.OptionError, match="takes levels"):
        ParquetExampleGen("in", compression_level=12)
    with pytest.raises(bt.OptionError, match="misread them as FORMAT_PARQUET"):
        do(
            Executor,
            FileBasedExampleGen("in", output_data_format=example_gen_pb2.FORMAT_PARQUET),
            "o",
        )


def test_spans_versions_ranges_and_the_cache():
    for span, version in [(1, 1), (2, 1), (2, 2)]:
        parquet(f"in/span-{span}/v{version}/x.parquet", {"from": [10 * span + version] * 9})
    inputs = example_gen_pb2.Input(splits=[{"name": "all", "pattern": "span-{SPAN}/v{VERSION}/*"}])

    def source(artifact):
        [value] = {row["from"][1][0] for rows in splits(artifact.uri).values() for row in rows}
        return value, artifact.custom_properties["span"].int_value

    [latest] = run_locally(ParquetExampleGen("in", inputs))
    assert source(latest) == (22, 2)
    assert {artifact.uri for artifact in run_locally(ParquetExampleGen("in", inputs))} == {
        latest.uri
    }
    assert (
        len(
            {
                artifact.uri
                for artifact in run_locally(ParquetExampleGen("in", inputs, compression_level=1))
            }
        )
        == 2
    )
    first_span = tfx.proto.RangeConfig(static_range={"start_span_number": 1, "end_span_number": 1})
    swapped = FileBasedExampleGen(
        "in", inputs, range_config=first_span, custom_executor_spec=BeamExecutorSpec(Executor)
    )
    assert source(max(run_locally(swapped), key=lambda artifact: artifact.id)) == (11, 1)


def test_bad_input_fails_the_component_and_publishes_nothing():
    parquet("in/x.parquet", {"tags": [[1], [None]]})
    with pytest.raises(
        bt.DataError, match=r'in/x\.parquet: column "tags", row 1: a list holds a null'
    ):
        run_locally(ParquetExampleGen("in"))
    assert live_examples() == [] and not [path for path in tree("root") if "tfrecord" in path]


def test_a_delta_table_is_refused_and_a_side_file_is_skipped():
    parquet("in/x.parquet", {"id": [1, 2]}), save("in/statistics.json", b'{"rows": 2}')
    assert do(Executor, ParquetExampleGen("in"), "plain")[1] == 2
    save("in/_delta_log/00000000000000000000.json", b"{}")
    with pytest.raises(bt.FileError, match="in/ belongs to a Delta table"):
        do(Executor, ParquetExampleGen("in"), "delta")


def test_the_example_pipeline_counts_rows_and_zeros():
    parquet("in/x.parquet", {"tips": [0.0, 1.5, None] * 100, "id": range(300)})
    tfx.orchestration.LocalDagRunner().run(
        EXAMPLE["build"](os.path.abspath("in"), os.path.abspath("root"))
    )
    datasets = [
        tfdv.load_stats_binary(path).datasets[0]
        for path in glob.glob("root/StatisticsGen/statistics/*/Split-*/*.pb")
    ]
    tips = [
        feature.num_stats
        for dataset in datasets
        for feature in dataset.features
        if feature.path.step == ["tips"]
    ]
    assert len(datasets) == 2 and sum(dataset.num_examples for dataset in datasets) == 300
    assert (
        sum(item.num_zeros for item in tips)
        == sum(item.common_stats.num_missing for item in tips)
        == 100
    )
    [schema] = glob.glob("root/SchemaGen/schema/*/schema.pbtxt")
    assert {feature.name for feature in tfdv.load_schema_text(schema).feature} == {"tips", "id"}


def test_the_component_runs_in_a_notebooks_context(monkeypatch):
    monkeypatch.setattr("builtins.__IPYTHON__", True, raising=False)
    parquet("in/x.parquet", {"id": range(30)})
    component = ParquetExampleGen("in", rename={"id": "key"})
    InteractiveContext(pipeline_root=os.getcwd(), beam_pipeline_args=EXAMPLE["LOCAL_BEAM"]).run(
        component
    )
    [artifact] = component.outputs["examples"].get()
    assert artifact.split_names == '["train", "eval"]'
    assert sorted(
        row["key"][1][0] for rows in splits(artifact.uri).values() for row in rows
    ) == list(range(30))


def test_data_validation_and_transform_read_zstd_through_the_tfxio():
    import tensorflow_transform as tft
    import tensorflow_transform.beam as tft_beam

    with bt.TFRecordWriter("x.zst") as writer:
        writer.write_batch(bt.encode_examples(pa.table({"x": [0.0, 1.0, 5.0]})))
    [statistics] = collect(
        lambda root: root | TFExampleRecord("x.zst").BeamSource() | tfdv.GenerateStatistics()
    )
    assert statistics.datasets[0].features[0].num_stats.num_zeros == 1
    tfxio = TFExampleRecord("x.zst", schema=tfdv.infer_schema(statistics))

    def transform(root):
        center = tft_beam.AnalyzeAndTransformDataset(
            lambda inputs: {"x": inputs["x"] - tft.mean(inputs["x"])}
        )
        (rows, _), _ = (root | tfxio.BeamSource(), tfxio.TensorAdapterConfig()) | center
        return rows

    with tft_beam.Context(os.path.abspath("temporary")):
        assert [row["x"][0] for row in collect(transform)] == [-2, -1, 3]


def test_the_dataflow_job_graph_is_built():
    component = ParquetExampleGen(os.path.dirname(parquet("in/x.parquet", {"id": [1]})))
    with pytest.raises(bt.OptionError, match="Pass --extra_package"):
        do(
            Executor,
            component,
            "o",
            lambda: beam.Pipeline(argv=dataflow_flags("tfx_ephemeral-1.tar.gz")),
        )
    root = do(
        Executor,
        component,
        "o",
        lambda: beam.Pipeline(argv=dataflow_flags("beam_tfrecord-0-py3-none-any.whl")),
    )
    names = {
        step.unique_name for step in root.runner.job.proto_pipeline.components.transforms.values()
    }
    assert {
        f"ParquetToExamples/{name}" for name in ("Plan", "Scatter", "Write", "Publish")
    } <= names
    assert loopback_only.refused == [] and not os.path.exists("o")


def assert_same_as_stock_csv(**config):
    theirs, ours = (kind("in", **config) for kind in (tfx.components.CsvExampleGen, CsvExampleGen))
    (stock, count), (own, own_count) = (
        do(component.EXECUTOR_SPEC.executor_class, component, folder)
        for component, folder in ((theirs, "theirs"), (ours, "ours"))
    )
    own.uri = stock.uri
    assert (own.mlmd_artifact, own_count, tree("ours")) == (
        stock.mlmd_artifact,
        count,
        tree("theirs"),
    )
    for name, rows in splits("theirs").items():
        assert Counter(repr(sorted(row.items())) for row in splits("ours")[name]) == Counter(
            repr(sorted(row.items())) for row in rows
        )


@pytest.mark.parametrize("key", [{}, {"partition_feature_name": "cat_1"}])
def test_csv_gives_the_stock_executors_features_and_splits(key):
    rng = random.Random(0)
    choices = {
        "\ufeff": ["0", "007", " -5 ", "+1_0", ""],
        "cat_1": ["1", "2", "3", "4", "5", ""],
        "cat_10": ["1", "0.1", ".5e1", "1_0.5", "nan", "-Infinity", "1e60", "1e-60", "1e999", ""],
        '"quoted"': ['"a,""b""\r\nc"', '"x" y', "é", " ", '""', "NA"],
        " long": ["1", "9223372036854775808"],
        "almost": ["1", "0x10", "1__0"],
        "": ["true", "2026-03-05"],
        "nothing": [""],
    }
    for name, ending in (("a.csv", "\n"), ("b", "\r\n")):
        rows = [",".join(map(rng.choice, choices.values())) for _ in range(300)]
        lines = [",".join(choices), *rows, "", "," * (len(choices) - 1)]
        save(f"in/{name}", ending.join(lines).encode())
    assert_same_as_stock_csv(
        output_config=example_gen_pb2.Output(split_config={**THREE_WAYS, **key})
    )


def test_csv_input_splits_have_types_of_their_own_and_bad_files_are_named():
    save("in/a/x.csv", b"v\n1\n\n2\n"), save("in/b/x.csv", b'v\n1.5\n""\n')
    inputs = example_gen_pb2.Input(splits=[{"name": name, "pattern": f"{name}/*"} for name in "ab"])
    assert_same_as_stock_csv(input_config=inputs)
    for content, message in [(b"w\n1\n", "its header differs"), (b"v\n1,2\n", "line 2: it has 2")]:
        save("in/a/y.csv", content)
        with pytest.raises(bt.Error, match=f"in/a/y.csv: {message}"):
            do(CsvExampleGen.EXECUTOR_SPEC.executor_class, CsvExampleGen("in", inputs), "bad")


def test_the_taxi_csv_in_a_real_pipeline(testdata):
    os.mkdir("in")
    pq.read_table(testdata / "taxi" / "taxi.parquet").to_pandas().to_csv("in/taxi.csv", index=False)
    assert_same_as_stock_csv()
    [artifact] = run_locally(CsvExampleGen("in"))
    assert len(splits(artifact.uri)["eval"]) == len(splits("theirs")["eval"])


def test_a_lake_with_a_filter_splits_by_condition_a_manifest_and_the_cache():
    for day in (1, 2, 3):
        parquet(f"in/day=0{day}/hour=1/x.parquet", {"id": [day], "s": [{"a": None, "b": 1}]})

    def run():
        component = ParquetExampleGen(
            "in",
            filters="day > 1",
            splits={"train": "day < 3", "eval": "True"},
            partition_types={"day": pa.int8()},
            exclude=["hour"],
            fill_nulls={"s/a": float("inf")},
            separator="_",
            manifest=True,
        )
        return {artifact.uri for artifact in run_locally(component)}

    [first] = run()
    assert decoded(f"{first}/Split-eval").to_pylist() == [
        {"id": 3, "s": {"a": float("inf"), "b": 1}, "day": 3}
    ]
    assert sorted(os.listdir(first)) == [
        "Split-eval",
        "Split-train",
        "_data_tfrecord.manifest.json",
    ]
    assert run() == {first}
    changed = "in/day=03/hour=1/x.parquet"
    a_moment_later = os.stat(changed).st_mtime_ns + 1000
    parquet(changed, {"id": [4], "s": [{"a": None, "b": 1}]})
    os.utime(changed, ns=(a_moment_later, a_moment_later))
    [second] = run() - {first}
    assert decoded(f"{second}/Split-eval")["id"].to_pylist() == [4]
    swapped = FileBasedExampleGen("in", custom_executor_spec=BeamExecutorSpec(Executor))
    with pytest.raises(bt.FileError, match="TFX's cache would miss changes"):
        run_locally(swapped)


def test_a_filter_and_the_new_options_move_no_row():
    parquet("in/x.parquet", {"id": range(1, 301), "n": [None, 1] * 150, "v": [[1, 2]] * 300})
    do(parquet_executor.Executor, FileBasedExampleGen("in"), "theirs")
    options = {"filters": "id > 100", "exclude": ["v"], "fill_nulls": {"n": 5}}
    assert do(Executor, ParquetExampleGen("in", **options), "ours")[1] == 200
    for name, rows in splits("theirs").items():
        expected = sorted(row["id"] for row in rows if row["id"][1][0] > 100)
        assert sorted(row["id"] for row in splits("ours")[name]) == expected
    for wrong in ({"filters": [("id", ">", 1)]}, {"splits": {"a": 1}}, {"partition_by": "id"}):
        with pytest.raises(bt.OptionError, match=next(iter(wrong))):
            ParquetExampleGen("in", **wrong)
