"""The settings of compaction."""

from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from langchain_core.runnables import Runnable

from ..errors import InvalidInputError
from ..validation import check_count

Summarizer = Runnable[Any, Any] | Callable[[str], str | Awaitable[str]]


_AFTER_TOKENS, _TAIL_TOKENS = 100_000, 20_000


@dataclass(frozen=True)
class Compaction:
    """Summarises the middle of a conversation once a request would pass `after_tokens`.

    The first `protect_head` messages stay verbatim, and so do the newest ones: those that fit
    `tail_tokens`, and at least `min_tail_messages`. `on_error` gets the exception when a summary
    fails; the turn goes on without one.

    Left out, `after_tokens` is 100,000 and `tail_tokens` 20,000, or less for a model that states a
    lower limit. With `background`, a turn waits for a summary only if its request would not fit.
    """

    summarizer: Summarizer
    _: KW_ONLY
    after_tokens: int | None = None
    protect_head: int = 3
    tail_tokens: int | None = None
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
        for name, minimum in (("after_tokens", 1), ("tail_tokens", 0)):
            if getattr(self, name) is not None:
                check_count(getattr(self, name), name, minimum)
        for name in ("protect_head", "min_tail_messages"):
            check_count(getattr(self, name), name, 0)


@dataclass(frozen=True, kw_only=True)
class Sized(Compaction):
    """The settings, with a number for each size that was left out."""

    after_tokens: int
    tail_tokens: int


def sized_for(settings: Compaction, limit: int | None) -> Sized:
    """The settings that hold for a model that takes `limit` input tokens."""
    after, tail = settings.after_tokens or _AFTER_TOKENS, settings.tail_tokens
    if limit and settings.after_tokens is None and limit * 4 // 5 < after:
        # A fifth is left for the answer, and for the error of our count.
        after = max(limit * 4 // 5, 1)
        tail = after // 5 if tail is None else min(tail, after // 2)
    elif tail is None:
        tail = _TAIL_TOKENS if after > _TAIL_TOKENS else after // 5
    return Sized(**{**vars(settings), "after_tokens": after, "tail_tokens": tail})
