"""Recall notes: how much of the evidence they quote, how seldom small talk gets one, their cost."""

import itertools
import json
import re
from statistics import fmean

from langchain.agents import create_agent

from benchmarks.harness import data, databases, median_ms, options, table
from cookbook.minilm import MiniLM
from cookbook.scripted_model import scripted
from langchain_session_memory import SessionMemory

TOKENS = 1000
# Model-labelled: messages that need nothing from an earlier chat.
SMALL_TALK = """
thanks | Thank you so much! | ok | go on | Go ahead. | continue | yes please | no thanks | hi
Hello! | Good morning | How are you? | hey, how's it going? | bye | See you later | good night
cool | lol | Sounds good. | That makes sense. | Perfect, thanks! | got it | I see. | tell me more
And then? | Can you repeat that? | Why? | Really? | Anything else? | What do you think?
never mind | Oops, sorry | Great job! | That was helpful. | Make it shorter. | Try again
Are you sure? | Are you there? | 2 | Let's do it. | I don't know | Not really. | one moment
Wow, amazing | Have a nice weekend! | You're the best | I appreciate it | Fair enough.
That works for me | Could you clarify? | me too | Love it! | No worries | Happy to hear that
What's up? | Long time no see | I'm back | All good here | That's all for now | Keep going, please
"""


def chats():
    with data("recall.jsonl").open(encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def note_for(memory, user, text):
    """The note that a message gets in a new chat, which is then deleted."""
    config = {"configurable": {"thread_id": "new", "user_id": user}}
    (sent,) = memory.prompt(recall_tokens=TOKENS).invoke(text, config)
    memory.session("new").delete()
    return sent.text.removeprefix(text)


def quality(memory):
    shares, noted, small = [], [], []
    for chat in chats():
        user = chat["id"]
        nodes = {n.id: n.message.id for n in memory.session(user, user).append(chat["messages"])}
        for case in chat["questions"]:
            note = note_for(memory, user, case["question"])
            quoted = {nodes[name] for name in re.findall(r"^\[(node:\S+)\]", note, re.MULTILINE)}
            shares.append(fmean(name in quoted for name in set(case["evidence"])))
            noted.append(bool(note))
        phrases = re.split(r" \| |\n", SMALL_TALK.strip())
        small += [bool(note_for(memory, user, text)) for text in phrases]
    return [100 * fmean(values) for values in (shares, noted, small)]


def cost(location, size):
    """The median time of a new chat's first turn, for a user whose chats have `size` messages."""
    stored = (options.stored or [20_000])[0]
    said = itertools.cycle((m["role"], m["content"]) for c in chats() for m in c["messages"])
    questions = [case["question"] for chat in chats() for case in chat["questions"]]
    with SessionMemory(location, recall="user") as memory:
        for number in range(stored // size):
            memory.session(f"old {number}", "ada").append(list(itertools.islice(said, size)))
        names, times = itertools.count(), []
        for tokens in (0, TOKENS):
            middleware = [memory.middleware(recall_tokens=tokens)]
            agent = create_agent(
                scripted("Fine."), checkpointer=memory.checkpointer, middleware=middleware
            )

            def turn(agent=agent):
                number = next(names)
                config = {"configurable": {"thread_id": f"new {number}", "user_id": "ada"}}
                agent.invoke({"messages": questions[7 * number % len(questions)]}, config)

            turn()
            times.append(median_ms(turn, options.turns or 40))
    return [*times, times[1] - times[0]]


def main():
    with databases() as kinds:
        rows = [
            [name, size, *cost(new(), size)] for name, new in kinds.items() for size in (500, 20)
        ]
        header = ["", "messages a chat", "no note, ms", "with a note, ms", "added, ms"]
        table("A turn for a user with many messages, by words", header, rows)
        rows = []
        for label, embeddings in (("words", None), ("MiniLM", MiniLM())):
            location = next(iter(kinds.values()))()
            settings = {"embeddings": embeddings, "recall": "user", "provider_timeout": 3600}
            with SessionMemory(location, **settings) as memory:
                rows.append([label, *quality(memory)])
    header = ["", "evidence quoted", "questions with a note", "small talk with a note"]
    table(f"Notes of {TOKENS:,} tokens on recall.jsonl, in %", header, rows)
