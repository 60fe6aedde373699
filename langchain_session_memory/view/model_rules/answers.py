"""Tells a model's finished answer from one that was cut off, refused or filtered."""

import re

from langchain_core.messages import BaseMessage

_REASON_FIELDS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
_CUT_OFF = {"length", "max_tokens", "max_output_tokens", "model_context_window_exceeded"}
_REFUSED = {
    "refusal",  # Anthropic's StopReason
    "content_filter",  # OpenAI's finish_reason and incomplete_details
    *("guardrail_intervened", "content_filtered"),  # The stopReason of Bedrock's Converse
    *("safety", "recitation", "blocklist", "prohibited_content", "spii"),  # Gemini's FinishReason
}
_UNFINISHED = {"pause_turn", "incomplete", "failed", "error", "malformed_model_output", "other"}

# Open models think in the text. A chat template may supply the opening tag, and a length cap may
# cut off the closing one: https://huggingface.co/deepseek-ai/DeepSeek-R1
_THINKING = re.compile(
    r"\A\s*<(think|thinking|reasoning)>.*?(</\1>|\Z)|\A((?!<think>).)*?^</think>$", re.S | re.M
)
# A model that declines in words stops for the usual reason.
_DECLINES = re.compile(
    r"((I['’]m|I am) sorry|Sorry|I apologi[sz]e)?[,.]? ?(but )?"
    r"(I can(not|['’]t)|I won['’]t|(I['’]m|I am) (unable|not able) to) "
    r"(help|assist|comply|provide|summari[sz]e|continue|fulfill?|do that).{0,200}",
    re.S,
)


def flaw_of(answer: BaseMessage) -> str | None:
    """What the model provider says is wrong with the answer, as the end of a sentence."""
    metadata = answer.response_metadata
    given = [
        *map(metadata.get, _REASON_FIELDS),
        (metadata.get("incomplete_details") or {}).get("reason"),
    ]
    reasons = {str(reason).lower() for reason in given}
    blocks = (block.get("value", block) for block in answer.content if isinstance(block, dict))
    if reasons & _CUT_OFF:
        return "was cut off. Raise the model's max_tokens"
    if (
        reasons & _REFUSED
        or answer.additional_kwargs.get("refusal")
        or any(isinstance(block, dict) and block.get("type") == "refusal" for block in blocks)
    ):
        return "was refused or filtered"
    return "was not finished" if reasons & _UNFINISHED else None


def without_thinking(text: str) -> str:
    return _THINKING.sub("", text, count=1).strip()


def declines(text: str) -> bool:
    """Whether the whole text is a short refusal in English."""
    return bool(_DECLINES.fullmatch(text))
