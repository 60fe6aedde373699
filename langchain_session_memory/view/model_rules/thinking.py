"""What model providers accept and reject, and how they say so."""

from typing import Any

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import calls_of


def unsigned(message: BaseMessage) -> BaseMessage:
    if isinstance(message.content, str):
        return message
    kept = [block for block in message.content if not _is_signed(block, message)]
    if len(kept) == len(message.content):
        return message
    return message.model_copy(update={"content": kept or ("" if calls_of(message) else "…")})


def labelled(content: Any) -> Any:
    if isinstance(content, str):
        return f"[System] {content}"
    return [{"type": "text", "text": "[System]"}, *content]


def _is_signed(block: Any, message: BaseMessage) -> bool:
    """Whether a content block is Anthropic's thinking, which is bound to what came before it."""
    if not isinstance(block, dict):
        return False
    if block.get("type") == "non_standard":
        return _is_signed(block.get("value"), message)
    if block.get("type") == "reasoning":
        return message.response_metadata.get("model_provider") == "anthropic"
    return block.get("type") in ("thinking", "redacted_thinking")
