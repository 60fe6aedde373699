"""A relay on loopback to a test's PostgreSQL server, which fails as a network does."""

import select
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from integration_tests.servers import HOST


class Relay:
    def __init__(self, url):
        parts = urlsplit(url)
        self._port, self._listener = parts.port, socket.create_server((HOST, 0))
        self.url = parts._replace(
            netloc=f"postgres@{HOST}:{self._listener.getsockname()[1]}"
        ).geturl()
        self._clients, self._silent = [], set()
        self.loses = None
        """The part of the next commit, "request" or "answer", at which its connection is cut."""
        self.before_cut = lambda: None

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        for end in (self._listener, *self._clients):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def go_silent(self):
        """The open connections swallow all bytes from now on. New ones work."""
        self._silent.update(self._clients)

    def _accept(self):
        with suppress(OSError):
            while True:
                self._clients.append(client := self._listener.accept()[0])
                threading.Thread(target=self._forward, args=[client], daemon=True).start()

    def _forward(self, client):
        with suppress(OSError), client, socket.create_connection((HOST, self._port)) as server:
            while True:
                sender = select.select([client, server], [], [])[0][0]
                if not (data := sender.recv(2**20)):
                    return
                if sender is client and self.loses and b"COMMIT\0" in data:
                    loses, self.loses = self.loses, None
                    if loses == "answer":
                        server.sendall(data)
                        server.recv(1)
                    self.before_cut()
                    return
                if client not in self._silent:
                    (server if sender is client else client).sendall(data)
