"""How many requests a store gets, how they overlap, and what happens when a file changes."""

import gzip
import os
import threading
from collections import Counter
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pytest
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions

import beam_tfrecord as bt
from beam_tfrecord import _beam_workarounds as workarounds
from beam_tfrecord._files import storage
from beam_tfrecord._files.stores import downloads as downloading
from beam_tfrecord._files.stores import store_of, uploads
from beam_tfrecord._files.stores.store import Store
from beam_tfrecord._sources.parquet.row_groups import ParquetFile
from beam_tfrecord._tfrecord.reader import Reader
from conversions import ids, on_threads
from helpers import parquet, save
from object_stores import around_requests, each_store, listed, only, put, upload, upload_folder

pytestmark = pytest.mark.system


@pytest.fixture
def requests(monkeypatch):
    made = []
    around_requests(
        monkeypatch, lambda send, method, url, _: made.append((method, unquote(url))) or send()
    )
    return made


def meeting(monkeypatch, is_meant, count):
    """Holds the first requests that are meant until so many are under way. Returns their URLs."""
    together, met, lock = threading.Barrier(count, timeout=30), [], threading.Lock()

    def waiting(send, method, url, headers):
        with lock:
            waits = is_meant(method, unquote(url)) and len(met) < count
            met.extend([url] * waits)
        if waits:
            together.wait()
        return send()

    around_requests(monkeypatch, waiting)
    return met


def lake(bucket, files, rows=1):
    for number in range(files):
        noise = np.random.default_rng(number).random(rows)
        parquet(f"in/{number:02}.parquet", {"id": [number] * rows, "noise": noise})
    upload_folder("in", f"{bucket}/in")
    return f"{bucket}/in"


@each_store
def test_a_client_is_kept_until_its_settings_change(bucket, flags, monkeypatch):
    first = store_of(bucket)
    put(f"{bucket}/x")
    assert store_of(f"{bucket}/y") is first
    monkeypatch.setenv("AWS_SESSION_TOKEN", "renewed")
    assert (second := store_of(bucket)) is not first
    FileSystems.set_options(PipelineOptions(flags))
    assert (third := store_of(bucket)) is not second
    monkeypatch.setattr("beam_tfrecord._files.stores._CLIENT_SECONDS", 0)
    assert store_of(bucket) is not third


@only("s3")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_makes_its_own_client(bucket):
    parents = store_of(url := put(f"{bucket}/x", b"abc"))
    if not (child := os.fork()):
        try:
            os._exit(store_of(url) is parents or storage.read_start(url, 9) != b"abc")
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@each_store
def test_no_connection_is_closed_for_want_of_room(bucket, monkeypatch, caplog):
    url = put(f"{bucket}/x")
    met = meeting(monkeypatch, lambda *_: True, 24)
    assert set(storage.map_files(storage.find_file, [url] * 24, url)) == {(url, 1)}
    assert len(met) == 24 and "Connection pool is full" not in caplog.text


@each_store
def test_each_small_file_is_asked_for_once_to_plan_and_once_to_read(bucket, downloads):
    source = lake(bucket, 12, rows=30_000)
    assert ids(on_threads(source, "o/x@1")) == np.repeat(range(12), 30_000).tolist()
    per_file = Counter(unquote(url).split(".parquet")[0][-2:] for url in downloads.urls)
    assert per_file == {f"{number:02}": 2 + (number == 0) for number in range(12)}  # its format
    assert sum(downloads) < 1.4 * sum(map(os.path.getsize, Path("in").iterdir()))


@only("s3", "gs")
@pytest.mark.parametrize("name", ["x.csv", "x.jsonl.gz", "x.arrow"])
def test_a_format_that_is_read_twice_takes_one_request_each_time(bucket, downloads, name):
    lines = b"".join(b'{"id": %d}\n' % number for number in range(60_000))
    save("x.jsonl.gz", gzip.compress(lines, 0))
    save("x.csv", b"id\n" + b"".join(b"%d\n" % number for number in range(60_000)))
    with pa.ipc.new_file("x.arrow", pa.schema({"id": pa.int64()})) as writer:
        writer.write_table(pa.table({"id": range(60_000)}))
    for start in "ab":
        upload(name, f"{bucket}/in/{start}{name}")
    assert ids(on_threads(f"{bucket}/in", "o/x")) == list(range(60_000)) * 2
    assert sum(f"b{name}" in url for url in downloads.urls) == 2


