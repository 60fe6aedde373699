"""The cookbook's chat app on a loopback port, and a person who uses its page.

`python -m integration_tests.chat_app DATABASE PORT` serves it with a model that never gets past its
third word, and a lease that outlasts any test.
"""

import json
import sys
import threading
import time
from contextlib import ExitStack

import pytest

from cookbook.chat.assistant import build
from cookbook.chat.scripted_model import ScriptedModel
from cookbook.chat.server import create_app
from integration_tests.browser import Browser
from integration_tests.conftest import running
from integration_tests.servers import HOST, serving_asgi
from langchain_session_memory.runs import lease

QUESTIONS, REPLIES, DRAFT = ".bubble .text", ".part > .text", ".draft .text"
IDLE = "#messages[aria-busy=false]"
NO_ANSWER = "The server did not answer. Try again in a moment."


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
        self._words -= 1
        if self._words < 0:
            self._free.wait()
        if self.error:
            raise self.error
        time.sleep(self._seconds)


class App:
    """The server, on a thread. It can be stopped, and started again on the same port."""

    def __init__(self, database, port=0):
        self.database, self.port, self.pace = database, port, Pace()
        self._running = ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        self.memory, agent = build(self.database, ScriptedModel(pause=self.pace))
        self.user = self.memory.user("ada")
        app = create_app(self.memory, agent)
        serving = serving_asgi(app, self.port, timeout_graceful_shutdown=0)
        self.port = self._running.enter_context(serving)
        self.url = f"http://{HOST}:{self.port}/"

    def stop(self):
        self.pace.release()
        self._running.close()

    def only_chat(self):
        (info,) = self.memory.sessions()
        return self.memory.session(info.id, "ada")


class Person:
    """Uses a tab: with a mouse on a wide screen, or with only the keyboard on a phone's."""

    def __init__(self, tab, url, by_keyboard):
        self.tab, self.by_keyboard = tab, by_keyboard
        self.shows, self.texts, self.until = tab.shows, tab.texts, tab.until
        tab.resize(*((390, 720) if by_keyboard else (1280, 800)))
        tab.open(url)

    def ask(self, selector, expression):
        """The value of an expression in `e`, the last element that matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})].at(-1)"
        return self.tab.evaluate(f"(e => e && ({expression}))({found})")

    def reach(self, selector):
        """Put the focus on the last match."""
        self.until(lambda: self.ask(selector, "e.checkVisibility()"))
        if not self.by_keyboard:
            return self.tab.click(selector)
        for _ in range(200):
            way = self.ask(selector, "document.activeElement.compareDocumentPosition(e)")
            if way == 0:
                return None
            self.tab.press("Tab", shift=bool(way and way & 2))
        raise AssertionError(f"The Tab key does not reach {selector}")

    def use(self, selector):
        self.reach(selector)
        if self.by_keyboard:
            self.tab.press("Enter")

    def open_menu(self):
        if not self.ask("#sidebar", "e.checkVisibility()"):
            self.use("#menu")

    def use_on_chat(self, title):
        """Press a button in the open chat's row of the list."""
        self.open_menu()
        self.shows("#chats [aria-current]")
        if not self.by_keyboard:
            self.ask("#chats [aria-current]", "e.focus()")  # The buttons show, as on hover.
        self.use(f".chat:has([aria-current]) [title={title}]")

    def fill(self, selector, text):
        self.reach(selector)
        self.ask(selector, "e.select()")
        self.tab.type(text)

    def enter(self, selector, text):
        self.fill(selector, text)
        self.tab.press("Enter")

    def holds(self, selector, text):
        self.until(lambda: self.ask(selector, "e.value"), text)

    def send(self, text):
        before = self.texts(QUESTIONS)
        self.enter("#text", text)
        self.until(lambda: (now := self.texts(QUESTIONS)) != before and now[-1:] == [text])

    def say(self, *texts):
        for text in texts:
            self.send(text)
            self.shows(IDLE)

    def go_to(self, chat_id):
        self.tab.evaluate(f"location.hash = {json.dumps(chat_id)}")
        self.tab.settle()

    def search(self, query):
        self.tab.press("k", control=True)
        self.tab.type(query)
        self.tab.press("Enter")
        self.tab.settle()

    def top_of(self, selector):
        return self.ask(selector, "e.getBoundingClientRect().top")

    def sees(self, selector):
        """Wait until the last match is on the screen, with nothing over it."""
        middle = "(b => [b.x + b.width / 2, b.y + b.height / 2])(e.getBoundingClientRect())"
        seen = f"e.contains(document.elementFromPoint(...{middle}))"
        self.until(lambda: self.ask(selector, seen))

    def is_told(self, words, beside):
        """Wait for the notice, which must be in sight and near the control."""
        self.until(lambda: words in "".join(self.texts("#notice")))
        self.sees("#notice")
        boxes = [self.ask(s, "e.getBoundingClientRect().toJSON()") for s in ("#notice", beside)]
        assert max(b["top"] for b in boxes) - min(b["bottom"] for b in boxes) < 80


@pytest.fixture(scope="module", name="chromium")
def chromium_fixture():
    yield from running(Browser())


@pytest.fixture(name="app")
def app_fixture(tmp_path):
    with App(tmp_path / "chat.db") as app:
        yield app


@pytest.fixture(name="open_tab")
def open_tab_fixture(chromium, app):
    """Opens the page. It must throw nothing, and ask no other server."""
    tabs = []

    def open_tab(by_keyboard=False, address=""):
        tabs.append(chromium.new_tab())
        return Person(tabs[-1], app.url + address, by_keyboard)

    yield open_tab
    for tab in tabs:
        tab.close()
    for tab in tabs:
        assert not tab.seen("Runtime.exceptionThrown")
        assert not [e for e in tab.seen("Log.entryAdded") if e["entry"]["source"] == "security"]
        requests = tab.seen("Network.requestWillBeSent")
        assert all(request["request"]["url"].startswith(app.url) for request in requests)


@pytest.fixture(name="ada", params=["mouse", "keyboard-at-390"])
def ada_fixture(open_tab, request):
    return open_tab(by_keyboard=request.param != "mouse")


if __name__ == "__main__":
    lease.LEASE_SECONDS = 3600
    with App(sys.argv[1], int(sys.argv[2])) as held:
        held.pace.hold_after(3)
        print("Serving", flush=True)
        sys.stdin.read()
