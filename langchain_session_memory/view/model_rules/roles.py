"""Which messages may follow which, and which may not be empty."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from langchain_session_memory.messages import SUMMARY, calls_of
from langchain_session_memory.view.model_rules.pairs import unusual_blocks, unwrapped
from langchain_session_memory.view.model_rules.thinking import EMPTY

_TOOL_CHANGES = ("tool_addition", "tool_removal")


def late_system(
    message: BaseMessage, before: str, after: str | None, model_takes_it: bool
) -> BaseMessage:
    """A system message in mid-conversation, between messages of these roles.

    Few models take one, so its text becomes a human message. Content blocks other than text have
    no meaning there, so a message with those stays. Claude takes one only after a user's turn and
    before its own: langchain_anthropic/chat_models.py, `_format_messages`.
    """
    kinds = {block.get("type") for block in unusual_blocks(message.content)}
    well_placed = before != "ai" and after in ("ai", None)
    if kinds.difference(_TOOL_CHANGES) or (well_placed and (kinds or model_takes_it)):
        return message
    if isinstance(message.content, str):
        return HumanMessage(f"[System] {message.content}", id=message.id)
    blocks = [b for b in message.content if unwrapped(b).get("type") not in _TOOL_CHANGES]
    return HumanMessage([{"type": "text", "text": "[System]"}, *blocks], id=message.id)


def not_empty(human: BaseMessage) -> BaseMessage:
    """Claude rejects a user's turn with no text: https://platform.claude.com/docs/en/api/messages"""
    blocks = [human.content] if isinstance(human.content, str) else human.content
    return human.model_copy(update={"content": EMPTY}) if all(map(_is_blank, blocks)) else human


def _is_blank(block: Any) -> bool:
    text = block.get("text") if isinstance(block, dict) else block
    return isinstance(text, str) and (not text or text.isspace())


def missing_turns(
    messages: Sequence[BaseMessage], roles: Sequence[str], everywhere: bool
) -> list[int]:
    """The places with two user's turns in a row: around a summary, or `everywhere`.

    Mistral's and Gemma's chat templates want user and assistant to take turns, and do not count
    tool steps: https://github.com/vllm-project/vllm/issues/6862
    """
    places, checked = set(), (SUMMARY, "human") if everywhere else (SUMMARY,)
    for index in [index for index, role in enumerate(roles) if role in checked]:
        earlier = (i for i in reversed(range(index)) if roles[i] != "tool")
        turn = next((roles[i] for i in earlier if not calls_of(messages[i])), None)
        if turn in ("human", SUMMARY):
            places.add(index)
        if index + 1 < len(roles) and roles[index + 1] == "human":
            places.add(index + 1)
    return sorted(places)


def assistants_turn() -> BaseMessage:
    return AIMessage("Understood.")
