"""A loopback proxy in front of a test's own server, which records requests and breaks the ones that a test picks."""

import contextlib
import http.client
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Fault:
    """What happens to the next `times` requests with this method, or any, whose path ends in `ending`."""

    method: str
    ending: str = ""
    times: int = 1
    header: str = "Host"  # Only requests that have it.
    status: int | None = None  # Answer with this, and forward nothing.
    cut_request: int | None = None  # Forward this many bytes of the body, then close both sides.
    cut_answer: int | None = None  # Pass on this many bytes of the answer's body, then close.
    hang: bool = False  # Go silent at the cut, instead of closing.
    flip: bool = False  # Damage a byte of an upload's body, or of a download's.
    rewrite: object = None  # Turns the answer's body into another.
    before: object = None  # Call this first.


@dataclass
class Seen:
    method: str
    path: str
    query: str
    headers: object
    forwarded: int = 0
    status: int | None = None


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


class Handler(BaseHTTPRequestHandler):
    def relay(self):
        relay, target = self.server, urlsplit(self.path)
        seen = Seen(self.command, target.path, target.query, self.headers)
        fault = relay.admit(seen)
        body = self.whole_body()
        headers = {name: value for name, value in self.headers.items() if name.lower() != "transfer-encoding"}
        if "Transfer-Encoding" in self.headers:
            headers["Content-Length"] = len(body)
        if fault.before:
            fault.before()
        if fault.status:
            return self.send_error(fault.status)
        body = (flipped(body) if fault.flip and self.is_upload() else body)[: fault.cut_request]
        seen.forwarded = len(body)
        with contextlib.closing(http.client.HTTPConnection(relay.upstream, timeout=60)) as upstream:
            upstream.request(self.command, self.path, body, headers)
            if fault.cut_request is None:
                self.answer(upstream.getresponse(), seen, fault)
            else:
                # The server answers a body that ends early once it has saved what came.
                upstream.sock.shutdown(1)
                upstream.sock.recv(1)
        if fault.hang:
            relay.hanging.set()
            relay.closing.wait()

    def is_upload(self):
        return self.command != "GET" and "/download" not in self.path

    def whole_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = []
        while size := int(self.rfile.readline().strip() or b"0", 16):
            parts.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(parts)

    def answer(self, response, seen, fault):
        seen.status = response.status
        try:
            content = response.read()
        except http.client.IncompleteRead as cut:
            content = cut.partial
        with contextlib.suppress(ConnectionError):
            self.send_response_only(response.status)
            content = fault.rewrite(content) if fault.rewrite else content
            for name, value in response.getheaders():
                if name.lower() not in ("transfer-encoding", "content-length"):
                    self.send_header(name, value)
            stated = None if fault.rewrite else response.getheader("Content-Length")
            self.send_header("Content-Length", stated or len(content))
            self.end_headers()
            self.wfile.write((flipped(content) if fault.flip and not self.is_upload() else content)[: fault.cut_answer])

    do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = relay

    def log_message(self, *_):
        pass


class Relay(ThreadingHTTPServer):
    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.upstream = f"http://127.0.0.1:{self.server_port}", urlsplit(upstream).netloc
        self.faults, self.seen = [], []
        self.hanging, self.closing, self._lock = threading.Event(), threading.Event(), threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def admit(self, seen):
        with self._lock:
            self.seen.append(seen)
            for fault in self.faults:
                is_meant = fault.method in ("", seen.method) and fault.header in seen.headers
                if fault.times and is_meant and seen.path.endswith(fault.ending):
                    fault.times -= 1
                    return fault
        return Fault(seen.method)

    def requests(self, method, ending=""):
        return [seen for seen in self.seen if seen.method == method and seen.path.endswith(ending)]

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()
