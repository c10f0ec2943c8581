"""Google Cloud Storage, through the client that Beam sets up."""

from collections.abc import Iterator, Sequence
from typing import Any

from beam_tfrecord import _beam_workarounds as workarounds

from .store import (
    CONTENT_TYPE,
    KEPT_CONNECTIONS,
    Fetched,
    File,
    Move,
    Parts,
    Store,
    StreamedUpload,
    bucket_and_name,
    no_file_system,
)


class Gcs(Store):
    copies, moves_per_request, deletes_per_request = True, 100, 100

    def __init__(self, system: Any, url: str) -> None:
        try:
            from google.cloud.storage.retry import DEFAULT_RETRY
        except ImportError:
            raise no_file_system(url) from None
        self._io, self._retry = workarounds.gcs_client(system, KEPT_CONNECTIONS), DEFAULT_RETRY

    def _blob(self, url: str) -> Any:
        bucket, name = bucket_and_name(url)
        return self._io.client.bucket(bucket).blob(name)

    def fetch(self, url: str, start: int, size: int) -> Fetched:
        from google.api_core.exceptions import RequestRangeNotSatisfiable

        blob, bounds = self._blob(url), {"start": start, "end": start + size - 1}
        try:  # The server has no checksum of a range.
            data = blob.download_as_bytes(
                **bounds, raw_download=True, checksum=None, retry=self._retry
            )
        except RequestRangeNotSatisfiable:
            return Fetched(b"")
        return Fetched(data, version=blob.generation)

    def put(self, url: str, data: bytearray) -> None:
        self._blob(url).upload_from_string(bytes(data), CONTENT_TYPE, retry=self._retry)

    def begin(self, url: str) -> Parts:
        return StreamedUpload(self._io.open(url, "wb"))

    def find(self, url: str) -> File | None:
        bucket, name = bucket_and_name(url)
        blob = name and self._io.client.bucket(bucket).get_blob(name)
        return File(url, blob.size) if blob else None

    def files(self, prefix: str, recursive: bool) -> Iterator[File]:
        bucket, start = bucket_and_name(prefix)
        for blob in self._io.client.list_blobs(
            bucket,
            prefix=start,
            delimiter=None if recursive else "/",
            fields="items(name,size),nextPageToken",
        ):
            if not blob.name.endswith("/"):
                yield File(f"gs://{bucket}/{blob.name}", blob.size)

    def place(self, moves: Sequence[Move]) -> Iterator[Move]:
        results = self._io.copy_batch(moves)
        yield from (Move(source, target) for source, target, status in results if not status)
        _raise_first([status for _, _, status in results])

    def delete(self, urls: Sequence[str]) -> None:
        _raise_first([status for _, status in self._io.delete_batch(urls)])


def _raise_first(statuses: list[int | None]) -> None:
    for status in filter(None, statuses):
        raise OSError(f"the server answered with HTTP status {status}")
