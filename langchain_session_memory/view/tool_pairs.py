"""Tool calls and their results. Model providers reject either alone, and a repeated id."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage

from langchain_session_memory.messages import CALL_BLOCKS, calls_of, kind_of
from langchain_session_memory.view.model_rules import content as rules
from langchain_session_memory.view.model_rules.content import with_blocks

UNKNOWN_OUTCOME = (
    "No result was recorded for this call: outcome unknown. It may or may not have run."
)
_NATIVE = "native"
"""The type that marks a call which is only a content block."""


class ToolPair(NamedTuple):
    """A tool call, with the indexes of the message that makes it and of its result."""

    call: Any
    asked: int
    answered: int | None


def pair_up(messages: Sequence[BaseMessage], start: int = 0) -> list[ToolPair]:
    """Every call in order. A result belongs to the latest message that has a call with its id."""
    pairs: list[list[Any]] = []
    waiting: dict[str, list[list[Any]]] = {}
    for index, kind in enumerate(map(kind_of, messages[start:]), start):
        if kind == "tool":
            if same_id := waiting.get(messages[index].__dict__["tool_call_id"]):
                same_id.pop(0)[2] = index
        elif kind == "ai":
            fields = messages[index].__dict__
            calls = fields["tool_calls"] + fields["invalid_tool_calls"]
            if type(fields["content"]) is list:
                for call_id, name in rules.native_calls(fields["content"]):
                    if all(call.get("id") != call_id for call in calls):
                        calls.append({"id": call_id, "name": name, "type": _NATIVE})
            for call in calls:
                pair, call_id = [call, index, None], call.get("id") or ""
                pairs.append(pair)
                if (same_id := waiting.get(call_id)) and same_id[0][1] == index:
                    same_id.append(pair)
                else:
                    waiting[call_id] = [pair]
    return list(map(ToolPair._make, pairs))


def server_pairs(
    messages: Sequence[BaseMessage], among: Sequence[int] | None = None
) -> dict[str, list[int | None]]:
    """For each call of a server tool, the indexes of the messages with its start and its result."""
    found: dict[str, list[int | None]] = defaultdict(lambda: [None, None])
    for index in range(len(messages)) if among is None else among:
        for block in rules.unusual_blocks(messages[index].content):
            if part := rules.server_tool(block, messages[index]):
                found[part[0]][part[1]] = index
    return found


def cuts(messages: Sequence[BaseMessage], roles: list[str], pairs: list[ToolPair]) -> list[int]:
    """The places before which the list can be cut without parting a call from its result."""
    count = len(roles)
    latest = next((i for i in reversed(range(count)) if roles[i] != "tool"), 0)
    inside: set[int] = set()
    for asked, answered in [*(pair[1:] for pair in pairs), *server_pairs(messages).values()]:
        if asked is not None:
            running = count if asked == latest else asked  # The last calls may be running now.
            inside.update(range(asked + 1, (running if answered is None else answered) + 1))
    return [cut for cut in range(count + 1) if cut not in inside]


def drop_lone_server_blocks(
    messages: list[BaseMessage], roles: list[str], among: Sequence[int] | None = None
) -> None:
    """Remove a server tool's result that has no call, and a call that the user has cut short."""
    for call_id, (asked, answered) in server_pairs(messages, among).items():
        if asked is None or (answered is None and set(roles[asked:]) - {"ai", "tool", "system"}):
            message = messages[index := asked or answered or 0]
            parts = ((b, rules.server_tool(rules.unwrapped(b), message)) for b in message.content)
            kept = [block for block, part in parts if not part or part[0] != call_id]
            messages[index] = with_blocks(message, kept)


