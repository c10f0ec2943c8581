"""Mixes a collection of records."""

import os
from dataclasses import replace

import apache_beam as beam
from apache_beam.transforms.trigger import DefaultTrigger

from beam_tfrecord._conversion.job import new_job
from beam_tfrecord._conversion.options import JobOptions
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._options import with_defaults

from ._beam.applying import with_workarounds
from ._beam.blocks import from_blocks, to_blocks, to_keyed_blocks
from ._beam.counters import count
from ._beam.gather import ANY_TIME
from ._beam.grouped_shuffle import measured, scatter_and_permute, warn_of_unused_folder
from ._beam.rounds import placed
from ._beam.runners import keeps_buckets_in_files, shared_temporary_folder
from ._beam.spilled_shuffle import shuffle_in_files

# Stands in for an output, of which a job that only shuffles has none.
_NO_OUTPUT = ShardNames("/ShuffleRecords")


class ShuffleRecords(beam.PTransform):
    """Mixes records uniformly within each window.

    A PCollection has no order, so the mix shows in what the next step, such as `WriteToTFRecord`,
    receives. The records wait in temporary files, and a worker holds a few buckets of about 64 MB.
    They get the timestamp of their window's end, so assign windows first.

    Example:
      ```python
      records | ShuffleRecords(seed=0) | WriteToTFRecord("out/mixed.tfrecord.gz")
      ```

    Args:
      seed: Makes the order repeatable, for as long as the runner forms the same bundles.
      shuffle_folder: Where the records wait, uncompressed. All workers must see it. By default it
        is the system's temporary folder in a local run, and else `--temp_location`. With neither,
        on Dataflow, in streaming and under a trigger, the records pass through the runner's
        GroupByKey.
    """

    def __init__(
        self, seed: int | None = None, *, shuffle_folder: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__()
        given = {"shuffle": True, "seed": seed, "shuffle_folder": shuffle_folder}
        self._options = with_defaults(JobOptions, given)
        new_job(_NO_OUTPUT, self._options)  # It checks them.

    def display_data(self) -> dict[str, str]:
        return {"seed": str(self._options["seed"])}

    def expand(self, records: beam.PCollection) -> beam.PCollection:
        windows = records.windowing.windowfn
        is_endless = not records.is_bounded and isinstance(windows, beam.window.GlobalWindows)
        if is_endless or windows.is_merging():
            raise OptionError(
                "ShuffleRecords must know each window's size. Use fixed windows, or bounded input."
            )
        job = replace(placed(new_job(_NO_OUTPUT, self._options), records.pipeline), counter=count)
        folder = job.shuffle_folder or shared_temporary_folder(records.pipeline)
        # Another trigger may fire several times for a window, and its handles must be read once.
        fires_once = records.is_bounded and records.windowing.triggerfn == DefaultTrigger()
        if fires_once and keeps_buckets_in_files(records.pipeline, folder is not None):
            mixed = shuffle_in_files(
                to_blocks(records, ANY_TIME), replace(job, shuffle_folder=folder)
            )
        else:
            warn_of_unused_folder(job)
            blocks = measured(to_keyed_blocks(records, ANY_TIME), job.sizes.largest_bucket)
            mixed = scatter_and_permute(blocks, job.seed) | "DropKeys" >> beam.Values()
        return with_workarounds(self, from_blocks(mixed))
