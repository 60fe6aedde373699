"""Which messages or facts a text of ours quotes, so that an erasure can find it."""

import re

from langchain_core.messages import BaseMessage

from ..messages import calls_of, content_text, kind_of
from ..storage.tables.erasures import BLOCK_TOOLS

BLOCK_TOOL_NAMES = ("set_context", "search_context", "load_context")
"""The tools whose calls or results can hold a block's text."""


SOURCES = "session_memory_sources"
"""The key, in a recall result's artifact, of the messages that it quotes."""


_NODE_ID = r"node:\d{1,18}:(\d{1,9})"


HIT = re.compile(rf"^\[({_NODE_ID})\] (.*?):", re.MULTILINE)
"""The start of a line of `search_history`: a node's id, its number, and who said it when."""

FACT_PREFIX = "fact-"
FACT_ID = re.compile(rf"{FACT_PREFIX}[0-9a-f]{{12}}")
FACT_LINE = re.compile(rf"^- ({FACT_ID.pattern}): .*$", re.MULTILINE)
"""A fact, wherever a model is shown one. `sm_quotes` lists that session under the fact's id."""


_SOURCE = re.compile(rf"[\w-]{{20}}|{_NODE_ID}|{FACT_ID.pattern}")


def asked_id(args: object) -> str:
    """The id that a call of `read_message` asks for."""
    return str(args.get("id") or "").strip("[] ") if isinstance(args, dict) else ""


def sources_of(result: BaseMessage) -> list[str] | None:
    """The sources in a result's artifact. None if a tool node or an old release left them out."""
    artifact = getattr(result, "artifact", None)
    sources = artifact.get(SOURCES) if isinstance(artifact, dict) else None
    return list(map(str, sources)) if isinstance(sources, list | tuple) else None


def cited_by(message: BaseMessage) -> set[str]:
    """The sources and node ids under which `sm_quotes` lists a session that has this message."""
    if kind_of(message) != "tool":
        tools = [call["name"] for call in calls_of(message)]
        names = [asked_id(c["args"]) for c in calls_of(message) if c["name"] == "read_message"]
    else:
        tools = [message.name]
        text = content_text(message.content)
        hits = (hit[0] for hit in HIT.findall(text))
        names = [*(sources_of(message) or ()), *hits, *FACT_LINE.findall(text)]
    blocks = {BLOCK_TOOLS for tool in tools if tool in BLOCK_TOOL_NAMES}
    return blocks.union(filter(_SOURCE.fullmatch, names))
