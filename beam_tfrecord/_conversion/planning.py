"""Divides a job into tasks.

A plan depends on the input and the options alone, never on the workers. So the same job gives the
same files on a thread pool and on every runner.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from beam_tfrecord._counting import Count
from beam_tfrecord._sources.source import Part

from .buckets import buckets_by_key
from .inputs import Input
from .job import Job
from .receipts import Receipt, checked_receipts
from .spans import Span, even_counts, full_counts, spans_by_shard, spans_by_size
from .spill import Handle
from .tasks import PassOn, ScatterRows, Task, Work, WriteBuckets, WriteRows


def plan_tasks(open_inputs: Callable[[], Sequence[Input]], job: Job) -> list[Task]:
    """Returns the tasks that read the inputs. If the job shuffles, `plan_buckets` comes next."""
    with job.supervisor.watching():
        job.destination.refuse_earlier_runs()
        work: list[Work] = []
        for number, item in enumerate(open_inputs()):
            if job.shuffle:
                work += _scattering(item, number, job.shuffle.seed, job)
            else:
                work += _writing(item, job)
        job.destination.check_writable()
        if job.shuffle:
            job.spill_folder.discard_earlier_runs()
        return _numbered(work or [PassOn()])


def plan_buckets(receipts: Iterable[Receipt], job: Job, count: Count) -> list[Task]:
    """Returns the tasks that finish a shuffle, given the receipts of those that began it."""
    assert job.shuffle is not None
    with job.supervisor.watching():
        ordered = checked_receipts(receipts)
        handles = [handle for receipt in ordered for handle in receipt.handles]
        work: list[Work] = [PassOn([shard for receipt in ordered for shard in receipt.shards])]
        work += _permuting(handles, job.shuffle.seed, job, count)
        return _numbered(work)


def _numbered(work: Sequence[Work]) -> list[Task]:
    return [Task(item, number, len(work)) for number, item in enumerate(work)]


def _only(item: Input, span: Span) -> Input:
    return replace(item, source=item.source.select(span.start, span.end))


def _writing(item: Input, job: Job) -> list[WriteRows]:
    if job.destination.base.names.count:
        item = replace(item, source=item.source.with_exact_rows())
    return [WriteRows(_only(item, span), span) for span in _spans(item.source.parts, job)]


def _scattering(item: Input, number: int, seed: int, job: Job) -> list[ScatterRows]:
    sizes, parts, size = job.sizes, item.source.parts, item.source.estimate_bytes()
    tasks = 1 if size <= sizes.largest_bucket else -(-size // sizes.bucket)
    spans = spans_by_size(parts, -(-_size(parts) // min(tasks, sizes.most_scatter_tasks)))
    return [
        ScatterRows(_only(item, span), span, seed, number, size, is_whole_input=tasks == 1)
        for span in spans
    ]


def _permuting(handles: list[Handle], seed: int, job: Job, count: Count) -> Iterator[WriteBuckets]:
    for key, buckets in buckets_by_key(handles).items():
        count("shuffle_buckets", len(buckets))
        for span in _bucket_spans(buckets, job):
            yield WriteBuckets(key, buckets[span.start : span.end], span, seed)


def _bucket_spans(buckets: Sequence[Part], job: Job) -> list[Span]:
    """Returns spans that write as few files as the limits allow, as the sizes are exact by now."""
    output, rows = job.destination.base, _rows(buckets)
    if output.max_records:
        return spans_by_shard(buckets, full_counts(rows, output.max_records), job.sizes.shard)
    if output.names.count or output.max_bytes:
        return _spans(buckets, job)
    files = -(-_size(buckets) // job.sizes.largest_shard)
    return spans_by_shard(buckets, even_counts(rows, files), job.sizes.shard)


def _spans(parts: Sequence[Part], job: Job) -> list[Span]:
    """Returns the spans of tasks that write files of their own."""
    output = job.destination.base
    if output.names.count:
        return spans_by_shard(parts, even_counts(_rows(parts), output.names.count), job.sizes.shard)
    # A task ends its last file, so it must be no smaller than the files that were asked for.
    limits = [output.max_bytes] if output.max_bytes else []
    if output.max_records:
        limits.append(output.max_records * _size(parts) // max(1, _rows(parts)))
    return spans_by_size(parts, max(job.sizes.shard, min(limits, default=0)))


def _rows(parts: Sequence[Part]) -> int:
    return sum(part.rows for part in parts)


def _size(parts: Sequence[Part]) -> int:
    return sum(part.size for part in parts)
