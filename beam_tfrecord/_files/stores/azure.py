"""Azure's Blob Storage, through the client that Beam sets up."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from beam_tfrecord import _beam_workarounds as workarounds
from beam_tfrecord._errors import FileError, first_line

from .store import KEPT_CONNECTIONS, Fetched, File, Move, Parts, Store, no_file_system

_COPY_POLL_SECONDS = 0.2


class Azure(Store):
    """Azure's Blob Storage.

    URLs are azfs://ACCOUNT/CONTAINER/BLOB. As in Beam, the options choose the account.
    """

    copies = True

    def __init__(self, system: Any, url: str) -> None:
        try:
            self._client = workarounds.azure_client(system, KEPT_CONNECTIONS)
        except ImportError:
            raise no_file_system(url) from None
        except ValueError as error:
            raise FileError(
                f"{url}: cannot reach Azure: {first_line(error)}.\n"
                "Set AZURE_STORAGE_CONNECTION_STRING, or pass --blob_service_endpoint."
            ) from None
        version = [int(part) for part in re.findall(r"\d+", metadata.version("azure-storage-blob"))]
        # Older versions fail if they are given this option.
        self._as_stored = {"decompress": False} if version >= [12, 25, 1] else {}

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
        """Returns whether a blob is only a placeholder for a folder.

        Hadoop's driver makes such blobs, and so does an account with a hierarchical namespace.
        """
        return any(key.lower() == "hdi_isfolder" for key in blob.metadata or ())

    def fetch(self, url: str, start: int, size: int) -> Fetched:
        try:
            download = self._blob(url).download_blob(start, size, **self._as_stored)
        except Exception as error:
            if getattr(error, "status_code", None) != 416:  # The blob ends before the range starts.
                raise
            return Fetched(b"")
        facts = download.properties
        return Fetched(download.readall(), int(facts.content_range.split("/")[1]), facts.etag)

    def put(self, url: str, data: bytearray) -> None:
        self._blob(url).upload_blob(bytes(data), overwrite=True)

    def begin(self, url: str) -> Parts:
        return _BlockUpload(self._blob(url))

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
        listing = client.list_blobs if recursive else client.walk_blobs
        for blob in listing(name_starts_with=start, include=["metadata"]):
            if not blob.name.endswith("/") and not self._stands_for_a_folder(blob):
                yield File(f"{root}/{blob.name}", blob.size)

    def place(self, moves: Sequence[Move]) -> Iterator[Move]:
        for move in moves:
            target = self._blob(move.target)
            status = target.start_copy_from_url(self._blob(move.source).url)["copy_status"]
            while status == "pending":
                time.sleep(_COPY_POLL_SECONDS)
                status = target.get_blob_properties().copy.status
            if status != "success":
                target.delete_blob()  # Azure leaves an empty blob, which looks like an empty shard.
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


class _BlockUpload:
    """An upload that stages each part as a block of the blob, and commits them at the end."""

    at_once = 3

    def __init__(self, blob: Any) -> None:
        self._blob = blob

    def send(self, number: int, data: bytearray) -> None:
        self._blob.stage_block(f"{number:05}", bytes(data))

    def finish(self, count: int) -> None:
        self._blob.commit_block_list([f"{number:05}" for number in range(count)])

    def abort(self) -> None:
        """Does nothing. Azure has no such request, and drops uncommitted blocks within a week."""


@contextmanager
def _allowing_missing() -> Iterator[None]:
    """Ends the block quietly if Azure answers that there is no such blob."""
    try:
        yield
    except Exception as error:
        if getattr(error, "status_code", None) != 404:
            raise
