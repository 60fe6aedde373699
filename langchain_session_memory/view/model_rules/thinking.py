"""The parts of an answer that hold only for the request that produced it."""

from typing import Any

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import calls_of
from langchain_session_memory.tree.body import with_content
from langchain_session_memory.view.model_rules.pairs import unwrapped

_SIGNED = ("thinking", "redacted_thinking", "reasoning_content")
_SIGNERS = ("anthropic", "bedrock", "bedrock_converse")
_GOOGLE = ("google_genai", "google_vertexai")
EMPTY = "…"
"""Stands in for content that has gone, since model providers reject an empty message."""


def may_be_bound(message: BaseMessage) -> bool:
    """A quick test that rules out most messages."""
    chained = str(message.response_metadata.get("id")).startswith("resp_")
    return chained or (type(message.content) is list and message.type == "ai")


def unbound(answer: BaseMessage) -> BaseMessage:
    """The answer without what ties it to its request. The same object if nothing does.

    Claude rejects thinking once anything before it has changed:
    https://platform.claude.com/docs/build-with-claude/preserved-thinking
    With `use_previous_response_id`, OpenAI reads its own copy of all that is before a response's
    id: https://platform.openai.com/docs/guides/conversation-state
    Gemini's thinking has the same name as Claude's, but it is always wanted back:
    https://ai.google.dev/gemini-api/docs/thought-signatures
    """
    metadata = answer.response_metadata
    if (provider := metadata.get("model_provider")) not in _GOOGLE:
        answer = _without(answer, (*_SIGNED, "reasoning") if provider in _SIGNERS else _SIGNED)
    if str(metadata.get("id")).startswith("resp_"):
        rest = {name: value for name, value in metadata.items() if name != "id"}
        answer = answer.model_copy(update={"response_metadata": rest})
    return answer


def for_claude(answer: BaseMessage) -> BaseMessage:
    """Claude's clients send Gemini's thinking as if it were Claude's, with a wrong signature."""
    if answer.response_metadata.get("model_provider") in _GOOGLE:
        return _without(answer, ("thinking", "reasoning"))
    return answer


def with_blocks(message: BaseMessage, blocks: list[Any]) -> BaseMessage:
    if len(blocks) == len(message.content):
        return message
    copy: BaseMessage = with_content(message, blocks or ("" if calls_of(message) else EMPTY))
    return copy


def _without(answer: BaseMessage, kinds: tuple[str, ...]) -> BaseMessage:
    if isinstance(answer.content, str):
        return answer
    return with_blocks(answer, [b for b in answer.content if unwrapped(b).get("type") not in kinds])
