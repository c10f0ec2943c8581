"""Makes the file systems behind URLs behave alike. `storage` words their errors."""

import glob
import posixpath
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple, cast

from beam_tfrecord import _beam_workarounds as workarounds
from beam_tfrecord._errors import FileError, first_line

_BEAM_EXTRAS = {"gs": "gcp", "s3": "aws", "azfs": "azure"}
_COPY_POLL_SECONDS = 0.2


class File(NamedTuple):
    path: str
    size: int


class Move(NamedTuple):
    source: str
    target: str


class Store:
    """Any file system of Beam's, used through its public methods. One thread uses it at a time."""

    # Whether `place` leaves the sources, which must then be deleted.
    copies = False
    # Whether `delete` takes few requests for many files, so that threads would gain nothing.
    deletes_in_batches = False

    def __init__(self, system: Any, url: str) -> None:
        """`url` is the one that the store is made for, which errors in setting up name."""
        self._system = system

    def open(self, url: str) -> BinaryIO:
        file = self._system.open(url, compression_type="uncompressed")
        return workarounds.without_read_ahead(file)

    def create(self, url: str) -> BinaryIO:
        return cast(BinaryIO, self._system.create(url, compression_type="uncompressed"))

    def find(self, url: str) -> File | None:
        """Returns the file of exactly this name, or None."""
        if url.count("/") < 3 or not self._system.exists(url):
            return None
        if self._system.has_dirs() and next(self.files(f"{url}/", True), None):
            return None
        return File(url, self._system.size(url))

    def files(self, prefix: str, recursive: bool) -> Iterator[File]:
        """Yields the files whose URLs start with `prefix`, which is taken literally."""
        [result] = self._system.match([glob.escape(prefix) + ("**" if recursive else "*")])
        found = (File(item.path, item.size_in_bytes) for item in result.metadata_list)
        return (file for file in found if not file.path.endswith("/"))

    def place(self, moves: Sequence[Move]) -> Iterator[Move]:
        """Puts each source's bytes at its target, and yields the move once they are there."""
        for move in moves:
            if self._system.has_dirs() and self._system.exists(move.target):
                self.delete([move.target])
            self._system.rename([move.source], [move.target])
            yield move

    def delete(self, urls: Sequence[str]) -> None:
        """Deletes the files. One that is gone already is not an error."""
        self._system.delete(list(urls))

    def is_folder(self, url: str) -> bool:
        """Returns whether a folder takes up this name. An object store's folders do not."""
        return False

    def make_folder(self, url: str) -> None:
        """Makes a folder and those above it, if files cannot be moved there otherwise."""

    def delete_empty_folder(self, url: str) -> None:
        """Deletes what remains of a folder whose files were deleted."""


class _S3(Store):
    copies = deletes_in_batches = True

    def create(self, url: str) -> BinaryIO:
        file = super().create(url)
        workarounds.allow_empty_s3_object(file)
        return file

    def place(self, moves: Sequence[Move]) -> Iterator[Move]:
        return _copied(self._system.copy(*zip(*moves, strict=True)))


class _Gcs(Store):
    copies = deletes_in_batches = True

    def place(self, moves: Sequence[Move]) -> Iterator[Move]:
        results = workarounds.gcs_client(self._system).copy_batch(moves)
        return _copied([(old, new, code and _refusal(code)) for old, new, code in results])

    def delete(self, urls: Sequence[str]) -> None:
        for _, code in workarounds.gcs_client(self._system).delete_batch(urls):
            if code:
                raise _refusal(code)


def _refusal(code: int) -> OSError:
    return OSError(f"the server answered with HTTP status {code}")


def _copied(results: Sequence[tuple[str, str, Exception | None]]) -> Iterator[Move]:
    """Yields the copies of a batch that were made, and then raises the first error, if any."""
    yield from (Move(source, target) for source, target, error in results if error is None)
    for _, _, error in results:
        if error is not None:
            raise error


class _Azure(Store):
    """URLs are azfs://ACCOUNT/CONTAINER/BLOB. As in Beam, the options choose the account."""

    copies = True

    def __init__(self, system: Any, url: str) -> None:
        super().__init__(system, url)
        try:
            self._client = workarounds.azure_client(system)
        except ImportError:
            raise _no_file_system(url) from None
        except ValueError as error:
            raise FileError(
                f"{url}: cannot reach Azure: {first_line(error)}.\n"
                "Set AZURE_STORAGE_CONNECTION_STRING, or pass --blob_service_endpoint."
            ) from None

    @staticmethod
    def _container_and_name(url: str) -> tuple[str, str]:
        container, _, name = url.removeprefix("azfs://").partition("/")[2].partition("/")
        if not container:
            raise FileError(f"{url}: it names no container. Write azfs://ACCOUNT/CONTAINER/PATH.")
        return container, name

    def _blob(self, url: str) -> Any:
        return self._client.get_blob_client(*self._container_and_name(url))

    @staticmethod
    def _stands_for_a_folder(blob: Any) -> bool:
        """Hadoop's driver, and an account with a hierarchical namespace, mark folders this way."""
        return any(key.lower() == "hdi_isfolder" for key in blob.metadata or ())

    def create(self, url: str) -> BinaryIO:
        file = super().create(url)
        workarounds.upload_from_disk(file)
        return file

    def find(self, url: str) -> File | None:
        if not self._container_and_name(url)[1]:
            return None
        with _allowing_missing():
            blob = self._blob(url).get_blob_properties()
            if not self._stands_for_a_folder(blob):
                return File(url, blob.size)
        return None

    def files(self, prefix: str, recursive: bool) -> Iterator[File]:
        container, start = self._container_and_name(prefix)
        root = "/".join(prefix.split("/")[:4])
        client = self._client.get_container_client(container)
        for blob in client.list_blobs(name_starts_with=start, include=["metadata"]):
            is_file = not blob.name.endswith("/") and not self._stands_for_a_folder(blob)
            if is_file and (recursive or "/" not in blob.name[len(start) :]):
                yield File(f"{root}/{blob.name}", blob.size)

    def place(self, moves: Sequence[Move]) -> Iterator[Move]:
        for move in moves:
            target = self._blob(move.target)
            status = target.start_copy_from_url(self._blob(move.source).url)["copy_status"]
            while status == "pending":
                time.sleep(_COPY_POLL_SECONDS)
                status = target.get_blob_properties().copy.status
            if status != "success":
                target.delete_blob()  # Azure leaves it empty, which would pass for no records.
                raise OSError(f'the copy ended as "{status}"')
            yield move

    def delete(self, urls: Sequence[str]) -> None:
        for url in urls:
            with _allowing_missing():
                self._blob(url).delete_blob()

    def delete_empty_folder(self, url: str) -> None:
        with _allowing_missing():
            blob = self._blob(url.rstrip("/"))
            if self._stands_for_a_folder(blob.get_blob_properties()):
                blob.delete_blob()


