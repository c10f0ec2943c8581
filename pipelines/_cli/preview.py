"""`convert --preview`: prints the features and the planned files."""

from dataclasses import replace

from beam_tfrecord._conversion.conversion import Conversion
from beam_tfrecord._conversion.inputs import Input
from beam_tfrecord._conversion.job import Job
from beam_tfrecord._conversion.planning import checked_inputs, conversions
from beam_tfrecord._example.contents import described_leaves
from beam_tfrecord._example.leaves import Leaf
from beam_tfrecord._files.hive_names import escape_key
from beam_tfrecord._output.earlier_runs import EarlierRuns

from .terminal import counted, print_table, printable

_MOST_NAMED_FILES = 8


def print_preview(conversion: Conversion) -> None:
    job, destination = conversion.job, conversion.job.destination
    # Only a manifest needs TFRecord input to be described. An earlier run is only reported.
    describing = replace(conversion, options={**conversion.options, "manifest": True})
    lenient = replace(job, destination=replace(destination, may_replace=True))
    [input] = checked_inputs(describing.open_inputs, lenient)
    assert input.description is not None
    print_table(
        ["feature", "kind", "values", "from"],
        [
            [name, kind.label, _values(leaf), f"{leaf.paths[-1]} ({leaf.type})"]
            for leaf in described_leaves(input.description)
            for name, kind in leaf.features
        ],
    )
    parts = input.source.parts
    files = counted(len({part.path for part in parts}), "file")
    rows = sum(part.rows for part in parts)
    is_filtered = input.source.schema is not None and input.source.needs_survey(exact_rows=True)
    amount = f"{'Up to ' * is_filtered}{counted(rows, 'row')} of " if rows else "The records of "
    print(f"\n{amount}{files} would go to:" if parts else "\nNo rows would go to:")
    for line in _planned_files(input, job):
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


def _planned_files(input: Input, job: Job) -> list[str]:
    destination = job.destination
    count, is_sure = destination.names.count, True
    if not count:
        count = max(1, len(conversions([input], replace(job, sorting=None))))
        is_sure = count == 1 and not (
            destination.max_records or destination.max_bytes or destination.partition_by
        )
        if destination.max_records:
            count = max(
                count, -(-sum(part.rows for part in input.source.parts) // destination.max_records)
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
