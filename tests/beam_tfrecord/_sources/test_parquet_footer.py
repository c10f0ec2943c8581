"""Valid files that pyarrow cannot read as they are."""

import base64
import re
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption

import beam_tfrecord as bt
from beam_tfrecord._sources.parquet.footer import with_arrow_schema
from helpers import ARROW, command, needs_arrow, parquet, save
from tables import features, source, source_rows

PAIR = pa.list_(pa.float32(), 2)


@needs_arrow(18)
def test_a_null_among_fixed_size_lists_is_a_row_without_the_feature():
    table = pa.table(
        {
            "e": pa.array([[1, 2], None, [3, 4]], PAIR),
            "s": pa.array([{"e": [1, 2]}, None, {"e": None}], pa.struct([("e", PAIR)])),
            "l": pa.array([[[1, 2]], [], None], pa.list_(PAIR)),
            "wait": [timedelta(1)] * 3,
        }
    )
    path = parquet("x.parquet", table)
    assert pa.Table.from_batches([batch.data for batch in source(path).read()]) == table
    assert features(path, columns=["e"]) == [{"e": [1, 2]}, {}, {"e": [3, 4]}]


def test_lists_that_another_writer_marks_as_fixed_in_size_are_checked():
    def marked(values):
        path = parquet("x.parquet", {"e": pa.array(values, pa.list_(pa.float32()))})
        data, metadata = Path(path).read_bytes(), pq.read_metadata(path)
        stored, schema = metadata.metadata[b"ARROW:schema"], pa.schema([("e", PAIR)])
        body = data[: -8 - metadata.serialized_size]
        return save(path, body + with_arrow_schema(data, stored, schema))

    assert source(marked([[1, 2], None])).schema.types == [PAIR]
    assert features("x.parquet") == [{"e": [1, 2]}, {}]
    with pytest.raises(bt.DataError, match="a list has the wrong length"):
        features(marked([[1, 2, 3], [4]]))


@needs_arrow(18)
def test_a_null_among_tensors_is_a_row_without_the_feature():
    tensor = pa.fixed_shape_tensor(pa.int64(), [2, 2], permutation=[1, 0])
    storage = pa.array([None, [1, 2, 3, 4]], tensor.storage_type)
    path = parquet("x.parquet", {"t": pa.ExtensionArray.from_storage(tensor, storage)})
    assert features(path) == [{}, {"t": [1, 3, 2, 4]}]


@pytest.mark.parametrize(
    ("writer", "advice"),
    [
        (b"parquet-cpp-arrow version 99", "Arrow 99.* wrote it, and pyarrow {} may be too old"),
        (b"another writer, its version ", "If other tools read it, pyarrow {} is too old"),
        (b"parquet-cpp-arrow version 10", "pyarrow {} is new enough for it. If it is damaged"),
    ],
)
def test_an_unknown_encoding_names_the_version_of_pyarrow(writer, advice):
    data = Path(parquet("x.parquet", {"a": [1] * 7}, use_dictionary=False)).read_bytes()
    # In the page's header: 7 values, and then the encoding, which goes from 0 to 20.
    data = data.replace(b"\x15\x0e\x15\x00", b"\x15\x0e\x15\x28", 1)
    save("x.parquet", data.replace(b"parquet-cpp-arrow version %d" % ARROW, writer))
    with pytest.raises(bt.DataError, match=advice.format(re.escape(pa.__version__))):
        source_rows("x.parquet")


class KeysInTheOpen(encryption.KmsClient):
    def wrap_key(self, key, _master_key):
        return base64.b64encode(key)


def encrypted(plain_footer):
    settings = encryption.EncryptionConfiguration(
        footer_key="f", column_keys={"c": ["secret"]}, plaintext_footer=plain_footer
    )
    factory = encryption.CryptoFactory(lambda _: KeysInTheOpen())
    keys = factory.file_encryption_properties(encryption.KmsConnectionConfig(), settings)
    return parquet("x.parquet", {"id": [1, 2], "secret": ["a", "b"]}, encryption_properties=keys)


@pytest.mark.parametrize("plain_footer", [False, True])
def test_an_encrypted_file_is_called_so(plain_footer):
    result = command("convert", encrypted(plain_footer), "o/x")  # A fault would abort the process.
    assert result.returncode == 1 and "x.parquet: the Parquet file is encrypted" in result.stderr


def test_the_plain_columns_of_an_encrypted_file_can_be_read():
    path = encrypted(plain_footer=True)
    assert source_rows(path, columns=["id"], condition=pc.field("id") > 1) == [{"id": 2}]
    with pytest.raises(bt.DataError, match="is encrypted"):
        source_rows(path, columns=["id"], condition=pc.field("secret") == "a")
