"""An artifact's payload format, which tells later components how to parse its records."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import Records
from beam_tfrecord._conversion.routes import CopyRoute, TableRoute
from beam_tfrecord._conversion.summary import Summary
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._errors import OptionError, RowError
from beam_tfrecord._example.decode import first_other_message, parse
from beam_tfrecord._example.field_metadata import Encoding

from .stock_splits import RecordHashRoute, RowHashRoute


class Payload(Enum):
    """Each format can hold the records of those before it. The values are TFX's names."""

    EXAMPLE = "FORMAT_TF_EXAMPLE"
    SEQUENCE_EXAMPLE = "FORMAT_TF_SEQUENCE_EXAMPLE"
    PROTO = "FORMAT_PROTO"


def widest(payloads: list[Payload]) -> Payload:
    return max(payloads, key=list(Payload).index)


def payload_of(data: Dataset) -> Payload:
    """Returns the format of a data set's records, going by its manifest or else its first batch."""
    if data.is_described and Encoding.of(data.description().schema).sequence_columns:
        return Payload.SEQUENCE_EXAMPLE
    first = data.first_records()
    for payload in Payload.EXAMPLE, Payload.SEQUENCE_EXAMPLE:
        if _first_misfit(payload, first) is None:
            return payload
    return Payload.PROTO


def keeping_to(payload: Payload, route: TableRoute, folder_columns: Collection[str]) -> TableRoute:
    """Returns a route that hashes records as this format, and fails on any of another."""
    if payload is Payload.EXAMPLE and route.mapping.sequence_columns:
        raise OptionError(
            "The records are tf.SequenceExamples, and later components would lose their feature "
            f"lists.\nPass output_data_format={Payload.SEQUENCE_EXAMPLE.value}."
        )
    if payload is Payload.PROTO or isinstance(route, RowHashRoute):
        return route
    has_lists = payload is Payload.SEQUENCE_EXAMPLE
    if isinstance(route, CopyRoute):
        return _CheckedCopy(**vars(route), has_feature_lists=has_lists)
    unhashed = frozenset(route.mapping.rename.get(name, name) for name in folder_columns)
    return RecordHashRoute(**vars(route), has_feature_lists=has_lists, unhashed=unhashed)


@dataclass(frozen=True)
class _CheckedCopy(RecordHashRoute, CopyRoute):
    def records_of(self, batch: Batch) -> tuple[Records, Summary]:
        records, summary = super().records_of(batch)
        with batch.locating_errors():
            _check(Payload.SEQUENCE_EXAMPLE if self.has_feature_lists else Payload.EXAMPLE, records)
        return records, summary


def _first_misfit(payload: Payload, records: Records) -> RowError | None:
    """Returns the error of a record that is not of this format, if any is."""
    if other := first_other_message(records):
        return other
    try:
        parse(records, [], sequences=payload is Payload.SEQUENCE_EXAMPLE)
    except RowError as error:
        return error
    return None


def _check(payload: Payload, records: Records) -> None:
    if misfit := _first_misfit(payload, records):
        other = _first_misfit(Payload.SEQUENCE_EXAMPLE, records)
        fitting = Payload.PROTO if other else Payload.SEQUENCE_EXAMPLE
        reason = (
            f"later components would misread it as {payload.value}.\n"
            f"Pass output_data_format={fitting.value}."
        )
        raise RowError(reason, (other or misfit).row, unit="record")
