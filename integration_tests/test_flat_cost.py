"""Work follows the window, never the transcript. It is counted in steps of SQLite's engine."""

from collections import Counter

from langchain_core.messages import AIMessage
from sqlalchemy import create_engine, event

from integration_tests.scripted import Scripted, agent_of, calling, thread
from langchain_session_memory import Block, Compaction, SessionMemory
from langchain_session_memory.storage.tables import sessions


def steps_of_each_action(path, stored):
    engine, steps, now = create_engine(f"sqlite:///{path}"), Counter(), ["filling"]

    @event.listens_for(engine, "connect")
    def count_steps(connection, _):
        connection.set_progress_handler(lambda: steps.update(now), 50)

    def opened():
        compaction = Compaction(
            lambda _: "gist", after_tokens=2000, tail_tokens=0, min_tail_messages=4
        )
        return SessionMemory(engine, blocks=[Block("notes")], compaction=compaction)

    memory = opened()
    session = memory.session("t")
    session.append([(("user", "ai")[n % 2], "filler") for n in range(stored)])
    memory.close()  # Or the filling would be indexed in the background of the actions.
    model = Scripted(replies=[calling("set_context", block="notes", content="note")])
    agent = agent_of(opened(), model)
    actions = {
        "a cold turn": lambda: agent.invoke({"messages": "q"}, thread(), durability="sync"),
        "a warm turn": lambda: agent.invoke({"messages": "q"}, thread(), durability="sync"),
        "append": lambda: session.append("more"),
        "a page": lambda: session.transcript(limit=5, before=session.history()[-2].id),
        "a branch": lambda: session.append(AIMessage("again"), parent=session.history()[-3].id),
        "branches": lambda: session.branches(session.history()[-2].id),
        "read_block": lambda: session.read_block("notes"),
    }
    for now[0], action in actions.items():
        action()
    engine.dispose()
    return {name: steps[name] for name in actions}


def test_ten_times_the_transcript_costs_no_more(tmp_path):
    short = steps_of_each_action(tmp_path / "short.db", 600)
    long = steps_of_each_action(tmp_path / "long.db", 6000)

    assert short["a cold turn"] > 0
    assert {name: count for name, count in long.items() if count > 1.2 * short[name] + 10} == {}


def test_a_page_of_sessions_costs_the_same_among_ten_times_as_many(tmp_path):
    engine, steps = create_engine(f"sqlite:///{tmp_path / 'm.db'}"), []
    event.listen(
        engine, "connect", lambda c, _: c.set_progress_handler(lambda: steps.append(1), 50)
    )
    memory, counts = SessionMemory(engine), []
    for numbers in (range(100), range(100, 1000)):
        memory._trees.database.write(
            None, lambda tx, numbers=numbers: [sessions.insert(tx, str(n)) for n in numbers]
        )
        steps.clear()
        for owner in ({}, {"user_id": None}):
            page = memory.sessions(limit=5, **owner)
            assert len(memory.sessions(limit=5, before=page[-1], **owner)) == 5
        counts.append(len(steps))
    engine.dispose()

    assert counts[1] <= 1.2 * counts[0] + 10
