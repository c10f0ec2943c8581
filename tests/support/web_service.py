"""What our stand-ins for WebHDFS and Azure share: HTTP on loopback, on threads of this process."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote


class Request(NamedTuple):
    method: str
    url: str
    path: str
    query: dict
    headers: dict
    body: bytes


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _answer(self):
        path, _, query = self.path.partition("?")
        url = f"http://{self.headers['Host']}{self.path}"
        request = Request(
            self.command, url, unquote(path), dict(parse_qsl(query)), self.headers, self._body()
        )
        with self.server.lock:
            status, headers, body = self.server.service(request)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def running(service, port=0):
    """Yields the port where `service(request)` answers with a status, headers and a body."""
    with _Server(("127.0.0.1", port), _Handler) as server:
        server.service, server.lock = service, threading.Lock()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