@contextmanager
def _allowing_missing() -> Iterator[None]:
    """Ends the block quietly if Azure answers that there is no such blob."""
    try:
        yield
    except Exception as error:
        if getattr(error, "status_code", None) != 404:
            raise


class _Hdfs(Store):
    def __init__(self, system: Any, url: str) -> None:
        super().__init__(system, url)
        self._client = workarounds.hdfs_client(system)
        if re.match(r"/[^/]+:\d+(/|$)", self._path(url)):
            raise FileError(
                f"{url}: Beam takes the server's name for a folder's. "
                "Pass --hdfs_full_urls, or write hdfs://PATH."
            )

    def _path(self, url: str) -> str:
        return "/" + workarounds.hdfs_path(self._system, url).lstrip("/")

    def _for_beam(self, url: str) -> str:
        """Respells Hadoop's usual hdfs:///PATH, which Beam would send as the invalid //PATH."""
        return url.removesuffix(workarounds.hdfs_path(self._system, url)) + self._path(url)

    def _status(self, url: str) -> dict[str, Any]:
        """Returns what HDFS knows of a file or a folder, which is nothing if there is none."""
        path = self._path(url)
        if ":" in path:  # HDFS refuses such a name, which a list of URLs with commas would be.
            return {}
        try:
            return dict(self._client.status(path))
        except Exception as error:
            kind = getattr(error, "exception", None)
            if kind == "FileNotFoundException":
                return {}
            # For a path that leads through a file, HDFS answers as if a permission were missing.
            if kind == "AccessControlException" and path.strip("/"):
                above = self._status(url.rstrip("/").rpartition("/")[0] + "/")
                if above.get("type") != "DIRECTORY":
                    return {}
            raise

    def open(self, url: str) -> BinaryIO:
        return super().open(self._for_beam(url))

    def create(self, url: str) -> BinaryIO:
        return workarounds.create_hdfs_file(self._system, self._for_beam(url))

    def find(self, url: str) -> File | None:
        status = self._status(url)
        return File(url, status["length"]) if status.get("type") == "FILE" else None

    def files(self, prefix: str, recursive: bool) -> Iterator[File]:
        start = posixpath.basename(prefix)
        folder = prefix.removesuffix(start)
        try:
            entries = self._client.list(self._path(folder), status=True)
        except Exception:
            if self.is_folder(folder):
                raise
            return
        for name, status in entries:
            if not name.startswith(start):
                continue
            if status["type"] != "DIRECTORY":
                yield File(folder + name, status["length"])
            elif recursive:
                yield from self.files(f"{folder}{name}/", True)

    def place(self, moves: Sequence[Move]) -> Iterator[Move]:
        for move in moves:
            source, target = map(self._path, move)
            if not workarounds.rename_over_hdfs_file(self._client, source, target):
                self._client.status(source)  # The old file stays if there is no new one.
                self._client.delete(target)
                self._client.rename(source, target)
            yield move

    def delete(self, urls: Sequence[str]) -> None:
        for url in urls:
            self._client.delete(self._path(url))

    def is_folder(self, url: str) -> bool:
        return self._status(url).get("type") == "DIRECTORY"

    def make_folder(self, url: str) -> None:
        self._client.makedirs(self._path(url))

    def delete_empty_folder(self, url: str) -> None:
        self._client.delete(self._path(url))


def store_of(url: str) -> Store:
    """Returns a new `Store` for a URL, set up from the pipeline's options."""
    scheme = url.split(":")[0]
    try:
        system = workarounds.file_system(url)
    except ValueError:
        if scheme != "hdfs":
            raise _no_file_system(url) from None
        raise FileError(
            f"{url}: Beam does not know where HDFS is.\n"
            "Pass --hdfs_host, --hdfs_port and --hdfs_user. Outside a pipeline, give them to "
            "Beam's FileSystems.set_options."
        ) from None
    return _STORES.get(scheme, Store)(system, url)


_STORES: dict[str, type[Store]] = {"s3": _S3, "gs": _Gcs, "azfs": _Azure, "hdfs": _Hdfs}


def _no_file_system(url: str) -> FileError:
    scheme = url.split(":")[0]
    extra = _BEAM_EXTRAS.get(scheme)
    way_out = (
        f"Install apache-beam[{extra}]." if extra else "Use gs, s3, azfs, hdfs or a local path."
    )
    return FileError(f"{url}: Beam has no file system for {scheme}://. {way_out}")
