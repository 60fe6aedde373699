"""Headless Chromium, driven over a pipe. It resolves no host name."""

import copy
import json
import os
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack

from integration_tests.servers import find_program

FLAGS = (
    "--headless",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # As root it starts in no other way.
    "--no-first-run",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--blink-settings=primaryHoverType=2,availableHoverTypes=2",  # It has a mouse.
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
)
WAIT_SECONDS = 60
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowLeft": 37, "k": 75}
# The chat app always has a request for changes under way, so those do not count.
_COUNT_REQUESTS = """
window.requestsUnderWay = 0;
for (const [owner, name] of [[window, "fetch"], [Response.prototype, "json"]]) {
    const real = owner[name];
    owner[name] = function (...given) {
        const count = String(given[0] ?? this.url).includes("/changes?") ? 0 : 1;
        requestsUnderWay += count;
        return real.apply(this, given).finally(() => (requestsUnderWay -= count));
    };
}
"""
# The events that the last input has queued, such as "hashchange", are handled by the next frame.
_IS_IDLE = """new Promise(done => requestAnimationFrame(() => setTimeout(
    () => done(document.readyState === "complete" && !window.requestsUnderWay))))"""


class Browser:
    """`events` holds what the open page has logged, thrown or requested."""

    def __enter__(self):
        program = find_program("chromium")
        with ExitStack() as cleanup:
            profile = cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            # Chromium takes commands on descriptor 3 and answers on 4.
            shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
            self._process = cleanup.enter_context(
                subprocess.Popen(
                    [*shell, program, *FLAGS, f"--user-data-dir={profile}", "about:blank"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    start_new_session=True,
                )
            )
            cleanup.callback(os.killpg, self._process.pid, signal.SIGKILL)
            self._unread, self._events = bytearray(), defaultdict(list)
            self._attach()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._cleanup.close()

    def new_tab(self):
        """Another tab, in a window of its own, which shares the browser's connections."""
        tab = copy.copy(self)
        tab._attach()
        return tab

    def close(self):
        self._page = {}
        self.call("Target.closeTarget", **self._target)

    def _attach(self):
        self._page = {}
        self._target = self.call("Target.createTarget", url="about:blank", newWindow=True)
        self._page = self.call("Target.attachToTarget", flatten=True, **self._target)
        self.events = self._events[self._page["sessionId"]]
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.call("Page.addScriptToEvaluateOnNewDocument", source=_COUNT_REQUESTS)

    def open(self, url):
        self.events.clear()
        self._load("Page.navigate", url=url)

    def reload(self):
        self._load("Page.reload")

    def leave_by(self, script):
        """Run a script that loads another page, which cannot be read until it has loaded."""
        self._load("Runtime.evaluate", expression=script)

    def _load(self, method, **params):
        loads = len(self.seen("Page.loadEventFired"))
        self.call(method, **params)
        while len(self.seen("Page.loadEventFired")) == loads:
            self._receive()
        self.settle()

    def settle(self):
        """Wait until the page has drawn every response. Each input waits for this first."""
        self.until(lambda: self.evaluate(_IS_IDLE))

    def resize(self, width, height, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale}
        self.call("Emulation.setDeviceMetricsOverride", mobile=False, **size)

    def texts(self, selector):
        found = f"document.querySelectorAll({json.dumps(selector)})"
        return self.evaluate(f"[...{found}].map(element => element.textContent)")

    def until(self, read, expected=...):
        """Wait until `read()` gives `expected`, or else anything true, and return that."""
        deadline = time.monotonic() + WAIT_SECONDS
        while not ((found := read()) if expected is ... else (found := read()) == expected):
            assert time.monotonic() < deadline, f"Still {found!r}, and not {expected!r}"
            time.sleep(0.05)
        return found

    def shows(self, selector, texts=...):
        """Wait until the elements that match have these texts, or until there is one."""
        return self.until(lambda: self.texts(selector), texts)

    def click(self, selector, while_pressed=lambda: None):
        """Click with the mouse on the last match, once it is visible and nothing covers it.

        Returns the point.
        """
        find = f"""(() => {{
            const target = [...document.querySelectorAll({json.dumps(selector)})].at(-1);
            target?.scrollIntoView({{block: "nearest"}});
            const box = target?.getBoundingClientRect();
            const [x, y] = box ? [box.x + box.width / 2, box.y + box.height / 2] : [0, 0];
            return target?.contains(document.elementFromPoint(x, y)) && {{x, y}};
        }})()"""
        point = self.until(lambda: self.evaluate(_IS_IDLE) and self.evaluate(find))
        self.click_at(point, while_pressed=while_pressed)
        return point

    def click_at(self, point, count=1, while_pressed=lambda: None):
        """With a `count` of 2, this is the second half of a double click."""
        mouse = {"button": "left", "clickCount": count, **point}
        self.call("Input.dispatchMouseEvent", type="mousePressed", **mouse)
        while_pressed()
        self.call("Input.dispatchMouseEvent", type="mouseReleased", **mouse)

    def type(self, text):
        self.settle()
        self.call("Input.insertText", text=text)

    def press(self, key, *, shift=False, control=False):
        self.settle()
        code, held = _KEY_CODES[key], 8 * shift + 2 * control
        stroke = {"key": key, "windowsVirtualKeyCode": code, "modifiers": held}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **stroke)
        self.call("Input.dispatchKeyEvent", type="keyUp", **stroke)

    def evaluate(self, expression):
        answer = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def call(self, method, **params):
        command = {"id": 1, "method": method, "params": params, **self._page}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (answer := self._receive()):
            pass
        return answer["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has exited"
            self._unread += chunk
        end = self._unread.index(b"\0")
        message = json.loads(self._unread[:end])
        del self._unread[: end + 1]
        self._events[message.get("sessionId")].append(message)
        return message
