import uuid

import apache_beam as beam
import pyarrow as pa
import pytest

import beam_tfrecord as bt
from helpers import collect, create, flip, frame, run, save, zstd_frames

RECORDS = [b"%05d" % number for number in range(2000)]


def ours(path, records=RECORDS):
    with bt.TFRecordWriter(path) as writer:
        writer.write_batch(records)
    return path


@pytest.mark.parametrize("suffix", ["", ".gz", ".deflate", ".bz2", ".zst", ".xz"])
def test_beams_files_are_read(suffix):
    paths = collect(
        lambda root: (
            create(root, RECORDS)
            | beam.io.WriteToTFRecord("./x", file_name_suffix=suffix, num_shards=2)
        )
    )
    assert len(paths) == 2
    assert sorted(collect(lambda root: root | bt.ReadFromTFRecord(f"x@2{suffix}"))) == RECORDS


@pytest.mark.parametrize(
    ("path", "ranges"), [("x", range(8, 12)), ("x.zst", range(8, 12)), ("x.gz", [1])]
)
def test_a_large_file_is_split_wherever_that_is_certain(path, ranges):
    save(path, zstd_frames(RECORDS, 500)) if path.endswith(".zst") else ours(path)
    records, counters = run(lambda root: root | bt.ReadFromTFRecord(path, split_bytes=4200))
    assert sorted(records) == RECORDS
    assert counters["ranges_read"] in ranges and counters["records_read"] == len(RECORDS)


@pytest.mark.parametrize("redistribute", [False, True])
def test_batches_stay_whole_from_file_to_file(redistribute):
    read = bt.ReadFromTFRecord(ours("x.gz"), redistribute=redistribute)
    paths, counters = run(lambda root: root | read | bt.WriteToTFRecord("y"))
    assert counters["batches_written"] == 1
    assert list(bt.read_records(paths)) == RECORDS


def test_redistribution_spreads_one_gzip_file_over_the_workers():
    ours("x.gz", [bytes(1 << 20)] * 80)
    flags = "--direct_num_workers=2", "--direct_running_mode=multi_threading"

    class Worker(beam.DoFn):
        def start_bundle(self):
            self.bundle = uuid.uuid4().hex

        def process(self, _):
            yield self.bundle

    for redistribute, workers in [(False, 1), (True, 2)]:
        read = bt.ReadFromTFRecord("x.gz", redistribute=redistribute)
        bundles = collect(lambda root, read=read: root | read | beam.ParDo(Worker()), *flags)
        assert len(bundles) == 80 and len(set(bundles)) == workers


def test_read_all_takes_patterns_and_can_name_the_files():
    ours("a.gz", [b"1"]), ours("d/b.zst", [b"2"])
    read = bt.ReadAllFromTFRecord(beam.coders.StrUtf8Coder(), with_filename=True)
    assert sorted(collect(lambda root: create(root, ["*.gz", "d", "nothing*"]) | read)) == [
        ("a.gz", "1"),
        ("d/b.zst", "2"),
    ]


def test_no_match_is_an_error_unless_validation_is_off():
    with pytest.raises(OSError, match="no data files match"):
        bt.ReadFromTFRecord("x*")
    assert collect(lambda root: root | bt.ReadFromTFRecord("x*", validate=False)) == []
    with pytest.raises(bt.OptionError, match="Unknown codec"):
        bt.ReadAllFromTFRecord(compression_type="gzpi")


def test_damage_fails_the_job_or_goes_to_the_second_output():
    save("x", flip(frame(RECORDS), 21 * 7 + 13)[:-1])
    with pytest.raises(bt.DamageError, match="x: record 7, offset 147: the record's CRC is wrong"):
        collect(lambda root: root | bt.ReadFromTFRecord("x"))
    (good, bad), counters = run(
        lambda root: root | bt.ReadFromTFRecord("x", skip_damaged=True, split_bytes=5000)
    )
    assert sorted(good) == RECORDS[:7] + RECORDS[8:-1]
    assert sorted(loss[:3] for loss in bad) == [("x", 7, 147), ("x", 1999, 41979)]
    assert counters["damage_skipped"] == 2


def test_every_decoded_batch_has_the_schema():
    (
        ours("a", bt.encode_examples(pa.table({"a": [1]}))),
        ours("b", bt.encode_examples(pa.table({"b": ["x"]}))),
    )
    schema = pa.schema([("b", pa.string()), ("a", pa.int8())])
    batches = collect(
        lambda root: (
            root
            | bt.ReadFromTFRecord("a,b")
            | bt.ExamplesToRecordBatches(schema)
            | beam.Reshuffle()
        )
    )
    assert sorted(pa.Table.from_batches(batches, schema).to_pylist(), key=str) == [
        {"b": "x", "a": None},
        {"b": None, "a": 1},
    ]
