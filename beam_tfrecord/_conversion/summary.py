"""What tasks learn about the rows, which each round hands on until the job is published."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from beam_tfrecord._arrow.schemas import schema_to_try
from beam_tfrecord._dataset.evidence import manifest_for, schema_of
from beam_tfrecord._errors import DataError
from beam_tfrecord._example.descriptions import described_leaves, merged_description
from beam_tfrecord._example.field_metadata import Encoding, Lengths, common_lengths
from beam_tfrecord._example.rounding import Rounding
from beam_tfrecord._output.catalog import refreshing
from beam_tfrecord._output.destination import Destination
from beam_tfrecord._output.earlier_runs import misfit
from beam_tfrecord._output.manifest import Manifest


@dataclass(frozen=True)
class Summary:
    """What is known of some records: their schema, and what encoding has shown of them."""

    left_out: int = 0  # rows that met no split's condition
    # The features that every record has. None if there are no records, or no need to know.
    complete: Lengths | None = None
    description: pa.Schema | None = None  # of the records, with their `Encoding`
    # The columns of real floats, as opposed to pandas' floats for integers with nulls.
    real_floats: frozenset[str] = frozenset()
    # The features whose empty lists were written with no kind, as their batch did not show one.
    kindless: frozenset[str] = frozenset()
    rounding: Rounding = field(default_factory=Rounding)

    @classmethod
    def total(cls, summaries: Iterable["Summary"]) -> "Summary":
        """Adds summaries up. Raises DataError if no schema fits the records of all."""
        total = cls()
        for summary in summaries:
            floats = total.real_floats | summary.real_floats
            total = cls(
                total.left_out + summary.left_out,
                common_lengths(total.complete, summary.complete),
                _merged(total.description, summary.description, floats),
                floats,
                total.kindless | summary.kindless,
                total.rounding | summary.rounding,
            )
        for leaf in described_leaves(total.schema) if total.kindless else ():
            if leaf.kind and leaf.name in total.kindless:
                cause = f'"{leaf.name}" has only empty lists in some, which would read as nulls'
                raise _types_differ(cause, total.schema, total.schema, total.real_floats)
        return total

    @property
    def schema(self) -> pa.Schema:
        """The description, with the features that have turned out to be in every record."""
        schema = pa.schema([]) if self.description is None else self.description
        encoding = Encoding.of(schema)
        known = encoding.complete_features if self.complete is None else self.complete
        return encoding.with_complete(known).attached_to(schema)

    def manifest(self, destination: Destination, old: Manifest | None) -> Manifest:
        """Returns a manifest, without files, of these records and of those that `old` lists."""
        schema = self.schema
        if old is not None:
            try:
                before = schema_of(old)
                has_columns = {
                    len(side) > len(old.partition_by) for side in (before, schema) if side
                }
                if len(has_columns) > 1 and any(file.records for file in old.files):
                    raise DataError(
                        "only one side describes its records. For this run's, pass manifest=True "
                        f"(--manifest), and for the earlier ones run {refreshing(old.root)}"
                    )
                schema = merged_description(before, schema) if len(schema) else before
            except DataError as error:
                raise misfit(old.path, str(error), "cast, --cast; schema, --schema") from None
            if self.complete is None:  # No new record can lack a feature.
                schema = (
                    Encoding.of(schema).with_complete(old.complete_features).attached_to(schema)
                )
        return manifest_for(destination.manifest_path, schema, destination.partition_by)


def _merged(
    first: pa.Schema | None, second: pa.Schema | None, real_floats: frozenset[str]
) -> pa.Schema | None:
    if first is None or second is None:
        return second if first is None else first
    try:
        return merged_description(first, second)
    except DataError as error:
        raise _types_differ(f"from one to another, {error}", first, second, real_floats) from None


def _types_differ(
    cause: str, first: pa.Schema, second: pa.Schema, floats: frozenset[str]
) -> DataError:
    return DataError(
        f"The batches differ in their types: {cause}.\nNothing was published. "
        f"Give them one type, or pass a schema.{schema_to_try(first, second, floats)}"
    )
