import hashlib
from collections import Counter

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from tensorflow.core.example import example_pb2

import beam_tfrecord as bt
import oracle
from beam_tfrecord.transforms import _shuffle
from helpers import collect, create, parquet, run

WEIGHTS = {"train": 5, "eval": 2, "test": 3}
TABLE = pa.table(
    {"id": range(600), "user": [f"u{number % 40}" for number in range(600)], "day": [0, 1, 2] * 200}
)
ID = pa.schema([("id", pa.int64())])
RECORDS = bt.encode_examples(TABLE).to_pylist()


def by_tfxs_rule(records, *names):
    splits = {name: [] for name in WEIGHTS}
    for record in records:
        features = example_pb2.Example.FromString(record).features.feature
        key = b"".join(features[name].SerializeToString() for name in names) if names else record
        bucket = int(hashlib.sha256(key).hexdigest(), 16) % 10
        splits["train" if bucket < 5 else "eval" if bucket < 7 else "test"].append(record)
    return splits


def split(records, key=None):
    return collect(lambda root: create(root, records) | bt.SplitExamples(WEIGHTS, key))


def test_splits_follow_tfxs_rule():
    assert split(RECORDS) == by_tfxs_rule(RECORDS)
    assert split(RECORDS, "user") == by_tfxs_rule(RECORDS, "user")
    assert split(RECORDS, ["user", "day"]) == by_tfxs_rule(RECORDS, "day", "user")


def test_a_rows_split_is_pinned_for_all_versions():
    found = split(RECORDS[:12])
    assert [oracle.values(record)["id"][0] for record in found["eval"]] == [3]


def test_a_keys_spelling_and_its_neighbours_kind_do_not_matter():
    unpacked = [
        b"\x0a\x0e\x0a\x0c\x0a\x04user\x12\x04\x1a\x02\x08" + bytes([number])
        for number in range(20)
    ]
    records = [*RECORDS[:9], *unpacked, *RECORDS[9:20]]
    assert split(records, "user") == by_tfxs_rule(records, "user")


@pytest.mark.parametrize(
    ("column", "message"), [([1, None], "record 1: it is missing"), ([1.5], "it is a float")]
)
def test_a_missing_or_float_key_is_an_error(column, message):
    with pytest.raises(Exception, match=f'split key "k", .*{message}'):
        split(bt.encode_examples(pa.table({"k": column})).to_pylist(), "k")


@pytest.mark.parametrize(
    "splits", [{}, {"a": 0}, {"a": 0.8}, {"a/b": 1}, {"": 1}, {"a": 2**32}, ["a"]]
)
def test_bad_weights_and_names_are_refused(splits):
    with pytest.raises(bt.OptionError):
        bt.SplitExamples(splits)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"num_shards": 3}])
def test_the_composite_splits_alike(options):
    job = bt.ParquetToTFRecord(
        parquet("x.parquet", TABLE), "o/x.gz", splits=WEIGHTS, split_key="user", **options
    )
    collect(lambda root: root | job)
    for name, expected in by_tfxs_rule(RECORDS, "user").items():
        found = list(bt.read_records(f"o/{name}"))
        assert sorted(found) == sorted(expected)
        assert (found == expected) != ("shuffle" in options)


def shuffled(seed=None, rows=40_000):
    tables = [pa.table({"id": part}) for part in np.split(np.arange(rows), 20)]
    steps = bt.RecordBatchToExamples() | bt.ShuffleRecords(seed) | bt.WriteToTFRecord("x")
    paths, counters = run(lambda root: create(root, tables) | steps)
    return bt.decode_examples(list(bt.read_records(paths)))["id"].flatten().to_numpy(), counters


