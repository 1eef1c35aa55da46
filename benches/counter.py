"""A loopback relay that counts the bytes which a server sends back."""

import contextlib
import select
import socket
import socketserver
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass
class Counter:
    url: str
    replies: list[int]


@contextlib.contextmanager
def count_replies(target: str) -> Iterator[Counter]:
    address = urlsplit(target)
    replies: list[int] = []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((address.hostname, address.port or 80)) as upstream:
                while True:
                    source = select.select([self.request, upstream], [], [])[0][0]
                    if not (data := source.recv(1 << 16)):
                        return
                    if source is upstream:
                        replies.append(len(data))
                    (self.request if source is upstream else upstream).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever).start()
        try:
            yield Counter(f"http://127.0.0.1:{server.server_address[1]}", replies)
        finally:
            server.shutdown()
