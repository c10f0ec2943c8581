"""Reading, writing and publishing on each store."""

import functools
import gzip
import os
import re
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa
import pytest
from apache_beam.io.filesystem import BeamIOError
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions

import beam_tfrecord as bt
from azure_blobs import connection_string
from beam_tfrecord import _beam_workarounds as workarounds
from beam_tfrecord._conversion.job import Sizes
from beam_tfrecord._conversion.plans import plan_first, plan_gathering
from beam_tfrecord._conversion.receipts import publish_job
from beam_tfrecord._files import locks, storage
from beam_tfrecord._files.patterns import match, match_files
from beam_tfrecord._files.stores.store import Store
from beam_tfrecord._output.publication import _Publication, publish
from beam_tfrecord._output.shards import ShardWriter
from beam_tfrecord.pipelines._cli import main
from conversions import ids, inputs_and_job, on_threads
from helpers import collect, create, examples, parquet, pipeline, save, tree
from object_stores import (
    around_requests,
    azure_container,
    each_store,
    listed,
    only,
    put,
    upload,
    upload_folder,
)
from web_service import running

pytestmark = pytest.mark.system

PROCESSES = "--direct_running_mode=multi_processing"


@each_store
def test_parquet_in_tfrecord_out_and_back(bucket, flags, capsys):
    table = pa.table({"id": range(3000), "text": ["é"] * 3000})
    for day in (1, 2):
        upload(parquet("x.parquet", table, row_group_size=500), f"{bucket}/in/day={day}/x.parquet")
    upload("x.parquet", f"{bucket}/in/_temporary/x.parquet")
    assert main(["convert", f"{bucket}/in", f"{bucket}/o/x@3.zst"]) == 0
    assert main(["convert", f"{bucket}/in", f"{bucket}/o/x.zst"]) == 1
    assert main(["convert", f"{bucket}/in/*/x.parquet", f"{bucket}/o/x@2.zst", "--overwrite"]) == 0
    assert listed(bucket, "o/") == ["x-00000-of-00002.zst", "x-00001-of-00002.zst"]
    assert (
        main(["verify", f"{bucket}/o/x@2.zst"])
        == main(["convert", f"{bucket}/o", f"{bucket}/back.parquet"])
        == 0
    )
    batches = collect(lambda root: root | bt.ReadParquetBatches(f"{bucket}/back.parquet"), *flags)
    assert pa.Table.from_batches(batches).to_pylist() == [
        {"day": day, **row} for day in (1, 2) for row in table.to_pylist()
    ]

    paths = collect(
        lambda root: (
            root | bt.ReadFromTFRecord(f"{bucket}/o/*") | bt.WriteToTFRecord(f"{bucket}/copy/y.gz")
        ),
        *flags,
    )
    assert sorted(bt.read_records(paths)) == sorted(bt.read_records(f"{bucket}/o"))
    assert listed(bucket, "copy/") == ["y.gz-00000-of-00001"]
    capsys.readouterr()
    assert main(["count", f"{bucket}/absent"]) == 1
    assert "absent: no such file" in capsys.readouterr().err


@each_store
def test_parquet_output_whose_first_records_do_not_show_its_schema(bucket, flags):
    for name, columns in {"a": {"x": [1]}, "b": {"x": [2], "y": [3]}}.items():
        examples(name, **columns)
    for output in ("one/x.parquet", "two/x@2.parquet"):
        assert main(["convert", "a", "b", f"{bucket}/{output}"]) == 0
        folder = f"{bucket}/{output[:3]}"
        batches = collect(lambda root, folder=folder: root | bt.ReadParquetBatches(folder), *flags)
        assert pa.Table.from_batches(batches).sort_by("x").to_pydict() == {
            "x": [1, 2],
            "y": [None, 3],
        }
    assert listed(bucket, "two/") == ["x-00000-of-00002.parquet", "x-00001-of-00002.parquet"]


@each_store
def test_empty_shards_are_objects_of_no_bytes(bucket, flags):
    paths = collect(lambda root: create(root, [b"a"]) | bt.WriteToTFRecord(f"{bucket}/x@2"), *flags)
    assert sorted(storage.find_file(path).size for path in paths) == [0, 17]
    assert list(bt.read_records(paths)) == [b"a"]


