"""An agent saves a fact, talks past its compaction threshold, is restarted, and still knows it.

python cookbook/quickstart.py                          # a scripted model, no API key
python cookbook/quickstart.py --model provider:name    # a real one
"""

import argparse
import re
import tempfile
from pathlib import Path

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from langchain_session_memory import Block, Compaction, SessionMemory

CONFIG = {"configurable": {"thread_id": "demo", "user_id": "ada"}}
TOPICS = ["backups", "logging", "caching", "retries", "secrets", "alerts", "queues", "rollbacks"]


def start(model, path):
    memory = SessionMemory(
        path,
        blocks=[
            Block("soul", provider="You are a concise assistant. Save lasting facts to memory."),
            Block("memory", description="Facts about the user", max_tokens=200, scope="user"),
        ],
        # Tiny limits, so that a short talk is compacted. The default is 100,000 tokens.
        compaction=Compaction(model, after_tokens=1200, tail_tokens=200, protect_head=2),
    )
    agent = create_agent(model, checkpointer=memory.checkpointer, middleware=[memory.middleware()])
    return memory, agent


def say(agent, text):
    answer = agent.invoke({"messages": text}, CONFIG)["messages"][-1]
    print(f"> {text}\n  {one_line(answer)}")


def one_line(message):
    text = " ".join(message.text.split()) or f"calls {message.tool_calls[0]['name']}"
    return text if len(text) <= 88 else f"{text[:87]}…"


def main(model, path):
    memory, agent = start(model, path)
    with memory:
        say(agent, "Hello!")
        say(agent, "Please remember: I deploy on Fridays.")
        for topic in TOPICS:
            say(agent, f"Give me a paragraph of advice on {topic}.")

    print("\n--- Restarted from the file ---")
    memory, agent = start(model, path)
    with memory:
        say(agent, "On which day do I deploy?")
        session = memory.session("demo")
        print(f"\n--- The system prompt ---\n{session.freeze_system_prompt()}")
        history = session.history()
        print(f"\n--- What the model sees: {len(history)} messages ---")
        for message in history:
            print(f"{message.type:>6}: {one_line(message)}")
        print(f"\nThe full transcript has {len(session.transcript())} messages. None was deleted.")


class ScriptedModel(BaseChatModel):
    """Stands in for a real model. It answers from its request alone, and remembers nothing."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return ChatResult(generations=[ChatGeneration(message=self.answer(messages))])

    def answer(self, messages):
        last = messages[-1].text
        if "<conversation>" in last:
            covered = ", ".join(topic for topic in TOPICS if topic in last)
            return AIMessage(f"The user got advice on {covered}.")
        if messages[-1].type == "tool":
            return AIMessage("Noted.")
        if fact := re.search("remember: (.*)", last):
            args = {"block": "memory", "content": fact[1], "action": "append"}
            return AIMessage("", tool_calls=[{"name": "set_context", "args": args, "id": "call-1"}])
        if topic := re.search(r"advice on (\w+)", last):
            return AIMessage(
                f"Keep {topic[1]} simple, test them often, and write it all down. " * 9
            )
        if "which day" in last:
            day = re.search(r"deploy on (\w+)", messages[0].text)
            return AIMessage(f"You deploy on {day[1]}." if day else "I do not know.")
        return AIMessage("Hello! How can I help?")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", metavar="provider:name", help="as init_chat_model takes it")
    name = parser.parse_args().model
    if not name:
        print("Using a scripted model, which needs no API key. For a real one, pass --model.\n")
    with tempfile.TemporaryDirectory() as folder:
        main(init_chat_model(name) if name else ScriptedModel(), Path(folder, "memory.db"))
