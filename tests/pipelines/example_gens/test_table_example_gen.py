"""`TableExampleGen` on real TFX, by `make test-tfx`."""

import glob
import json
import os
from collections import Counter

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
import tensorflow_data_validation as tfdv
from tfx import v1 as tfx
from tfx.components.util import examples_utils
from tfx.proto import example_gen_pb2

import beam_tfrecord as bt
from beam_tfrecord.pipelines.example_gen import ParquetExampleGen, TableExampleGen
from bigquery_read import BigQueryRead, serving_tables
from helpers import parquet, save
from tfx_runs import do, live_examples, run_locally, splits

ROWS = pa.table({"id": range(60), "tip": [0.0, 1.5, None] * 20, "city": ["a", "b"] * 30})
HALVES = example_gen_pb2.Output(
    split_config={"splits": [{"name": name, "hash_buckets": 1} for name in ("train", "eval")]}
)
CLICKS = pa.table({"id": range(30), "note": [None, "x"] * 15, "clicks": [[1, 2], [], [3]] * 10})


def run(*arguments, folder="o", **options):
    """Gives the artifact that the executor writes."""
    component = TableExampleGen(*arguments, **options)
    return do(component.EXECUTOR_SPEC.executor_class, component, folder)[0]


def by_key(name):
    config = example_gen_pb2.Output()
    config.CopyFrom(HALVES)
    config.split_config.partition_feature_name = name
    return config


def ids(folder):
    return {name: sorted(row["id"][1][0] for row in rows) for name, rows in splits(folder).items()}


def all_ids(folder):
    return sorted(number for numbers in ids(folder).values() for number in numbers)


def statistics(component):
    """Gives each split's statistics, from a real pipeline."""
    run_locally(component, tfx.components.StatisticsGen(component.outputs["examples"]))
    return {
        path.split("Split-")[1].split("/")[0]: tfdv.load_stats_binary(path).datasets[0]
        for path in glob.glob("root/StatisticsGen/statistics/*/Split-*/*.pb")
    }


def total(datasets, path, measure):
    features = [own for data in datasets.values() for own in data.features]
    return sum(measure(own.num_stats) for own in features if own.path.step[-1:] == [path])


def write_avro(path):
    import fastavro

    types = {"id": "long", "tip": ["null", "double"], "city": "string"}
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    with open(path, "wb") as file:
        fastavro.writer(file, {"type": "record", "name": "R", "fields": fields}, ROWS.to_pylist())


