"""Our ExampleGens against TFX's. It needs a Python that has TFX."""

import os
from functools import partial

import apache_beam as beam
import pyarrow as pa
import pyarrow.parquet as pq
from apache_beam.options.pipeline_options import PipelineOptions
from tfx import v1 as tfx
from tfx.components import FileBasedExampleGen
from tfx.components.example_gen.custom_executors import parquet_executor
from tfx.types import standard_artifacts

import inputs
from beam_tfrecord.pipelines.example_gen import CsvExampleGen, Executor, ParquetExampleGen
from measuring import (
    LOCAL_RUNNER,
    Table,
    count_records,
    empty_pipeline,
    folder_bytes,
    fresh,
    in_turn,
    megabytes,
    pipeline,
    ratio,
)


def do(executor, component, folder: str, make_pipeline=pipeline) -> None:
    artifact = standard_artifacts.Examples()
    artifact.uri = fresh(folder)
    context = executor.Context(make_beam_pipeline_fn=make_pipeline)
    executor(context).Do({}, {"examples": [artifact]}, dict(component.exec_properties))


def _on_every_core() -> beam.Pipeline:
    flags = ["--direct_running_mode=multi_processing", f"--direct_num_workers={os.cpu_count()}"]
    return beam.Pipeline(options=PipelineOptions([LOCAL_RUNNER, *flags]))


def example_gen() -> Table:
    """TFX runs as it does by default, and in its best case: with a process for each core."""
    stock_ways = ["TFX", "times as fast", "TFX, on every core", "times as fast"]
    table = Table(["rows", "ours", *stock_ways, "size, ours / TFX", "floor: empty pipeline"])
    for rows, rounds in ((100_000, 3), (1_000_000, 1)):
        os.mkdir(fresh("in"))
        # Several row groups let the processes share the file.
        whole = pa.Table.from_batches([inputs.ints(rows)])
        pq.write_table(whole, "in/ints.parquet", row_group_size=rows // 2)
        own = partial(do, Executor, ParquetExampleGen("in"), "ours")
        stock = partial(do, parquet_executor.Executor, FileBasedExampleGen("in"), "stock")
        # Ours is short, so it runs between the others, and its median is taken.
        jobs = own, stock, own, partial(stock, _on_every_core), own, empty_pipeline
        first, alone, second, shared, third, empty = in_turn(*jobs, rounds=rounds)
        ours = sorted([first, second, third], key=lambda taken: taken.wall)[1]
        assert count_records("ours/Split-eval") == count_records("stock/Split-eval")
        sizes = " / ".join(megabytes(folder_bytes(folder)) for folder in ("ours", "stock"))
        ways = alone, ratio(ours, alone), shared, ratio(ours, shared)
        table.add(f"{rows:,}", ours, *ways, sizes, empty)
    return table


def csv_example_gen() -> Table:
    os.mkdir("in")
    inputs.ints().to_pandas().to_csv("in/ints.csv", index=False)
    table = Table(["measure", "ours", "stock", "times as fast", "size, ours / stock"])
    ours, stock = in_turn(
        *(
            partial(do, kind.EXECUTOR_SPEC.executor_class, kind("in"), folder)
            for kind, folder in ((CsvExampleGen, "ours"), (tfx.components.CsvExampleGen, "stock"))
        ),
        rounds=3,
    )
    assert count_records("ours/Split-eval") == count_records("stock/Split-eval")
    sizes = " / ".join(megabytes(folder_bytes(folder)) for folder in ("ours", "stock"))
    table.add("`Do`", ours, stock, ratio(ours, stock), sizes)
    return table
