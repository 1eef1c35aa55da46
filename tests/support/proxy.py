"""A loopback TCP proxy, to stand between the server and its database or store. It counts, delays, throttles, drops and
goes silent."""

import contextlib
import socket
import threading
import time

METHODS = (b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")


class Link:
    """One direction, which all connections share."""

    def __init__(self):
        self.rate = None  # Bytes a second.
        self.carried = 0
        self._lock, self._free_at = threading.Lock(), 0

    def carry(self, size):
        with self._lock:
            self.carried += size
            now = time.monotonic()
            self._free_at = max(self._free_at, now) + (size / self.rate if self.rate else 0)
            pause = self._free_at - now
        if pause:
            time.sleep(pause)


class Proxy:
    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.up, self.down = Link(), Link()
        self.delay = 0  # Seconds for each HTTP request.
        self.requests = 0
        self.silent_after = None  # A connection goes silent for good once it has passed on these bytes.
        self._lock, self._open, self._silent, self._up = threading.Lock(), [], set(), True
        threading.Thread(target=self._accept, daemon=True).start()

    @contextlib.contextmanager
    def away(self):
        """Cut every connection, and each new one, until the block ends."""
        self._up = False
        self.drop()
        yield
        self._up = True

    def drop(self):
        """Cut every connection."""
        with self._lock:
            while self._open:
                _hang_up(self._open.pop())

    def silence(self):
        """Leave every connection open, and pass on nothing more, as when an address has moved. New ones work."""
        with self._lock:
            self._silent.update(self._open)

    def close(self):
        self._up = False
        self.drop()
        _hang_up(self._listener)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                with self._lock:
                    if not self._up:
                        _hang_up(near)
                        continue
                    far = socket.create_connection(self._target)
                    self._open += [near, far]
                for source, sink, link in ((near, far, self.up), (far, near, self.down)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=(source, sink, link), daemon=True).start()

    def _copy(self, source, sink, link):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 13 if link.rate else 1 << 18)) and source not in self._silent:
                if link is self.up and data.startswith(METHODS):
                    self.requests += 1
                    time.sleep(self.delay)
                if self.silent_after and self.silent_after in data:
                    self.silent_after = None
                    self._silent.update((source, sink))
                link.carry(len(data))
                sink.sendall(data)
            if source not in self._silent:
                sink.shutdown(socket.SHUT_WR)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
