"""Running the `session-memory` command in this process, and conversations to run it on."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from langchain_core.messages import AIMessage, HumanMessage
from sqlalchemy import text

from integration_tests.scripted import Scripted, agent_of, thread
from langchain_session_memory import Block, Compaction, DatabaseSearch, DatabaseSkills
from langchain_session_memory.cli.main import main
from langchain_session_memory.storage.locations import open_database

SETTINGS = {
    "blocks": [
        Block("notes"),
        Block("profile", scope="user"),
        Block("kb", provider=DatabaseSearch(), scope="global"),
        Block("skills", provider=DatabaseSkills()),
    ],
    "compaction": Compaction(
        lambda prompt: "They talked about trains.", protect_head=1, tail_tokens=1
    ),
}


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def ok(self):
        assert self.status == 0, self.out + self.err
        return self.out

    @property
    def json(self):
        return json.loads(self.ok)

    @property
    def error(self):
        assert self.status != 0, self.out
        (line,) = self.err.splitlines()
        return line


def run(*arguments, answer="", **variables):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    ours = ("SESSION_MEMORY_", "LANGGRAPH_AES_KEY", "FORCE_COLOR")
    environment = {name: v for name, v in os.environ.items() if not name.startswith(ours)}
    with (
        patch.dict(os.environ, environment | variables, clear=True),
        patch("sys.stdin", io.StringIO(answer)),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        status = main([str(argument) for argument in arguments])
    return Result(status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def sql(url, statement, **params):
    engine = open_database(url).engine
    try:
        with engine.connect() as connection:
            result = connection.execute(text(statement), params)
            return [tuple(row) for row in result] if result.returns_rows else None
    finally:
        engine.dispose()


def exchange(number):
    return [
        HumanMessage(f"question {number} " + "about trains " * 40, id=f"q{number}"),
        AIMessage(f"answer {number}", id=f"a{number}"),
    ]


def trip(memory):
    """Six exchanges with a summary, a side branch, a revision and blocks. Needs SETTINGS."""
    session = memory.session("trip", "ann")
    session.append([message for number in range(6) for message in exchange(number)])
    assert session.compact()
    session.append(AIMessage("go by boat", id="boat"), parent="q5")
    session.checkout("a5")
    session.update(AIMessage("take the night train", id="a5"))
    session.write_block("notes", "Window seat")
    session.write_block("profile", "Lives in Oslo")
    session.write_block("kb", "Sleepers leave at ten", key="sleepers")
    session.write_block("skills", "Ask for dates", key="booking", description="Books trips")
    return session


def talk(memory):
    """Four turns of an agent, with a summary before the last. Needs SETTINGS."""

    def reply(request):
        size = 100 * len(request)
        usage = {"input_tokens": size, "output_tokens": 7, "total_tokens": size + 7}
        usage["input_token_details"] = {"cache_read": size - 200}
        return AIMessage("Go on.", usage_metadata=usage, response_metadata={"model_name": "m-1"})

    model, session = Scripted(otherwise=reply), memory.session("talk", "ann")
    agent = agent_of(memory, model)
    for number in range(4):
        assert number < 3 or session.compact()
        question = f"<b>\x1b[2J{number} " + "about trains " * 40
        agent.invoke({"messages": question}, thread("talk", user_id="ann"))
    return session, model.requests
