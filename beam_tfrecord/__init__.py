"""Fast Apache Beam transforms that get data into and out of TFRecord files."""

import os
from typing import TYPE_CHECKING, Any

from ._codecs.choice import codec_for_path, with_codec_suffix
from ._errors import Damage, DamageError, DataError, Error, FileError, OptionError
from ._example.decode import decode_examples, decode_sequence_examples
from ._example.encode import encode_examples, encode_sequence_examples
from ._tfrecord.reader import read_record_batches, read_records
from ._tfrecord.writer import TFRecordWriter

if TYPE_CHECKING:
    from .transforms import (
        ExamplesToRecordBatches,
        ParquetToTFRecord,
        ReadAllFromTFRecord,
        ReadFromTFRecord,
        ReadParquetBatches,
        RecordBatchToExamples,
        RowsToRecordBatches,
        ShuffleRecords,
        SplitExamples,
        WriteToTFRecord,
    )

__all__ = [
    "Damage",
    "DamageError",
    "DataError",
    "Error",
    "ExamplesToRecordBatches",
    "FileError",
    "OptionError",
    "ParquetToTFRecord",
    "ReadAllFromTFRecord",
    "ReadFromTFRecord",
    "ReadParquetBatches",
    "RecordBatchToExamples",
    "RowsToRecordBatches",
    "ShuffleRecords",
    "SplitExamples",
    "TFRecordWriter",
    "WriteToTFRecord",
    "codec_for_path",
    "decode_examples",
    "decode_sequence_examples",
    "encode_examples",
    "encode_sequence_examples",
    "read_record_batches",
    "read_records",
    "with_codec_suffix",
]

# Python may be started in a checkout, where `transforms` and `pipelines` lie beside this folder.
if not os.path.isdir(os.path.join(__path__[0], "transforms")):
    __path__.append(os.path.dirname(__path__[0]))


def __getattr__(name: str) -> Any:
    """The transforms load on first use, because Beam takes a second or two to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import transforms

    return getattr(transforms, name)


def __dir__() -> list[str]:
    return __all__
