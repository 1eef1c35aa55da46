"""A loopback TCP proxy that can go away and come back, to stand between the server and its database or store."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, target_port):
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._lock, self._open, self._up = threading.Lock(), [], True
        threading.Thread(target=self._accept, daemon=True).start()

    @contextlib.contextmanager
    def away(self):
        """Cut every connection, and each new one, until the block ends."""
        self._cut()
        yield
        self._up = True

    def close(self):
        self._cut()
        _hang_up(self._listener)

    def _cut(self):
        with self._lock:
            self._up = False
            while self._open:
                _hang_up(self._open.pop())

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
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=_copy, args=(source, sink), daemon=True).start()


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
