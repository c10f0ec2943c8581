"""The part of Azure's Blob service REST API that Beam's client uses, in memory."""

import re
import zlib
from dataclasses import dataclass
from urllib.parse import unquote
from xml.sax.saxutils import escape

ACCOUNT = "account"
_MODIFIED = "Thu, 01 Jan 2026 00:00:00 GMT"
_PAGE = 4  # Small, so that most listings have several pages.


def connection_string(port):
    endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
    return f"AccountName={ACCOUNT};AccountKey=ZHVtbXk=;BlobEndpoint={endpoint}"


def _xml(status, text, **headers):
    body = f'<?xml version="1.0" encoding="utf-8"?>{text}'.encode()
    return status, {"Content-Type": "application/xml", **headers}, body


def _error(status, code):
    text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return _xml(status, text, **{"x-ms-error-code": code})


@dataclass
class _Blob:
    data: bytes
    metadata: dict
    copy_status: str | None = None
    source: str | None = None  # of a copy that is pending


class AzureBlobs:
    """It checks no signature. With `copies_later`, a copy is made when it is first asked about."""

    def __init__(self):
        self.containers, self._blocks = {}, {}
        self.copies_later = self.fails_later_copies = False

    def __call__(self, request):
        container, _, name = request.path.removeprefix(f"/{ACCOUNT}/").partition("/")
        if request.method == "PUT" and not name:
            self.containers[container] = {}
            return 201, {}, b""
        if (blobs := self.containers.get(container)) is None:
            return _error(404, "ContainerNotFound")
        if request.query.get("comp") == "list":
            return self._list(blobs, request.query)
        if request.method == "PUT":
            return self._put(blobs, name, request)
        if name not in blobs:
            return _error(404, "BlobNotFound")
        if request.method == "DELETE":
            del blobs[name]
            return 202, {}, b""
        self._finish_copy(blobs, blobs[name])
        return self._get(blobs[name], request.headers["x-ms-range"])

    def _list(self, blobs, query):
        prefix, marker = query.get("prefix", ""), query.get("marker", "")
        names = [name for name in blobs if name.startswith(prefix)]
        if "delimiter" in query:
            names = {re.match(f"{re.escape(prefix)}[^/]*/?", name)[0] for name in names}
        names, items = sorted(name for name in names if name >= marker), ""
        for name in names[:_PAGE]:
            if name not in blobs:
                items += f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>"
                continue
            metadata = blobs[name].metadata if "metadata" in query.get("include", "") else {}
            tags = "".join(f"<{key}>{value}</{key}>" for key, value in metadata.items())
            items += (
                f"<Blob><Name>{escape(name)}</Name><Properties><BlobType>BlockBlob</BlobType>"
                f"<Last-Modified>{_MODIFIED}</Last-Modified>"
                f"<Content-Length>{len(blobs[name].data)}</Content-Length></Properties>"
                f"<Metadata>{tags}</Metadata></Blob>"
            )
        following = escape("".join(names[_PAGE : _PAGE + 1]))
        return _xml(
            200,
            f"<EnumerationResults><Prefix>{escape(prefix)}</Prefix><Blobs>{items}</Blobs>"
            f"<NextMarker>{following}</NextMarker></EnumerationResults>",
        )

    def _put(self, blobs, name, request):
        if request.query.get("comp") == "block":
            self._blocks[request.path, request.query["blockid"]] = request.body
            return 201, {}, b""
        if request.query.get("comp") == "blocklist":
            names = re.findall("<Latest>(.*?)</Latest>", request.body.decode())
            blobs[name] = _Blob(
                b"".join(self._blocks.pop((request.path, own)) for own in names), {}
            )
            return 201, {}, b""
        if not (url := request.headers["x-ms-copy-source"]):
            metadata = {
                key.removeprefix("x-ms-meta-"): value
                for key, value in request.headers.items()
                if key.startswith("x-ms-meta-")
            }
            blobs[name] = _Blob(request.body, metadata)
            return 201, {}, b""
        container_url = "/".join(request.url.split("/")[:5]) + "/"
        source = unquote(url.removeprefix(container_url))
        if source not in blobs:
            return _error(404, "CannotVerifyCopySource")
        blobs[name] = _Blob(b"", {}, "pending", source)
        if not self.copies_later:
            self._finish_copy(blobs, blobs[name])
        return 202, {"x-ms-copy-status": blobs[name].copy_status}, b""

    def _finish_copy(self, blobs, blob):
        if blob.copy_status != "pending":
            return
        if blob.source in blobs and not self.fails_later_copies:
            blob.data, blob.copy_status = blobs[blob.source].data, "success"
        else:
            blob.copy_status = "failed"

    def _get(self, blob, wanted):
        headers = {
            "Last-Modified": _MODIFIED,
            "ETag": f'"{zlib.crc32(blob.data)}"',
            "x-ms-blob-type": "BlockBlob",
        }
        headers |= {f"x-ms-meta-{key}": value for key, value in blob.metadata.items()}
        if blob.copy_status:
            headers["x-ms-copy-status"] = blob.copy_status
        if not wanted:
            return 200, headers, blob.data
        first, last = map(int, re.findall(r"\d+", wanted))
        if not (data := blob.data[first : last + 1]):
            return _error(416, "InvalidRange")
        headers["Content-Range"] = f"bytes {first}-{first + len(data) - 1}/{len(blob.data)}"
        return 206, headers, data
