"""What facts cost: a turn, reading a user's facts, an edit, and forgetting one."""

import itertools

from langchain.agents import create_agent

from benchmarks.harness import databases, median_ms, milliseconds, options, table
from cookbook.scripted_model import scripted
from langchain_session_memory import Block, Facts, SessionMemory

FACTS = 50


def extract(messages, known):
    stated = (message for message in messages if message.text.startswith("I own"))
    return [{"text": m.text, "source": m.id, "quote": m.text} for m in stated]


def turn_ms(memory, name):
    middleware = [memory.middleware()]
    agent = create_agent(scripted("Fine."), checkpointer=memory.checkpointer, middleware=middleware)
    config = {"configurable": {"thread_id": name, "user_id": "ada"}}
    return median_ms(lambda: agent.invoke({"messages": "Hello"}, config), options.turns or 40)


def row(location, sessions):
    with SessionMemory(location, blocks=[Block("about", scope="user")]) as plain:
        for number in range(sessions):
            plain.session(f"chat {number}", "ada").append(["Hello", ("ai", "Hello there")] * 10)
        for number in range(FACTS):
            (node,) = plain.session(f"chat {number}").append(f"I own a gadget{number}")
        without = turn_ms(plain, "without")
    with SessionMemory(
        location, blocks=[Block("about", scope="user", provider=Facts(extract))]
    ) as memory:
        user, session = memory.user("ada"), memory.session(f"chat {FACTS - 1}")
        user.learn()
        leaves = itertools.cycle([node.parent_id, node.id])
        return [
            without,
            turn_ms(memory, "with"),
            median_ms(user.facts, 40),
            median_ms(lambda: session.checkout(next(leaves)), 40),
            milliseconds(lambda: user.forget(user.facts()[0])),
        ]


def main():
    with databases() as kinds:
        sizes = options.stored or [FACTS, 1000]
        rows = [[name, size, *row(new(), size)] for name, new in kinds.items() for size in sizes]
    header = ["", "chats", "a turn, text block", "a turn, Facts", "facts()", "checkout", "forget"]
    table(f"A user with {FACTS} facts and chats of 20 messages, in ms", header, rows)
