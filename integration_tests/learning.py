"""An extractor that goes by patterns, and helpers for the tests of facts and recall notes."""

import json
import re

from langchain_core.messages import AIMessage, HumanMessage

from integration_tests.scripted import Scripted, agent_of, calling, thread
from langchain_session_memory import Block, Facts

NEVER = {"after_tokens": 10**9, "idle_seconds": 10**9}
"""Settings under which only `learn` reads."""
_SAID = re.compile(r"I (?:live in|moved to) (\w+)|I like (\w+)|[Mm]y locker code is (\w+)")


def proposals(said, known):
    """`said` has pairs of a message's id and text, and `known` of a fact's."""
    found, homes = [], [name for name, text in known if text.startswith("Lives in")]
    for source, text in said:
        for match in _SAID.finditer(text):
            form = ("Lives in {}.", "Likes {}.", "The locker code is {}.")[match.lastindex - 1]
            found.append({"text": form.format(match[match.lastindex]), "source": source})
            found[-1]["quote"] = match[0]
            if match.lastindex == 1:
                found[-1]["replaces"] = homes[-1] if homes else None
                homes.append(found[-1]["text"])
    return found


class Extractor:
    """Keeps what it was given. `before` is called at the start of each call."""

    def __init__(self, before=lambda: None):
        self.batches, self.before = [], before

    def __call__(self, messages, known):
        self.batches.append(messages)
        self.before()
        said = [(message.id, message.text) for message in messages]
        return proposals(said, [(fact.id, fact.text) for fact in known])

    @property
    def read(self):
        return [m.text for batch in self.batches for m in batch if m.type == "human"]


def from_prompt(prompt):
    said = re.findall(r'<message id="(.*?)" from="user".*?>\n(.*?)\n</message>', prompt, re.S)
    return {"facts": proposals(said, re.findall(r"(?m)^- (fact-\w+): (.*)$", prompt))}


def extracting_model(*replies):
    """A chat model that answers as `Extractor` does, through structured output."""

    def reply(messages):
        answer = calling("UserFacts", **from_prompt(messages[0].text))
        answer.usage_metadata = {"input_tokens": 90, "output_tokens": 10, "total_tokens": 100}
        answer.response_metadata = {"model_name": "small"}
        return answer

    return Scripted(replies=list(replies), otherwise=reply)


def about(extractor=None, max_tokens=None, **settings):
    """The arguments of a memory that learns facts and recalls from all of a user's chats."""
    provider = Facts(extractor or Extractor(), **NEVER | settings)
    block = Block("about", scope="user", provider=provider, max_tokens=max_tokens)
    return {"blocks": [block], "recall": "user"}


def tell(memory, name, text, user="ada", **options):
    """Add a turn, and return the node of its question."""
    session = memory.session(name, user, options.pop("groups", None))
    return session.append([HumanMessage(text), AIMessage("I see.")], **options)[0]


def edit(memory, name, node, text):
    """Put another question in the place of one, as a new branch."""
    session = memory.session(name)
    session.checkout(node.parent_id)
    return session.append(HumanMessage(text))[0]


def said(memory, user="ada", **options):
    return [fact.text for fact in memory.user(user).facts(**options)]


def ask(memory, name, text, *replies, user="ada", recall_tokens=0, **named):
    """Run a turn, and return the text of each request that the model got."""
    model = Scripted(replies=list(replies), otherwise=lambda _: "Fine.")
    agent = agent_of(memory, model, middleware=[memory.middleware(recall_tokens=recall_tokens)])
    agent.invoke({"messages": text}, thread(name, user_id=user, **named))
    return ["\n".join(message.text for message in request) for request in model.requests]


def as_text(messages):
    return json.dumps(from_prompt(messages[0].text))
