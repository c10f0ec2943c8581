"""`convert --preview`: shows the features and the files that a conversion would write."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from beam_tfrecord._conversion.conversion import Conversion
from beam_tfrecord._conversion.inputs import Input
from beam_tfrecord._conversion.job import Job
from beam_tfrecord._conversion.options import ConvertOptions
from beam_tfrecord._conversion.plans import checked_inputs, conversions
from beam_tfrecord._conversion.routes import CopyRoute
from beam_tfrecord._dataset.dataset import Dataset
from beam_tfrecord._errors import DataError
from beam_tfrecord._example.descriptions import described_leaves
from beam_tfrecord._example.leaves import Leaf
from beam_tfrecord._files.folder_columns import escape_key
from beam_tfrecord._output.earlier_runs import EarlierRuns
from beam_tfrecord._sources.table_source import TableSource

from .terminal import counted, print_table, printable

_MOST_NAMED_FILES = 8


def print_preview(patterns: Sequence[str], output: str, options: ConvertOptions) -> None:
    conversion = Conversion.of(patterns, output, options, describes=True)
    job, destination = conversion.job, conversion.job.destination
    # An earlier run is only reported.
    lenient = replace(job, destination=replace(destination, may_replace=True))
    inputs = checked_inputs(conversion.open_inputs, lenient)
    schema = inputs[0].description
    if isinstance(inputs[0].route, CopyRoute) and isinstance(conversion.found, Dataset):
        print("The records would be copied as they are.")
        with suppress(DataError):  # They need not be Examples of one schema.
            schema = conversion.found.schema
    if leaves := [] if schema is None else described_leaves(schema):
        print_table(
            ["feature", "kind", "values", "from"],
            [
                [name, kind.label, _values(leaf), f"{leaf.paths[-1]} ({leaf.type})"]
                for leaf in leaves
                for name, kind in leaf.features
            ],
        )
    source = inputs[0].source
    sections = [section for item in inputs for section in item.source.sections]
    files = counted(len({section.path for section in sections}), "file")
    rows = sum(section.rows for section in sections)
    is_filtered = isinstance(source, TableSource) and source.drops_rows
    amount = f"{'Up to ' * is_filtered}{counted(rows, 'row')} of " if rows else "The records of "
    print(f"\n{amount}{files} would go to:" if sections else "\nNo rows would go to:")
    for line in _planned_files(inputs, job):
        print(" ", printable(line))
    if destination.has_manifest:
        print(" ", printable(destination.manifest_path))
    if earlier := EarlierRuns(destination).rerun(destination.expected_keys, None).replaced:
        verdict = "would be replaced" if destination.may_replace else "is in the way"
        print(f"An earlier run's output {verdict}: {printable(earlier[0])}")
    print("Nothing was written.")


def _values(leaf: Leaf) -> str:
    if leaf.is_sequence:
        return "feature list"
    if leaf.is_scalar or leaf.is_raw:
        return "1"
    return "x".join(map(str, leaf.shape)) if leaf.shape else "list"


def _planned_files(inputs: Sequence[Input], job: Job) -> list[str]:
    destination = job.destination
    count, is_sure = destination.names.count, True
    if not count:
        inputs = [replace(own, source=own.source.surveyed(False, lambda: None)) for own in inputs]
        count = max(1, *(len(conversions([own], replace(job, sorting=None))) for own in inputs))
        is_sure = count == 1 and not (
            destination.max_records or destination.max_bytes or destination.partition_by
        )
        if destination.max_records:
            count = max(
                count,
                -(
                    -sum(section.rows for own in inputs for section in own.source.sections)
                    // destination.max_records
                ),
            )
    folders = [f"{escape_key(name)}=*" for name in destination.partition_by]
    keys = ["/".join(filter(None, [split, *folders])) for split in destination.splits]
    all_names = list(map(destination.names_of, keys))
    if not is_sure:
        note = "" if folders or len(keys) > 1 else f" (about {counted(count, 'file')})"
        return [f"{names.prefix}-*{names.suffix}{note}" for names in all_names]
    if count > _MOST_NAMED_FILES:
        return [names.glob(count) for names in all_names]
    return [names.name(number, count) for names in all_names for number in range(count)]