@pytest.mark.parametrize("bucket_bytes", [1 << 27, 200_000, 20_000])
def test_sorted_input_is_mixed_uniformly(bucket_bytes, monkeypatch):
    monkeypatch.setattr(_shuffle, "BUCKET_BYTES", bucket_bytes)
    order, counters = shuffled(seed=1)
    assert sorted(order) == list(range(40_000))
    assert abs(np.corrcoef(order, np.arange(40_000))[0, 1]) < 0.02  # Four standard deviations.
    assert (abs(np.diff(order)) == 1).sum() < 12  # Two are expected.
    assert 0.045 < (np.diff(order // 2000) == 0).mean() < 0.055  # From one input batch: 1 in 20.
    assert counters["batches_written"] == counters["shuffle_buckets"] < 100


def test_a_bucket_does_not_grow_with_the_input(monkeypatch):
    monkeypatch.setattr(_shuffle, "BUCKET_BYTES", 50_000)
    for rows in (8000, 80_000):
        counters = shuffled(rows=rows)[1]
        assert 40_000 < counters["bytes_before_compression"] / counters["shuffle_buckets"] <= 50_000


# One local worker shuffles in its own memory, and several through the runner.
each_shuffle = pytest.mark.parametrize("workers", [1, 2])


def converted(path, output, workers, **options):
    job = bt.ParquetToTFRecord(path, output, shuffle=True, **options)
    paths, counters = run(lambda root: root | job, f"--direct_num_workers={workers}")
    shards = [bt.decode_examples(list(bt.read_records(path)), ID) for path in paths]
    return [shard["id"].to_pylist() for shard in shards], counters


@each_shuffle
def test_the_composite_mixes_in_bounded_buckets_although_footers_understate(workers, monkeypatch):
    monkeypatch.setattr(_shuffle, "BUCKET_BYTES", 200_000)
    columns = {"id": range(4000), "text": ["x" * 1000] * 4000}
    path = parquet("x.parquet", columns, row_group_size=100)
    shards, counters = converted(path, "o", workers, seed=0)
    assert counters["bytes_before_compression"] / counters["shuffle_buckets"] < 220_000
    order = np.concatenate(shards)
    assert sorted(order) == list(range(4000))
    assert abs(np.corrcoef(order, np.arange(4000))[0, 1]) < 0.07
    assert (abs(np.diff(order)) == 1).sum() < 12


@each_shuffle
@pytest.mark.parametrize("rows", [0, 2, 1000])
def test_shuffled_shards_are_even_and_a_seed_repeats_them(workers, rows):
    path = parquet("x.parquet", pa.table({"id": range(rows)}, ID))
    first, again, other = (converted(path, "o@3", workers, seed=seed)[0] for seed in (1, 1, 2))
    assert sorted(map(len, first)) == [(rows + turn) // 3 for turn in range(3)]
    assert sorted(number for shard in first for number in shard) == list(range(rows))
    assert first == again and (first != other or rows < 3)


def test_one_worker_holds_each_record_once_while_it_shuffles_splits(monkeypatch):
    monkeypatch.setattr(_shuffle, "BUCKET_BYTES", 1 << 20)
    columns = {"id": range(20_000), "text": ["x" * 1000] * 20_000}
    path = parquet("x.parquet", columns, row_group_size=500)
    held, permute = [], _shuffle._in_random_order

    def measuring(*arguments):
        held.append(pa.total_allocated_bytes())
        return permute(*arguments)

    monkeypatch.setattr(_shuffle, "_in_random_order", measuring)
    before = pa.total_allocated_bytes()
    collect(lambda root: root | bt.ParquetToTFRecord(path, "o", shuffle=True, splits=WEIGHTS))
    assert 20e6 < max(held) - before < 26e6


def test_a_seed_repeats_the_order_and_none_does_not():
    first, again, other, unseeded, unseeded_again = (
        shuffled(seed, 2000)[0].tolist() for seed in (1, 1, 2, None, None)
    )
    assert first == again != other and unseeded != unseeded_again


def test_equal_records_are_spread_too(monkeypatch):
    monkeypatch.setattr(_shuffle, "BUCKET_BYTES", 5000)
    order = collect(lambda root: create(root, [b"a"] * 2000 + [b"b"] * 2000) | bt.ShuffleRecords(0))
    assert 900 < Counter(order[:2000])[b"a"] < 1100


def test_splitting_keeps_timestamps_and_shuffling_keeps_windows():
    def build(root):
        timed = create(root, range(30)) | beam.Map(
            lambda number: beam.window.TimestampedValue(b"%d" % number, number)
        )
        mixed = (
            (timed | bt.SplitExamples({"all": 1}))["all"]
            | beam.WindowInto(beam.window.FixedWindows(10))
            | bt.ShuffleRecords()
        )
        return mixed | "Where" >> beam.Map(
            lambda record, window=beam.DoFn.WindowParam: (int(record), int(window.start))
        )

    assert sorted(collect(build)) == [(number, number // 10 * 10) for number in range(30)]
