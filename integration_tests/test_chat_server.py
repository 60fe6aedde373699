"""The chat app's server: who may do what, two tabs at once, and starting it as a user does."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from integration_tests.chat_app import App
from integration_tests.running import PATIENCE
from integration_tests.servers import HOST, free_port
from langchain_session_memory import SessionMemory

COMMAND = [sys.executable, "-m", "cookbook.chat"]
ROOT = Path(__file__).parents[1]


def client_of(url, user="ada"):
    return httpx.Client(
        base_url=f"{url}api/", headers={"X-User": user}, timeout=60, trust_env=False
    )


def until(read):
    deadline = time.monotonic() + PATIENCE
    while not (found := read()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def answered(client, **body):
    """Take a turn in the chat `c`, and return the chat once the answer has ended."""
    client.post("chats/c/answer", json=body).raise_for_status()
    until(lambda: client.get("chats/c/changes").json()["draft"] is None)
    return client.get("chats/c").json()


@pytest.fixture
def app(url):
    with App(url) as app, client_of(app.url) as app.ada:
        yield app


def test_another_user_reaches_nothing_of_a_chat(app):
    before = answered(app.ada, text="Remember the Volvo")
    node = before["nodes"][-1]
    with client_of(app.url, "ben") as ben:
        for method, path, body in [
            ("GET", "", None),
            ("PATCH", "", {"title": "Mine"}),
            ("DELETE", "?message_count=4", None),
            ("POST", "/answer", {"text": "Let me in"}),
            ("GET", "/changes", None),
            ("POST", "/private", None),
            ("POST", "/stop", None),
            ("POST", f"/nodes/{node['id']}/show", None),
            ("PATCH", f"/nodes/{node['id']}", {"liked": True}),
            ("GET", f"/view?message_id={node['message']['id']}", None),
        ]:
            assert ben.request(method, f"chats/c{path}", json=body).status_code == 404, path
        nothing = {"items": [], "more": False}
        assert ben.get("chats?archived=false&limit=9").json() == nothing
        found = ben.post("search", json={"query": "volvo"}).json()
        assert found == {"titles": nothing, "messages": nothing}
        assert ben.get("memory").json() == {"facts": [], "memory": "", "notes": []}
    assert app.ada.get("chats/c").json() == before


def test_a_second_send_and_a_second_approval_are_refused(app):
    app.pace.hold_after(1)
    app.ada.post("chats/c/answer", json={"text": "One"}).raise_for_status()
    assert app.ada.post("chats/c/answer", json={"text": "Two"}).status_code == 409
    app.pace.release()
    until(lambda: app.ada.get("chats/c/changes").json()["draft"] is None)

    approval = answered(app.ada, text="Email a@b.c that it works")["approval"]
    decision = {"approval": approval["id"], "approve": True}
    answered(app.ada, **decision)
    answered(app.ada, text="Email d@e.f that it does not")
    assert app.ada.post("chats/c/answer", json=decision).status_code == 409
    roles = [message.type for message in app.memory.session("c").transcript()]
    assert roles == ["human", "ai", "human", "ai", "tool", "ai", "human", "ai"]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"text": ""}, 422, "That is empty."),
        ({"text": " \n"}, 422, "That is empty."),
        ({"text": "x" * 100_001}, 422, "it has 100,001 characters, and the limit is 100,000"),
        ({"text": 7}, 422, "The server did not understand that."),
        ({"text": "Hello", "after": "node:1:2"}, 409, "This chat has moved on."),
        ({"at": "node:1:2"}, 404, "That is no longer there."),
    ],
    ids=["empty", "blank", "long", "no text", "stale", "unknown"],
)
def test_a_refused_turn_is_explained_and_makes_no_chat(app, body, status, words):
    refusal = app.ada.post("chats/c/answer", json=body)
    assert refusal.status_code == status and words in refusal.json()["detail"]
    assert app.memory.sessions() == []


def test_a_turn_from_a_page_that_is_behind_writes_nothing(app):
    question, seen = [node["id"] for node in answered(app.ada, text="One", after="")["nodes"]]
    before = answered(app.ada, text="Two", after=seen)
    for turn in ({"text": "Three"}, {"at": question}, {"at": question, "text": "Uno"}):
        for after in (seen, ""):
            assert app.ada.post("chats/c/answer", json=turn | {"after": after}).status_code == 409
    assert app.ada.get("chats/c").json() == before


def test_a_message_is_stored_by_the_time_its_request_succeeds(app):
    app.pace.hold_after(0)
    app.ada.post("chats/c/answer", json={"text": "Hello"}).raise_for_status()
    assert [message.text for message in app.only_chat().transcript()] == ["Hello"]


def test_a_chat_that_is_deleted_in_mid_answer_stays_deleted(app):
    app.pace.hold_after(1)
    app.ada.post("chats/c/answer", json={"text": "Hello"}).raise_for_status()
    until(lambda: app.ada.get("chats/c/changes").json()["draft"]["text"])
    app.ada.delete("chats/c?message_count=1").raise_for_status()
    app.pace.error = TimeoutError()
    app.pace.release()
    until(lambda: app.ada.get("chats/c/changes").json()["draft"] is None)
    assert app.memory.sessions() == []


def test_titles_are_matched_by_the_starts_of_words_in_any_case_and_accent(app):
    titles = ["Café IT plans", "With a kit", "東京の旅行", "100% (sure)"]
    for number, title in enumerate(titles):
        app.memory.session(number, "ada").rename(title)
    for query, expected in [("plan CAFE", 0), ("it", 0), ("旅行", 2), ("(sure", 3), ("%", None)]:
        found = app.ada.post("search", json={"query": query}).json()["titles"]["items"]
        assert [chat["title"] for chat in found] == ([] if expected is None else [titles[expected]])


def test_what_another_site_can_make_a_browser_send_is_refused(tmp_path):
    with App(tmp_path / "chat.db") as app, client_of(app.url) as ada:
        turn = {"url": "chats/c/answer", "json": {"text": "Hello"}}
        assert ada.post(**turn, headers={"Host": "rebound.example"}).status_code == 400
        del ada.headers["X-User"]
        assert ada.post(**turn).status_code == 422
        asking = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
        assert "access-control-allow-origin" not in ada.options(turn["url"], headers=asking).headers
        assert "frame-ancestors 'none'" in ada.get(app.url).headers["Content-Security-Policy"]
        assert app.memory.sessions() == []


def test_the_command_serves_and_an_interrupt_keeps_the_answer_so_far(tmp_path):
    port, database = free_port(), tmp_path / "chat.db"
    command = [*COMMAND, "--port", str(port), "--database", database]
    with (
        subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server,
        client_of(f"http://{HOST}:{port}/") as ada,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    ada.get("memory")
                    break
                time.sleep(0.1)
            ada.post("chats/c/answer", json={"text": "Hello"}).raise_for_status()
            until(lambda: ada.get("chats/c/changes").json()["draft"]["text"])
        finally:
            server.send_signal(signal.SIGINT)
        assert "sign-in is a placeholder" in server.stdout.read()
    with SessionMemory(database) as memory:
        assert [message.type for message in memory.session("c").transcript()] == ["human", "ai"]
        assert memory.session("c").info().status == "idle"
