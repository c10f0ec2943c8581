"""Mixes a collection of records."""

import apache_beam as beam

from beam_tfrecord._checks import check_count
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._errors import OptionError

from ._beam.applying import with_workarounds
from ._beam.grouped_shuffle import shuffle_records


class ShuffleRecords(beam.PTransform):
    """Mixes records uniformly within each window.

    A PCollection has no order, so the mix shows in what the next step, such as `WriteToTFRecord`,
    receives. The records pass through the runner's GroupByKey, and a worker holds one bucket of
    about 128 MB at a time. They get the timestamp of their window's end, so assign windows first.

    Example:
      ```python
      records | ShuffleRecords(seed=0) | WriteToTFRecord("out/mixed.tfrecord.gz")
      ```

    Args:
      seed: Makes the order repeatable, for as long as the runner forms the same bundles.
    """

    def __init__(self, seed: int | None = None) -> None:
        super().__init__()
        check_count("seed", seed, least=0)
        self._seed = seed

    def display_data(self) -> dict[str, str]:
        return {"seed": str(self._seed)}

    def expand(self, records: beam.PCollection) -> beam.PCollection:
        windows = records.windowing.windowfn
        is_endless = not records.is_bounded and isinstance(windows, beam.window.GlobalWindows)
        if is_endless or windows.is_merging():
            raise OptionError(
                "ShuffleRecords must know each window's size. Use fixed windows, or bounded input."
            )
        return with_workarounds(self, shuffle_records(records, self._seed, Sizes().largest_bucket))
