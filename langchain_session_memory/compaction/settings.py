"""The settings of compaction."""

from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from langchain_core.runnables import Runnable

from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.validation import check_count

Summarizer = Runnable[Any, Any] | Callable[[str], str | Awaitable[str]]


@dataclass(frozen=True)
class Compaction:
    """Summarises the middle of a conversation once a request would pass `after_tokens`.

    The first `protect_head` messages stay verbatim, and so do the newest ones: those that fit
    `tail_tokens`, and at least `min_tail_messages`. `on_error` gets the exception when a summary
    fails; the turn goes on without one.
    """

    summarizer: Summarizer
    _: KW_ONLY
    after_tokens: int = 100_000
    protect_head: int = 3
    tail_tokens: int = 20_000
    min_tail_messages: int = 2
    on_error: Callable[[Exception], object] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.summarizer, Runnable) or callable(self.summarizer)):
            raise InvalidInputError(
                "The summarizer must be a chat model, a Runnable or a function, not "
                f"{self.summarizer!r}. For a model's name, pass init_chat_model(name)."
            )
        if not (self.on_error is None or callable(self.on_error)):
            raise InvalidInputError(f"on_error must be a function, not {self.on_error!r}.")
        check_count(self.after_tokens, "after_tokens")
        for name in ("protect_head", "tail_tokens", "min_tail_messages"):
            check_count(getattr(self, name), name, 0)
