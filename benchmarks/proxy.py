"""A slow network on loopback, in front of a database."""

import queue
import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

from integration_tests.servers import HOST

DELAY_SECONDS = 0.001


class Proxy:
    """Delays all bytes between `url` and the database, each way, and counts `round_trips`.

    A round trip is counted when the client first hears the server after it has spoken, so
    statements that are sent together count once.
    """

    def __init__(self, url, delay=DELAY_SECONDS):
        parts = urlsplit(url)
        self._port, self._delay = parts.port, delay
        self._listener = socket.create_server((HOST, 0))
        self._lock = threading.Lock()
        self.round_trips = 0
        netloc = f"{parts.username}@{HOST}:{self._listener.getsockname()[1]}"
        self.url = parts._replace(netloc=netloc).geturl()

    def __enter__(self):
        _start(self._accept)
        return self

    def __exit__(self, *exc_info):
        with suppress(OSError), self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                _start(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        has_asked = False

        def note(is_question):
            nonlocal has_asked
            with self._lock:
                self.round_trips += has_asked and not is_question
                has_asked = is_question

        with client, socket.create_connection((HOST, self._port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Reading and delivering have a thread each, so that delays overlap as on a wire.
            questions, answers = queue.SimpleQueue(), queue.SimpleQueue()
            threads = [
                _start(self._read, client, questions, lambda: note(True)),
                _start(_deliver, questions, server),
                _start(self._read, server, answers),
                _start(_deliver, answers, client, lambda: note(False)),
            ]
            for thread in threads:
                thread.join()

    def _read(self, sender, wire, on_bytes=lambda: None):
        with suppress(OSError):
            while chunk := sender.recv(2**20):
                on_bytes()
                wire.put((time.perf_counter() + self._delay, chunk))
        wire.put(None)


def _deliver(wire, receiver, on_bytes=lambda: None):
    with suppress(OSError):
        for due, chunk in iter(wire.get, None):
            time.sleep(max(0, due - time.perf_counter()))
            on_bytes()
            receiver.sendall(chunk)
        receiver.shutdown(socket.SHUT_WR)


def _start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
