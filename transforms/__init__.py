"""The PTransforms. Import them from `beam_tfrecord`."""

from ._examples import ExamplesToRecordBatches, RecordBatchToExamples
from ._flush_race import stop_timed_flushes
from ._parquet import ReadParquetBatches
from ._parquet_to_tfrecord import ParquetToTFRecord
from ._read import ReadAllFromTFRecord, ReadFromTFRecord
from ._rows import RowsToRecordBatches
from ._shuffle import ShuffleRecords
from ._split import SplitExamples
from ._write import WriteToTFRecord

__all__ = [
    "ExamplesToRecordBatches",
    "ParquetToTFRecord",
    "ReadAllFromTFRecord",
    "ReadFromTFRecord",
    "ReadParquetBatches",
    "RecordBatchToExamples",
    "RowsToRecordBatches",
    "ShuffleRecords",
    "SplitExamples",
    "WriteToTFRecord",
]

stop_timed_flushes()
