"""Lets the step after a reader learn which file and row each batch came from.

Users get plain RecordBatches. The collection that they get remembers the one before it, whose
elements still have their origins. A transform that is applied straight to it can read that one
in its place. After any other step the link is gone, as it must be: that step may move rows.
"""

import apache_beam as beam
import pyarrow as pa
from apache_beam.typehints.decorators import no_annotations

from beam_tfrecord._arrow.origin import Batch

_LINK = "_beam_tfrecord_with_origins"


def drop_origins(batches: beam.PCollection) -> beam.PCollection:
    """Turns a collection of `Batch` into one of RecordBatches."""
    plain = batches | "DropOrigins" >> beam.Map(_rows).with_output_types(pa.RecordBatch)
    setattr(plain, _LINK, batches)
    return plain


def with_origins(elements: beam.PCollection) -> beam.PCollection:
    """Returns the collection of `Batch` that these elements are made from, or else themselves."""
    return getattr(elements, _LINK, elements)


@no_annotations
def _rows(batch: Batch) -> pa.RecordBatch:
    return batch.data
