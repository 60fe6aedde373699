"""Which skills a list of messages has loaded, as its tool calls show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from langchain_session_memory.view.tool_pairs import ToolPair

LOAD_TOOL, UNLOAD_TOOL = "load_context", "unload_context"


class Load(NamedTuple):
    block: str
    key: str
    result: int
    """The index of the tool result that holds the skill's text."""
    unloaded: int | None
    """The index of the tool result that confirmed its unloading, if any."""


def skill_arguments(call: Any) -> dict[str, str] | None:
    """The arguments of a call that loads or unloads a skill. None for any other call."""
    if call.get("name") in (LOAD_TOOL, UNLOAD_TOOL) and isinstance(args := call.get("args"), dict):
        return {name: str(args.get(name)) for name in ("block", "key")}
    return None


def loads(messages: Sequence[BaseMessage], pairs: list[ToolPair]) -> list[Load]:
    found: list[Load] = []
    for call, _, answered in pairs:
        if answered is None or not (args := skill_arguments(call)):
            continue
        if getattr(messages[answered], "status", None) == "error":
            continue
        skill = (args["block"], args["key"])
        if call["name"] == LOAD_TOOL:
            found.append(Load(*skill, answered, None))
        else:
            found = [
                load._replace(unloaded=answered)
                if load[:2] == skill and load.unloaded is None
                else load
                for load in found
            ]
    return found


def unloaded(messages: Sequence[BaseMessage], skills: list[Load]) -> list[BaseMessage]:
    """A new list, in which each skill that was unloaded is a note."""
    result = list(messages)
    for load in skills:
        if load.unloaded is not None:
            note = f"[{load.key!r} was unloaded. Call {LOAD_TOOL} to load it again.]"
            result[load.result] = result[load.result].model_copy(update={"content": note})
    return result
