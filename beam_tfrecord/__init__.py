"""Fast Apache Beam transforms that get data into and out of TFRecord files.

Convert Parquet in a pipeline:

```python
import apache_beam as beam
import beam_tfrecord as bt

with beam.Pipeline() as pipeline:
    pipeline | bt.ParquetToTFRecord("rides.parquet", "out/rides.tfrecord@4.gz")
```

And read the records back, here without one:

```python
for records in bt.read_record_batches("out/rides.tfrecord@4.gz"):
    print(bt.decode_examples(records).num_rows)
```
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
