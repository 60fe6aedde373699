"""Facts form by themselves, and follow the conversation when a message is edited.

python cookbook/facts.py                          # a scripted model, no API key
python cookbook/facts.py --model provider:name    # a real one
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_core.language_models import SimpleChatModel
from langchain_core.messages import HumanMessage

from langchain_session_memory import Block, Facts, SessionMemory


def main(model, path):
    about = Block("about", scope="user", provider=Facts(model))
    with SessionMemory(path, recall="user", blocks=[about]) as memory:
        middleware = [memory.middleware(recall_tokens=1000)]
        agent = create_agent(model, checkpointer=memory.checkpointer, middleware=middleware)
        ada = memory.user("ada")

        def say(chat, text, at=None):
            with memory.session(chat, "ada").run(at=at) as run:
                state = agent.invoke({"messages": HumanMessage(text, id=at)}, run.config)
            print(f"[{chat}] > {text}\n{' ' * len(chat)}     {state['messages'][-1].text}")
            return state["messages"][-2].id

        def show():
            calls = [call for info in ada.sessions() for call in memory.session(info.id).calls()]
            count = sum(call.purpose == "facts" for call in calls)
            print(f"Facts: {[fact.text for fact in ada.facts()]}. Extractor calls: {count}.\n")

        say("first chat", "I live in Oslo.")
        ada.learn()  # The background would do this within a minute.
        show()

        moved = say("second chat", "I moved to Bergen.")
        ada.learn()
        show()

        print("--- The message about Bergen is edited ---")
        say("second chat", "What is Bergen like in May?", at=moved)
        show()

        say("third chat", "Where do I live?")
        system, question = memory.session("third chat").view()[:2]
        print(f"\n--- What the model was sent ---\n{system.text}\n\n{question.text}")


class ScriptedModel(SimpleChatModel):
    """Stands in for a real model. It answers from its request alone, and remembers nothing."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _call(self, messages, *args, **kwargs):
        last = messages[-1].text
        if "<known_facts>" in last:
            known = re.search(r"- (fact-\w+): Lives", last)
            said = re.findall(r'<message id="(.+?)".*\n(I (?:live in|moved to) (\w+))', last)
            facts = [
                {"text": f"Lives in {town}.", "source": source, "quote": quote}
                | {"replaces": known and known[1]}
                for source, quote, town in said
            ]
            return json.dumps({"facts": facts})
        if last.startswith("Where"):
            home = re.search(r"Lives in (\w+)", messages[0].text)
            return f"You live in {home[1]}." if home else "I do not know."
        return "Wet, and very green." if last.startswith("What") else "Good to know."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", metavar="provider:name", help="as init_chat_model takes it")
    name = parser.parse_args().model
    print("\n=== Facts that form by themselves ===\n")
    with tempfile.TemporaryDirectory() as folder:
        main(init_chat_model(name) if name else ScriptedModel(), Path(folder, "memory.db"))
