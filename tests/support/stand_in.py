"""HTTP servers on loopback that stand in for other services."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def serving(handler):
    """A running server with this class of handler. Its address is `url`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def answering(respond):
    """The URL of a server whose answer is `respond(request, body)`: a status, a value for JSON, and any headers."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            status, value, *headers = respond(self, self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
            self.send_response(status)
            for header in [("Content-Type", "application/json"), *headers]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with serving(Handler) as server:
        yield server.url
