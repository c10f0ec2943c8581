import contextlib
import io
import os
import random

import pyarrow as pa
import pytest
from pyarrow import feather

import beam_tfrecord as bt
from beam_tfrecord._sources import arrow_ipc
from conversions import ids, on_threads
from helpers import flip, parquet, save
from tables import features, table_of

TABLE = pa.table(
    {
        "id": range(100),
        "tags": [["a", None], None, [], ["b"]] * 25,
        "kind": pa.array(["x", "y"] * 50).dictionary_encode(),
    }
)
each_form = pytest.mark.parametrize(
    "new", [pa.ipc.new_file, pa.ipc.new_stream], ids=["file", "stream"]
)


def stored(new, table=TABLE, **options):
    sink = io.BytesIO()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=10)
    return sink.getvalue()


@each_form
@pytest.mark.parametrize("options", [{}, {"compression": "zstd"}, {"use_legacy_format": True}])
def test_each_form_is_read_in_pieces(new, options, monkeypatch):
    monkeypatch.setattr(arrow_ipc, "SECTION_BYTES", 1000)
    assert table_of(save("x.arrow", stored(new, **options))).equals(TABLE)
    paths = on_threads("x.arrow", "o/x@4", filters="kind == 'y'", columns=["id"])
    assert ids(paths) == list(range(1, 100, 2))


def test_the_bytes_tell_the_format_and_no_rows_are_fine():
    feather.write_feather(TABLE, "in.bin")
    assert table_of("in.bin").equals(TABLE)
    assert features(save("none", stored(pa.ipc.new_stream, TABLE[:0]))) == []


def test_a_streams_dictionaries_may_change(monkeypatch):
    monkeypatch.setattr(arrow_ipc, "SECTION_BYTES", 1)
    batches = [pa.record_batch([pa.array([word]).dictionary_encode()], ["w"]) for word in "abc"]
    save("x.arrows", stored(pa.ipc.new_stream, pa.Table.from_batches(batches)))
    assert features("x.arrows") == [{"w": [b"a"]}, {"w": [b"b"]}, {"w": [b"c"]}]


@each_form
def test_a_cut_is_an_error_or_else_a_warning(new, caplog):
    whole = stored(new)
    for size in [*range(0, len(whole), 37), len(whole) - 8]:
        caplog.clear()
        try:
            table_of(save("x.arrow", whole[:size]))
        except bt.DataError as error:
            assert str(error).startswith("x.arrow: ")
        else:
            assert new is pa.ipc.new_stream and "lacks its end marker" in caplog.text


@each_form
def test_flipped_bits_raise_only_our_errors(new):
    rng, whole, refused = random.Random(0), stored(new, TABLE[:20]), 0
    for _ in range(150):
        save("x.arrow", flip(whole, rng.randrange(len(whole)), rng.randrange(8)))
        refused += 1
        with contextlib.suppress(bt.DataError):
            table_of("x.arrow")
            refused -= 1
    assert refused > 20


def test_other_files_are_named():
    with pytest.raises(bt.DataError, match="Feather's first version"):
        table_of(save("old.feather", b"FEA1" + bytes(20)))
    with pytest.raises(bt.DataError, match="not an Arrow IPC file: it looks like a text file"):
        table_of(save("x.arrow", b"id,name\n1,x\n"))
    with pytest.raises(bt.OptionError, match=r"--delimiter.* has no effect on Arrow input"):
        table_of(save("x.arrow", stored(pa.ipc.new_file)), delimiter=";")


@pytest.mark.system
def test_polars_files():
    import polars

    frame = polars.from_arrow(TABLE.drop(["tags"]))
    frame.write_ipc("x.ipc", compression="lz4"), frame.write_ipc_stream("x.arrows")
    assert (
        features("x.ipc")
        == features("x.arrows")
        == [{"id": [n], "kind": [b"xy"[n % 2 :][:1]]} for n in range(100)]
    )


@pytest.mark.system
def test_hugging_face_folders_give_their_rows_and_not_their_caches():
    import datasets

    data = datasets.Dataset.from_dict({"id": range(9)})
    datasets.DatasetDict({"train": data, "test": data.select([0])}).save_to_disk(
        "hf", num_shards={"train": 3, "test": 1}
    )
    datasets.load_from_disk("hf/train").map(lambda row: {"id": -row["id"]})
    assert any(name.startswith("cache-") for name in os.listdir("hf/train"))
    assert table_of("hf/train")["id"].to_pylist() == list(range(9))
    assert len(table_of("hf")) == 10
    os.remove("hf/train/data-00001-of-00003.arrow")
    with pytest.raises(bt.FileError, match=r"data-00001-of-00003.arrow is missing"):
        table_of("hf/train")


def test_the_side_files_of_an_empty_hugging_face_data_set_are_no_rows():
    save("d/state.json", b'{"_data_files": [], "_split": null}')
    save("d/dataset_info.json", b'{"citation": ""}')
    with pytest.raises(bt.DataError, match=r"d/: this Hugging Face data set has no rows"):
        features("d")
    assert features(save("e/state.json", b'{"state": "NY"}')) == [{"state": [b"NY"]}]


def test_a_stream_without_its_end_marker_is_read_only_if_asked():
    with pa.OSFile("x.arrow", "wb") as file, pa.ipc.new_stream(file, TABLE.schema) as writer:
        writer.write(TABLE)
    os.truncate("x.arrow", os.path.getsize("x.arrow") - 8)
    with pytest.raises(bt.DataError, match=r"lacks its end marker(?s:.*)--allow-incomplete"):
        on_threads("x.arrow", "o/x")
    assert ids(on_threads("x.arrow", "o/x", allow_incomplete=True, columns=["id"])) == list(
        range(100)
    )


@pytest.mark.system
def test_hugging_faces_cache_folder_gives_each_row_once():
    import datasets

    data = datasets.Dataset.from_parquet(
        parquet("train.parquet", {"id": [1, 2]}), cache_dir="cache"
    )
    data.map(lambda row: {"id": -row["id"]})
    assert table_of(os.path.dirname(data.cache_files[0]["filename"]))["id"].to_pylist() == [1, 2]
