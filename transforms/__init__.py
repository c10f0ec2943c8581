"""The PTransforms. Import them from `beam_tfrecord`."""

from ._beam.dead_letters import GoodAndBad
from ._decode import ExamplesToRecordBatches
from ._encode import RecordBatchToExamples
from ._parquet_to_tfrecord import ParquetToTFRecord
from ._read import ReadFromTFRecord
from ._read_all import ReadAllFromTFRecord
from ._read_parquet import ReadParquetBatches
from ._rows import RowsToRecordBatches
from ._shuffle import ShuffleRecords
from ._split import SplitExamples
from ._write import WriteToTFRecord

__all__ = [
    "ExamplesToRecordBatches",
    "GoodAndBad",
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
