"""Tool calls and their results. Model providers reject either alone, and a repeated id."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage

from ..messages import CALL_BLOCKS, calls_of, kind_of, unwrapped, with_content
from ..tree.stand_ins import NO_TOOL
from .model_rules import content as rules

LOAD_TOOL, UNLOAD_TOOL = "load_context", "unload_context"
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


def pair_up(messages: Sequence[BaseMessage]) -> list[ToolPair]:
    """Every call in order. A result belongs to the latest message that has a call with its id."""
    calls: list[tuple[Any, int]] = []
    results: dict[int, int] = {}
    waiting: dict[str, list[int]] = {}
    for index, kind in enumerate(map(kind_of, messages)):
        if kind == "tool" and (same_id := waiting.get(vars(messages[index])["tool_call_id"])):
            results[same_id.pop(0)] = index
        elif kind == "ai":
            own: dict[str, list[int]] = {}
            for call in _all_calls(messages[index]):
                own.setdefault(call.get("id") or "", []).append(len(calls))
                calls.append((call, index))
            waiting |= own
    return [ToolPair(*call, results.get(number)) for number, call in enumerate(calls)]


def _all_calls(message: BaseMessage) -> list[Any]:
    calls = calls_of(message)
    if type(message.content) is list and kind_of(message) == "ai":
        for call_id, name in rules.native_calls(message.content):
            if all(call.get("id") != call_id for call in calls):
                calls.append({"id": call_id, "name": name, "type": _NATIVE})
    return calls


class Pairing(NamedTuple):
    """A message's part in tool calls, from which `are_in_order` can check a long list quickly."""

    answers: str | None
    """The id of the call that it answers. None if it is no tool result."""
    expects: tuple[object, ...]
    """What `answers` should be for it and for each of its results. Empty for a result."""

    @classmethod
    def of(cls, message: BaseMessage) -> "Pairing":
        if kind_of(message) == "tool":
            return cls(vars(message)["tool_call_id"], ())
        # A call that needs a repair expects False, which no result has.
        ids = (_is_valid(call) and (call.get("id") or False) for call in _all_calls(message))
        return cls(None, (None, *ids))


def are_in_order(pairings: Sequence[Pairing]) -> bool:
    """Whether all calls are valid, have ids of their own, and are followed by their results."""
    found = [pairing.answers for pairing in pairings]
    expected = [call_id for pairing in pairings for call_id in pairing.expects]
    ids = list(filter(None, found))
    return found == expected and len(set(ids)) == len(ids)


def pairs_in_order(messages: Sequence[BaseMessage], among: Sequence[int]) -> list[ToolPair]:
    """The calls of the messages at these indexes, in a list whose results are all in order."""
    return [
        ToolPair(call, index, answered)
        for index in among
        for answered, call in enumerate(calls_of(messages[index]), index + 1)
    ]


def has_special_call(message: BaseMessage) -> bool:
    """Whether it loads or unloads a skill or has an erased call. Their results are changed."""
    return any(call.get("name") in (LOAD_TOOL, UNLOAD_TOOL, NO_TOOL) for call in calls_of(message))


def _server_pairs(
    messages: Sequence[BaseMessage], among: Sequence[int] | None = None
) -> dict[str, list[int | None]]:
    """For each call of a server tool, the indexes of the messages with its start and its result."""
    found: dict[str, list[int | None]] = defaultdict(lambda: [None, None])
    for index in range(len(messages)) if among is None else among:
        for block in rules.unusual_blocks(messages[index].content):
            if part := rules.server_tool(block, messages[index]):
                found[part[0]][part[1]] = index
    return found


def cuts(messages: Sequence[BaseMessage], roles: list[str]) -> list[int]:
    """The places before which the list can be cut without parting a call from its result."""
    count = len(roles)
    latest = next((i for i in reversed(range(count)) if roles[i] != "tool"), 0)
    inside: set[int] = set()
    spans = [(asked, answered) for _, asked, answered in pair_up(messages)]
    for asked, answered in [*spans, *_server_pairs(messages).values()]:
        if asked is not None:
            running = count if asked == latest else asked  # The last calls may be running now.
            inside.update(range(asked + 1, (running if answered is None else answered) + 1))
    return [cut for cut in range(count + 1) if cut not in inside]


def drop_lone_server_blocks(
    messages: list[BaseMessage], roles: list[str], among: Sequence[int] | None = None
) -> None:
    """Remove a server tool's result that has no call, and a call that the user has cut short."""
    for call_id, (asked, answered) in _server_pairs(messages, among).items():
        if asked is None or (answered is None and set(roles[asked:]) - {"ai", "tool", "system"}):
            message = messages[index := asked or answered or 0]
            parts = ((b, rules.server_tool(unwrapped(b), message)) for b in message.content)
            kept = [block for block, part in parts if not part or part[0] != call_id]
            messages[index] = rules.with_blocks(message, kept)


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


class Load(NamedTuple):
    """One loading of a skill."""

    block: str
    key: str
    result: int
    """The index of the tool result that holds the skill's text."""
    unloaded: int | None
    """The index of the tool result that confirmed its unloading, if any."""

    def shown(self, messages: Sequence[BaseMessage]) -> BaseMessage:
        """The tool result, which is only a note once the skill is unloaded."""
        if self.unloaded is None:
            return messages[self.result]
        note = f"[{self.key!r} was unloaded. Call {LOAD_TOOL} to load it again.]"
        return with_content(messages[self.result], note)


def loads(messages: Sequence[BaseMessage], pairs: list[ToolPair]) -> list[Load]:
    found: list[Load] = []
    for call, _, answered in pairs:
        if answered is None or call.get("name") not in (LOAD_TOOL, UNLOAD_TOOL):
            continue
        args, status = call.get("args"), getattr(messages[answered], "status", None)
        if not isinstance(args, dict) or status == "error":
            continue
        skill = (str(args.get("block")), str(args.get("key")))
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
