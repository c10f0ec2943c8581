"""Splits Examples into train, eval and so on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._example.splitter import Splitter

from ._beam.blocks import Block, from_blocks, to_blocks
from ._beam.element_lists import EXACT_TIMES
from ._beam.metrics import count
from ._beam.outputs import SeveralOutputs, apply_tagged, with_workarounds


class SplitExamples(beam.PTransform):
    """Splits serialized Examples by TFX's rule, and returns a dict of PCollections.

    A record's split depends only on the SHA-256 of its key: never on a batch, run or version.

    Example:
      ```python
      splits = records | SplitExamples({"train": 2, "eval": 1}, key="user_id")
      splits["train"] | WriteToTFRecord("out/train/data.tfrecord.gz")
      ```

    Args:
      splits: Each split's name and weight, such as `{"train": 2, "eval": 1}`. The order counts.
      key: The int64 or bytes feature to hash, or several. Records with equal keys share a
        split. By default the record's bytes are hashed.
    """

    def __init__(self, splits: Mapping[str, int], key: str | Sequence[str] | None = None) -> None:
        super().__init__()
        self._splitter = Splitter.of(splits, key)

    def display_data(self) -> dict[str, str]:
        return {"splits": self._splitter.describe()}

    def expand(self, records: beam.PCollection) -> SeveralOutputs:
        names = self._splitter.names
        # The tags are numbers, because a split's name could be one that Beam keeps for itself.
        tags = {f"split{index}": Block for index in range(len(names))}
        blocks = to_blocks(records, EXACT_TIMES)
        assigning = beam.FlatMap(_split, self._splitter)
        _, *splits = apply_tagged(blocks, "Assign", assigning, unused=Any, **tags)
        return {
            name: with_workarounds(self, from_blocks(blocks, f"Emit[{name}]"))
            for name, blocks in zip(names, splits, strict=True)
        }


@no_annotations
def _split(block: Block, splitter: Splitter) -> Iterator[TaggedOutput]:
    for index, records in enumerate(splitter.split(block.records)):
        count(f"records_in_{splitter.names[index]}", len(records))
        if len(records):
            yield TaggedOutput(f"split{index}", Block(records))
