"""What many tests need: pipelines, files, and TFRecord framing that shares no code with ours."""

import glob
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from apache_beam.metrics import MetricsFilter
from apache_beam.options.pipeline_options import PipelineOptions

import beam_tfrecord as bt
from beam_tfrecord._codecs.zstd import ZstdCompressor

ROOT = Path(__file__).resolve().parents[2]
COMMAND = str(Path(sys.executable).with_name("beam-tfrecord"))
LOCAL_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
SUFFIXES = ["", ".gz", ".zlib", ".snappy", ".zst", ".bz2", ".xz"]
ARROW = int(pa.__version__.split(".")[0])


def needs_arrow(version):
    return pytest.mark.skipif(version > ARROW, reason=f"pyarrow has this from version {version}")


def pipeline(*flags):
    return beam.Pipeline(options=PipelineOptions([f"--runner={LOCAL_RUNNER}", *flags]))


_collected = {}


def _collect(element, name):
    _collected[name].append(element)


def run(build, *flags):
    """Runs `build(pipeline)`. Gives what it returns as lists, in the same shape, and counters."""
    root = pipeline(*flags)
    built = build(root)
    if isinstance(built, dict):
        outputs = built
    else:
        outputs = dict(enumerate(built if isinstance(built, tuple) else [built]))
    for name, output in outputs.items():
        _collected[name] = []
        output | f"Collect{name}" >> beam.Map(_collect, name)
    result = root.run()
    result.wait_until_finish()
    counters = {}
    for counter in result.metrics().query(MetricsFilter().with_namespace("beam_tfrecord"))[
        "counters"
    ]:
        counters[counter.key.metric.name] = (
            counters.get(counter.key.metric.name, 0) + counter.result
        )
    lists = {name: _collected.pop(name) for name in outputs}
    if isinstance(built, dict):
        return lists, counters
    return tuple(lists.values()) if isinstance(built, tuple) else lists[0], counters


def collect(build, *flags):
    return run(build, *flags)[0]


def create(root, elements, label="Create"):
    return root | label >> beam.Create(elements, reshuffle=False)


def through(rows, transform):
    return collect(lambda root: create(root, [0]) | beam.FlatMap(lambda _: rows) | transform)


def command(*words, **options):
    return subprocess.run(
        [COMMAND, *map(str, words)], capture_output=True, text=True, timeout=300, **options
    )


def masked_crc(data):
    crc = google_crc32c.value(bytes(data))
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(length):
    packed = struct.pack("<Q", length)
    return packed + masked_crc(packed)


def frame(records):
    return b"".join(header(len(record)) + record + masked_crc(record) for record in records)


def zstd_frames(records, frame_bytes, **sizes):
    """A file as our writer makes it, but with frames of this size."""
    pieces = []
    compressor = ZstdCompressor(lambda data: pieces.append(bytes(data)), 3, 1, frame_bytes, **sizes)
    compressor.add(pa.array(records, pa.large_binary()))
    compressor.finish()
    return b"".join(pieces)


def save(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    return str(path)


def flip(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


def parquet(path, columns, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        columns if isinstance(columns, pa.Table) else pa.table(columns), str(path), **options
    )
    return str(path)


def examples(path, **columns):
    with bt.TFRecordWriter(path) as writer:
        writer.write_batch(bt.encode_examples(pa.table(columns)))
    return path


def tree(folder="."):
    """Everything under a folder, hidden files and empty folders too."""
    found = []
    for parent, folders, files in os.walk(folder):
        names = files if files or folders or parent == str(folder) else [""]
        found += [os.path.relpath(os.path.join(parent, name), folder) for name in names]
    return sorted(found)


def by_tensorflow(pattern, compression_type=""):
    import tensorflow as tf

    paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern))
    assert paths
    batches = tf.data.TFRecordDataset(paths, compression_type).batch(4096).as_numpy_iterator()
    return [record for batch in batches for record in batch]


def dataflow_flags(package):
    """A dry run. With an endpoint on localhost, Beam looks for no bucket and no credentials."""
    return [
        "--runner=DataflowRunner",
        "--dry_run=True",
        "--no_auth",
        "--project=none",
        "--region=us-central1",
        "--dataflow_endpoint=http://localhost:1",
        "--temp_location=temporary",
        "--staging_location=staging",
        f"--extra_package={package if os.path.exists(package) else save(package, b'')}",
    ]


JOB_FLAGS = ["--split=train=3,eval=1", "--shuffle", "--max-records-per-shard=5000"]


def distributed_input():
    """Several files and row groups. Gives the folder, and the records that it must become."""
    table = pa.table({"id": range(20_000), "text": [f"row {number}" for number in range(20_000)]})
    for part in range(4):
        parquet(
            f"in/part-{part}.parquet", table[5000 * part : 5000 * (part + 1)], row_group_size=1000
        )
    return os.path.abspath("in"), sorted(bt.encode_examples(table).to_pylist())


def assert_round_trip(*flags):
    """Converts with a split and a shuffle, reads that back in a pipeline, and compares."""
    folder, expected = distributed_input()
    here = os.getcwd()
    result = command("convert", folder, f"{here}/o/x.zst", *JOB_FLAGS, *flags)
    assert result.returncode == 0 and result.stdout.startswith("Wrote 20,000 rows"), result.stderr
    assert sorted(bt.read_records("o")) == expected != list(bt.read_records("o"))
    assert 4700 < len(list(bt.read_records("o/eval"))) < 5300
    schema = pq.read_schema("in/part-0.parquet")
    with pipeline(*flags) as root:
        batches = (
            root
            | bt.ReadFromTFRecord(f"{here}/o", redistribute=True)
            | bt.ExamplesToRecordBatches(schema)
        )
        batches | bt.RecordBatchToExamples() | bt.WriteToTFRecord(f"{here}/back/x@3.gz")
    assert sorted(by_tensorflow("back/*", "GZIP")) == expected and len(tree("back")) == 3


def side_by_side(script, environments):
    """Runs a script once for each environment, and returns the JSON that each prints last."""
    path, pipe = save("script.py", script.encode()), subprocess.PIPE
    started = [
        subprocess.Popen([sys.executable, path], env=os.environ | own, stdout=pipe, text=True)
        for own in environments
    ]
    try:
        return [json.loads(own.communicate(timeout=200)[0].splitlines()[-1]) for own in started]
    finally:
        for own in started:
            own.kill()
