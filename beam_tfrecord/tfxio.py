"""A tfx-bsl TFXIO built on our reader and decoder, for TensorFlow Data Validation and Transform."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypedDict

import apache_beam as beam
import pyarrow as pa
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.coders import batch_util
from tfx_bsl.tfxio import dataset_options, tensor_representation_util, tf_example_record

import beam_tfrecord
from beam_tfrecord._dataset.finder import open_records
from beam_tfrecord._example.decode import in_slices
from beam_tfrecord._files.patterns import Patterns, paths_of

from ._arrow.arrays import record_batch, unit_offsets
from ._arrow.nested import list_array
from ._arrow.records import Records, as_records
from ._example.decode import Decoder
from ._example.mapping import ColumnMapping
from .tfdata import TFRecordDataset

__all__ = ["TFExampleRecord"]

_RAW_TYPE = pa.large_list(pa.large_binary())


class _Choice(TypedDict):
    """The keywords that choose among a data set's files."""

    split: str | None
    allow_incomplete: bool


class TFExampleRecord(tf_example_record.TFExampleRecord):
    """A replacement for tfx-bsl's `TFExampleRecord` that gives the same batches from any codec.

    Args:
      file_pattern: A file, glob, folder, comma list or `name@N.ext`, or a list of them.
      validate: Whether to check that files match while a pipeline is built.
      schema: The features to decode. Default: all that occur in a batch.
      raw_record_column_name: If given, a last column of this name holds the serialized records.
      telemetry_descriptors: Names the component in tfx-bsl's metrics.
      split: The split to read, or "all". It is needed if the files have several.
      allow_incomplete: Whether to read what is there of a data set that is not whole.
    """

    def __init__(
        self,
        file_pattern: Patterns,
        validate: bool = True,
        schema: schema_pb2.Schema | None = None,
        raw_record_column_name: str | None = None,
        telemetry_descriptors: list[str] | None = None,
        *,
        split: str | None = None,
        allow_incomplete: bool = False,
    ) -> None:
        patterns = paths_of(file_pattern)
        self._choice = _Choice(split=split, allow_incomplete=allow_incomplete)
        super().__init__(patterns, validate, schema, raw_record_column_name, telemetry_descriptors)
        self._validate = validate

    def RawRecordBeamSource(self) -> beam.PTransform:
        """Returns a transform that reads the serialized records.

        It leaves out tfx-bsl's metrics for each record, which would break the batches up.
        """
        return self._RawRecordBeamSourceInternal()

    def _RawRecordBeamSourceInternal(self) -> beam.PTransform:
        return beam_tfrecord.ReadFromTFRecord(
            self._file_pattern, validate=self._validate, **self._choice
        )

    def _RawRecordToRecordBatchInternal(self, batch_size: int | None = None) -> beam.PTransform:
        decoder = self._decoder()
        if batch_size is None and decoder.raw_column is None:
            return beam_tfrecord.ExamplesToRecordBatches(decoder.schema)
        batch = batch_util.BatchRecords(batch_size, self.telemetry_descriptors)
        decoding = beam.FlatMap(decoder.in_slices) if batch_size is None else beam.Map(decoder)
        return "Batch" >> batch | "Decode" >> decoding.with_output_types(pa.RecordBatch)

    def _decoder(self) -> "_BatchDecoder":
        schema = None if self._schema is None else self._ArrowSchemaNoRawRecordColumn()
        return _BatchDecoder(schema, self.raw_record_column_name)

    def _ProjectImpl(self, tensor_names: list[str]) -> "TFExampleRecord":
        schema = tensor_representation_util.ProjectTensorRepresentationsInSchema(
            self._schema, tensor_names
        )
        return TFExampleRecord(
            self._file_pattern,
            self._validate,
            schema,
            self.raw_record_column_name,
            self.telemetry_descriptors,
            **self._choice,
        )

    def RecordBatches(
        self, options: dataset_options.RecordBatchesOptions
    ) -> Iterator[pa.RecordBatch]:
        """Returns an iterator of decoded batches, for use outside a pipeline.

        Args:
          options: tfx-bsl's options for the batch size, the epochs and shuffling.
        """
        return map(self._decoder(), self._record_batches(options, 1).as_numpy_iterator())

    def RawRecordTensorFlowDataset(
        self, options: dataset_options.TensorFlowDatasetOptions
    ) -> tf.data.Dataset:
        """Returns a data set of batches of serialized records.

        Args:
          options: tfx-bsl's options for the batch size, the epochs, shuffling and reader threads.
        """
        return self._record_batches(options, options.reader_num_threads)

    def TensorFlowDataset(
        self, options: dataset_options.TensorFlowDatasetOptions
    ) -> tf.data.Dataset:
        """Returns a data set of batches, parsed as the schema's tensor representations say.

        Args:
          options: As for `RawRecordTensorFlowDataset`. With a `label_key`, each element is a pair
            of the features and the label.
        """
        spec, tensor_names = self._GetTfExampleParserConfig()
        dataset = self.RawRecordTensorFlowDataset(options).map(
            lambda records: self._RenameFeatures(tf.io.parse_example(records, spec), tensor_names),
            num_parallel_calls=tf.data.AUTOTUNE,
        )
        if options.label_key is not None:
            dataset = self._PopLabelFeatureFromDataset(dataset, options.label_key)
        return dataset.prefetch(tf.data.AUTOTUNE)

    def _record_batches(
        self,
        options: dataset_options.RecordBatchesOptions | dataset_options.TensorFlowDatasetOptions,
        readers: int | None,
    ) -> tf.data.Dataset:
        paths = [file.path for file in open_records(self._file_pattern, **self._choice).matches]
        files = tf.data.Dataset.from_tensor_slices(paths)
        if options.shuffle:
            files = files.shuffle(len(paths), options.shuffle_seed)
        records = TFRecordDataset(files, num_parallel_reads=readers)
        if options.shuffle:
            records = records.shuffle(options.shuffle_buffer_size, options.shuffle_seed)
        # Endless batches are all full, and saying so gives them a static shape.
        is_full = options.drop_final_batch or options.num_epochs is None
        return records.repeat(options.num_epochs).batch(options.batch_size, is_full)


class _BatchDecoder:
    """Decodes a batch of records, and adds the records themselves as `raw_column`, if given."""

    def __init__(self, schema: pa.Schema | None, raw_column: str | None) -> None:
        self.schema, self.raw_column = schema, raw_column

    def __call__(self, serialized: Any) -> pa.RecordBatch:
        return self._decode(Decoder(self.schema, ColumnMapping.of({})), as_records(serialized))

    def in_slices(self, serialized: Any) -> Iterator[pa.RecordBatch]:
        """Yields the rows in as many batches as it takes to bound their cells."""
        decoder = Decoder(self.schema, ColumnMapping.of({}), sliced=True)
        return in_slices(as_records(serialized), partial(self._decode, decoder), decoder.row_cells)

    def _decode(self, decoder: Decoder, records: Records) -> pa.RecordBatch:
        batch = decoder(records)
        if self.raw_column is None:
            return batch
        if self.raw_column in batch.schema.names:
            raise beam_tfrecord.OptionError(
                f'raw_record_column_name is "{self.raw_column}", as a feature is. Use another name.'
            )
        raw = list_array(_RAW_TYPE, unit_offsets(len(records)), records, None)
        schema = batch.schema.append(pa.field(self.raw_column, _RAW_TYPE))
        return record_batch([*batch.columns, raw], schema, len(records))
