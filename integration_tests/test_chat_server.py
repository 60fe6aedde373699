"""The chat app's server: who may do what, two tabs at once, and starting it as a user does."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from integration_tests.chat_app import serving
from integration_tests.servers import HOST, free_port
from langchain_session_memory import SessionMemory

COMMAND = [sys.executable, "-m", "cookbook.chat"]
ROOT = Path(__file__).parents[1]


def client_of(url, user="ada"):
    return httpx.Client(
        base_url=f"{url}api/", headers={"X-User": user}, timeout=60, trust_env=False
    )


@pytest.fixture
def app(url):
    with serving(url) as app, client_of(app.url) as app.ada:
        yield app


def test_another_user_reaches_nothing_of_a_chat(app):
    app.ada.post("chats/c/answer", json={"text": "Remember the Volvo"}).raise_for_status()
    before = app.ada.get("chats/c").json()
    node = before["nodes"][-1]
    with client_of(app.url, "ben") as ben:
        for method, path, body in [
            ("GET", "", None),
            ("PATCH", "", {"title": "Mine"}),
            ("DELETE", "", None),
            ("POST", "/answer", {"text": "Let me in"}),
            ("GET", "/answer", None),
            ("POST", "/stop", None),
            ("POST", f"/nodes/{node['id']}/switch", None),
            ("PATCH", f"/nodes/{node['id']}", {"liked": True}),
            ("GET", f"/view?message_id={node['message']['id']}", None),
        ]:
            assert ben.request(method, f"chats/c{path}", json=body).status_code == 404, path
        assert ben.get("chats?archived=false&limit=9").json() == []
        assert ben.get("search?query=volvo").json() == []
        assert ben.get("memory").json() == {"memory": "", "notes": []}
    assert app.ada.get("chats/c").json() == before


def test_a_second_send_and_a_second_approval_are_refused(app):
    app.pace.hold_after(1)
    with app.ada.stream("POST", "chats/c/answer", json={"text": "One"}) as first:
        assert app.ada.post("chats/c/answer", json={"text": "Two"}).status_code == 409
        app.pace.release()
        assert json.loads([*first.iter_lines()][-1]) == {"error": None}

    app.ada.post("chats/c/answer", json={"text": "Email a@b.c that it works"})
    decision = {"approval": app.ada.get("chats/c").json()["approval"]["id"], "approve": True}
    assert app.ada.post("chats/c/answer", json=decision).status_code == 200
    app.ada.post("chats/c/answer", json={"text": "Email d@e.f that it does not"})
    assert app.ada.post("chats/c/answer", json=decision).status_code == 409
    roles = [message.type for message in app.memory.session("c").transcript()]
    assert roles == ["human", "ai", "human", "ai", "tool", "ai", "human", "ai"]


def test_an_empty_message_is_refused_and_makes_no_chat(app):
    assert app.ada.post("chats/c/answer", json={"text": ""}).status_code == 422
    assert app.memory.sessions() == []


def test_what_another_site_can_make_a_browser_send_is_refused(tmp_path):
    with serving(tmp_path / "chat.db") as app, client_of(app.url) as ada:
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
            with ada.stream("POST", "chats/c/answer", json={"text": "Hello"}) as answer:
                next(line for line in answer.iter_lines() if json.loads(line)["text"])
        finally:
            server.send_signal(signal.SIGINT)
        assert "sign-in is a placeholder" in server.stdout.read()
    with SessionMemory(database) as memory:
        assert [message.type for message in memory.session("c").transcript()] == ["human", "ai"]
        assert memory.session("c").info().status == "idle"
