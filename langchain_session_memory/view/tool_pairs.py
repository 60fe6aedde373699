"""Tool calls and their results. Model providers reject either alone, and a repeated id."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage

from langchain_session_memory.messages import CALL_BLOCKS, calls_of, kind_of

UNKNOWN_OUTCOME = (
    "No result was recorded for this call: outcome unknown. It may or may not have run."
)


class ToolPair(NamedTuple):
    """A tool call, with the indexes of the message that makes it and of its result."""

    call: Any
    asked: int
    answered: int | None


def pair_up(messages: Sequence[BaseMessage]) -> list[ToolPair]:
    """Every call in order. A result belongs to the latest message that has a call with its id."""
    pairs: list[list[Any]] = []
    waiting: dict[str, list[list[Any]]] = {}
    for index, kind in enumerate(map(kind_of, messages)):
        if kind == "tool":
            if same_id := waiting.get(messages[index].__dict__["tool_call_id"]):
                same_id.pop(0)[2] = index
        elif kind == "ai":
            fields = messages[index].__dict__
            for call in fields["tool_calls"] + fields["invalid_tool_calls"]:
                pair, call_id = [call, index, None], call.get("id") or ""
                pairs.append(pair)
                if (same_id := waiting.get(call_id)) and same_id[0][1] == index:
                    same_id.append(pair)
                else:
                    waiting[call_id] = [pair]
    return list(map(ToolPair._make, pairs))


def are_whole(roles: list[str], pairs: list[ToolPair]) -> bool:
    """Whether the pairs need no repair, which is quicker to tell than to repair them."""
    ids = set()
    for call, asked, answered in pairs:
        if answered is None or not call.get("name"):
            return False
        if answered > asked + 1 and set(roles[asked + 1 : answered]) != {"tool"}:
            return False
        ids.add(call.get("id"))
    return len(ids) == len(pairs) == roles.count("tool") and "" not in ids


def made_whole(messages: Sequence[BaseMessage], pairs: list[ToolPair]) -> list[BaseMessage]:
    """Give each call its own id and a result right after it. Drop results that have no call."""
    asked: dict[int, list[ToolPair]] = defaultdict(list)
    for pair in pairs:
        asked[pair.asked].append(pair)
    whole: list[BaseMessage] = []
    uses: dict[str, int] = {}
    for index, message in enumerate(messages):
        if index not in asked:
            if kind_of(message) != "tool":
                whole.append(message)
            continue
        own = asked[index]
        ids = [_unused(pair.call.get("id"), uses) for pair in own]
        results = []
        for (call, _, answered), call_id in zip(own, ids, strict=True):
            if answered is None:
                result: BaseMessage = ToolMessage(
                    UNKNOWN_OUTCOME, tool_call_id=call_id, name=call.get("name"), status="error"
                )
            elif call_id == call.get("id"):
                result = messages[answered]
            else:
                result = messages[answered].model_copy(update={"tool_call_id": call_id})
            results.append((len(messages) if answered is None else answered, result))
        sound = ids == [pair.call.get("name") and pair.call.get("id") for pair in own]
        whole.append(message if sound else _with_ids(message, ids))
        whole += [result for _, result in sorted(results, key=lambda placed: placed[0])]
    return whole


def _unused(call_id: str | None, uses: dict[str, int]) -> str:
    name = stem = call_id or "call"
    while name in uses:
        uses[stem] += 1
        # Model providers cap the length of an id, OpenAI at 40 characters.
        name = f"{stem[:32]}_{uses[stem]}"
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

    # langchain-anthropic drops a call with no name, which would leave its result alone.
    calls = [
        {**call, "id": call_id, "name": call.get("name") or "unknown"}
        for call, call_id in zip(calls, ids, strict=True)
    ]
    valid, content = len(message.__dict__["tool_calls"]), message.content
    extras = {k: v for k, v in message.additional_kwargs.items() if k != "tool_calls"}
    return message.model_copy(
        update={
            "content": list(map(renamed, content)) if isinstance(content, list) else content,
            "tool_calls": calls[:valid],
            "invalid_tool_calls": calls[valid:],
            "additional_kwargs": extras,
        }
    )
