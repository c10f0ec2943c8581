"""As much of S3 as a conversion uses, in memory: `python s3_server.py PORT`.

moto takes longer over a file than a conversion does, which would hide any waiting.
"""

import re
import sys
import threading
import uuid
from pathlib import Path
from urllib.parse import unquote

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))

from web_service import Request, running

_objects: dict[str, bytes] = {}
_parts: dict[str, dict[int, bytes]] = {}


def _xml(text: str = "") -> tuple[int, dict, bytes]:
    return 200, {}, f"<Result>{text}</Result>".encode()


def _answer(request: Request) -> tuple[int, dict, bytes]:
    method, query, name = request.method, request.query, request.path[1:].partition("/")[2]
    if "list-type" in query:
        prefix = query.get("prefix", "")
        names = (own for own in sorted(_objects) if own.startswith(prefix))
        item = "<Contents><Key>{}</Key><Size>{}</Size></Contents>"
        own = (one for one in names if "delimiter" not in query or "/" not in one[len(prefix) :])
        return _xml("".join(item.format(one, len(_objects[one])) for one in own))
    if request.url.endswith("?delete"):
        for own in re.findall("<Key>(.*?)</Key>", request.body.decode()):
            _objects.pop(own, None)
        return _xml()
    if request.url.endswith("?uploads"):
        _parts[upload := uuid.uuid4().hex] = {}
        return _xml(f"<UploadId>{upload}</UploadId>")
    if "partNumber" in query:
        _parts[query["uploadId"]][int(query["partNumber"])] = request.body
        return 200, {"ETag": '"0"'}, b""
    if "uploadId" in query:
        _objects[name] = b"".join(part for _, part in sorted(_parts.pop(query["uploadId"]).items()))
        return _xml()
    if method == "PUT":
        source = unquote(request.headers["x-amz-copy-source"] or "").partition("/")[2]
        _objects[name] = _objects[source] if source else request.body
        return _xml()
    if (data := _objects.get(name)) is None:
        return 404, {}, b""
    if not (wanted := request.headers["Range"]):
        return 200, {"ETag": '"0"'}, data
    first, last = map(int, re.findall(r"\d+", wanted))
    part = memoryview(data)[first : last + 1]
    place = f"bytes {first}-{first + len(part) - 1}/{len(data)}"
    return 206 if part else 416, {"ETag": '"0"', "Content-Range": place}, part


if __name__ == "__main__":
    with running(_answer, int(sys.argv[1])):
        threading.Event().wait()