@each_store
def test_small_files_are_fetched_before_their_turn(bucket, monkeypatch):
    on_threads(lake(bucket, 8), f"{bucket}/o/x@8.gz", manifest=True)
    loader = bt.ExampleLoader(f"{bucket}/o", 8)
    met = meeting(monkeypatch, lambda _, url: "-of-00008" in url, 8)
    assert next(iter(loader))["id"].tolist() == list(range(8)) and len(met) == 8
    batches = bt.describe(f"{bucket}/o").to_batches()
    met = meeting(monkeypatch, lambda _, url: "-of-00008" in url, 8)
    assert pa.Table.from_batches(batches)["id"].to_pylist() == list(range(8)) and len(met) == 8


@only("s3")
@pytest.mark.parametrize("is_small", [False, True])
def test_files_are_begun_only_as_far_as_they_fit(bucket, is_small, monkeypatch):
    monkeypatch.setattr(downloading, "WHOLE_BYTES", 100 * is_small)
    begun, sizes = [], [3, 3, 3, 20, 3, 3]
    files = [storage.File(put(f"{bucket}/{n}", bytes(size)), size) for n, size in enumerate(sizes)]

    def read(number):
        begun.append(number)
        yield number

    for number in downloading.read_in_turn(read, range(6), files, room=7):
        assert max(begun) <= (number if is_small else [1, 2, 2, 3, 5, 5][number])
    assert sorted(begun) == list(range(6))


@each_store
def test_partitions_are_written_side_by_side(bucket, monkeypatch):
    path = parquet("x.parquet", {"id": range(8), "day": range(8)})
    real = type(store_of(bucket)).put
    together, met = threading.Barrier(8, timeout=30), []

    def putting(store, url, data):
        if data.startswith(b"\x1f\x8b"):
            met.append(together.wait())
        real(store, url, data)

    monkeypatch.setattr(type(store_of(bucket)), "put", putting)
    assert ids(on_threads(path, f"{bucket}/o/x.gz", partition_by="day")) == list(range(8))
    assert len(met) == 8


@only("s3", "gs")
def test_a_wide_parquet_file_takes_few_requests(bucket, downloads):
    rng = np.random.default_rng(0)
    table = pa.table({f"c{number}": rng.random(10_000) for number in range(300)})
    url = upload(parquet("x.parquet", table, row_group_size=1000), f"{bucket}/x.parquet")
    for columns in (None, table.column_names[::2]):
        downloads.clear()
        paths = on_threads(url, "o/x", columns=columns, format="parquet")
        assert (
            list(bt.read_records(paths)) == bt.encode_examples(table, columns=columns).to_pylist()
        )
        assert 0 < len(downloads) <= 6  # For 3,000 chunks: a footer to plan, one to read, the data.


@only("s3", "gs")
def test_columns_that_are_not_wanted_are_not_fetched(bucket, downloads):
    source = lake(bucket, 2, rows=300_000)
    for number in range(2):
        table = pa.parquet.read_table(f"in/0{number}.parquet")
        parquet(f"in/0{number}.parquet", table.append_column("more", table["noise"]))
    upload_folder("in", source)
    assert len(ids(on_threads(source, "o/x", columns=["id"]))) == 600_000
    assert sum(downloads) < os.path.getsize("in/00.parquet") / 8


@each_store
def test_a_row_group_too_large_to_prefetch_takes_a_request_for_each_column(
    bucket, downloads, monkeypatch
):
    monkeypatch.setattr(downloading, "_PREFETCH_BYTES", 0)
    table = pa.table({f"c{number}": np.arange(10_000.0) for number in range(9)})
    url = upload(parquet("x.parquet", table), f"{bucket}/x.parquet")
    with storage.open_for_reading(url) as file:
        remote = ParquetFile(url, file, with_index=True)
        downloads.clear()
        batches = [batch for _, batch in remote.batches([0], table.column_names)]
    assert pa.Table.from_batches(batches) == table and 0 < len(downloads) <= 9


