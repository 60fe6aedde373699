"""The text that the erasure tests erase, and the tools and models that spread it."""

from deepagents import create_deep_agent
from deepagents.backends import StateBackend
from deepagents.middleware.summarization import SummarizationMiddleware as DeepSummarization
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from integration_tests.lists import stored_bytes
from integration_tests.scripted import Scripted

SECRET = "hunter2xyzzy"
QUIET = {"otherwise": lambda _: "fine"}


def same_id(name, **args):
    """A call from a model that gives every call the same id."""
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": "call_0"}])


def erase_hits(session):
    session.erase([hit.node_id for hit in session.search(SECRET)])


def assert_gone(url):
    assert SECRET.encode() not in stored_bytes(url)


def gist(prompt):
    return f"knows {SECRET}" if SECRET in str(prompt) else "knows nothing"


@tool
def dump(word: str) -> str:
    """Print many records."""
    return "a record\n" * 6000 + f"{word[::-1]}\n" + "a record\n" * 6000


def summarising_deep_agent(memory, model):
    limits = {"trigger": ("messages", 6), "keep": ("messages", 2)}
    theirs = DeepSummarization(Scripted(otherwise=gist), backend=StateBackend(), **limits)
    return create_deep_agent(model, checkpointer=memory.checkpointer, middleware=[theirs])


@tool
def unlock(code: str) -> str:
    """Open the door."""
    raise RuntimeError(f"The lock refused {code[:9]}.")
