import hashlib

import pyarrow as pa
import pytest
from tensorflow.core.example import example_pb2

import beam_tfrecord as bt
import oracle
from helpers import collect, create, parquet

WEIGHTS = {"train": 5, "eval": 2, "test": 3}
TABLE = pa.table(
    {"id": range(600), "user": [f"u{number % 40}" for number in range(600)], "day": [0, 1, 2] * 200}
)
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
    with pytest.raises(bt.DataError, match=f'split key "k", .*{message}'):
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
