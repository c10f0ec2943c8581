"""HDFS, through the WebHDFS client that Beam sets up."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

from beam_tfrecord import _beam_workarounds as workarounds
from beam_tfrecord._errors import FileError

from .store import KEPT_CONNECTIONS, File, Move, Parts, Store, StreamedUpload, side_by_side


class Hdfs(Store):
    def __init__(self, system: Any, url: str) -> None:
        super().__init__(system, url)
        self._client = workarounds.hdfs_client(system, KEPT_CONNECTIONS)

    def _path(self, url: str) -> str:
        path = "/" + workarounds.hdfs_path(self._system, url).lstrip("/")
        if re.match(r"/[^/]+:\d+(/|$)", path):
            raise FileError(
                f"{url}: Beam takes the server's name for a folder's. "
                "Pass --hdfs_full_urls, or write hdfs://PATH."
            )
        return path

    def _for_beam(self, url: str) -> str:
        """Respells Hadoop's usual hdfs:///PATH, which Beam would send as the invalid //PATH."""
        return url.removesuffix(workarounds.hdfs_path(self._system, url)) + self._path(url)

    def _status(self, url: str) -> dict[str, Any]:
        """Returns the status of a file or a folder, or {} if the path does not exist."""
        path = self._path(url)
        if ":" in path:  # HDFS refuses a name with a colon, such as a comma list of URLs.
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

    def _size_and_time(self, url: str) -> tuple[int, object]:
        status = self._client.status(self._path(url))
        return status["length"], status["modificationTime"]

    def _read(self, url: str, start: int, size: int) -> bytes:
        with self._client.read(self._path(url), offset=start, length=size) as answer:
            return cast(bytes, answer.read())

    def put(self, url: str, data: bytearray) -> None:
        self._client.write(self._path(url), bytes(data), overwrite=True)

    def begin(self, url: str) -> Parts:
        return StreamedUpload(workarounds.create_hdfs_file(self._system, self._for_beam(url)))

    def find(self, url: str) -> File | None:
        status = self._status(url)
        return File(url, status["length"]) if status.get("type") == "FILE" else None

    def files(self, prefix: str, recursive: bool) -> Iterator[File]:
        prefixes = [prefix]
        while prefixes:  # Each folder takes a request, and those of one depth go side by side.
            listings, prefixes = side_by_side(self._entries, prefixes), []
            for url, status in (entry for entries in listings for entry in entries):
                if status["type"] != "DIRECTORY":
                    yield File(url, status["length"])
                elif recursive:
                    prefixes.append(f"{url}/")

    def _entries(self, prefix: str) -> list[tuple[str, dict[str, Any]]]:
        start = posixpath.basename(prefix)
        folder = prefix.removesuffix(start)
        try:
            entries = self._client.list(self._path(folder), status=True)
        except Exception:
            if self.is_folder(folder):
                raise
            return []
        return [(folder + name, status) for name, status in entries if name.startswith(start)]

    def place(self, moves: Sequence[Move]) -> Iterator[Move]:
        for move in moves:
            source, target = map(self._path, move)
            if not workarounds.rename_over_hdfs_file(self._client, source, target):
                self._client.status(source)  # Fails if the source is gone, so the target stays.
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
