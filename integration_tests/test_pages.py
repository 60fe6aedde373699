"""A page of a chat, with each message's siblings."""

import random
from datetime import UTC, datetime

import pytest
from langchain_core.messages import HumanMessage
from sqlalchemy import create_engine, event

from integration_tests.scripted import calling, texts, thread
from integration_tests.test_graphs import deep
from integration_tests.test_recording import talk
from langchain_session_memory import InvalidInputError, NotFoundError, SessionMemory
from langchain_session_memory.storage.locations import parse_url


def test_every_page_of_a_random_tree_agrees_with_a_walk_through_it(memory):
    rng, session = random.Random(0), memory.session("t")
    made = {node.id: node for node in session.append("first")}
    for step in range(60):
        parent = rng.choice([*made, *[None] * len(made)])
        # An edit gives two nodes one message id.
        name = f"m{rng.randrange(40)}" if parent else f"u{step}"
        (node,) = session.append(HumanMessage(str(step), id=name), parent)
        made[node.id] = node

    def path(name):
        return [*path(made[name].parent_id), made[name]] if name else []

    def find(name, leaf):
        on_path = [node for node in path(leaf) if name in (node.id, node.message.id)]
        return (on_path or [n for n in made.values() if name in (n.id, n.message.id)])[-1]

    names = [None, *made, *(node.message.id for node in made.values())]
    for _ in range(150):
        leaf, before = rng.choice(names), rng.choice([None, rng.choice(names)])
        limit = rng.choice([None, 1, 3])
        end = find(leaf, node.id).id if leaf else node.id
        expected = path(find(before, end).parent_id if before else end)[-(limit or 99) :]

        page = session.nodes(leaf, limit, before)

        assert page == expected
        for shown in page:
            siblings = (n.id for n in made.values() if n.parent_id == shown.parent_id)
            assert shown.sibling_ids == tuple(siblings)


def test_a_page_takes_a_few_statements_whatever_its_size(url):
    engine, statements = create_engine(parse_url(url)), []
    with SessionMemory(url) as writer:
        writer.session("t").append(talk(*(f"{kind}{n}" for n in range(400) for kind in "qa")))
        writer.session("t").append(HumanMessage("edited", id="q399"), parent="a398")
    session = SessionMemory(engine, cache_bytes=0).session("t")
    session.info()
    event.listen(engine, "before_cursor_execute", lambda *call: statements.append(call[2]))

    def statements_of(count, **asked):
        statements.clear()
        assert len(session.nodes(**asked)) == count
        return len([text for text in statements if "sm_" in text])

    assert 1 <= statements_of(50, limit=50) <= 6
    assert 1 <= statements_of(799) <= 6
    named = {"before": "q399", "leaf": "q399"}
    assert statements_of(300, limit=300, **named) == statements_of(3, limit=3, **named) <= 12
    assert statements_of(0, before="q0") <= 6
    engine.dispose()


async def test_a_node_serves_as_the_bound_of_the_next_page(memory):
    session = memory.session("t")
    added = session.append(talk("q1", "a1", "q2"))
    page = await session.anodes(limit=2)

    assert session.nodes(before=page[0]) + page == added
    assert texts(session.transcript(before=page[1])) == ["q1", "a1"]
    assert session.nodes(limit=0) == memory.session("other").nodes() == []
    for unknown in ({"leaf": "x"}, {"before": "node:0:1"}, {"leaf": "x", "before": "a1"}):
        with pytest.raises(NotFoundError):
            session.nodes(**unknown)
    with pytest.raises(InvalidInputError):
        session.nodes(before=1)


def test_what_a_subagent_said_is_no_sibling(memory):
    task = calling("task", description="dig", subagent_type="general-purpose")
    deep(memory, task, "found", "done").invoke({"messages": "go"}, thread())

    assert [node.sibling_ids for node in memory.session("t").nodes()] == [
        (node.id,) for node in memory.session("t").nodes()
    ]


def test_appended_and_listed_nodes_know_their_siblings_too(memory):
    session = memory.session("t")
    _, first = session.append(talk("q", "a1"))
    (second,) = session.append(talk("a2"), parent="q")

    assert second.sibling_ids == session.branches("q")[0].sibling_ids == (first.id, second.id)
    assert session.branches("q") == [first, second]


def test_an_append_can_be_backdated(memory):
    session, then = memory.session("t"), datetime(2020, 5, 17, tzinfo=UTC)
    (known,) = session.append(talk("q1"))

    added = session.append(talk("q1", "a1"), created_at=then)

    assert [n.created_at for n in added] == [known.created_at, then]
    assert session.nodes() == added
    assert [hit.created_at for hit in session.search("a1", until=known.created_at)] == [then]
    with pytest.raises(InvalidInputError, match="created_at"):
        session.append("x", created_at="2020-05-17")
