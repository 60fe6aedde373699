"""The settings of compaction."""

from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from langchain_core.runnables import Runnable

from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.validation import check_count

Summarizer = Runnable[Any, Any] | Callable[[str], str | Awaitable[str]]


class _Default(int):
    """A number that the caller did not choose, so that a model's limit may lower it."""


_AFTER_TOKENS = _Default(100_000)


@dataclass(frozen=True)
class Compaction:
    """Summarises the middle of a conversation once a request would pass `after_tokens`.

    The first `protect_head` messages stay verbatim, and so do the newest ones: those that fit
    `tail_tokens`, and at least `min_tail_messages`. `on_error` gets the exception when a summary
    fails; the turn goes on without one.

    If `after_tokens` is left out, a model that states a lower limit lowers it. With `background`,
    a turn waits for a summary only if its request would not fit the model.
    """

    summarizer: Summarizer
    _: KW_ONLY
    after_tokens: int = _AFTER_TOKENS
    protect_head: int = 3
    tail_tokens: int = 20_000
    min_tail_messages: int = 2
    on_error: Callable[[Exception], object] | None = None
    background: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.summarizer, Runnable) or callable(self.summarizer)):
            raise InvalidInputError(
                "The summarizer must be a chat model, a Runnable or a function, not "
                f"{self.summarizer!r}. For a model's name, pass init_chat_model(name)."
            )
        if not (self.on_error is None or callable(self.on_error)):
            raise InvalidInputError(f"on_error must be a function, not {self.on_error!r}.")
        if not isinstance(self.background, bool):
            raise InvalidInputError(f"background is True or False, not {self.background!r}.")
        check_count(self.after_tokens, "after_tokens")
        for name in ("protect_head", "tail_tokens", "min_tail_messages"):
            check_count(getattr(self, name), name, 0)


def fitted(settings: Compaction, limit: int | None) -> Compaction:
    """The settings that hold for a model that takes `limit` input tokens."""
    after, tail = settings.after_tokens, settings.tail_tokens
    if limit and isinstance(after, _Default) and limit * 4 // 5 < after:
        # A fifth is left for the answer, and for the error of our count.
        after = max(limit * 4 // 5, 1)
        tail = after // 5 if tail == Compaction.tail_tokens else min(tail, after // 2)
    elif tail == Compaction.tail_tokens >= after:
        tail = after // 5
    else:
        return settings
    return replace(settings, after_tokens=after, tail_tokens=tail)
