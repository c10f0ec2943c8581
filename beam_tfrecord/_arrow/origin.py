"""Notes on a batch where it was read from, so that an error can name the file and row."""

import base64
import json
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from .arrays import Mask

_KEY = b"beam_tfrecord.origin"


@dataclass(frozen=True)
class Origin:
    path: str
    first_row: int
    added_columns: list[str]  # from folder names, or nulls for what only other files have
    kept: Mask | None = None  # the rows, from first_row on, that passed a filter

    def attach(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        kept = None if self.kept is None else base64.b64encode(np.packbits(self.kept).data).decode()
        note = json.dumps([len(batch), self.path, self.first_row, self.added_columns, kept])
        return batch.replace_schema_metadata({**(batch.schema.metadata or {}), _KEY: note})

    @classmethod
    def of(cls, batch: pa.RecordBatch | pa.Table) -> "Origin | None":
        """None also if the batch has gained or lost rows since, as its numbers would mislead."""
        note = (batch.schema.metadata or {}).get(_KEY)
        if note is None:
            return None
        rows, path, first_row, added_columns, kept = json.loads(note)
        if kept is not None:
            kept = np.unpackbits(np.frombuffer(base64.b64decode(kept), np.uint8)).view(np.bool_)
        return cls(path, first_row, added_columns, kept) if rows == len(batch) else None

    def file_row(self, row: int) -> int:
        return self.first_row + (row if self.kept is None else int(np.flatnonzero(self.kept)[row]))


def without_origin(batch: pa.RecordBatch) -> pa.RecordBatch:
    metadata = batch.schema.metadata or {}
    return batch.replace_schema_metadata({key: metadata[key] for key in metadata.keys() - {_KEY}})


def slice_batch(batch: pa.RecordBatch, start: int, end: int) -> pa.RecordBatch:
    """A slice that keeps its origin right."""
    if start == 0 and end >= len(batch):
        return batch
    part, origin = batch.slice(start, end - start), Origin.of(batch)
    if origin is None or len(part) == 0:
        return part
    first_row = origin.file_row(start)
    kept = None if origin.kept is None else origin.kept[first_row - origin.first_row :]
    return replace(origin, first_row=first_row, kept=kept).attach(part)
