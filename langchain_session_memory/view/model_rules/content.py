"""Model providers' rules for content blocks, and for which message may follow which."""

import base64
import binascii
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from ...messages import SUMMARY, calls_of, unwrapped, with_content

M = TypeVar("M", bound=BaseMessage)

COMPUTER_CALL = "computer_call"
BLANK_IMAGE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+k"
    "cQAAAABJRU5ErkJggg=="
)
_SCREENSHOT = "computer_call_output"
_USUAL = frozenset({"text", "thinking", "reasoning", "tool_use", "tool_call", "function_call"})

_SIGNED = ("thinking", "redacted_thinking", "reasoning_content")
_SIGNERS = ("anthropic", "bedrock", "bedrock_converse")
_GOOGLE = ("google_genai", "google_vertexai")
_REASONING = ("compaction", "reasoning", "thinking", "function_call_signature")
# Where Gemini's, OpenRouter's and OpenAI's older messages keep reasoning, or the ids tied to it.
_REASONING_FIELDS = frozenset(
    {
        *("__gemini_function_call_thought_signatures__", "reasoning_details"),
        *("reasoning", "__openai_function_call_ids__", "tool_outputs"),
    }
)
_SIGNATURES = ("signature", "thought_signature")
EMPTY = "…"
"""Stands in for content that has gone, since model providers reject an empty message."""

# Where Gemini's, Groq's and OpenAI's older messages tell of a hosted tool, outside their content.
_TRACES = ("grounding_metadata", "executed_tools", "tool_outputs", "annotations")

_TOOL_CHANGES = ("tool_addition", "tool_removal")

MEDIA_TOKENS = 1500
"""An image, which model providers scale down to about this, and the least that a file costs."""
_PAGE_TOKENS = 2000
"""A PDF's page: https://platform.claude.com/docs/en/build-with-claude/pdf-support"""
_BYTES_A_TOKEN = 500
"""Speech at 128 kbit/s and 32 tokens a second: https://ai.google.dev/gemini-api/docs/tokens"""
_DATA = ("base64", "data", "bytes", "file_data", "url")
_PAGE = re.compile(rb"/Type\s*/Page\b")
_PACKED = re.compile(rb"/Type\s*/ObjStm.{0,200}?stream\r?\n", re.DOTALL)
_MAX_PACKED_BYTES = 2**20


def with_text(message: M, text: str) -> M:
    """The message with one more paragraph at its end."""
    if isinstance(message.content, str):
        return with_content(message, f"{message.content}\n\n{text}")
    # A bare string among content blocks would be dropped by Anthropic's caching middleware.
    return with_content(message, [*message.content, {"type": "text", "text": text}])


def with_blocks(message: BaseMessage, blocks: list[Any]) -> BaseMessage:
    """The message with only these of its content blocks. The same object if that is all of them."""
    if len(blocks) == len(message.content):
        return message
    return with_content(message, blocks or ("" if calls_of(message) else EMPTY))


def unusual_blocks(content: Any) -> Sequence[dict[str, Any]]:
    """The content blocks other than text, thinking and ordinary tool calls."""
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
    """The result with a blank image, since a computer call takes no text as its result."""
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


def may_be_bound(message: BaseMessage) -> bool:
    """A quick test of whether `unbound` or `without_reasoning` might change the message."""
    chained = str(message.response_metadata.get("id")).startswith("resp_")
    reasons = not _REASONING_FIELDS.isdisjoint(message.additional_kwargs)
    return chained or reasons or (type(message.content) is list and message.type == "ai")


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


def without_reasoning(answer: BaseMessage) -> BaseMessage:
    """An unbound answer, less the rest of what a model provider made of the messages before it.

    That is its own summary, and reasoning that is encrypted or kept on its server under an id.
    Gemini's client fills in a documented stand-in where a signature is required.
    """
    content, fields = answer.content, answer.additional_kwargs
    if isinstance(content, list):
        has_items = any(str(unwrapped(block).get("id")).startswith("rs_") for block in content)
        blocks = [b for b in content if unwrapped(b).get("type") not in _REASONING]
        blocks = list(filter(None, map(_untied, blocks))) if has_items else blocks
        if answer.response_metadata.get("model_provider") in _GOOGLE:
            blocks = [_less(block, _SIGNATURES) for block in blocks]
        content = blocks or (content and ("" if calls_of(answer) else EMPTY))
    if content == answer.content and _REASONING_FIELDS.isdisjoint(fields):
        return answer
    rest = {name: value for name, value in fields.items() if name not in _REASONING_FIELDS}
    return answer.model_copy(update={"content": content, "additional_kwargs": rest})


