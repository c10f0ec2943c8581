"""The jobs that runners.py times. `python runner_jobs.py NAME FLAG...` runs one in this folder.

It prints the job's seconds, and this process's peak memory before and after it. The workers run
in this process.
"""

import json
import sys
import time

import apache_beam as beam
import pyarrow as pa
from apache_beam.options.pipeline_options import PipelineOptions

import beam_tfrecord as bt
from measuring import peak_bytes


def _records(root: beam.Pipeline) -> beam.PCollection:
    return root | bt.ReadParquetBatches("in") | bt.RecordBatchToExamples()


def _peer(root: beam.Pipeline) -> beam.PCollection:
    from jobs import encode_with_tfx_bsl

    return (
        root
        | beam.io.ReadFromParquetBatched("./prepared/*")
        | beam.FlatMap(encode_with_tfx_bsl)
        | beam.io.WriteToTFRecord("./out/x", file_name_suffix=".gz", num_shards=4)
    )


def _with_a_part(batch: pa.RecordBatch) -> object:
    frame = batch.to_pandas()
    return frame.assign(part=frame["label"] % 4)


def _data_set(root: beam.Pipeline) -> beam.PCollection:
    options = {"shuffle": True, "partition_by": "part", "splits": {"train": 4, "eval": 1}}
    frames = root | bt.ReadTableBatches("in") | beam.Map(_with_a_part)
    return frames | bt.WriteDataset("out/x.gz", **options)


GRAPHS = {
    "empty": lambda root: root | beam.Impulse() | beam.Map(len),
    "by bundle": lambda root: _records(root) | bt.WriteToTFRecord("out/x.gz"),
    "steps to 4": lambda root: _records(root) | bt.WriteToTFRecord("out/x@4.gz"),
    "steps shuffled": lambda root: (
        _records(root) | bt.ShuffleRecords() | bt.WriteToTFRecord("out/x.gz")
    ),
    "to 4": lambda root: root | bt.ParquetToTFRecord("in", "out/x@4.gz"),
    "shuffled": lambda root: root | bt.ParquetToTFRecord("in", "out/x.gz", shuffle=True),
    "shuffled to 1": lambda root: root | bt.ParquetToTFRecord("in", "out/x@1.gz", shuffle=True),
    "small pages": lambda root: (
        root | bt.ParquetToTFRecord("small-pages", "out/x.gz", shuffle=True)
    ),
    "data set": _data_set,
    "peer": _peer,
}


def main() -> None:
    name, *flags = sys.argv[1:]
    del sys.argv[1:]  # TFX would parse them.
    root = beam.Pipeline(options=PipelineOptions(flags))
    # Imports are left out of the time, and those that a job does not need out of its memory.
    if name == "ExampleGen":
        from example_gen import Executor, ParquetExampleGen, do
    elif name == "peer":
        import jobs  # noqa: F401
    started, before = time.perf_counter(), peak_bytes("self")
    if name == "ExampleGen":
        do(Executor, ParquetExampleGen("in"), "out", lambda: root)
    else:
        with root:
            GRAPHS[name](root)
    print(json.dumps([time.perf_counter() - started, before, peak_bytes("self")]))


if __name__ == "__main__":
    main()
