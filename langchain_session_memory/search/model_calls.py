"""Calling the user's embedding model or reranker within a time limit."""

import time
from typing import Any

from langchain_session_memory.concurrency import resolved, within

_REST_SECONDS = 30


class ModelCalls:
    def __init__(self, model: object) -> None:
        self._model = model
        self._resting_until = 0.0

    def __call__(self, seconds: float, method: str, *arguments: object) -> Any:
        """Return the method's answer. Raises what it raises, or `TimeoutError`."""
        if seconds <= 0:
            raise TimeoutError("its time is up")

        def call() -> Any:
            answer = sync_or_async(self._model, method, *arguments)
            self._resting_until = 0
            return answer

        if (finished := within(seconds, call)) is None:
            raise self.too_slow()
        return finished.result()

    def too_slow(self) -> TimeoutError:
        """Note that a wait ran out. Searches skip the model for a while, or until it answers."""
        self._resting_until = time.monotonic() + _REST_SECONDS
        return TimeoutError("it did not answer in time")

    def require_awake(self) -> None:
        if time.monotonic() < self._resting_until:
            raise TimeoutError("it has not answered an earlier call")


def sync_or_async(target: object, method: str, *arguments: object, **options: object) -> Any:
    """Call a LangChain object's method, or its async twin if the object has only that."""
    try:
        return getattr(target, method)(*arguments, **options)
    except (NotImplementedError, AssertionError):  # PGVector in async mode asserts.
        return resolved(getattr(target, f"a{method}")(*arguments, **options))
