"""The cookbook's chat app on a loopback port, with a model that a test can hold in mid-answer."""

import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn

from cookbook.chat.assistant import build
from cookbook.chat.scripted_model import ScriptedModel
from cookbook.chat.server import create_app
from integration_tests.servers import HOST


class Pace:
    """The model's pause before each word. It is none, until a test holds the model."""

    def __init__(self):
        self._free, self._words, self._seconds = threading.Event(), 0, 0
        self._free.set()
        self.error = None

    def hold_after(self, words):
        self._words = words
        self._free.clear()

    def release(self, seconds_a_word=0):
        self._seconds = seconds_a_word
        self._free.set()

    def __call__(self):
        if self.error:
            raise self.error
        self._words -= 1
        if self._words < 0:
            self._free.wait()
        time.sleep(self._seconds)


@contextmanager
def serving(database):
    pace = Pace()
    memory, agent = build(database, ScriptedModel(pause=pace))
    config = uvicorn.Config(create_app(memory, agent), log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with socket.create_server((HOST, 0)) as listener:
        url = f"http://{HOST}:{listener.getsockname()[1]}/"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield SimpleNamespace(url=url, database=database, memory=memory, pace=pace)
        finally:
            pace.release()
            server.should_exit = True
            thread.join()
