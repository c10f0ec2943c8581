"""Writes a collection of records to TFRecord files."""

from dataclasses import replace
from functools import partial

import apache_beam as beam
from apache_beam.typehints.decorators import no_annotations
from typing_extensions import Unpack

from beam_tfrecord._conversion.job import Job, new_job
from beam_tfrecord._conversion.options import JobOptions
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files.shard_names import ShardNames
from beam_tfrecord._options import defaults_of, lists_options, with_defaults
from beam_tfrecord._output.destination import beam_names
from beam_tfrecord._output.options import OutputOptions, WriteOptions

from ._beam.blocks import BYTES_CODER, is_plain_bytes, to_keyed_blocks
from ._beam.deferred import PathOrProvider
from ._beam.element_lists import ANY_TIME
from ._beam.outputs import with_workarounds
from ._beam.readers import check_output
from ._beam.rounds import GraphJob
from ._beam.sink import in_global_window, write_and_publish
from ._beam.streaming import write_windows


class WriteToTFRecord(beam.PTransform):
    """Writes records to TFRecord files, and returns their paths. It can replace Beam's own.

    The files appear under their final names only when all of them are whole.

    Example:
      ```python
      paths = records | WriteToTFRecord("out/rides.tfrecord@4.zst")
      ```

    Args:
      file_path_prefix: The start of each path, or `name@N.ext` for exactly N shards.
      coder: Encodes each element. By default elements are bytes, and batches stay batches.
      file_name_suffix: The end of each path. The suffix of prefix and suffix together picks the
        codec: .gz, .zlib, .snappy, .zst, .bz2 or .xz.
      num_shards: The number of files, which are even. By default each bundle writes one.
      shard_name_template: What stands between prefix and suffix. Runs of S and N become the
        shard's number and the count; in streaming, W and V become the window. "" writes one
        file. Default: "-SSSSS-of-NNNNN", and "-W-SSSSS-of-NNNNN" in streaming.
      compression_type: A codec's name, for a path that has no codec suffix.
      triggering_frequency: For unbounded input, the seconds that each set of files covers.
        Without it the input's own windows are used.
      **options: How to compress and limit the files, and what to do with an earlier run's.
    """

    @lists_options(defaults_of(WriteOptions))
    def __init__(
        self,
        file_path_prefix: PathOrProvider,
        coder: beam.coders.Coder = BYTES_CODER,
        file_name_suffix: PathOrProvider = "",
        num_shards: int = 0,
        shard_name_template: str | None = None,
        compression_type: str = "auto",
        triggering_frequency: float | None = None,
        **options: Unpack[WriteOptions],
    ) -> None:
        super().__init__()
        if triggering_frequency is not None and triggering_frequency < 0:
            raise OptionError(f"triggering_frequency must not be negative: {triggering_frequency}.")
        self._coder, self._frequency = coder, triggering_frequency
        given = {**options, "num_shards": num_shards, "compression_type": compression_type}
        settings = with_defaults(JobOptions, with_defaults(OutputOptions, given))
        naming = partial(beam_names, shard_name_template)
        self._job = GraphJob.of(naming, [file_path_prefix, file_name_suffix], settings, _new_job)

    def display_data(self) -> dict[str, object]:
        shown, destination = self._job.display_data(), self._job.job.destination
        codec = "by the path" if self._job.late else destination.compression.codec
        return {"path": shown["output"], "shards": shown["shards"], "compression": codec}

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        records, job = elements, self._job.applied_to(elements.pipeline)
        if not is_plain_bytes(self._coder):
            records = elements | "Encode" >> beam.Map(_encode, self._coder).with_output_types(bytes)
        if elements.is_bounded:
            check_output(job, elements)
            blocks = in_global_window(to_keyed_blocks(records, ANY_TIME))
            return with_workarounds(self, write_and_publish(blocks, job))
        if not job.job.destination.may_replace:
            raise OptionError(
                'In streaming a retry finds its own file, so if_exists cannot be "error".'
            )
        return with_workarounds(self, write_windows(records, job, self._frequency))


def _new_job(names: ShardNames, options: JobOptions) -> Job:
    # As in Beam, a bundle's file may be of any size.
    return replace(new_job(names, options, reads_input=False), rolls_over=False)


@no_annotations
def _encode(element: object, coder: beam.coders.Coder) -> bytes:
    return bytes(coder.encode(element))
