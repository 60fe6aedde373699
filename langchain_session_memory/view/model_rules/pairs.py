"""Calls and results that are content blocks of one model provider, and the form of call ids."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

COMPUTER_CALL = "computer_call"
BLANK_IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+k"
    "cQAAAABJRU5ErkJggg=="
)
_SCREENSHOT = "computer_call_output"
_USUAL = frozenset({"text", "thinking", "reasoning", "tool_use", "tool_call", "function_call"})


def unwrapped(block: Any) -> dict[str, Any]:
    """A content block in its model provider's own form, which LangChain's standard form wraps."""
    if isinstance(block, dict) and block.get("type") == "non_standard":
        block = block.get("value")
    return block if isinstance(block, dict) else {}


def unusual_blocks(content: Any) -> Sequence[dict[str, Any]]:
    if isinstance(content, str):
        return ()
    return [unwrapped(b) for b in content if type(b) is dict and b.get("type") not in _USUAL]


def is_call_or_thought(block: Any) -> bool:
    """Whether other content blocks or messages depend on this one, so that it must stay."""
    kind = str(unwrapped(block).get("type"))
    return kind != "text" and (kind in _USUAL or kind.endswith("_call"))


def native_calls(content: Any) -> Iterator[tuple[str, str]]:
    """The id and kind of OpenAI's calls that need a result but may not be among `tool_calls`."""
    for block in unusual_blocks(content):
        if str(block.get("type")).endswith("_call") and isinstance(block.get("call_id"), str):
            yield block["call_id"], block["type"]


def server_tool(block: dict[str, Any], answer: BaseMessage) -> tuple[str, bool] | None:
    """For a part of one of Claude's server tools: the call's id, and whether this is the result.

    The result may come a message later, but neither part is accepted alone:
    https://platform.claude.com/docs/en/agents-and-tools/tool-use/server-tools
    """
    kind = str(block.get("type"))
    standard = answer.response_metadata.get("model_provider") == "anthropic"
    if kind in ("server_tool_use", "mcp_tool_use") or (standard and kind == "server_tool_call"):
        return str(block.get("id")), False
    if kind.endswith("_tool_result") and (standard or "tool_use_id" in block):
        return str(block.get("tool_use_id") or block.get("tool_call_id")), True
    return None


def is_screenshot(message: BaseMessage) -> bool:
    """Whether this answers OpenAI's computer call. Its content must be a whole image.

    The two forms are those of langchain_openai's `_make_computer_call_output_from_message`.
    """
    return message.additional_kwargs.get("type") == _SCREENSHOT or any(
        block.get("type") == _SCREENSHOT for block in unusual_blocks(message.content)
    )


def blank_screenshot(result: BaseMessage) -> BaseMessage:
    """A computer call takes no text as its result, so this stands in for a missing image."""
    extras = {**result.additional_kwargs, "type": _SCREENSHOT}
    return result.model_copy(update={"content": BLANK_IMAGE, "additional_kwargs": extras})


def another_id(call_id: str, number: int) -> str:
    """The id for a call that repeats an earlier one, in the form that its model expects."""
    # Kimi reads the tool's name from the id:
    # https://github.com/MoonshotAI/Kimi-K2/blob/main/docs/tool_call_guidance.md
    if kimi := re.fullmatch(r"(functions\..+:)(\d{1,9})", call_id):
        return f"{kimi[1]}{int(kimi[2]) + number - 1}"
    if re.fullmatch(r"[A-Za-z0-9]{9}", call_id):  # Mistral takes only nine letters or digits.
        return f"{call_id[: 9 - len(str(number))]}{number}"
    return f"{call_id[:32]}_{number}"  # OpenAI caps an id at 40 characters.
