"""A server on loopback, and the real `@ag-ui/client` in Node.js, for the tests of AG-UI."""

import json
import shutil
import subprocess
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Annotated

from fastapi import FastAPI, Header

from integration_tests.running import until
from integration_tests.servers import HOST, NotInstalledError, serving_asgi
from langchain_session_memory import add_ag_ui_routes

_PAGE = """
const { HttpAgent } = require("@ag-ui/client");
const [url, threadId, user] = process.argv.slice(1);
const headers = { "x-user": user };
const agent = new HttpAgent({ url, threadId, headers });
let events = [], running;
const start = (options) => {
  events = [];
  running = agent.runAgent(options, { onEvent: ({ event }) => void events.push(event) });
  running.catch(() => {});
};
const load = async () => {
  const thread = await (await fetch(`${url}/threads/${threadId}`, { headers })).json();
  agent.setMessages(thread.messages);
  agent.setState(thread.state);
  return thread;
};
(async () => {
  for await (const line of require("readline").createInterface({ input: process.stdin })) {
    const answer = await (async () => eval(JSON.parse(line)))().then(
      (value) => ({ value: value ?? null }), (error) => ({ error: String(error) }));
    process.stdout.write(JSON.stringify(answer) + "\\n");
  }
  process.exit();
})();
"""


def signed_in(x_user: Annotated[str | None, Header()] = None):
    return x_user


def tenant(x_tenant: Annotated[str | None, Header()] = None):
    return {"tenant_id": x_tenant}


def app_of(graph, memory, **options):
    app = FastAPI()
    add_ag_ui_routes(app, graph, memory, user=signed_in, **options)
    return app


@contextmanager
def serving(app):
    """Gives the URL of the agent's route."""
    with serving_asgi(app) as port:
        yield f"http://{HOST}:{port}/agent"


@cache
def _has_client():
    check = ["node", "-e", "require('@ag-ui/client')"]
    return shutil.which("node") and not subprocess.run(check, capture_output=True).returncode


class ClientError(Exception):
    """The client threw, as it does for a refused request or for events that break the protocol."""


class Page(AbstractContextManager):
    """One browser tab's `HttpAgent`."""

    def __init__(self, url, thread="t", user="ada"):
        self._command = ["node", "-e", _PAGE, url, thread, user]

    def __enter__(self):
        if not _has_client():
            raise NotInstalledError("Node.js finds no @ag-ui/client. See CONTRIBUTING.md.")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._node = subprocess.Popen(self._command, encoding="utf-8", **pipes)
        return self

    def __exit__(self, *error):
        self._node.__exit__(*error)

    def js(self, code):
        print(json.dumps(code), file=self._node.stdin, flush=True)
        answer = json.loads(self._node.stdout.readline())
        if "error" in answer:
            raise ClientError(answer["error"])
        return answer["value"]

    def add(self, **message):
        self.js(
            f"agent.addMessage({{id: require('crypto').randomUUID(), ...{json.dumps(message)}}})"
        )

    def start(self, text=None, **options):
        if text:
            self.add(role="user", content=text)
        self.js(f"start({json.dumps(options)})")

    def finish(self):
        self.js("running")
        return self.js("events")

    def run(self, text=None, **options):
        """The events of one run."""
        self.start(text, **options)
        return self.finish()

    def wait_for(self, kind):
        until(lambda: any(event["type"] == kind for event in self.js("events")))

    @property
    def messages(self):
        return self.js("agent.messages")

    @messages.setter
    def messages(self, messages):
        self.js(f"agent.setMessages({json.dumps(messages)})")

    @property
    def texts(self):
        return [message.get("content", "") for message in self.messages]


def streamed(events):
    return "".join(event["delta"] for event in events if event["type"] == "TEXT_MESSAGE_CONTENT")
