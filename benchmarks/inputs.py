"""The benchmark inputs. They are seeded and generated, never stored."""

import string
from collections.abc import Callable

import numpy as np
import pyarrow as pa


def ints(rows: int = 100_000, seed: int = 1) -> pa.RecordBatch:
    """Returns 26 columns of one-digit integers."""
    rng = np.random.default_rng(seed)
    return pa.RecordBatch.from_pydict(
        {name: rng.integers(2, 10, rows) for name in string.ascii_uppercase}
    )


def _zipf(rng: np.random.Generator, vocabulary: int, count: int) -> np.ndarray:
    weights = 1 / np.arange(1, vocabulary + 1)
    return rng.choice(vocabulary, count, p=weights / weights.sum())


def clicks(rows: int = 100_000, seed: int = 2) -> pa.RecordBatch:
    """Returns a click log: a label, 13 numeric columns and 26 categorical ones, with nulls."""
    rng = np.random.default_rng(seed)
    columns = {"label": pa.array(rng.integers(0, 2, rows))}
    for index in range(13):
        numbers = rng.lognormal(3, 2, rows).astype(np.float32 if index % 2 else np.int64)
        columns[f"num_{index}"] = pa.array(numbers, mask=rng.random(rows) < 0.2)
    for index, size in enumerate(np.geomspace(10, 100_000, 26).round().astype(int)):
        words = pa.array([f"{word:08x}" for word in rng.integers(0, 2**32, size)])
        picks = pa.array(_zipf(rng, size, rows), mask=rng.random(rows) < 0.1)
        columns[f"cat_{index}"] = words.take(picks)
    return pa.RecordBatch.from_pydict(columns)


def seqs(rows: int = 500, seed: int = 3, length: int = 10_000) -> pa.RecordBatch:
    """Returns rows that each hold a long list of tokens and one of scores."""
    rng = np.random.default_rng(seed)
    offsets = pa.array(np.arange(rows + 1) * length, pa.int32())
    tokens = _zipf(rng, 50_000, rows * length)
    scores = rng.standard_normal(rows * length, np.float32)
    return pa.RecordBatch.from_pydict(
        {
            "id": np.arange(rows),
            "tokens": pa.ListArray.from_arrays(offsets, tokens),
            "scores": pa.ListArray.from_arrays(offsets, scores),
        }
    )


def blobs(rows: int = 1_000, seed: int = 4) -> pa.RecordBatch:
    """Returns rows with a label and an "image" of about 100 kB of random bytes."""
    rng = np.random.default_rng(seed)
    images = [rng.bytes(size) for size in rng.integers(50_000, 150_001, rows)]
    return pa.RecordBatch.from_pydict({"label": rng.integers(0, 1000, rows), "image": images})


def events(rows: int = 100_000, seed: int = 5) -> pa.RecordBatch:
    """Returns a log of visits, with ids, a time, a list of items, an embedding, text and a URL."""
    rng = np.random.default_rng(seed)
    item_offsets = np.concatenate([[0], np.cumsum(rng.integers(0, 50, rows))]).astype(np.int32)
    letters = list(string.ascii_lowercase)
    words = np.array(["".join(rng.choice(letters, size)) for size in rng.integers(2, 10, 20_000)])
    titles = words[_zipf(rng, len(words), 8 * rows)].reshape(rows, 8)
    embeddings = rng.standard_normal(16 * rows, np.float32)
    return pa.RecordBatch.from_pydict(
        {
            "user_id": rng.integers(0, 10**9, rows),
            "time": 1_700_000_000_000 + np.cumsum(rng.integers(0, 2000, rows)),
            "country": rng.choice(["US", "DE", "JP", "BR", "IN"], rows),
            "items": pa.ListArray.from_arrays(item_offsets, _zipf(rng, 10**6, item_offsets[-1])),
            "embedding": pa.ListArray.from_arrays(
                pa.array(np.arange(rows + 1) * 16, pa.int32()), embeddings
            ),
            "title": [" ".join(title) for title in titles],
            "url": [f"https://shop.example/item/{item}" for item in _zipf(rng, 10**6, rows)],
        }
    )


def wide(rows: int = 2_000, seed: int = 6) -> pa.RecordBatch:
    """Returns 5,000 columns of integers below 100."""
    values = np.random.default_rng(seed).integers(100, size=(5000, rows))
    return pa.RecordBatch.from_pydict({f"c{index}": column for index, column in enumerate(values)})


def flags(rows: int = 400_000, seed: int = 7) -> pa.RecordBatch:
    """Returns two columns of 0 or 1, which make only four different records."""
    values = np.random.default_rng(seed).integers(2, size=(2, rows))
    return pa.RecordBatch.from_pydict({"a": values[0], "b": values[1]})


INPUTS: dict[str, Callable[[], pa.RecordBatch]] = {
    "ints": ints,
    "clicks": clicks,
    "events": events,
    "wide": wide,
    "seqs": seqs,
    "blobs": blobs,
}


def for_tfx_bsl(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Returns the batch in the form that is best for tfx-bsl: each column cast, and in lists."""
    columns = []
    for column in batch.columns:
        if pa.types.is_list(column.type):
            columns.append(column.cast(pa.large_list(column.type.value_type)))
            continue
        is_bytes = column.type in (pa.string(), pa.binary())
        values = (column.cast(pa.large_binary()) if is_bytes else column).drop_null()
        present = column.is_valid().to_numpy(zero_copy_only=False)
        offsets = np.concatenate([[0], np.cumsum(present)])
        nulls = np.append(~present, False)
        columns.append(pa.LargeListArray.from_arrays(pa.array(offsets, mask=nulls), values))
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)
