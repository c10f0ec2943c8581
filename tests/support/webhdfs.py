"""The part of Hadoop's WebHDFS REST API that Beam's client uses, in memory."""

import json
import posixpath
import zlib

FOLDER = None


def _json(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()


def _error(status, exception, message):
    return _json({"RemoteException": {"exception": exception, "message": message}}, status)


def _above(path):
    while path != "/":
        yield (path := posixpath.dirname(path))


class WebHdfs:
    """Every user but `stranger` may do anything."""

    def __init__(self):
        self.entries = {"/": FOLDER}
        self.knows_rename_options = True

    def __call__(self, request):
        path = "/" + request.path.removeprefix("/webhdfs/v1/")
        operation = request.query["op"]
        if request.query["user.name"] == "stranger":
            return _error(403, "AccessControlException", "Permission denied: user=stranger")
        if ":" in path or "//" in path:
            return _error(400, "InvalidPathException", f"Invalid path name {path}")
        if any(self.entries.get(parent) is not FOLDER for parent in _above(path)):
            return _error(403, "AccessControlException", f"{path}: a parent is not a directory")
        if request.method == "GET" and path not in self.entries:
            return _error(404, "FileNotFoundException", f"File does not exist: {path}")
        if operation in ("OPEN", "CREATE") and "datanode" not in request.query:
            return 307, {"Location": f"{request.url}&datanode=true"}, b""
        return getattr(self, f"_{request.method}_{operation}".lower())(path, request)

    def _status(self, path, suffix=""):
        data = self.entries[path]
        kind = "DIRECTORY" if data is FOLDER else "FILE"
        return {
            "pathSuffix": suffix,
            "type": kind,
            "length": len(data or b""),
            "modificationTime": zlib.crc32(data or b""),
        }

    def _get_getfilestatus(self, path, request):
        return _json({"FileStatus": self._status(path)})

    def _get_liststatus(self, path, request):
        found = [
            self._status(child, posixpath.basename(child))
            for child in sorted(self.entries)
            if next(_above(child), None) == path
        ]
        if self.entries[path] is not FOLDER:
            found = [self._status(path)]
        return _json({"FileStatuses": {"FileStatus": found}})

    def _get_open(self, path, request):
        if self.entries[path] is FOLDER:
            return _error(404, "FileNotFoundException", f"Path is not a file: {path}")
        start = int(request.query["offset"])
        return 200, {}, self.entries[path][start : start + int(request.query["length"])]

    def _put_create(self, path, request):
        may_replace = request.query.get("overwrite", "").lower() == "true"
        if path in self.entries and (self.entries[path] is FOLDER or not may_replace):
            return _error(403, "FileAlreadyExistsException", f"{path} already exists")
        self.entries.update(dict.fromkeys(_above(path), FOLDER), **{path: request.body})
        return 201, {}, b""

    def _put_mkdirs(self, path, request):
        if self.entries.get(path) is not FOLDER:
            return _error(403, "FileAlreadyExistsException", f"Path is not a directory: {path}")
        self.entries.update(dict.fromkeys([path, *_above(path)], FOLDER))
        return _json({"boolean": True})

    def _put_rename(self, path, request):
        target = request.query["destination"]
        is_possible = path in self.entries and posixpath.dirname(target) in self.entries
        is_onto_folder = self.entries.get(target, b"") is FOLDER
        if self.knows_rename_options and request.query.get("renameoptions") == "OVERWRITE":
            if not is_possible:
                return _error(404, "FileNotFoundException", f"rename source {path} is not found.")
            if is_onto_folder:
                return _error(403, "IOException", f"{path} and {target} must both be directories")
            self.entries[target] = self.entries.pop(path)
            return 200, {}, b""
        if is_onto_folder:
            target = posixpath.join(target, posixpath.basename(path))
        if moves := is_possible and target not in self.entries:
            self.entries[target] = self.entries.pop(path)
        return _json({"boolean": moves})

    def _delete_delete(self, path, request):
        inside = [entry for entry in self.entries if path in _above(entry)]
        if inside and request.query["recursive"].lower() != "true":
            return _error(403, "PathIsNotEmptyDirectoryException", f"{path} is non empty")
        existed = path in self.entries
        for entry in [path, *inside]:
            self.entries.pop(entry, None)
        return _json({"boolean": existed})