def _untied(block: Any) -> Any:
    """OpenAI refuses an item whose id it knows, unless the reasoning before it is sent too.

    https://github.com/TanStack/ai/issues/1212. A hosted tool's item is little but its id, and goes.
    """
    item = unwrapped(block)
    kind = item.get("type")
    if kind == "tool_call":
        return _less(block, ("item_id",))
    if kind == COMPUTER_CALL:  # A computer call must have an id, so it gets a new one.
        return item | {"id": f"cu_{item.get('call_id')}"}
    if kind in ("text", "refusal") or item.get("call_id"):
        return _less(item, ("id",))
    is_hosted = "id" in item or kind == "server_tool_result"
    return None if is_hosted and kind != "mcp_approval_request" else block


def _less(block: Any, names: tuple[str, ...]) -> Any:
    if not isinstance(block, dict):
        return block
    return {k: _less(v, names) if k == "extras" else v for k, v in block.items() if k not in names}


def for_claude(answer: BaseMessage) -> BaseMessage:
    """Claude's clients send Gemini's thinking as if it were Claude's, with a wrong signature."""
    if answer.response_metadata.get("model_provider") in _GOOGLE:
        return _without(answer, ("thinking", "reasoning"))
    return answer


def _without(answer: BaseMessage, kinds: tuple[str, ...]) -> BaseMessage:
    if isinstance(answer.content, str):
        return answer
    return with_blocks(answer, [b for b in answer.content if unwrapped(b).get("type") not in kinds])


def is_deferred(tool: Any) -> bool:
    """Whether the model reads the tool's schema only after a search: anthropic's `ToolParam`."""
    fields = tool if isinstance(tool, dict) else getattr(tool, "extras", None)
    if not isinstance(fields, dict):
        return False
    if isinstance(members := fields.get("tools"), list):  # One of OpenAI's namespaces.
        return all(map(is_deferred, members))
    return bool(fields.get("defer_loading")) or is_deferred(fields.get("function"))


def has_summary(message: BaseMessage) -> bool:
    """Whether it holds the model provider's own summary, which stands for all that is before it.

    One of Claude's with no content has failed: anthropic's `BetaCompactionBlockParam`. OpenAI's is
    an encrypted item: https://developers.openai.com/api/docs/guides/compaction
    """
    blocks = (b for b in unusual_blocks(message.content) if b.get("type") == "compaction")
    return any(b.get("content") or (b.get("id") and b.get("encrypted_content")) for b in blocks)


def counts_request(answer: BaseMessage) -> bool:
    """Whether the answer's `input_tokens` is the size of its request.

    With a hosted tool it includes the pages that were read, and is a sum over several passes.
    """
    for block in unusual_blocks(answer.content):
        kind = str(block.get("type"))
        is_hosted = kind.endswith(("_call", "_tool_use")) and not block.get("call_id")
        if is_hosted or kind.endswith("_result") or kind == "compaction":
            return False
    return not any(map((answer.additional_kwargs | answer.response_metadata).get, _TRACES))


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
    return with_content(human, EMPTY) if all(map(_is_blank, blocks)) else human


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


def media_tokens(kind: str, block: dict[str, Any]) -> int:
    if "image" in kind or str(block.get("mime_type")).startswith("image/"):
        return MEDIA_TOKENS
    data = _data_of(block)
    if data.startswith(b"%PDF"):
        return _pages(data) * _PAGE_TOKENS
    if _is_text(data):
        return max(len(data) // 4, MEDIA_TOKENS)
    return max(len(data) // _BYTES_A_TOKEN, MEDIA_TOKENS)


def _data_of(block: dict[str, Any]) -> bytes:
    """Each model provider nests the bytes in its own way, but under one of a few names."""
    for name, value in block.items():
        if isinstance(value, dict) and (data := _data_of(value)):
            return data
        if isinstance(value, bytes):
            return value
        if name in _DATA and isinstance(value, str) and not value.startswith("http"):
            with suppress(binascii.Error, ValueError):
                return base64.b64decode(value.rpartition(",")[2])
    return b""


def _is_text(data: bytes) -> bool:
    sample = data[:4096].decode(errors="replace")
    return "\n" in sample and "\0" not in sample and "\ufffd" not in sample[:-1]


def _pages(pdf: bytes) -> int:
    """Since PDF 1.5 the pages may be listed inside compressed streams."""
    count = len(_PAGE.findall(pdf))
    for start in (match.end() for match in _PACKED.finditer(pdf)):
        with suppress(zlib.error):
            packed = memoryview(pdf)[start : start + _MAX_PACKED_BYTES]
            count += len(_PAGE.findall(zlib.decompressobj().decompress(packed, _MAX_PACKED_BYTES)))
    return max(count, 1)
