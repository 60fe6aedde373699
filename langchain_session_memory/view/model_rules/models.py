"""What a chat model says of its limits, of a request that is too large, and of a cut answer.

The package imports no model provider's client.
"""

import re
from typing import Any, NamedTuple

from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableSequence
from langchain_core.runnables.base import RunnableBindingBase

from ...messages import unwrapped

OF_THE_LIMIT = 0.9
"""How much of a model's stated limit a request may take, by our count, which is an estimate."""

_OVERFLOW = re.compile(
    "|".join(
        [
            # OpenAI, Mistral, llama.cpp and most compatible servers; xAI; vLLM.
            r"context[\s_-]*(length|window|limit|size|overflow)|maximum (prompt|model) length",
            # Anthropic and Bedrock, with HTTP 413: https://platform.claude.com/docs/en/api/errors
            r"(^|(prompt|input|request|message|payload)s?(\b|_).{0,30})too[ _](long|large|big)",
            r"too many (input )?tokens|too much media|token limit",
            # Gemini, and its limit on bytes: https://ai.google.dev/gemini-api/docs/troubleshooting
            r"exceed.{0,40}\btokens|\btokens?\b.{0,30}exceed|payload size exceeds",
            # Claude's limits on attachments, which a cut also removes:
            # https://platform.claude.com/docs/en/build-with-claude/vision
            r"image (dimensions )?exceeds?\b|too many (images|documents)|maximum of \d+ PDF pages",
            # Groq; Hugging Face's text-generation-inference.
            r"reduce the length of|`max_new_tokens` must be <=|must have less than \d+ tokens",
            # GLM: https://github.com/anomalyco/opencode/issues/27519
            r"more than max tokens allowed|prompt exceeds max length",
            # OpenRouter: https://github.com/letta-ai/letta-code/pull/3489
            r"max_tokens_exceeded",
        ]
    ),
    re.IGNORECASE,
)
# Throttles speak of tokens too. Bedrock's is "Too many tokens, please wait before trying again".
_THROTTLE = re.compile(
    r"rate.?limit|throttl|quota|resource.?exhausted|per[ _-](sec|min|hour|day)|please wait",
    re.IGNORECASE,
)
# No smaller request helps when the answer's own cap is above the model's:
# https://github.com/NousResearch/hermes-agent/pull/51793
_ANSWER_CAP = re.compile(
    r"max_\w*tokens\W* is too large|maximum tokens you requested exceeds", re.IGNORECASE
)
# OpenAI and Groq word it as a throttle when one request is above a whole minute's tokens, but no
# wait helps: https://github.com/TheR1D/shell_gpt/issues/653
_ALLOWANCE = re.compile(
    r"(?<!output )tokens per [^:]{1,20}: Limit (\d{1,12}),( Used \d+,)? Requested ~?(\d{1,12})"
)
_TOO_LARGE = re.compile(r"Request too large.*((?<!output )tokens per|\bTPM\b)", re.DOTALL)
# Bedrock's ModelTimeoutException is "The request took too long to process."
_TIMEOUT = re.compile(r"timed?[ _-]?out|deadline|(took|tak(es|ing)|waited) too long", re.IGNORECASE)

_REASON_FIELDS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
# The reasons come from the providers' own Python packages: `StopReason` in anthropic and in
# botocore's bedrock-runtime, `FinishReason` in google-genai, and `Choice`, `ResponseStatus` and
# `IncompleteDetails` in openai. `model_length` is in Mistral's OpenAPI specification.
_FLAWS = {
    "was cut off. Raise the model's max_tokens": (
        *("length", "model_length", "max_tokens", "max_output_tokens"),
        *("context_exceeded", "model_context_window_exceeded"),
    ),
    "was refused or filtered": (
        *("refusal", "content_filter", "guardrail_intervened", "safety", "recitation", "language"),
        *("blocklist", "prohibited_content", "spii", "escalation", "pup_limited_disabled"),
    ),
    "was not finished": (
        *("error", "other", "malformed_", "unexpected_tool_call", "too_many_tool_calls"),
        *("pause_turn", "incomplete", "failed", "cancelled", "queued", "in_progress"),
    ),
}
# Open models think in the text. A length cap may cut off the closing tag, and a chat template may
# supply the opening one: https://github.com/deepseek-ai/DeepSeek-R1/issues/526
_THINKING = re.compile(
    r"\A\s*<(think|thinking|reasoning)>.*?(</\1>|\Z)|\A((?!<think>).)*?^</think>$", re.S | re.M
)
# A model that declines in words stops for the usual reason. A summary is a record of the past, so
# it does not open with an apology.
_DECLINES = re.compile(
    r"((I['’]m|I am) sorry|Sorry|I apologi[sz]e|Unfortunately)?[,.]? ?(but )?"
    r"(I can(not|['’]t)|I won['’]t|(I['’]m|I am) (unable|not able) to) "
    r"(help|assist|comply|provide|summari[sz]e|continue|fulfill?|do that).{0,400}"
    r"|((I['’]m |I am )?Sorry[,.]|Lo siento|Lo lamento|(Je suis )?désolée?\b|(Es )?tut mir leid"
    r"|Mi dispiace|Desculpe|Sinto muito|Het spijt me|Przepraszam|Üzgünüm|(Mohon )?maaf\b|Xin lỗi"
    r"|Извините|Простите|Вибачте|عذر|آسف|मुझे खेद|ขออภัย|(很|非常)?抱歉|[对對]不起|申し訳|すみません"
    r"|죄송).{0,400}",
    re.S | re.I,
)


