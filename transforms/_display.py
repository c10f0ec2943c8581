"""Display data for the Dataflow console."""

from functools import partial

import apache_beam as beam


def described(step: beam.ParDo, owner: beam.PTransform) -> beam.ParDo:
    """Gives a step its transform's display data, which Beam drops from composites on submission."""
    step.fn.display_data = partial(dict, owner.display_data())
    return step
