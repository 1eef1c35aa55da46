"""A loopback proxy in front of a test's own server, which records requests and breaks the ones that a test picks."""

import contextlib
import http.client
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Fault:
    """What happens to the next `times` requests with this method whose path ends in `ending`."""

    method: str
    ending: str = ""
    times: int = 1
    status: int | None = None  # Answer with this, and forward nothing.
    cut_request: int | None = None  # Forward this many bytes of the body, then close both sides.
    cut_answer: int | None = None  # Pass on this many bytes of the answer's body, then close.
    hang: bool = False  # Go silent at the cut, instead of closing.
    flip: bool = False  # Damage a byte of the request's body, or else of the answer's.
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
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault.before:
            fault.before()
        if fault.status:
            return self.send_error(fault.status)
        body = (flipped(body) if fault.flip and body else body)[: fault.cut_request]
        seen.forwarded = len(body)
        with contextlib.closing(http.client.HTTPConnection(relay.upstream, timeout=60)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            if fault.cut_request is None:
                self.answer(upstream.getresponse(), seen, fault)
            else:
                # The server answers a body that ends early once it has saved what came.
                upstream.sock.shutdown(1)
                upstream.sock.recv(1)
        if fault.hang:
            relay.hanging.set()
            relay.closing.wait()

    def answer(self, response, seen, fault):
        seen.status = response.status
        try:
            content = response.read()
        except http.client.IncompleteRead as cut:
            content = cut.partial
        with contextlib.suppress(ConnectionError):
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((flipped(content) if fault.flip and not seen.forwarded else content)[: fault.cut_answer])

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
                if fault.times and fault.method == seen.method and seen.path.endswith(fault.ending):
                    fault.times -= 1
                    return fault
        return Fault(seen.method)

    def requests(self, method, ending=""):
        return [seen for seen in self.seen if seen.method == method and seen.path.endswith(ending)]

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()
