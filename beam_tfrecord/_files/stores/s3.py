"""Amazon's S3, through the boto3 client that Beam sets up."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from beam_tfrecord import _beam_workarounds as workarounds

from .store import (
    CONTENT_TYPE,
    KEPT_CONNECTIONS,
    Fetched,
    File,
    Move,
    Parts,
    Store,
    bucket_and_name,
    no_file_system,
)

_T = TypeVar("_T")


def _bucket_and_key(url: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), bucket_and_name(url), strict=True))


def _status(error: Exception) -> int:
    """Returns the HTTP status of the answer that an error stands for, or 0 if it had none."""
    answer = getattr(error, "response", None) or {}
    return int(answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _with_retries(request: Callable[..., _T], **arguments: object) -> _T:
    """Makes a request, and retries it for about a minute after a server or connection error.

    boto3 itself gives up within seconds when S3 asks it to slow down, and at once if a body is cut.
    """
    from botocore.exceptions import HTTPClientError, IncompleteReadError

    def is_temporary(error: Exception) -> bool:
        return _status(error) >= 500 or isinstance(error, HTTPClientError | IncompleteReadError)

    return workarounds.with_backoff(request, is_temporary)(**arguments)


class S3(Store):
    copies, deletes_per_request = True, 1000

    def __init__(self, system: Any, url: str) -> None:
        try:
            self._client = workarounds.s3_client(system, KEPT_CONNECTIONS)
        except ImportError:
            raise no_file_system(url) from None

    def fetch(self, url: str, start: int, size: int) -> Fetched:
        def download() -> Fetched:
            answer = self._client.get_object(
                **_bucket_and_key(url), Range=f"bytes={start}-{start + size - 1}"
            )
            file_size = answer.get("ContentRange", "").partition("/")[2] or answer["ContentLength"]
            return Fetched(answer["Body"].read(), int(file_size), answer["ETag"])

        try:
            return _with_retries(download)
        except Exception as error:
            if _status(error) != 416:  # The file ends before the range starts.
                raise
        return Fetched(b"")

    def put(self, url: str, data: bytearray) -> None:
        _with_retries(
            self._client.put_object, **_bucket_and_key(url), Body=data, ContentType=CONTENT_TYPE
        )

    def begin(self, url: str) -> Parts:
        return _MultipartUpload(self._client, url)

    def find(self, url: str) -> File | None:
        if not bucket_and_name(url)[1]:
            return None
        try:
            return File(
                url,
                _with_retries(self._client.head_object, **_bucket_and_key(url))["ContentLength"],
            )
        except Exception as error:
            if _status(error) != 404:
                raise
        return None

    def files(self, prefix: str, recursive: bool) -> Iterator[File]:
        bucket, start = bucket_and_name(prefix)
        arguments = {"Bucket": bucket, "Prefix": start} | ({} if recursive else {"Delimiter": "/"})
        while True:  # A page may be empty, and still not be the last.
            page = _with_retries(self._client.list_objects_v2, **arguments)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    yield File(f"s3://{bucket}/{item['Key']}", item["Size"])
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def place(self, moves: Sequence[Move]) -> Iterator[Move]:
        for move in moves:
            source, target = map(_bucket_and_key, move)
            try:
                _with_retries(self._client.copy_object, CopySource=source, **target)
            except Exception as error:
                if _status(error) != 400:
                    raise
                self._client.copy(source, **target)  # Over 5 GB it must be copied in parts.
            yield move

    def delete(self, urls: Sequence[str]) -> None:
        objects = [{"Key": bucket_and_name(url)[1]} for url in urls]
        wanted = {"Bucket": bucket_and_name(urls[0])[0], "Delete": {"Objects": objects}}
        for failure in _with_retries(self._client.delete_objects, **wanted).get("Errors", ()):
            raise OSError(f"{failure['Key']}: {failure['Message']}")


class _MultipartUpload:
    """An upload of a large file through S3's multipart requests."""

    at_once = 3

    def __init__(self, client: Any, url: str) -> None:
        begun = _with_retries(
            client.create_multipart_upload, **_bucket_and_key(url), ContentType=CONTENT_TYPE
        )
        self._client, self._upload = client, {**_bucket_and_key(url), "UploadId": begun["UploadId"]}
        self._tags: dict[int, str] = {}

    def send(self, number: int, data: bytearray) -> None:
        sent = _with_retries(
            self._client.upload_part, **self._upload, PartNumber=number + 1, Body=data
        )
        self._tags[number] = sent["ETag"]

    def finish(self, count: int) -> None:
        parts = [{"PartNumber": number + 1, "ETag": self._tags[number]} for number in range(count)]
        complete = self._client.complete_multipart_upload
        _with_retries(complete, **self._upload, MultipartUpload={"Parts": parts})

    def abort(self) -> None:
        self._client.abort_multipart_upload(**self._upload)
