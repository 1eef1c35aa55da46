"""Starting, awaiting and stopping child processes."""

import itertools
import random
import signal
import socket
import subprocess
import time

# Below the kernel's own range, from which any connection could take a port before its server has started.
PORTS = range(20000, 32768)
# Each worker goes through them in an order of its own, which no test's seed changes.
_candidates = itertools.cycle(random.Random().sample(PORTS, len(PORTS)))


def is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def free_ports(count):
    """Distinct loopback ports that nothing listens on."""
    return list(itertools.islice(filter(is_free, _candidates), count))


def wait_until(probe, what, timeout=60):
    """Poll `probe` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        assert time.monotonic() < deadline, f"gave up after {timeout} s waiting for {what}"
        time.sleep(0.02)
    return result


class Process:
    """A child whose standard output and error go to files beside `stem`."""

    def __init__(self, command, stem, **popen):
        self._stdout, self._stderr = stem.with_suffix(".out"), stem.with_suffix(".log")
        with self._stdout.open("wb") as out, self._stderr.open("wb") as err:
            self.child = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=out, stderr=err, **popen
            )

    @property
    def output(self):
        return self._stdout.read_text(errors="replace")

    @property
    def log(self):
        return self._stderr.read_text(errors="replace")

    def wait_until(self, probe, what, timeout=60):
        """Like `wait_until`, but fails at once, with the log, if the child exits."""

        def while_alive():
            assert self.child.poll() is None, f"exit status {self.child.returncode} before {what}:\n{self.log}"
            return probe()

        return wait_until(while_alive, what, timeout)

    def stop(self, how=signal.SIGTERM):
        """Signal the child, wait for it, and return its exit status."""
        self.child.send_signal(how)
        return self.child.wait(60)

    def kill(self):
        return self.stop(signal.SIGKILL)
