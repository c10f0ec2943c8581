"""Prepares the collections that a transform's `expand` returns."""

from typing import Any, TypeAlias

import apache_beam as beam
import pyarrow as pa
from apache_beam.typehints import typehints

from beam_tfrecord import _beam_workarounds as workarounds

from .blocks import RecordBatchCoder

# What `expand` returns if that may be a `GoodAndBad` or a dict. Beam reads its annotation, and
# logs a warning for any real type but one PCollection.
SeveralOutputs: TypeAlias = Any


def with_workarounds(transform: beam.PTransform, output: beam.PCollection) -> beam.PCollection:
    """Applies our workarounds for Beam's faults, and returns `output` as it is.

    Every public transform's `expand` ends by calling this.
    """
    workarounds.stop_timed_flushes()
    workarounds.replace_pickling(pa.RecordBatch, RecordBatchCoder)
    workarounds.keep_display_data(output, transform.display_data())
    workarounds.give_workers_the_options(output.pipeline.runner)
    return output


def apply_tagged(
    elements: beam.PCollection, label: str, step: beam.ParDo, **output_types: object
) -> list[beam.PCollection]:
    """Applies a step, and returns an output for each keyword, with that element type.

    The first keyword names the untagged output. A type hint on the step itself would not do: Beam
    holds tagged outputs to it too when it checks types at run time, and gives them no coder but
    pickle.
    """
    main, *tags = output_types
    outputs = elements | label >> step.with_output_types(Any).with_outputs(*tags, main=main)
    for tag, element_type in output_types.items():
        outputs[tag].element_type = typehints.normalize(element_type)
    return [outputs[tag] for tag in output_types]