class Target(NamedTuple):
    """The model that a request is for. The defaults stand for one that is not visible."""

    client: str = ""
    """LangChain's name for the kind of model, such as "anthropic-chat"."""
    name: str | None = None
    limit: int | None = None
    """The input tokens that it takes."""
    takes_late_system: bool = False
    """Whether it takes a system message in mid-conversation."""
    cuts_silently: bool = False
    """Whether its server cuts a request that is too long, where others refuse it."""

    @property
    def is_claude(self) -> bool:
        return "anthropic" in self.client or "claude" in (self.name or "").lower()

    @property
    def wants_turns(self) -> bool:
        """Whether it is Gemma or one of Mistral's, which reject a question left with no answer."""
        return bool(re.search("gemma|[sx]tral", (self.name or "").lower()))


def unwrapped_model(runnable: Any) -> tuple[Any, list[Any]]:
    """The model at the start of a runnable, and the tools that are bound to it."""
    tools: list[Any] = []
    while isinstance(runnable, RunnableBindingBase | RunnableSequence):
        if isinstance(runnable, RunnableSequence):
            runnable = runnable.first
        else:
            runnable, tools = runnable.bound, tools or list(runnable.kwargs.get("tools") or ())
    return runnable, tools


def target_of(model: Any) -> Target:
    model = unwrapped_model(model)[0]
    profile = getattr(model, "profile", None)
    profile = profile if isinstance(profile, dict) else {}
    # Ollama's server cuts a prompt to num_ctx and reports nothing:
    # https://github.com/ollama/ollama/issues/10368
    limits = profile.get("max_input_tokens"), getattr(model, "num_ctx", None)
    names = (getattr(model, field, None) for field in ("model_name", "model_id", "model"))
    return Target(
        str(getattr(model, "_llm_type", "")),
        next((name for name in names if isinstance(name, str)), None),
        min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None),
        bool(profile.get("mid_conversation_system_messages")),
        isinstance(limits[1], int),
    )


def is_overflow(error: BaseException) -> bool:
    """Whether a smaller request would do. Not every client raises LangChain's own error for it."""
    text = f"{error}"[:2000]
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    named = f"{type(error).__name__} {text}"
    if allowance := _ALLOWANCE.search(text):
        return 0 < int(allowance[1]) < int(allowance[3])
    if _TOO_LARGE.search(text):
        return True
    if status in (408, 429, 504) or _THROTTLE.search(named):
        return False
    # Only the start is read, since an error may go on to repeat the request.
    if _TIMEOUT.search(named[:200]) and not isinstance(error, ContextOverflowError):
        return False
    # vLLM blames the cap also when it is the input that leaves too little room.
    if _ANSWER_CAP.search(text) and "input tokens" not in text:
        return False
    return isinstance(error, ContextOverflowError) or status == 413 or bool(_OVERFLOW.search(text))


def flaw_of(answer: BaseMessage) -> str | None:
    """What the model provider says is wrong with the answer, as the end of a sentence."""
    metadata = answer.response_metadata
    reasons = [*map(metadata.get, _REASON_FIELDS)]
    reasons.append((metadata.get("incomplete_details") or {}).get("reason"))
    # LangChain says "other" for any word that it does not know, even one for a normal end.
    reasons.append(str(metadata.get("normalized_finish_reason")).replace("other", ""))
    kinds = [unwrapped(block).get("type") for block in answer.content]
    if "refusal" in kinds or answer.additional_kwargs.get("refusal"):
        reasons.append("refusal")
    # A reason that a stream sends twice is joined into one word, so only its start is compared:
    # https://github.com/langchain-ai/langchain/pull/38552
    for flaw, starts in _FLAWS.items():
        if any(str(reason).lower().startswith(starts) for reason in reasons):
            return flaw
    return None


def without_thinking(text: str) -> str:
    return _THINKING.sub("", text, count=1).strip()


def declines(text: str) -> bool:
    """Whether the whole text is a short refusal."""
    return bool(_DECLINES.fullmatch(text))
