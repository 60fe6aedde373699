"""When a summary may be made: a few at once, and not while the summariser keeps failing."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

from langchain_core.runnables.config import var_child_runnable_config

from ..backoff import Backoff, Fault, fault_of
from ..concurrency import (
    callers_loop,
    finishes,
    in_background,
    leave_loop,
    new_lock,
    polling,
    reset_after_fork,
)
from ..tree.cache import Cache

_AT_ONCE = 8
_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 30
_SESSION_SLOWNESS = 600


@dataclass
class _Flight:
    """A summary that is being made."""

    loop: asyncio.AbstractEventLoop | None = None
    """The event loop on which an async summariser runs."""
    over: "Future[None]" = field(default_factory=Future)
    given_up: "Future[None]" = field(default_factory=Future)

    def needs_this_thread(self) -> bool:
        """Whether waiting for it would block the event loop that its summariser needs."""
        with suppress(RuntimeError):  # This thread runs no event loop.
            return self.loop is asyncio.get_running_loop()
        return False

    def run(self, job: Callable[[], object]) -> None:
        # The run may be over by now, so its callbacks and its stream must hear nothing.
        var_child_runnable_config.set(None)
        try:
            job()
        except asyncio.CancelledError:
            if not self.given_up.done():  # An async summariser's event loop has ended.
                leave_loop()
                job()


class Flights:
    """A memory's summaries in flight. With `background=True`, a session has at most one."""

    def __init__(self) -> None:
        self.closings = 0
        """How often the memory was closed. A summary from before a closing begins no new part."""
        self.forget()
        reset_after_fork(self, Flights.forget)

    def forget(self) -> None:
        self._flights: dict[str, _Flight] = {}
        self._places = threading.Semaphore(_AT_ONCE)

    @contextmanager
    def place(self, seconds: float) -> Iterator[bool]:
        """Wait to be among the summaries that are made at once, and say whether that came about."""
        places = self._places
        taken = any(places.acquire(blocking=False) for _ in polling(_POLL_SECONDS, seconds))
        try:
            yield taken
        finally:
            if taken:
                places.release()

    @contextmanager
    def turn(self, session_id: str) -> Iterator[None]:
        """Wait for the session's summary in flight, and let no other start."""
        mine = _Flight()
        while (other := self._flights.setdefault(session_id, mine)) is not mine:
            if other.needs_this_thread():
                with suppress(InvalidStateError):  # It was given up before.
                    other.given_up.set_result(None)
            finishes(other.over, None)
        try:
            yield
        finally:
            self._end(session_id)

    def start(
        self, session_id: str, plan: Callable[[], Callable[[], object] | None], *, is_async: bool
    ) -> None:
        """Call `plan` now, and the job that it gives on another thread.

        Nothing is done if the session has a summary in flight, or if too many others do.
        """
        mine = _Flight(callers_loop() if is_async else None)
        if self._flights.setdefault(session_id, mine) is not mine:
            return
        with ExitStack() as held:
            held.callback(self._end, session_id)
            if held.enter_context(self.place(0)) and (job := plan()):
                running = in_background(lambda: mine.run(job), mine.given_up)
                release = held.pop_all().close
                running.add_done_callback(lambda _: release())

    def close(self) -> None:
        """Wait for the summaries in flight. One that takes longer is stored when it arrives."""
        flights = list(self._flights.values())
        wait([flight.over for flight in flights if not flight.needs_this_thread()], _CLOSE_SECONDS)
        self.closings += 1

    def _end(self, session_id: str) -> None:
        self._flights.pop(session_id).over.set_result(None)


class Pauses:
    """The summariser's back-off, which all sessions share.

    A session whose own summary fails also pauses by itself, as its messages may be the cause.
    """

    def __init__(self) -> None:
        self.shared = Backoff()
        self._lock = new_lock()
        self._own = Cache(4096)
        """The back-offs of so many sessions, each counted as one byte."""
        self._failed_last: str | None = None

    def skips(self, session_id: str) -> bool:
        own = self._own.get(session_id)
        return any([self.shared.skips(), own and own.skips()])

    def failed(self, session_id: str, error: Exception) -> None:
        fault = fault_of(error)
        with self._lock:
            # An error that does not say whose fault it is counts for all once two sessions have it.
            is_second = self._failed_last not in (None, session_id)
            if is_second or fault not in (Fault.TEXT, Fault.UNKNOWN):
                self.shared.failed(error)
            if fault is not Fault.THROTTLE:
                own = self._own.get(session_id) or Backoff(_SESSION_SLOWNESS)
                own.failed(error)
                self._own.put(session_id, own, 1)
            self._failed_last = session_id

    def succeeded(self, session_id: str) -> None:
        with self._lock:
            self.shared.succeeded()
            self._own.put(session_id, None, 1)
            self._failed_last = None