def ids_if_whole(
    roles: list[str], pairs: list[ToolPair], start: int, earlier: frozenset[str]
) -> frozenset[str] | None:
    """The ids of the calls from `start` on and the `earlier` ones. None if they need a repair."""
    for call, asked, answered in pairs:
        if answered is None or not (_is_valid(call) and call.get("id")):
            return None
        if set(roles[asked + 1 : answered]) - {"tool"}:
            return None
    ids = earlier.union(pair.call["id"] for pair in pairs)
    return ids if len(ids) - len(earlier) == len(pairs) == roles[start:].count("tool") else None


def made_whole(
    messages: Sequence[BaseMessage], pairs: list[ToolPair]
) -> list[tuple[int | None, BaseMessage]]:
    """Give each call its own id and a result right after it. Drop results that have no call.

    Each message comes with the index that it had, or None if it is new.
    """
    asked: dict[int, list[ToolPair]] = defaultdict(list)
    for pair in pairs:
        asked[pair.asked].append(pair)
    whole: list[tuple[int | None, BaseMessage]] = []
    uses: dict[str, int] = {}
    for index, message in enumerate(messages):
        if kind_of(message) == "tool":
            continue
        calls, own = calls_of(message), asked.get(index, [])
        ids = [_unused(call.get("id"), uses) for call in calls]
        sound = ids == [_is_valid(call) and call.get("id") for call in calls]
        whole.append((index, message if sound else _with_ids(message, ids)))
        ids += [pair.call["id"] for pair in own[len(calls) :]]
        results = [
            (pair.answered, result)
            for pair, call_id in zip(own, ids, strict=True)
            if (result := _result(messages, pair, call_id))
        ]
        whole += sorted(results, key=lambda result: result[0] or len(messages))
    return whole


def _is_valid(call: Any) -> bool:
    return call.get("type") == "tool_call" and bool(call.get("name"))


def _result(messages: Sequence[BaseMessage], pair: ToolPair, call_id: str) -> BaseMessage | None:
    call, _, answered = pair
    native = call.get("type") == _NATIVE
    computer = native and call["name"] == rules.COMPUTER_CALL
    if answered is not None:
        result = messages[answered]
    elif native and not computer:
        return None  # What answers a call that we do not know may be no tool message.
    else:
        name = call.get("name")
        result = ToolMessage(UNKNOWN_OUTCOME, tool_call_id=call_id, name=name, status="error")
    if computer and not rules.is_screenshot(result):
        return rules.blank_screenshot(result)
    same = call_id == call.get("id")
    return result if same else result.model_copy(update={"tool_call_id": call_id})


def _unused(call_id: str | None, uses: dict[str, int]) -> str:
    name = stem = call_id or "call"
    while name in uses:
        uses[stem] += 1
        name = rules.another_id(stem, uses[stem])
    uses[name] = 1
    return name


def _with_ids(message: BaseMessage, ids: list[str]) -> BaseMessage:
    calls = calls_of(message)
    new: dict[Any, deque[str]] = defaultdict(deque)
    for call, call_id in zip(calls, ids, strict=True):
        new[call.get("id")].append(call_id)

    def renamed(block: Any) -> Any:
        kind = block.get("type") if isinstance(block, dict) else None
        field = "call_id" if kind == "function_call" else "id"
        if kind in CALL_BLOCKS and new[block.get(field)]:
            return {**block, field: new[block.get(field)].popleft()}
        return block

    # Some clients drop an invalid call, or one with no name, which would leave its result alone.
    valid = [
        {
            "name": call.get("name") or "unknown",
            "args": call["args"] if isinstance(call.get("args"), dict) else {},
            "id": call_id,
            "type": "tool_call",
        }
        for call, call_id in zip(calls, ids, strict=True)
    ]
    content = message.content
    extras = {k: v for k, v in message.additional_kwargs.items() if k != "tool_calls"}
    return message.model_copy(
        update={
            "content": list(map(renamed, content)) if isinstance(content, list) else content,
            "tool_calls": valid,
            "invalid_tool_calls": [],
            "additional_kwargs": extras,
        }
    )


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
