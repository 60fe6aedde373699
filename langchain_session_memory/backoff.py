"""Leaving a failing service alone for a while, and telling what its error blames."""

import re
import time
from enum import Enum, auto

from .concurrency import new_lock

_STEP_SECONDS = 1.0
_MAX_STEPS, _MAX_TIMED_STEPS = 32, 16
_MAX_NAMED_SECONDS = 300

_STATUS = re.compile(r"(?:^|\b(?:code|status|error|http)\W{1,3})([45]\d\d)\b", re.IGNORECASE)
_THROTTLE = re.compile(r"rate.?limit|throttl|resource.?exhausted|too many requests", re.IGNORECASE)
_DOWN = re.compile(r"time.?out|timed out|unavailable|overloaded|quota", re.IGNORECASE)
# OpenAI says "try again in 6s", Gemini "retry in 41.5s", and Azure "retry after 60 seconds".
_NAMED_WAIT = re.compile(r"(?:again|retry) (?:in|after) (\d+(?:\.\d+)?) ?s", re.IGNORECASE)


class Fault(Enum):
    THROTTLE = auto()
    OUTAGE = auto()
    TEXT = auto()
    """The service will never take what it was sent."""
    CRASH = auto()
    """A 500 or a lost connection. Local servers also answer so to a text that they cannot take."""
    UNKNOWN = auto()

    @property
    def is_the_services(self) -> bool:
        return self in (Fault.THROTTLE, Fault.OUTAGE)


def fault_of(error: BaseException) -> Fault:
    """Clients share no error classes, so this goes by the HTTP status and by the words."""
    status, words = _status(error), f"{type(error).__name__} {error}"[:300]
    if status == 429 or _THROTTLE.search(words):
        return Fault.THROTTLE
    if status in (400, 413, 422):
        return Fault.TEXT
    # A 403 may be about the key, or come from a firewall that dislikes one text.
    if status not in (None, 403, 500) or isinstance(error, TimeoutError) or _DOWN.search(words):
        return Fault.OUTAGE
    is_crash = status == 500 or isinstance(error, OSError) or "connect" in words.lower()
    return Fault.CRASH if is_crash else Fault.UNKNOWN


class Backoff:
    """A pause after each failure, of 2 steps, then 4, and so on while the failures continue.

    A step is a second, or a call that was skipped, so a busy service is soon tried again and an
    idle one is not left alone for hours. A wait that the service names is always kept in full.
    """

    def __init__(self, slowness: int = 1) -> None:
        """`slowness` makes a step so many times longer."""
        self._step = _STEP_SECONDS * slowness
        self._lock = new_lock()
        self._steps = self._skips = 0
        self._until = self._firm_until = 0.0

    def left(self) -> float:
        """The seconds for which the pause still lasts."""
        until = max(self._until if self._skips else 0, self._firm_until)
        return max(until - time.monotonic(), 0)

    def skips(self) -> bool:
        """Whether a call is to be left out now. It counts as a step of the pause."""
        with self._lock:
            paused = self.left() > 0
            self._skips = max(self._skips - 1, 0)
            return paused

    def failed(self, error: BaseException, at_least: float = 0) -> None:
        with self._lock:
            now = time.monotonic()
            if not self.left():  # Calls that were under way together count as one failure.
                continues = now < self._until + _MAX_STEPS * self._step
                self._steps = self._skips = min(max(2 * self._steps * continues, 2), _MAX_STEPS)
                self._until = now + min(self._steps, _MAX_TIMED_STEPS) * self._step
            self._firm_until = max(self._firm_until, now + max(at_least, _named_wait(error)))

    def succeeded(self, *, fully: bool = True) -> None:
        """End the pause. Unless the service did its real work, the next one is still longer."""
        with self._lock:
            self._skips, self._firm_until = 0, 0
            if fully:
                self._steps = 0


def _status(error: BaseException) -> int | None:
    for cause in (error, error.__cause__):  # LangChain wraps Google's errors.
        response = getattr(cause, "response", None)
        of_boto = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        fields = [(cause, "status_code"), (cause, "code"), (response, "status_code")]
        for status in (*(getattr(*field, None) for field in fields), of_boto.get("HTTPStatusCode")):
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return int(said[1]) if (said := _STATUS.search(str(error)[:100])) else None


def _named_wait(error: BaseException) -> float:
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    said = _NAMED_WAIT.search(f"retry after {headers.get('retry-after')}s {error}"[:2000])
    return min(float(said[1]), _MAX_NAMED_SECONDS) if said else 0
