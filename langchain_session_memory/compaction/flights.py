"""With `background=True`, keeps each session to one summary in flight."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from typing import NamedTuple

from langchain_core.runnables.config import var_child_runnable_config

from langchain_session_memory.concurrency import (
    callers_loop,
    finishes,
    in_background,
    leave_loop,
    told_of_forks,
)

_CLOSE_SECONDS = 2


class _Flight(NamedTuple):
    over: "Future[None]"
    given_up: "Future[None]"
    loop: asyncio.AbstractEventLoop | None = None
    """The event loop on which an async summariser runs."""

    def give_up(self) -> None:
        with suppress(InvalidStateError):  # It was given up before.
            self.given_up.set_result(None)


class Flights:
    def __init__(self) -> None:
        self._flights: dict[str, _Flight] = {}
        _all.add(self)

    @contextmanager
    def turn(self, session_id: str) -> Iterator[None]:
        """Wait for the session's summary in flight, and let no other start."""
        mine = _Flight(Future(), Future())
        while (other := self._flights.setdefault(session_id, mine)) is not mine:
            with suppress(RuntimeError):  # This thread runs no event loop.
                if other.loop is asyncio.get_running_loop():
                    other.give_up()  # Waiting would block the loop that its summariser needs.
            finishes(other.over, None)
        try:
            yield
        finally:
            self._flights.pop(session_id).over.set_result(None)

    def start(
        self, session_id: str, plan: Callable[[], Callable[[], object] | None], *, is_async: bool
    ) -> None:
        """Unless one is in flight, call `plan` now, and the job that it gives on another thread."""
        mine, job = _Flight(Future(), Future(), callers_loop() if is_async else None), None
        if self._flights.setdefault(session_id, mine) is not mine:
            return

        def end(_: object = None) -> None:
            self._flights.pop(session_id).over.set_result(None)

        try:
            job = plan()
        finally:
            if job is None:
                end()
        if job:
            in_background(lambda: _detached(job, mine), mine.given_up).add_done_callback(end)

    def close(self) -> None:
        """Drop the summaries in flight. Only one that is being stored is waited for."""
        flights = list(self._flights.values())
        for flight in flights:
            flight.give_up()
        wait([flight.over for flight in flights], _CLOSE_SECONDS)

    def forget(self) -> None:
        self._flights = {}


def _detached(job: Callable[[], object], flight: _Flight) -> None:
    # The run may be over by now, so its callbacks and its stream must hear nothing.
    var_child_runnable_config.set(None)
    try:
        job()
    except asyncio.CancelledError:
        if not flight.given_up.done():  # An async summariser's event loop has ended.
            leave_loop()
            job()


_all = told_of_forks(after=Flights.forget)
