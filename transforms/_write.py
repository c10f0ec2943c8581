"""Writes TFRecord files."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import apache_beam as beam

from beam_tfrecord._checks import check_count
from beam_tfrecord._codecs.choice import Compression, codec_for_path
from beam_tfrecord._errors import OptionError
from beam_tfrecord._files import storage
from beam_tfrecord._files.shard_names import DEFAULT_TEMPLATE, ShardNames
from beam_tfrecord._files.staging import new_token
from beam_tfrecord._output.publishing import Output

from ._beam.blocks import numbered, to_blocks
from ._beam.deferred import Deferred, PathOrProvider
from ._beam.gather import ANY_TIME
from ._beam.sink import finalize, write_blocks
from ._beam.streaming import write_windows
from ._read import BYTES_CODER

IfExists = Literal["overwrite", "replace", "error"]


@dataclass(frozen=True)
class OutputOptions:
    """All that describes an output but its path, which a template learns later."""

    num_shards: int = 0
    compression_type: str = "auto"
    compression_level: int | None = None
    default_compression: str = "none"
    compression_threads: int | None = None
    max_records_per_shard: int | None = None
    max_bytes_per_shard: int | None = None
    skip_if_empty: bool = False
    if_exists: str = "overwrite"
    template: str | None = None
    token: str = field(default_factory=new_token)

    def __post_init__(self) -> None:
        check_count("num_shards", self.num_shards, least=0)

    def at(self, names: ShardNames) -> Output:
        if names.count and self.num_shards not in (0, names.count):
            raise OptionError(
                f"{names.unsharded}: the path asks for {names.count} shards, and num_shards "
                f"for {self.num_shards}."
            )
        templated = names.prefix + names.template + names.suffix  # It may end in a suffix too.
        compression = Compression.for_path(
            names.unsharded if codec_for_path(templated) == "none" else templated,
            self.compression_type,
            self.compression_level,
            self.default_compression,
            self.compression_threads,
        )
        # Beam's U stands for a number that no other run has.
        names = replace(
            names, count=names.count or int(self.num_shards), fields={"U": str(int(self.token, 16))}
        )
        return Output(
            names,
            compression,
            self.max_records_per_shard,
            self.max_bytes_per_shard,
            self.skip_if_empty,
            self.if_exists,
            self.token,
        )

    def named_as_beam_does(self, prefix: str, suffix: str) -> list[Output]:
        prefix = storage.as_path(prefix)
        names = ShardNames.from_spec(prefix)
        if names is not None:
            if self.template not in (None, DEFAULT_TEMPLATE):
                raise OptionError(
                    f"{prefix}: name@N.ext and shard_name_template contradict each other."
                )
            return [self.at(replace(names, suffix=names.suffix + suffix))]
        if self.template == "":
            return [replace(self, num_shards=1).at(ShardNames(prefix, suffix, ""))]
        return [self.at(ShardNames(prefix, suffix, self.template or DEFAULT_TEMPLATE))]


class WriteToTFRecord(beam.PTransform):
    """Writes records to TFRecord files, and returns their paths. A drop-in for Beam's.

    A file appears under its final name only when it is whole, and all files of the job are.

    Args:
      file_path_prefix: The start of each path, or `name@N.ext` for exactly N shards.
      coder: Encodes each element. By default elements are bytes, and batches stay batches.
      file_name_suffix: The end of each path. The suffix of prefix and suffix together picks the
        codec: .gz, .zlib, .snappy, .zst, .bz2 or .xz.
      num_shards: The number of files, which costs a shuffle. By default each bundle writes one.
      shard_name_template: What stands between prefix and suffix. Runs of S and N become the
        shard's number and the count; in streaming, W and V become the window. "" writes one
        file. Default: "-SSSSS-of-NNNNN", and "-W-SSSSS-of-NNNNN" in streaming.
      compression_type: A codec's name, for a path that has no codec suffix.
      triggering_frequency: For unbounded input, the seconds that each set of files covers.
        Without it the input's own windows are used.
      compression_level: The codec's level.
      default_compression: The codec when neither the suffix nor `compression_type` gives one.
      compression_threads: Threads for each open file. Default: one for each core, up to 8. Pass
        1 where workers use every core already. The bytes do not depend on it.
      max_records_per_shard: Starts a new file after so many records.
      max_bytes_per_shard: Starts a new file before so many bytes, counted before compression.
      skip_if_empty: Whether to write no file, in place of an empty one, if there are no records.
      if_exists: What happens to an earlier run's shards. "overwrite" replaces those of the same
        names, "replace" then removes the others too, and "error" refuses to run.
    """

    def __init__(
        self,
        file_path_prefix: PathOrProvider,
        coder: beam.coders.Coder = BYTES_CODER,
        file_name_suffix: PathOrProvider = "",
        num_shards: int = 0,
        shard_name_template: str | None = None,
        compression_type: str = "auto",
        triggering_frequency: float | None = None,
        *,
        compression_level: int | None = None,
        default_compression: str = "none",
        compression_threads: int | None = None,
        max_records_per_shard: int | None = None,
        max_bytes_per_shard: int | None = None,
        skip_if_empty: bool = False,
        if_exists: IfExists = "overwrite",
    ) -> None:
        super().__init__()
        options = OutputOptions(
            num_shards or 0,
            compression_type,
            compression_level,
            default_compression,
            compression_threads,
            max_records_per_shard,
            max_bytes_per_shard,
            skip_if_empty,
            if_exists,
            shard_name_template,
        )
        if triggering_frequency is not None and triggering_frequency < 0:
            raise OptionError(f"triggering_frequency must not be negative: {triggering_frequency}.")
        self._coder, self._frequency = coder, triggering_frequency
        self._outputs = Deferred(options.named_as_beam_does, file_path_prefix, file_name_suffix)
        # A path that is not known yet has a stand-in, so that the other arguments are checked now.
        [self._output] = (
            self._outputs.get()
            if self._outputs.is_known
            else replace(options, compression_level=None).named_as_beam_does("output", "")
        )

    def display_data(self) -> dict[str, Any]:
        codec = self._output.compression.codec if self._outputs.is_known else "by the path"
        return {
            "path": str(self._outputs),
            "shards": self._output.names.count,
            "compression": codec,
        }

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        records, shards = elements, self._output.names.count
        if type(self._coder) is not beam.coders.BytesCoder:
            records = elements | "Encode" >> beam.Map(_encode, self._coder)
        if not elements.is_bounded:
            if self._output.if_exists == "error":
                raise OptionError(
                    'In streaming a retry rewrites its file, so if_exists cannot be "error".'
                )
            return write_windows(records, self._outputs, shards, self._frequency, self)
        if self._outputs.is_known:
            self._output.check_before_work()
        blocks = numbered(to_blocks(records, ANY_TIME), self)
        if not blocks.windowing.is_default():
            blocks |= "JoinWindows" >> beam.WindowInto(beam.window.GlobalWindows())
        return finalize(write_blocks(blocks, self._outputs, shards), self._outputs)


def _encode(element: Any, coder: beam.coders.Coder) -> bytes:
    return bytes(coder.encode(element))