@pytest.mark.parametrize("name", ["x", "x.zst"])
@each_store
def test_a_large_file_is_written_in_parts_and_a_range_takes_one_request(bucket, downloads, name):
    records = [np.random.default_rng(number).bytes(10_000) for number in range(2500)]
    with bt.TFRecordWriter(f"{bucket}/{name}") as writer:
        writer.write_batch(records)
    assert list(bt.read_records(writer.path)) == records and listed(bucket, "") == [name]
    ranges = Reader().split(*storage.find_file(writer.path), 4 << 20)
    assert len(ranges) >= 3
    downloads.clear()
    found = [record for batch in Reader().read(ranges[1]) for record in batch.to_pylist()]
    assert found == records[ranges[1].first_record : ranges[2].first_record]
    assert len(downloads) == 1


@only("s3", "gs", "azfs")
def test_a_small_file_is_written_in_one_request(bucket, requests):
    storage.write(f"{bucket}/x", b"abc")
    assert [method for method, _ in requests if method != "GET"] in (["PUT"], ["POST"])
    assert storage.read_start(f"{bucket}/x", 9) == b"abc"


def test_parts_grow_so_that_they_hold_the_largest_object_of_s3():
    sizes = list(map(uploads.part_bytes, range(10_000)))
    assert sum(sizes) > 5 << 40 and min(sizes) >= 5 << 20 and max(sizes) <= 5 << 30


@only("azfs")
def test_parts_of_growing_size_make_one_file(bucket, requests, monkeypatch):
    monkeypatch.setattr(uploads, "FIRST_PART_BYTES", 4)
    monkeypatch.setattr(uploads, "_PARTS_OF_ONE_SIZE", 2)
    with storage.create(f"{bucket}/x") as file:
        for start in range(0, 56, 7):
            file.write(bytes(range(start, start + 7)))
    assert sum("comp=block&" in url for _, url in requests) == 6  # 4, 4, 8, 8, 16 and 16 bytes
    assert storage.read_start(f"{bucket}/x", 99) == bytes(range(56))


@each_store
def test_a_large_file_that_is_given_up_leaves_nothing(bucket):
    with pytest.raises(KeyError), bt.TFRecordWriter(f"{bucket}/o/x") as writer:
        writer.write_batch([bytes(9 << 20)])
        raise KeyError
    assert listed(bucket, "o/") == []
    if bucket.startswith("s3"):
        assert "Uploads" not in store_of(bucket)._client.list_multipart_uploads(Bucket=bucket[5:])


@only("s3")
def test_a_part_that_fails_fails_the_file(bucket, monkeypatch):
    def refusing(send, method, url, headers):
        if "partNumber=1" in url:
            raise OSError("injected")
        return send()

    around_requests(monkeypatch, refusing)
    monkeypatch.setattr("time.sleep", lambda _: None)
    failing = pytest.raises(bt.FileError, match="x: cannot write it")
    with failing, bt.TFRecordWriter(f"{bucket}/o/x") as writer:
        writer.write_batch([bytes(9 << 20)])
    assert listed(bucket, "o/") == []


