import numpy as np
import pytest

import beam_tfrecord as bt
from beam_tfrecord._arrow.origin import Batch
from beam_tfrecord._conversion.spans import even_counts, positioned, spans_by_shard, spans_by_size
from beam_tfrecord._sources.source import Section


def random_parts(rng):
    counts = rng.integers(0, 30, rng.integers(0, 8)).tolist()
    return [Section("p", rows, int(rng.integers(1, 99))) for rows in counts]


@pytest.mark.parametrize("seed", range(100))
def test_planned_shards_hold_each_row_once(seed):
    rng = np.random.default_rng(seed)
    parts = random_parts(rng)
    rows = np.arange(sum(part.rows for part in parts))
    data = np.split(rows, np.cumsum([part.rows for part in parts], dtype=int)[:-1])
    shards = [[] for _ in range(rng.integers(1, 40))]
    for span in spans_by_shard(parts, even_counts(len(rows), len(shards)), rng.integers(1, 200)):
        own = slice(span.start, span.end)
        batches = (Batch(piece) for part in data[own] for piece in np.array_split(part, 3))
        for position, batch in positioned(span, parts[own], batches):
            shards[position] += batch.data.tolist()
    assert shards == [shard.tolist() for shard in np.array_split(rows, len(shards))]


@pytest.mark.parametrize("seed", range(30))
def test_spans_by_size_cover_each_part_once_in_order(seed):
    rng = np.random.default_rng(seed)
    parts, size = random_parts(rng), int(rng.integers(1, 200))
    spans = spans_by_size(parts, size)
    assert [index for span in spans for index in range(span.start, span.end)] == [
        *range(len(parts))
    ]
    assert all(sum(p.size for p in parts[span.start : span.end]) < size + 99 for span in spans)


@pytest.mark.parametrize("rows", [9, 11])
def test_a_part_that_no_longer_has_its_rows_is_an_error(rows):
    parts = [Section("p", 10, 1)]
    [span] = spans_by_shard(parts, [5, 5], 100)
    with pytest.raises(bt.DataError, match="p: the input changed while the job ran"):
        list(positioned(span, parts, [Batch(np.arange(rows))]))
