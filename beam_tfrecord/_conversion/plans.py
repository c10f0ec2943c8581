"""Divides a job into rounds of tasks. Each round is planned from the receipts of the last.

    survey   reads what planning needs, if that takes more than a look at the footers
    convert  reads the input, and writes shards or runs. A sink has a runner's bundles instead
    gather   makes shards of runs. It comes twice if tasks share the shards of a shuffle

A plan never depends on the number of workers, so every runner puts the same records in the same
files.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np

from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._arrow.records import framed_bytes
from beam_tfrecord._arrow.sizes import estimated_bytes
from beam_tfrecord._counters import tallied
from beam_tfrecord._errors import DataError
from beam_tfrecord._example.vectors import within_bounds
from beam_tfrecord._files import storage
from beam_tfrecord._files.staging import check_length
from beam_tfrecord._output.earlier_runs import EarlierRuns
from beam_tfrecord._sources.source import Section

from .inputs import Input, OpenInputs, summary_of
from .job import Job, Sorting
from .partition_keys import MAX_PARTITIONS, too_many_partitions
from .receipts import Receipt, checked_receipts, describer
from .routes import Route
from .runs import Runs, bucket_bounds, paths_for, runs_by_key, sections_between
from .shuffle import buckets_by_key
from .spans import (
    Span,
    even_counts,
    full_counts,
    spans_by_shard,
    spans_by_size,
    spans_within_shards,
)
from .summary import Summary
from .tasks import ConvertRows, GatherRuns, PassOn, ShardRuns, SurveySections, Task, Work

# The most `ShardRuns` in one task. Each file takes a request, so even tiny partitions are spread
# over several tasks.
_MOST_GROUPS = 256
_SAMPLE_ROWS = 256


def refuse_earlier_shards(job: Job) -> EarlierRuns:
    """Raises an error if the output has shards that the job may not replace.

    This needs no input, so it can be checked before the inputs are opened.
    """
    earlier = EarlierRuns(job.destination)
    earlier.refuse_replacing(earlier.rerun(job.destination.expected_keys, None).replaced)
    return earlier


def checked_inputs(open_inputs: OpenInputs, job: Job) -> Sequence[Input]:
    """Opens the inputs, and refuses now whatever publishing would refuse after all the work."""
    with job.supervisor.watching():
        earlier, keys = refuse_earlier_shards(job), job.destination.expected_keys
        inputs = open_inputs()
        paths = [path for item in inputs for path in item.paths]
        if job.destination.partition_by and all(item.keeps_partitions for item in inputs):
            keys = earlier.keys_of(paths)  # These partitions may be rewritten in place.
        rerun = earlier.rerun(keys, describer(summary_of(inputs), job))
        earlier.refuse_own_input(
            [pattern for item in inputs for pattern in item.patterns], paths, rerun
        )
        earlier.warn_of_namesakes()
        return inputs


def needs_survey(inputs: Sequence[Input], job: Job) -> bool:
    return any(item.source.needs_survey(job.needs_exact_rows) for item in inputs)


def plan_first(inputs: Sequence[Input], job: Job, surveys: bool) -> list[Task]:
    """Returns the tasks that survey the inputs or, without `surveys`, those that convert them."""
    with job.supervisor.watching():
        job.destination.check_writable()
        if job.shuffles:
            job.discard_dead_spills()
        earlier = [Receipt(summary=summary_of(inputs))]
        if surveys:
            return _make_tasks(list(_surveys(inputs, job)), earlier, job)
        return _plan_conversions(inputs, earlier, job)


def plan_surveyed(receipts: Iterable[Receipt], job: Job) -> list[Task]:
    """Returns the tasks that convert the inputs, from the receipts of the survey."""
    with job.supervisor.watching():
        ordered = checked_receipts(receipts, job)
        surveyed = [receipt.surveyed for receipt in ordered if receipt.surveyed]
        inputs = []
        for _, of_one_input in groupby(surveyed, itemgetter(0)):
            items = [item for _, item in of_one_input]
            sections = [section for item in items for section in item.source.sections]
            inputs.append(replace(items[0], source=items[0].source.with_sections(sections)))
        return _plan_conversions(inputs, ordered, job)


def _plan_conversions(inputs: Sequence[Input], earlier: Sequence[Receipt], job: Job) -> list[Task]:
    # `surveyed` reads nothing if a round of tasks has surveyed the inputs already.
    exact, check_stop = job.needs_exact_rows, job.supervisor.raise_if_stopped
    inputs = [replace(item, source=item.source.surveyed(exact, check_stop)) for item in inputs]
    job = job.sized_for(sum(_size(item.source.sections) for item in inputs))
    # A runner that plans again may find other files, whose tasks must not be mixed with these.
    plan = sum(item.source.fingerprint for item in inputs)
    return _make_tasks(conversions(inputs, job), earlier, job, plan)


def plan_gathering(receipts: Iterable[Receipt], job: Job) -> list[Task]:
    """Returns the tasks that make shards of the runs in a round's receipts."""
    with job.supervisor.watching():
        ordered = checked_receipts(receipts, job)
        shards = [shard for receipt in ordered for shard in receipt.shards]
        handles = [handle for receipt in ordered for handle in receipt.handles]
        work: list[Work] = [PassOn(shards)] if shards else []
        planner, planners = 0, 1
        if ordered and ordered[0].share_of:
            planner, planners = ordered[0].share_of.planner, job.planners
        totals = [receipt.run_totals for receipt in ordered]
        job = job.sized_for(sum(total.size for total in totals))
        if handles:
            sorting = handles[0].sorting
            is_shuffle = sorting is Sorting.SCATTERED
            paths, by_key = buckets_by_key(handles, job) if is_shuffle else runs_by_key(handles)
            _check_partitions(list(by_key), job)
            groups = (
                group for item in by_key.items() for group in _divide_runs(*item, sorting, job)
            )
            for task_groups in _group_into_tasks(groups, job):
                runs = np.concatenate([group.runs for group in task_groups])
                work.append(GatherRuns(task_groups, paths_for(runs, paths), sorting))
        tasks = _make_tasks(work, ordered, job, sum(total.checksum for total in totals))
        return [replace(task, planner=planner, planners=planners) for task in tasks]


