"""Tool calls and their results. Providers reject one without the other, and a repeated id."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage, ToolMessage

from langchain_session_memory.tree.messages import calls_of, kind_of

UNKNOWN_OUTCOME = (
    "No result was recorded for this call: outcome unknown. It may or may not have run."
)


class Pair(NamedTuple):
    """A call, with the places of its message and of its result."""

    call: Any
    asked: int
    answered: int | None


def pair_up(messages: Sequence[BaseMessage]) -> list[Pair]:
    """Every call in order. A result belongs to the latest message that has a call with its id."""
    pairs: list[Pair] = []
    waiting: dict[Any, deque[int]] = {}
    for index, message in enumerate(messages):
        kind = kind_of(message)
        if kind == "tool":
            if places := waiting.get(message.__dict__["tool_call_id"]):
                place = places.popleft()
                pairs[place] = Pair(pairs[place].call, pairs[place].asked, index)
        elif kind == "ai":
            for call in calls_of(message):
                places = waiting.get(call.get("id") or "")
                if not places or pairs[places[0]].asked != index:
                    places = waiting[call.get("id") or ""] = deque()
                places.append(len(pairs))
                pairs.append(Pair(call, index, None))
    return pairs


def made_whole(messages: Sequence[BaseMessage], pairs: list[Pair]) -> list[BaseMessage]:
    """Each call followed at once by its result, under an id of its own. Strays are dropped."""
    asked: dict[int, list[Pair]] = defaultdict(list)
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
        renamed = ids != [pair.call.get("id") for pair in own]
        whole.append(_with_ids(message, ids) if renamed else message)
        if len(results) > 1:
            results.sort(key=lambda placed: placed[0])
        whole += [result for _, result in results]
    return whole


def _unused(call_id: str | None, uses: dict[str, int]) -> str:
    name = stem = call_id or "call"
    while name in uses:
        uses[stem] += 1
        # Providers cap the length of an id, OpenAI at 40 characters.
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
        if kind in ("tool_use", "tool_call", "function_call") and new[block.get(field)]:
            return {**block, field: new[block.get(field)].popleft()}
        return block

    calls = [{**call, "id": call_id} for call, call_id in zip(calls, ids, strict=True)]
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
