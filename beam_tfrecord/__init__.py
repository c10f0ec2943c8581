"""Fast Apache Beam transforms that get data into and out of TFRecord files.

Read any table as Arrow batches, add steps of your own, and write a data set:

```python
import apache_beam as beam
import beam_tfrecord as bt
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

with beam.Pipeline(FnApiRunner()) as pipeline:
    (
        pipeline
        | bt.ReadTableBatches("rides.parquet")
        | beam.Map(lambda batch: batch.to_pandas().eval("tipped = tip > 0"))
        | bt.WriteDataset("out/rides/x.tfrecord.gz", splits={"train": 4, "eval": 1})
    )

print(bt.describe("out/rides").num_records)
```

With no step between, `convert(input, output)` does the same without a pipeline.
"""

from typing import TYPE_CHECKING, Any

from ._checkout import find_folders_beside
from ._codecs.choice import codec_for_path, with_codec_suffix
from ._conversion.conversion import convert
from ._dataset.dataset import Dataset
from ._dataset.finder import describe
from ._dataset.records import read_record_batches, read_records
from ._errors import Damage, DamageError, DataError, Error, FileError, OptionError
from ._example.decode import decode_examples, decode_sequence_examples
from ._example.encode import encode_examples, encode_sequence_examples
from ._loading.loader import ExampleLoader
from ._loading.record_source import RecordSource
from ._tfrecord.writer import TFRecordWriter

if TYPE_CHECKING:
    from .transforms import *

__version__ = "0.3.0"

__all__ = [
    "Damage",
    "DamageError",
    "DataError",
    "Dataset",
    "Error",
    "ExampleLoader",
    "ExamplesToRecordBatches",
    "ExamplesToRows",
    "FileError",
    "GoodAndBad",
    "OptionError",
    "ParquetToTFRecord",
    "ReadAllFromTFRecord",
    "ReadBigQueryBatches",
    "ReadFromTFRecord",
    "ReadParquetBatches",
    "ReadTableBatches",
    "ReadTableRows",
    "RecordBatchToExamples",
    "RecordSource",
    "RowsToRecordBatches",
    "ShuffleRecords",
    "SplitExamples",
    "TFRecordWriter",
    "TableToTFRecord",
    "WriteDataset",
    "WriteToTFRecord",
    "codec_for_path",
    "convert",
    "decode_examples",
    "decode_sequence_examples",
    "describe",
    "encode_examples",
    "encode_sequence_examples",
    "read_record_batches",
    "read_records",
    "with_codec_suffix",
]

find_folders_beside(__path__[0])


def __getattr__(name: str) -> Any:
    """Imports the transforms on first use, because importing Beam takes a second or two."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import transforms

    return getattr(transforms, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