@each_store
@pytest.mark.parametrize("size", [0, 1, 65_536, 65_537, 300_000])
def test_any_seeks_and_reads_give_what_a_local_file_does(bucket, size, monkeypatch):
    monkeypatch.setattr(downloading, "CHUNK_BYTES", 100_000)
    rng = np.random.default_rng(size)
    url = put(f"{bucket}/x", data := rng.bytes(size))
    for listed_size in (None, size, size // 2, size + 200_000):
        with storage.open_for_reading(url, listed_size) as file:
            for start, count in rng.integers(0, size + 9, (2, 2)).tolist():
                assert storage.read_range(file, start, count) == data[start : start + count]
        with storage.open_for_reading(url, listed_size) as file:
            assert file.seek(0, os.SEEK_END) == size and file.seek(start) == start
            assert b"".join(storage.read_through(file)) == data[start:]


@pytest.fixture
def generations(monkeypatch):
    def with_generation(send, method, *_):  # GCS sends it, and its emulator does not.
        response = send()
        posts.extend([method] * (method == "POST"))
        response.headers["x-goog-generation"] = str(len(posts))
        return response

    posts = []
    around_requests(monkeypatch, with_generation)


@only("gs", "s3", "azfs")
@pytest.mark.parametrize("new", [b"", b"b", b"b" * 100_000], ids=len)
@pytest.mark.parametrize("in_chunks", [False, True])
def test_a_shorter_file_in_its_place_is_not_taken_for_the_end(
    bucket, generations, new, in_chunks, monkeypatch
):
    monkeypatch.setattr(downloading, "CHUNK_BYTES", 100_000)
    file = downloading.RemoteFile(put(f"{bucket}/x", b"a" * 300_000))
    reads = file.chunks(None) if in_chunks else iter(lambda: file.read(100_000), b"")
    assert next(reads) == b"a" * 100_000
    put(f"{bucket}/x", new)
    with pytest.raises(bt.DataError, match="x: the file changed while the job ran"):
        list(reads)


@each_store
@pytest.mark.parametrize("new", [b"b" * 300_000, b"b" * 400_000, b"b"], ids=len)
def test_a_file_that_is_replaced_between_two_reads_is_an_error(bucket, generations, new):
    with storage.open_for_reading(put(f"{bucket}/x", b"a" * 300_000), 300_000) as file:
        assert file.seek(0, os.SEEK_END) == 300_000
        put(f"{bucket}/x", new)
        with pytest.raises(bt.DataError, match="x: the file changed while the job ran"):
            storage.read_range(file, 10, 1)


@only("s3")
def test_what_one_reader_has_fetched_is_not_given_to_another(bucket):
    on_threads(parquet("x.parquet", {"id": [1, 2]}), f"{bucket}/o/x@2", manifest=True)
    batches = bt.describe(f"{bucket}/o").to_batches()
    assert next(batches)["id"].to_pylist() == [1]
    on_threads(parquet("x.parquet", {"id": [3, 4]}), f"{bucket}/o/x@2", manifest=True)
    assert ids(f"{bucket}/o") == [3, 4]


@only("s3")
def test_an_empty_page_does_not_end_a_listing(bucket, monkeypatch):
    for name in "abcde":
        put(f"{bucket}/{name}")
    real = (client := store_of(bucket)._client).list_objects_v2

    def paged(ContinuationToken="", **given):
        if ContinuationToken and not ContinuationToken.startswith("after:"):
            return {"IsTruncated": True, "NextContinuationToken": f"after:{ContinuationToken}"}
        token = {"ContinuationToken": ContinuationToken[6:]} if ContinuationToken else {}
        return real(**given, **token, MaxKeys=2)

    monkeypatch.setattr(client, "list_objects_v2", paged)
    assert [file.path[-1] for file in storage.list_files(f"{bucket}/")] == list("abcde")


@only("s3")
def test_a_download_that_is_cut_is_made_again(bucket, monkeypatch):
    from urllib3.exceptions import ProtocolError

    url, cuts = put(f"{bucket}/x", b"abc"), [ProtocolError("cut")]

    def cutting(send, *_):
        response = send()
        if cuts:
            response.read = Mock(side_effect=cuts.pop())
        return response

    around_requests(monkeypatch, cutting)
    assert storage.read_start(url, 9) == b"abc" and not cuts


@only("s3")
def test_any_other_file_system_of_beams_works_through_its_public_methods(bucket, monkeypatch):
    store = Store(workarounds.file_system(bucket), bucket)
    store.put(url := f"{bucket}/x", bytearray(b"abcdef"))
    assert store.fetch(url, 2, 3)[:2] == (b"cde", 6) and store.fetch(url, 9, 1)[:2] == (b"", 6)
    assert list(store.files(f"{bucket}/", True)) == [store.find(url)] == [(url, 6)]
