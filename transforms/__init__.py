"""The PTransforms. Import them from `beam_tfrecord`."""

from ._beam.flush_race import stop_timed_flushes
from ._encode import ExamplesToRecordBatches, RecordBatchToExamples
from ._parquet_to_tfrecord import ParquetToTFRecord
from ._read import ReadAllFromTFRecord, ReadFromTFRecord
from ._read_parquet import ReadParquetBatches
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