@each_store
def test_a_failed_writer_leaves_no_object(bucket):
    with pytest.raises(KeyError), bt.TFRecordWriter(f"{bucket}/o/x.gz") as writer:
        writer.write_batch([b"a"])
        raise KeyError
    assert listed(bucket, "o/") == []


@pytest.mark.parametrize("spills_to_the_store", [False, True])
@each_store
def test_a_shuffle_spills_locally_unless_it_is_given_a_folder(
    spills_to_the_store, bucket, monkeypatch, tmp_path
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    os.mkdir("temporary")
    made = []
    monkeypatch.setattr(
        storage, "create", lambda path, real=storage.create: made.append(path) or real(path)
    )
    path = parquet("x.parquet", {"id": range(3000)}, row_group_size=500)
    options = {"shuffle": True, "seed": 0, "sizes": Sizes(bucket=30_000)}
    folder = f"{bucket}/o" if spills_to_the_store else None
    paths = on_threads(path, f"{bucket}/o/x@2", shuffle_folder=folder, **options)
    spilled = [path for path in made if "-shuffle-" in path]
    assert spilled and all(path.startswith(folder or tempfile.tempdir) for path in spilled)
    assert ids(paths) == ids(on_threads(path, "local/x@2", **options))
    assert listed(bucket, "") == ["o/x-00000-of-00002", "o/x-00001-of-00002"]
    assert tree("temporary") == []


@each_store
def test_files_folders_and_globs(bucket):
    names = ["a.x", "b c+%20é.x", "d/e.x", "d/f/g.y", "d2/h.x", "s-00000-of-00001.y"]
    for name in [*names, "d/_SUCCESS", "d/.hidden/i.x"]:
        put(f"{bucket}/in/{name}", name.encode())

    def matched(pattern):
        found = match_files(f"{bucket}/{pattern}")
        return [names.index(file.path.removeprefix(f"{bucket}/in/")) for file in found]

    assert matched("in") == matched("in/") == matched("") == matched("i*") == [0, 1, 2, 3, 4, 5]
    assert [file.size for file in match_files(bucket)] == [len(name.encode()) for name in names]
    assert matched("in/d") == [2, 3]
    assert matched("in/*.x") == [0, 1]
    assert matched("in/d*/?.x") == [2, 4]
    assert matched("**/*.y") == [3, 5]
    assert matched(f"in/{names[1]}") == [1]
    assert matched("in/s@1.y") == [5]
    assert matched(f"in/a.x,{bucket}/in/d2") == [0, 4]
    for pattern, error in {
        "absent/x": "no such file or folder",
        "in/a.x/": "no such file or folder",
        "in/a.x/b/c": "no such file or folder",
        "absent/*": "no data files match",
        "in/s@2.y": "is missing",
    }.items():
        with pytest.raises(bt.FileError, match=error):
            matched(pattern)


@each_store
def test_a_writer_replaces_a_file_and_leaves_nothing_else(bucket):
    for record in (b"old", b"new"):
        with bt.TFRecordWriter(f"{bucket}/o/x [1]+é.gz") as writer:
            writer.write(record)
    assert list(bt.read_records(writer.path)) == [b"new"]
    assert listed(bucket, "") == ["o/x [1]+é.gz"]
    storage.delete([f"{bucket}/o/absent", f"{bucket}/o/x*"])
    assert listed(bucket, "") == ["o/x [1]+é.gz"]


@only("azfs", "hdfs")
def test_convert_with_splits_and_a_shuffle(bucket, flags):
    url = upload(parquet("x.parquet", {"id": range(100)}), f"{bucket}/x.parquet")
    words = ["--split=train=3,eval=1", "--shuffle", "--overwrite", *flags]
    for count in (3, 2):
        assert main(["convert", url, f"{bucket}/o/x@{count}.gz", *words]) == 0
    assert sorted(ids(f"{bucket}/o")) == list(range(100))
    assert listed(bucket, "o/") == [
        f"{split}/x-0000{shard}-of-00002.gz" for split in ("eval", "train") for shard in (0, 1)
    ]


@only("azfs", "hdfs")
def test_a_failed_convert_leaves_no_temporary_folder(bucket, flags, capsys):
    path = parquet("x.parquet", {"a": [[1], [None]]}, row_group_size=1)
    assert main(["convert", path, f"{bucket}/o/x@2", *flags]) == 1
    assert "a list holds a null" in capsys.readouterr().err
    assert listed(bucket, "o/") == []


@only("hdfs")
def test_a_shard_name_may_lead_into_a_new_folder(bucket, flags):
    write = bt.WriteToTFRecord(f"{bucket}/o", num_shards=2, shard_name_template="/S/part")
    collect(lambda root: create(root, [b"a"]) | write, *flags)
    assert listed(bucket, "") == ["o/0/part", "o/1/part"]


@only("hdfs")
def test_a_folder_is_never_replaced(bucket):
    put(f"{bucket}/x-00001-of-00002/precious")
    refusal = "x-00001-of-00002: cannot write it: it is a folder"
    with pytest.raises(bt.FileError, match=refusal):
        bt.TFRecordWriter(f"{bucket}/x@2", shard=1)
    with pytest.raises(bt.FileError, match=refusal):
        publish(*staged_shards(f"{bucket}/x@2", b"new"))
    assert [name for name in listed(bucket, "") if name[0] != "."] == ["x-00001-of-00002/precious"]


@only("hdfs")
def test_a_failed_rename_on_hdfs_keeps_the_old_file(bucket):
    with pytest.raises(bt.FileError, match="x: cannot move the finished files into place"):
        storage.rename([f"{bucket}/absent"], [put(f"{bucket}/x")])
    assert listed(bucket, "") == ["x"]


@only("hdfs")
def test_a_gateway_that_ignores_rename_options_still_replaces_files(bucket, stand_in, monkeypatch):
    monkeypatch.setattr(stand_in, "knows_rename_options", False)
    storage.rename([put(f"{bucket}/new", b"new")], [put(f"{bucket}/x")])
    with pytest.raises(bt.FileError, match="cannot move"):
        storage.rename([f"{bucket}/new"], [f"{bucket}/x"])
    assert list(storage.list_files(f"{bucket}/")) == [(f"{bucket}/x", 3)]


@only("hdfs")
def test_the_forms_of_an_hdfs_url(bucket, flags):
    assert match_files(put(f"{bucket}.x"))[0].size == 1  # It lies in the root folder.
    path = put(f"{bucket}/d/x").removeprefix("hdfs://")
    for start, more in [("hdfs:///", []), ("hdfs://name:8020/", ["--hdfs_full_urls"])]:
        FileSystems.set_options(PipelineOptions([*flags, *more]))
        with bt.TFRecordWriter(start + path) as writer:
            writer.write(start.encode())
        assert list(bt.read_records(start + path.removesuffix("/d/x"))) == [start.encode()]
    FileSystems.set_options(PipelineOptions(flags))
    with pytest.raises(bt.FileError, match="Pass --hdfs_full_urls"):
        match_files(f"hdfs://name:8020/{path}")


@only("hdfs")
def test_a_folder_that_may_not_be_read_is_not_taken_for_a_missing_one(bucket, flags):
    put(f"{bucket}/d/x")
    FileSystems.set_options(PipelineOptions([*flags, "--hdfs_user=stranger"]))
    with pytest.raises(bt.FileError, match="cannot read it: Permission denied"):
        match(f"{bucket}/d", allow_none=True)
    with pytest.raises(bt.FileError, match="cannot list it: Permission denied"):
        list(storage.list_files(f"{bucket}/d/"))


@only("hdfs")
def test_a_writer_that_is_never_closed_lets_the_program_end(bucket, flags):
    program = f"""
import beam_tfrecord as bt
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import PipelineOptions
FileSystems.set_options(PipelineOptions({flags}))
writer = bt.TFRecordWriter("{bucket}/x")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert b"x was not written" in result.stderr and listed(bucket, "") == []


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("hdfs://d/x", "Pass --hdfs_host, --hdfs_port and --hdfs_user"),
        ("azfs://account/container/x", "Set AZURE_STORAGE_CONNECTION_STRING"),
    ],
)
def test_a_store_without_an_address_says_how_to_give_one(url, advice, monkeypatch):
    monkeypatch.setattr(FileSystems, "_pipeline_options", None)
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING", raising=False)
    monkeypatch.setattr("apache_beam.internal.azure.auth.get_service_credentials", lambda _: None)
    for use in (match_files, bt.TFRecordWriter):
        with pytest.raises(bt.FileError, match=advice):
            use(url)


def test_azure_without_its_packages_says_what_to_install(monkeypatch):
    monkeypatch.setattr("apache_beam.io.azure.blobstorageio.AZURE_DEPS_INSTALLED", False)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(1))
    with pytest.raises(bt.FileError, match=r"Install apache-beam\[azure\]"):
        match_files("azfs://account/container/x")


@only("azfs")
def test_a_blob_that_stands_for_a_folder_is_no_file(bucket):
    for folder in ("d", "d/e"):
        azure_container(bucket).upload_blob(folder, b"", metadata={"hdi_isfolder": "true"})
    url = put(f"{bucket}/d/e/x")
    assert [file.path for file in match_files(f"{bucket}/d")] == [url]
    storage.delete_folder(f"{bucket}/d/e/")
    assert listed(bucket, "") == ["d"]


@only("azfs")
def test_a_copy_that_azure_makes_later_is_waited_for(bucket, stand_in, monkeypatch):
    monkeypatch.setattr(stand_in, "copies_later", True)
    storage.rename([put(f"{bucket}/a", b"abc")], [f"{bucket}/b"])
    assert list(storage.list_files(f"{bucket}/")) == [(f"{bucket}/b", 3)]
    monkeypatch.setattr(stand_in, "fails_later_copies", True)
    with pytest.raises(bt.FileError, match='the copy ended as "failed"'):
        storage.rename([f"{bucket}/b"], [f"{bucket}/c"])
    assert list(storage.list_files(f"{bucket}/")) == [(f"{bucket}/b", 3)]


@only("hdfs")
def test_beams_hdfs_still_needs_the_workarounds(bucket):
    url, other = put(f"{bucket}/d/x"), put(f"{bucket}/d/y")
    system = workarounds.file_system(url)
    assert [item.path for item in system.match([f"{bucket}/**"])[0].metadata_list] == [
        f"{bucket}/d"
    ]
    for pattern in (f"{url}/*", f"{bucket}/absent/*"):
        with pytest.raises(BeamIOError, match="List operation failed"):
            system.match([pattern])
    with pytest.raises(BeamIOError, match="Rename operation failed"):
        system.rename([other], [url])
    assert workarounds.hdfs_path(system, "hdfs:///x") == "//x"
    with system.create(f"{bucket}/new") as file:
        assert not file.raw._uploader._handle._reader.daemon


@only("azfs")
def test_beams_azure_still_needs_the_workarounds(bucket, monkeypatch):
    system = workarounds.file_system(url := put(f"{bucket}/x"))
    with pytest.raises(BeamIOError, match="Exists operation failed"):
        system.exists(f"{bucket}/absent")
    with pytest.raises(BeamIOError, match="Delete operation failed"):
        system.delete([f"{bucket}/absent"])
    sources = []
    monkeypatch.setattr(
        "azure.storage.blob.BlobClient.start_copy_from_url", lambda _, url: sources.append(url)
    )
    system.rename([url], [f"{bucket}/y"])
    assert ".blob.core.windows.net/" in sources[0] and listed(bucket, "") == []


@only("gs")
def test_beam_still_takes_a_gcs_path_to_delete_for_a_pattern(bucket):
    workarounds.file_system(put(f"{bucket}/x1")).delete([f"{bucket}/x[1]"])
    assert listed(bucket, "") == []


def ignore(*_):
    pass


def staged_shards(url, record, **options):
    """Returns a destination, and its shards with the record in each, ready to be published."""
    options.setdefault("if_exists", "replace")
    job = inputs_and_job(parquet("x.parquet", {"id": [0]}), url, **options)[1]
    writer = ShardWriter(job.destination, ignore)
    for key in job.destination.expected_keys:
        for number in range(job.destination.names.count):
            writer.write(key, number, pa.array([record], pa.large_binary()))
    return job.destination, writer.close()


@contextmanager
def failing_to_place(monkeypatch, name, error=OSError, after=2):
    """Makes the store fail to give any file this name, `after` so many others have theirs."""
    others = threading.Semaphore(0)

    def place(store, moves, real):
        for move in moves:
            if move.target.endswith(name):
                assert all(others.acquire(timeout=20) for _ in range(after))
                raise error("injected")
            yield from real(store, [move])
            others.release()

    with monkeypatch.context() as patch:
        for kind in Store.__subclasses__():
            patch.setattr(kind, "place", functools.partialmethod(place, real=kind.place))
        yield


@each_store
def test_an_unfinished_set_is_known_until_a_rerun_which_also_removes_indexes(bucket, monkeypatch):
    def unfinished(*patterns):
        flaws = [flaw for pattern in patterns for flaw in match(f"{bucket}/{pattern}").flaws]
        return sum("is unfinished" in flaw.text for flaw in flaws)

    publish(*staged_shards(f"{bucket}/x@2", b"old"))
    failing = failing_to_place(monkeypatch, "1-of-00002", after=1)
    with failing, pytest.raises(bt.FileError, match="unfinished"):
        publish(*(staged := staged_shards(f"{bucket}/x@2", b"new")))
    staged[0].discard_staging()
    assert unfinished("", "x-*", "x@2", "x-00001-of-00002") == 4
    put(f"{bucket}/x-00001-of-00002.idx", b"0 19\n")
    publish(*staged_shards(f"{bucket}/x@2", b"new"))
    assert unfinished("x@2") == 0 and len(listed(bucket, "")) == 2


@only("s3", "hdfs")
def test_a_delta_table_is_refused_and_its_side_files_are_known(bucket):
    for name in ("t/day=1/a.parquet", "t/_delta_log/0.json", "d/day=1/a.parquet", "d/about.json"):
        put(f"{bucket}/{name}", b"{}")
    for pattern in ("t", "t/day=1", "t/day=*/a*"):
        with pytest.raises(bt.FileError, match="t/ belongs to a Delta table"):
            match_files(f"{bucket}/{pattern}")
    for pattern in ("d", "d/day=1", "t/day=1/a.parquet"):
        assert len(match_files(f"{bucket}/{pattern}")) == 1


@only("azfs")
def test_looking_around_an_input_takes_few_listings(bucket, monkeypatch):
    for day in range(3):
        put(f"{bucket}/d/day={day}/part.parquet")
    listings = []

    def counting(send, method, url, headers):
        listings.extend([url] if "comp=list" in url else [])
        return send()

    around_requests(monkeypatch, counting)
    # A glob is first tried as a folder's name.
    for pattern, count in {"d": 1, "d/*/*": 2, "d/day=1": 4, "d/day=1/part.parquet": 0}.items():
        listings.clear()
        match_files(f"{bucket}/{pattern}")
        assert len(listings) == count


def test_a_name_too_long_for_an_object_is_refused_at_once():
    bt.WriteToTFRecord(f"s3://bucket/{'x' * 1009}")
    with pytest.raises(bt.FileError, match="the name is too long"):
        bt.WriteToTFRecord(f"s3://bucket/{'x' * 1010}")


def shard_downloads(downloads):
    return [url for url in downloads.urls if "-of-" in url]


@each_store
def test_renames_overlap(bucket, monkeypatch):
    destination, shards = staged_shards(f"{bucket}/x@3", b"new")
    together, met = threading.Barrier(3, timeout=20), []

    def meeting(send, method, url, headers):
        is_copy = {name.lower() for name in headers} & {"x-amz-copy-source", "x-ms-copy-source"}
        if (is_copy or re.search("op=RENAME|^/batch/", url)) and len(met) < 3:
            met.append(url)
            together.wait()
        return send()

    around_requests(monkeypatch, meeting)
    files = publish(destination, shards)
    assert len(met) == 3 and not together.broken
    assert [f"{bucket}/{name}" for name in listed(bucket, "")] == [file.path for file in files]


@each_store
@pytest.mark.parametrize("if_exists", ["replace", "error"])
def test_a_retry_after_a_failed_rename_downloads_no_shard(
    if_exists, bucket, downloads, monkeypatch
):
    if if_exists == "replace":
        publish(*staged_shards(f"{bucket}/x@3", b"old"))
    destination, shards = staged_shards(f"{bucket}/x@3", b"new", if_exists=if_exists)
    with failing_to_place(monkeypatch, "2-of-00003"), pytest.raises(bt.FileError, match="injected"):
        publish(destination, shards)
    with failing_to_place(monkeypatch, "0-of-00003", after=0):  # What is in place is left alone.
        files = publish(destination, shards)
    assert shard_downloads(downloads) == [] and len(listed(bucket, "")) == 3
    assert publish(destination, shards) == files and len(listed(bucket, "")) == 3
    assert list(bt.read_records(bucket)) == [b"new"] * 3


@only("s3", "gs", "azfs")
def test_a_retry_after_a_killed_worker_downloads_no_shard(bucket, downloads, monkeypatch):
    destination, shards = staged_shards(f"{bucket}/x@3", b"new")
    with monkeypatch.context() as patch, failing_to_place(patch, "2-of-00003", SystemExit):
        patch.setattr(_Publication, "_log_moves", lambda *_: None)  # A dead worker leaves no word.
        with pytest.raises(SystemExit):
            publish(destination, shards)
    files = publish(destination, shards)
    assert shard_downloads(downloads) == []
    assert list(bt.read_records([file.path for file in files])) == [b"new"] * 3


@only("azfs", "hdfs")
def test_a_retry_after_a_failed_clean_up_downloads_no_shard(bucket, downloads, monkeypatch):
    destination, shards = staged_shards(f"{bucket}/x@2", b"new", splits={"a": 1, "b": 1})
    stale, delete = put(f"{bucket}/b/x-00000-of-00001"), storage.delete

    def refusing(paths):
        if stale in paths:
            raise bt.FileError("injected")
        delete(paths)

    with monkeypatch.context() as patch, pytest.raises(bt.FileError, match="injected"):
        patch.setattr(storage, "delete", refusing)
        publish(destination, shards)
    assert len(publish(destination, shards)) == len(listed(bucket, "")) == 4
    assert shard_downloads(downloads) == []


@only("azfs", "hdfs")
@pytest.mark.parametrize("lost", ["the file", "the folder"])
def test_a_retry_does_not_take_an_earlier_shard_for_a_lost_one(lost, bucket, monkeypatch):
    publish(*staged_shards(f"{bucket}/x@3", b"old"))
    destination, shards = staged_shards(f"{bucket}/x@3", b"new")
    with failing_to_place(monkeypatch, "2-of-00003"), pytest.raises(bt.FileError, match="injected"):
        publish(destination, shards)
    storage.delete([shards[2].path]) if lost == "the file" else destination.discard_staging()
    with pytest.raises(bt.FileError, match=r"x-00002-of-00003: its temporary file .* is gone"):
        publish(destination, shards)


@only("hdfs")
def test_a_retry_does_without_a_log_that_was_cut_short(bucket, downloads, monkeypatch):
    destination, shards = staged_shards(f"{bucket}/x@3", b"new")
    with failing_to_place(monkeypatch, "2-of-00003"), pytest.raises(bt.FileError, match="injected"):
        publish(destination, shards)
    [note] = storage.list_files(f"{destination.stagings[0].folder}moved-")
    storage.rename([put(f"{bucket}/cut", b'[["hdfs://')], [note.path])
    assert len(publish(destination, shards)) == len(listed(bucket, "")) == 3
    assert len(shard_downloads(downloads)) == 2


@only("hdfs")
def test_more_shards_than_threads(bucket):
    for count, record in [(17, b"old"), (19, b"new")]:
        publish(*staged_shards(f"{bucket}/x@{count}", record))
    assert listed(bucket, "") == [f"x-{number:05}-of-00019" for number in range(19)]


@only("s3", "gs")
def test_a_copy_that_fails_in_a_batch_is_an_error(bucket):
    with pytest.raises(
        bt.FileError, match=r"/y: cannot move the finished files into place.*(404|NoSuchKey)"
    ):
        storage.rename([f"{bucket}/absent"], [f"{bucket}/y"])


@only("s3")
def test_worker_processes_get_the_pipelines_options(bucket, store_port, monkeypatch):
    asked = []
    with running(lambda request: asked.append(request) or (403, {}, b"")) as decoy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{decoy}")
        flags = [f"--s3_endpoint_url=http://127.0.0.1:{store_port}", PROCESSES]
        with pipeline(*flags) as root:
            create(root, [b"a"]) | bt.WriteToTFRecord(f"{bucket}/x@1")
        assert list(bt.read_records(f"{bucket}/x@1")) == [b"a"] and asked == []


@only("hdfs")
def test_the_commands_worker_processes_get_its_options(bucket, flags):
    url = upload(parquet("x.parquet", {"id": range(10)}), f"{bucket}/x.parquet")
    assert main(["convert", url, f"{bucket}/o/x@2", *flags, PROCESSES]) == 0
    assert ids(f"{bucket}/o") == list(range(10)) and len(listed(bucket, "o/")) == 2


@each_store
def test_partitions_their_manifest_and_a_rerun(bucket, flags, capsys):
    for days, more in (([1, 2, 2], []), ([2, 3], ["--overwrite"])):
        save("in/x.csv", b"id,day\n" + b"".join(b"%d,%d\n" % pair for pair in enumerate(days)))
        upload_folder("in", source := f"{bucket}/in{len(days)}")
        words = [source, f"{bucket}/o/x.gz", "--partition-by=day", *more, *flags]
        assert main(["convert", *words]) == 0
    assert [(file.partition["day"], file.records) for file in bt.describe(f"{bucket}/o").files] == [
        ("1", 1),
        ("2", 1),
        ("3", 1),
    ]
    assert len(list(storage.list_files(f"{bucket}/o/"))) == 4 and ids(f"{bucket}/o") == [0, 0, 1]
    assert main(["verify", f"{bucket}/o"]) == 0
    storage.delete([f"{bucket}/o/day=1/x-00000-of-00001.gz"])
    assert main(["count", f"{bucket}/o"]) == 1 and "stale" in capsys.readouterr().err


@only("s3", "gs")
def test_every_format(bucket):
    import deltalake

    table = pa.table({"id": range(50), "kind": pa.array(["a", "b"] * 25).dictionary_encode()})
    save("in/x.jsonl.gz", gzip.compress(b"".join(b'{"id": %d}\n' % n for n in range(50))))
    for name, new in (("x.arrow", pa.ipc.new_file), ("x.arrows", pa.ipc.new_stream)):
        with new(f"in/{name}", table.schema) as writer:
            writer.write_table(table, max_chunksize=7)
    deltalake.write_deltalake("in/delta", pa.table({"id": range(60)}))
    deltalake.DeltaTable("in/delta").create_checkpoint()
    deltalake.DeltaTable("in/delta").delete("id >= 50")
    upload_folder("in", bucket)
    for name in ("x.jsonl.gz", "x.arrow", "x.arrows", "delta"):
        assert ids(on_threads(f"{bucket}/{name}", "o/x@2")) == list(range(50))


@each_store
def test_jobs_and_attempts_that_publish_at_once_take_turns(bucket, monkeypatch):
    monkeypatch.setattr(locks, "CLAIM_SECONDS", 8)
    attempts = []
    for day in (1, 2):
        path = parquet(f"{day}.parquet", {"id": [day], "day": [day]})
        inputs, job = inputs_and_job(path, f"{bucket}/x", partition_by="day")
        receipts = [task.run(job) for task in plan_first(inputs, job, surveys=False)]
        attempts.append(([task.run(job) for task in plan_gathering(receipts, job)], job))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda attempt: publish_job(*attempt), [*attempts, attempts[0]]))
    assert ids(bt.describe(bucket).files) == [1, 2] and len(listed(bucket, "")) == 3
