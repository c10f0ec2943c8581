"""The PTransforms. Import them from `beam_tfrecord`."""

from ._beam.dead_letters import GoodAndBad
from ._decode import ExamplesToRecordBatches
from ._encode import RecordBatchToExamples
from ._read import ReadAllFromTFRecord, ReadFromTFRecord
from ._read_bigquery import ReadBigQueryBatches
from ._read_table import ReadParquetBatches, ReadTableBatches, ReadTableRows
from ._rows import RowsToRecordBatches
from ._shuffle import ShuffleRecords
from ._split import SplitExamples
from ._to_rows import ExamplesToRows
from ._to_tfrecord import ParquetToTFRecord, TableToTFRecord
from ._write import WriteToTFRecord
from ._write_dataset import WriteDataset

__all__ = [
    "ExamplesToRecordBatches",
    "ExamplesToRows",
    "GoodAndBad",
    "ParquetToTFRecord",
    "ReadAllFromTFRecord",
    "ReadBigQueryBatches",
    "ReadFromTFRecord",
    "ReadParquetBatches",
    "ReadTableBatches",
    "ReadTableRows",
    "RecordBatchToExamples",
    "RowsToRecordBatches",
    "ShuffleRecords",
    "SplitExamples",
    "TableToTFRecord",
    "WriteDataset",
    "WriteToTFRecord",
]
