"""The cookbook's agent under `langgraph dev`, which is taken from PATH: see CONTRIBUTING.md."""

import os
import shutil
import uuid
from pathlib import Path

import httpx
import pytest

from integration_tests.conftest import running
from integration_tests.scripted import texts
from integration_tests.servers import HOST, Server
from langchain_session_memory import Block, SessionMemory

ROOT = Path(__file__).parents[1]


class LangGraphDev(Server):
    refuses_root = False

    def _start(self):
        shutil.copytree(ROOT / "cookbook/langgraph_server", self.folder, dirs_exist_ok=True)
        shutil.copy(ROOT / "cookbook/scripted_model.py", self.folder)
        # The environment has no key, and without one the server sends no usage reports.
        kept = ("PATH", "REQUESTS_CA_BUNDLE", "TIKTOKEN_CACHE_DIR")
        env = {name: os.environ[name] for name in kept if name in os.environ} | {
            "HOME": str(self.folder),
            "PYTHONPATH": str(ROOT),
            "LANGGRAPH_CLI_NO_ANALYTICS": "1",
            "LANGGRAPH_NO_VERSION_CHECK": "true",
            "LANGSMITH_TRACING": "false",
        }
        address = "--host", HOST, "--port", str(self.port)
        self._serve("langgraph", "dev", *address, "--no-browser", "--no-reload", env=env)

    def request(self, user, method, path, **body):
        url, headers = (
            f"http://{HOST}:{self.port}{path}",
            {"Authorization": f"Bearer token-of-{user}"},
        )
        return httpx.request(
            method, url, json=body or None, headers=headers, timeout=120, trust_env=False
        )

    def new_thread(self, user, name=None):
        name = name or str(uuid.uuid4())
        self.request(user, "POST", "/threads", thread_id=name).raise_for_status()
        return name

    def send(self, user, name, text, **more):
        given = {"messages": [{"role": "user", "content": text}]}
        path = f"/threads/{name}/runs/wait"
        return self.request(user, "POST", path, assistant_id="assistant", input=given, **more)


@pytest.fixture(scope="module")
def server():
    yield from running(LangGraphDev())


@pytest.fixture
def memory(server):
    with SessionMemory(
        server.folder / "server.db", blocks=[Block("facts", scope="user")]
    ) as memory:
        yield memory


def test_a_run_belongs_to_the_authenticated_user_whatever_the_client_names(server, memory):
    name, named = server.new_thread("bob"), {"user_id": "cy", "tenant_id": "acme"}
    server.send("bob", name, "I like tea", config={"configurable": named})

    assert texts(memory.session(name, "bob").transcript())[::3] == ["I like tea", "Noted."]
    facts = [memory.session("other", user).read_block("facts") for user in ("bob", "cy")]
    assert facts == ["Likes tea.", ""]
    assert memory.session(name).info().groups == {"tenant_id": "globex"}


def test_the_servers_store_keeps_users_and_tenants_apart(server, memory):
    def put(user, *namespace):
        item = {"namespace": namespace, "key": "k", "value": {"text": f"Tea for {user}"}}
        return server.request(user, "PUT", "/store/items", **item)

    def found(user):
        asked = {"namespace_prefix": [], "query": "tea"}
        items = server.request(user, "POST", "/store/items/search", **asked).json()["items"]
        return sorted(item["namespace"] for item in items)

    for user, *namespace in [("ann", "memories", "ann"), ("ann", "files", "acme"), ("bob", "faq")]:
        put(user, *namespace).raise_for_status()
    assert put("bob", "memories", "ann").is_error and put("bob", "files", "acme").is_error

    assert found("ann") == [["faq"], ["files", "acme"], ["memories", "ann"]]
    assert found("bob") == [["faq"]]
    listed = server.request("bob", "POST", "/store/namespaces", limit=9).json()
    assert listed["namespaces"] == [["faq"]]
    assert memory.store([]).get(("memories", "ann"), "k").value == {"text": "Tea for ann"}


def test_the_owner_reads_updates_copies_and_deletes_a_thread(server, memory):
    name = server.new_thread("ann")
    server.send("ann", name, "Hi")
    path = f"/threads/{name}"
    update = {"values": {"messages": [{"role": "ai", "content": "Also"}]}, "as_node": "model"}
    server.request("ann", "POST", f"{path}/state", **update).raise_for_status()

    state = server.request("ann", "GET", f"{path}/state").json()
    said = [message["content"] for message in state["values"]["messages"]]
    assert said == texts(memory.session(name).transcript()) and said[-2:] == ["Noted.", "Also"]
    history = server.request("ann", "POST", f"{path}/history", limit=20).json()
    assert [step["metadata"]["source"] for step in history] == ["update", *["loop"] * 4, "input"]
    copy = server.request("ann", "POST", f"{path}/copy").json()["thread_id"]
    server.request("ann", "DELETE", path).raise_for_status()
    assert memory.session(name).transcript() == []
    assert texts(memory.session(copy, "ann").transcript()) == said


def test_a_thread_that_the_server_gives_to_another_user_does_not_open_the_session(server, memory):
    name = str(uuid.uuid4())
    memory.session(name, "ann").append("Code xyzzy")
    server.new_thread("bob", name)

    assert "OwnershipError" in server.send("bob", name, "Hi").text
    state = server.request("bob", "GET", f"/threads/{name}/state")
    assert state.is_error and "xyzzy" not in state.text
    assert server.request("bob", "DELETE", f"/threads/{name}").is_error
    assert texts(memory.session(name).transcript()) == ["Code xyzzy"]


def test_the_server_keeps_copies_that_erasure_does_not_reach(server, memory):
    name = server.new_thread("ann")
    server.send("ann", name, "Code xyzzy")
    memory.session(name).erase(memory.session(name).transcript()[0].id)

    shown = {
        part: server.request("ann", "GET", f"/threads/{name}{part}").raise_for_status().text
        for part in ("/state", "", "/runs")
    }
    assert [part for part, text in shown.items() if "xyzzy" in text] == ["", "/runs"]
