"""Runs conversions through their public names, with sizes that a test chooses."""

from unittest.mock import patch

import pyarrow as pa

import beam_tfrecord as bt
from beam_tfrecord._conversion import job
from beam_tfrecord._conversion.conversion import Conversion
from helpers import collect


def sized(sizes):
    """Jobs that are made in this block plan by these sizes, wherever they run."""
    return patch.object(job, "SIZES", sizes or job.SIZES)


def on_threads(pattern, output, sizes=None, workers=2, **options):
    with sized(sizes), patch("beam_tfrecord._supervisor.usable_cores", lambda: workers):
        data = bt.convert(pattern, output, **{"if_exists": "overwrite", **options})
    return [file.path for file in data.files]


def as_transform(pattern, output, sizes=None, **options):
    with sized(sizes):
        return bt.TableToTFRecord(pattern, output, **options)


def on_beam(pattern, output, sizes=None, flags=(), **options):
    return collect(lambda root: root | as_transform(pattern, output, sizes, **options), *flags)


def inputs_and_job(pattern, output, sizes=None, **options):
    """For tests that step in between the rounds of a job."""
    with sized(sizes):
        conversion = Conversion.of(pattern, output, {"if_exists": "overwrite", **options})
    return conversion.open_inputs(), conversion.job


def ids(paths, **options):
    schema = pa.schema([("id", pa.int64())])
    return bt.decode_examples(list(bt.read_records(paths, **options)), schema)["id"].to_pylist()