WRITERS = {
    "x.parquet": lambda path: parquet(path, ROWS),
    "x.arrow": lambda path: pyarrow.feather.write_feather(ROWS, path),
    "x.orc": lambda path: pyarrow.orc.write_table(ROWS, path),
    "x.avro": write_avro,
    "x.csv": lambda path: pyarrow.csv.write_csv(ROWS, path),
    "x.jsonl": lambda path: save(path, "\n".join(map(json.dumps, ROWS.to_pylist())).encode()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_gives_the_same_records_in_every_format(name):
    parquet("reference/x.parquet", ROWS), os.mkdir("in"), WRITERS[name](f"in/{name}")
    reference = ParquetExampleGen("reference")
    expected, _ = do(reference.EXECUTOR_SPEC.executor_class, reference, "expected")
    artifact = run("in")
    assert sorted(bt.read_records("o")) == sorted(bt.read_records("expected"))
    artifact.uri = expected.uri
    assert artifact.mlmd_artifact == expected.mlmd_artifact and 5 < len(ids("o")["eval"]) < 35
    if name == "x.parquet":
        assert ids("o") == ids("expected")


def test_equal_rows_share_a_split_whatever_their_files_columns_and_folders():
    save("in/day=1/x.csv", b"id,x\n" + b"".join(b"%d,\n" % n for n in range(60)))
    save("in/day=2/x.csv", b"id\n" + b"".join(b"%d\n" % n for n in range(60)))
    run("in")
    assert set(ids("o")["train"]).isdisjoint(ids("o")["eval"]) and len(all_ids("o")) == 120
    assert splits("o")["eval"][0].keys() >= {"id", "day"}


def test_records_land_where_import_example_gen_puts_them_in_whatever_order_their_keys_are():
    names = ["id", "cat", "cat_1", "Z"]
    with bt.TFRecordWriter("in/x.gz") as writer:
        for order in names, names[::-1]:
            for n in range(60):
                values = {"id": [n], "cat": [b"x" if n % 2 else 1], "cat_1": [0.5], "Z": [0]}
                single = (bt.encode_examples(pa.table({name: values[name]})) for name in order)
                writer.write(b"".join(record[0].as_py() for record in single))
    stock = tfx.components.ImportExampleGen
    do(stock.EXECUTOR_SPEC.executor_class, stock("in"), "theirs")
    run("in")
    assert ids("o") == ids("theirs") and set(ids("o")["train"]).isdisjoint(ids("o")["eval"])


@pytest.mark.parametrize("name", ["x.parquet", "x.arrow"])
def test_pandas_unnamed_index_is_no_feature_and_a_structs_part_may_be_the_key(name):
    frame = pd.DataFrame({"id": range(60), "user": [{"k": n % 5} for n in range(60)]})
    table = pa.Table.from_pandas(frame.sample(frac=1, random_state=0))
    os.mkdir("in")
    (pq.write_table if name == "x.parquet" else pyarrow.feather.write_feather)(table, f"in/{name}")
    run("in")
    assert splits("o")["train"][0].keys() == {"id", "user/k"}
    run("in", output_config=by_key("user/k"), columns=["id"], folder="p")
    assert sum(len({n % 5 for n in numbers}) for numbers in ids("p").values()) == 5


@pytest.mark.parametrize("spell", [dict, example_gen_pb2.Input])
def test_input_splits_must_agree_and_have_no_splits_of_their_own(spell):
    save("in/a/x.csv", b"id,v\n1,1.5\n"), save("in/b/x.csv", b"id,v\n2,2\n")
    inputs = spell(splits=[{"name": name, "pattern": f"{name}/*"} for name in "ab"])
    with pytest.raises(bt.DataError, match="input splits differ in their features"):
        run("in", inputs)
    run("in", inputs, schema="v:FLOAT")
    assert splits("o")["b"][0]["v"][1] == [2.0]
    save("in/b/train.csv", b"id\n3\n"), save("in/b/test.csv", b"id\n4\n")
    with pytest.raises(bt.OptionError, match="would be mixed"):
        run("in", inputs, folder="p")


def test_a_spans_folders_are_no_columns_unless_an_input_is_a_lake():
    parquet("in/a/day=1/x.parquet", {"id": [1]}), parquet("in/b/day=2/x.parquet", {"id": [2]})
    span = example_gen_pb2.Input(splits=[{"name": "all", "pattern": "b/day=2/*"}])
    run("in", span)
    assert bt.describe("o").schema.names == ["id"]
    both = [{"name": "train", "pattern": "a/*"}, {"name": "eval", "pattern": "b/day=2/*"}]
    for kind in TableExampleGen, ParquetExampleGen:
        component = kind("in", example_gen_pb2.Input(splits=both))
        do(component.EXECUTOR_SPEC.executor_class, component, kind.__name__)
        assert splits(kind.__name__)["eval"][0].keys() == {"id", "day"}


def test_text_options_reach_statistics():
    lines = [f"{n};0{n % 10}1;{'1,5' if n % 3 else 'k.A.'};Köln" for n in range(60)]
    save("sales.txt", "\n".join(["März", *lines]).encode("cp1252"))
    component = TableExampleGen(
        "sales.txt",
        format="csv",
        encoding="cp1252",
        skip_rows=1,
        column_names=["id", "zip", "price", "city"],
        decimal_point=",",
        null_values=["k.A."],
        schema=pa.schema([("zip", pa.int32())]),
    )
    found = statistics(component)
    assert sum(data.num_examples for data in found.values()) == 60
    assert total(found, "price", lambda own: own.common_stats.num_missing) == 20
    assert total(found, "zip", lambda own: own.common_stats.num_non_missing) == 60


def test_a_column_that_is_left_out_may_be_broken_and_may_be_the_partition_feature():
    rows = [{"id": n, "user": n % 5, "mess": n if n % 2 else "x"} for n in range(60)]
    save("in/x.jsonl", "\n".join(map(json.dumps, rows)).encode())
    run("in", output_config=by_key("user"), columns=["id"])
    users = [{n % 5 for n in numbers} for numbers in ids("o").values()]
    assert sorted(map(len, users)) in ([1, 4], [2, 3]) and set(splits("o")["eval"][0]) == {"id"}
    run("in", folder="hashed", exclude=["mess"], sample=0.5, seed=1)
    assert 15 < sum(map(len, ids("hashed").values())) < 45


def test_sequence_columns_reach_statistics_as_feature_lists():
    parquet("in/x.parquet", CLICKS)
    found = statistics(TableExampleGen("in", sequence_columns=["clicks"]))
    [artifact] = live_examples()
    assert artifact.custom_properties["payload_format"].string_value == "FORMAT_TF_SEQUENCE_EXAMPLE"
    steps = [list(own.path.step) for own in found["train"].features]
    assert ["##SEQUENCE##", "clicks"] in steps
    assert total(found, "clicks", lambda own: own.common_stats.tot_num_values) == 30
    default = {"note": tf.io.FixedLenFeature([], tf.string, "none")}
    records = list(bt.read_records(artifact.uri))
    notes = tf.io.parse_sequence_example(records, default)[0]["note"].numpy()
    assert Counter(notes) == {b"none": 15, b"x": 15}


@pytest.mark.parametrize("suffix", ["", ".gz", ".zst", ".snappy"])
@pytest.mark.parametrize("manifest", [False, True])
def test_records_of_any_codec_are_copied(suffix, manifest):
    data = bt.convert(parquet("x.parquet", ROWS), f"in/x.tfrecord@2{suffix}", manifest=manifest)
    artifact = run("in")
    assert sorted(bt.read_records("o")) == sorted(bt.read_records(data))
    assert (artifact.split_names, examples_utils.get_payload_format(artifact)) == (
        '["train", "eval"]',
        example_gen_pb2.FORMAT_TF_EXAMPLE,
    )


def test_a_data_set_keeps_its_splits_and_its_partitions_become_features():
    weights = {"train": 2, "eval": 1, "test": 1}
    data = bt.convert(parquet("x.parquet", ROWS), "in/x.zst", splits=weights, partition_by="city")
    found = statistics(TableExampleGen("in"))
    assert {name: own.num_examples for name, own in found.items()} == {
        name: own.num_records for name, own in data.splits.items()
    }
    assert total(found, "tip", lambda own: own.num_zeros) == 20
    [artifact] = live_examples()
    rows = splits(artifact.uri)["test"]
    assert {row["id"][1][0]: row["city"][1][0].decode() for row in rows} == dict(
        zip(*data.to_table(["id", "city"], split="test").to_pydict().values(), strict=True)
    )


def test_one_split_of_an_artifact_is_divided_afresh():
    run(parquet("x.parquet", {"id": range(300)}), folder="first", output_config=HALVES)
    run("first", folder="second", output_config=HALVES, input_split="train")
    run("second", folder="kept")
    assert ids("kept") == ids("second") and min(map(len, ids("second").values())) > 40


def test_an_inputs_splits_are_dealt_anew_only_on_request():
    for name, rows in {"train": ROWS[:50], "test": ROWS[50:]}.items():
        os.makedirs("in", exist_ok=True), pyarrow.csv.write_csv(rows, f"in/{name}.csv")
    run("in")
    assert ids("o") == {"train": list(range(50)), "test": list(range(50, 60))}
    for mixing in {"output_config": HALVES}, {"splits": {"a": "id < 5", "b": "True"}}:
        with pytest.raises(bt.OptionError, match=r"would be mixed\.\nChoose one with input_split"):
            run("in", folder="mixed", **mixing)
    run("in", folder="dealt", output_config=HALVES, input_split="train")
    assert all_ids("dealt") == list(range(50))
    inputs = [{"name": "train", "pattern": "train.csv"}, {"name": "eval", "pattern": "te*"}]
    run("in", example_gen_pb2.Input(splits=inputs), folder="named")
    assert ids("named")["eval"] == list(range(50, 60))


@pytest.mark.parametrize("manifest", [False, True])
@pytest.mark.parametrize("options", [{}, {"exclude": ["note"]}])
def test_sequence_examples_are_known_for_what_they_are(manifest, options):
    path = parquet("x.parquet", CLICKS)
    bt.convert(path, "in/x.zst", sequence_columns=["clicks"], manifest=manifest)
    payload = examples_utils.get_payload_format(run("in", **options))
    assert payload == example_gen_pb2.FORMAT_TF_SEQUENCE_EXAMPLE
    assert sum(map(len, bt.describe("o").to_table()["clicks"].to_pylist())) == 30
    with pytest.raises(bt.Error, match="Pass output_data_format=FORMAT_TF_SEQUENCE_EXAMPLE"):
        run("in", folder="p", output_data_format=example_gen_pb2.FORMAT_TF_EXAMPLE, **options)


def test_a_later_record_of_another_kind_fails_until_the_advice_is_taken():
    bt.convert(parquet("x.parquet", ROWS), "in/a.tfrecord")
    with bt.TFRecordWriter("in/b.tfrecord") as writer:
        writer.write(b"\xff plain bytes")
    advice = (
        "in/b.tfrecord: record 0: .* as FORMAT_TF_EXAMPLE.\nPass output_data_format=FORMAT_PROTO"
    )
    with pytest.raises(bt.DataError, match=advice):
        run("in")
    run("in", output_data_format=example_gen_pb2.FORMAT_PROTO)
    assert len(list(bt.read_records("o"))) == 61
    alone = run("in/b.tfrecord", folder="p")
    assert examples_utils.get_payload_format(alone) == example_gen_pb2.FORMAT_PROTO
    with pytest.raises(bt.OptionError, match="misread them as FORMAT_PROTO"):
        run("x.parquet", folder="q", output_data_format=example_gen_pb2.FORMAT_PROTO)


def test_the_latest_span_is_read_and_a_change_deep_inside_it_misses_the_cache():
    for span in 1, 2:
        save(f"in/span-{span}/more/x.csv", f"id\n{span}\n".encode())
    inputs = example_gen_pb2.Input(splits=[{"name": "all", "pattern": "span-{SPAN}/*"}])

    def latest():
        artifact = max(run_locally(TableExampleGen("in", inputs)), key=lambda own: own.id)
        return artifact.uri, artifact.custom_properties["span"].int_value

    first, span = latest()
    assert (span, all_ids(first)) == (2, [2]) and latest() == (first, 2)
    save("in/span-2/more/x.csv", b"id\n3\n")
    assert all_ids(latest()[0]) == [3]


def test_a_delta_table_is_read_by_its_log_which_the_cache_follows():
    if not hasattr(pa.Table, "__arrow_c_stream__"):
        save("in/_delta_log/00000000000000000000.json", b"{}")
        with pytest.raises(bt.FileError, match="needs pyarrow 14"):
            run("in")
        return
    import deltalake

    deltalake.write_deltalake("in", ROWS, partition_by=["city"])
    [first] = run_locally(TableExampleGen("in"))
    assert splits(first.uri)["eval"][0].keys() == {"id", "tip", "city"}
    deltalake.DeltaTable("in").delete("id >= 10")
    [second] = {own.uri for own in run_locally(TableExampleGen("in"))} - {first.uri}
    assert all_ids(second) == list(range(10))


def test_bigquery_reaches_statistics_with_its_span_and_is_never_cached():
    service = BigQueryRead(ROWS)
    service.secret_columns = {"city"}
    inputs = example_gen_pb2.Input(splits=[{"name": "all", "pattern": "day = @span_yyyymmdd_utc"}])
    day = tfx.proto.RangeConfig(static_range={"start_span_number": 1, "end_span_number": 1})
    with serving_tables(service) as endpoint:

        def component():
            url = f"bq://p.d.t?endpoint={endpoint}&row_restriction=id%20%3E%3D%200"
            return TableExampleGen(url, inputs, range_config=day, columns=["id", "tip"])

        assert total(statistics(component()), "tip", lambda own: own.num_zeros) == 20
        assert len({own.uri for own in run_locally(component())}) == 2
    restrictions = {own.read_session.read_options.row_restriction for own in service.sessions}
    assert restrictions == {"(id >= 0\n) AND (day = '19700102'\n)"}


def test_a_list_of_files_and_an_artifact_inside_the_input_are_refused():
    parquet("in/x.parquet", ROWS)
    with pytest.raises(bt.OptionError, match="input_base as text"):
        TableExampleGen(["in/x.parquet"])
    with pytest.raises(bt.Error, match="its input takes that in too"):
        run("in", folder="in/root")


def test_import_example_gen_reads_our_shards_by_a_pattern_that_misses_the_manifest():
    bt.convert(parquet("x.parquet", ROWS), "in/x.tfrecord.zst", manifest=True)
    stock = tfx.components.ImportExampleGen
    with pytest.raises(Exception, match="Not a valid TFRecord"):
        do(stock.EXECUTOR_SPEC.executor_class, stock("in"), "default")
    inputs = example_gen_pb2.Input(splits=[{"name": "all", "pattern": "*-of-*"}])
    assert do(stock.EXECUTOR_SPEC.executor_class, stock("in", inputs), "o")[1] == 60