def _make_tasks(
    work: Sequence[Work], earlier: Sequence[Receipt], job: Job, plan: int = 0
) -> list[Task]:
    """Returns a numbered task for each item of work. The first carries the earlier summaries."""
    work = work or [PassOn()]
    nothing, count = Summary(), len(work)
    first, *others = (Task(item, n, count, job.sizes, nothing, plan) for n, item in enumerate(work))
    return [replace(first, summary=Summary.total(receipt.summary for receipt in earlier)), *others]


def _input_of_span(item: Input, span: Span) -> Input:
    return Input(item.source.with_sections(item.source.sections[span.start : span.end]), item.route)


def _surveys(inputs: Sequence[Input], job: Job) -> Iterator[SurveySections]:
    for number, item in enumerate(inputs):
        size = max(job.sizes.survey, -(-_size(item.source.sections) // job.sizes.most_surveys))
        for span in spans_by_size(item.source.sections, size):
            yield SurveySections(_input_of_span(item, span), number)


def conversions(inputs: Sequence[Input], job: Job) -> list[Work]:
    """Returns the work that reads the inputs, which have been surveyed if they need it."""
    work: list[Work] = []
    for item in inputs:
        sections, size = item.source.sections, 0
        if job.sorting is Sorting.SCATTERED and not job.destination.partition_by:
            size = item.source.estimate_bytes(partial(_bytes_as_records, item.route))
            tasks = 1 if size <= job.sizes.largest_bucket else -(-size // job.sizes.bucket)
            spans = spans_by_size(
                sections, -(-_size(sections) // min(tasks, job.sizes.most_scatter_tasks))
            )
        elif job.sorting:
            spans = spans_by_size(sections, job.sizes.shard)
        elif job.destination.names.count and not job.needs_exact_rows:  # There is one file.
            spans = [Span(0, len(sections), 0)]
        else:
            spans = _spans_for_shards(sections, job)
        work += [ConvertRows(_input_of_span(item, span), span, size) for span in spans]
        job.supervisor.count(
            "rows_planned", _rows(sections) if all(section.rows for section in sections) else 0
        )
    return work


def _bytes_as_records(route: Route, batch: Batch) -> int:
    """Estimates a batch's size as records, by encoding a few of its rows.

    Records may be many times as large as their Arrow arrays.
    """
    sample = next(within_bounds(batch[:_SAMPLE_ROWS], route.mapping))
    size = estimated_bytes(batch.data)
    with suppress(DataError):  # The task that converts the bad row will report it.
        routing, _ = tallied(route, sample)
        if rows := sum(len(records) for _, records in routing.by_key):
            encoded = sum(framed_bytes(records) for _, records in routing.by_key)
            return size * encoded * len(sample) // (rows * max(1, estimated_bytes(sample.data)))
    return size


def _spans_for_shards(sections: Sequence[Section], job: Job) -> list[Span]:
    """Returns the spans of tasks that write files of their own."""
    destination = job.destination
    if destination.names.count:
        spans = spans_within_shards if job.shares_shards else spans_by_shard
        return spans(
            sections, even_counts(_rows(sections), destination.names.count), job.sizes.shard
        )
    # No file continues in the next task, so a task must be at least as large as a file should be.
    limits = [destination.max_bytes] if destination.max_bytes else []
    if destination.max_records:
        limits.append(destination.max_records * _size(sections) // max(1, _rows(sections)))
    return spans_by_size(sections, max(job.sizes.shard, min(limits, default=0)))


def _divide_runs(key: str, runs: Runs, sorting: Sorting, job: Job) -> Iterator[ShardRuns]:
    """Divides a key's runs among as few shards as the limits allow. Their sizes are exact."""
    destination = job.destination
    if sorting is Sorting.BY_SHARD:
        for shard_runs in np.split(runs, bucket_bounds(runs)[1:-1]):
            yield ShardRuns(key, Span(0, len(shard_runs), int(shard_runs["bucket"][0])), shard_runs)
        return
    # A task can start at any run, except that a shuffle's bucket must be permuted whole.
    bounds = bucket_bounds(runs) if sorting is Sorting.SCATTERED else np.arange(len(runs) + 1)
    sections = sections_between(runs, bounds)
    if destination.names.count or destination.max_bytes:
        spans = _spans_for_shards(sections, job)
    elif destination.max_records:
        counts = full_counts(_rows(sections), destination.max_records)
        spans = spans_by_shard(sections, counts, job.sizes.shard)
    else:
        counts = even_counts(_rows(sections), -(-_size(sections) // job.sizes.largest_shard))
        spans = spans_by_shard(sections, counts, job.sizes.shard)
    for span in spans:
        yield ShardRuns(key, span, runs[bounds[span.start] : bounds[span.end]])


def _group_into_tasks(groups: Iterable[ShardRuns], job: Job) -> Iterator[list[ShardRuns]]:
    """Yields the groups that each task writes. Small groups share a task."""
    task_groups: list[ShardRuns] = []
    size = 0
    for group in groups:
        task_groups.append(group)
        size += int(group.runs["size"].sum())
        # A span that ends inside a run leaves the rest unread, so it ends its task.
        is_whole = group.rows == group.runs["rows"].sum()
        if 2 * size >= job.sizes.shard or len(task_groups) == _MOST_GROUPS or not is_whole:
            yield task_groups
            task_groups, size = [], 0
    if task_groups:
        yield task_groups


def _check_partitions(keys: Sequence[str], job: Job) -> None:
    """Refuses partitions that could not be published, before their shards are written."""
    destination = job.destination
    if not destination.partition_by:
        return
    if len(keys) > MAX_PARTITIONS:
        raise too_many_partitions(destination.partition_by)
    check_length(destination.names_of(max(keys, key=lambda key: len(key.encode()))).name(0, 1))
    # On macOS and Windows, keys that differ only in letter case would be one folder, and the shards
    # of one key would replace those of the other.
    destination.check_writable()
    if storage.ignores_case(destination.stagings[0].folder):
        alike: dict[str, str] = {}
        for key in keys:
            if (other := alike.setdefault(key.casefold(), key)) != key:
                raise DataError(
                    f"{destination.root}: here {other} and {key} are one folder.\n"
                    "Give the values one letter case, or write elsewhere."
                )
    if not destination.may_replace:
        earlier = EarlierRuns(destination)
        earlier.refuse_replacing(earlier.rerun(keys, None).replaced)


def _rows(sections: Sequence[Section]) -> int:
    return sum(section.rows for section in sections)


def _size(sections: Sequence[Section]) -> int:
    return sum(section.size for section in sections)
