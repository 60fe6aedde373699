"""Group commit: writes that arrive while one is committing share the next commit."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from ..concurrency import call_soon, committers
from ..errors import UnavailableError

_USUAL_SECONDS = 0.1
"""A commit that takes longer is probably waiting for a lock."""
_STUCK_SECONDS = 120
"""A write waits no longer behind one that is stuck, as in a serde that never returns."""
BRIEF_SECONDS = 1


class _Job:
    def __init__(self, work: Callable[..., Any], wake: Callable[[], object]) -> None:
        # Another caller's thread may run the work, and a serde may take its key from the context.
        self.context = copy_context()
        self.work = partial(self.context.run, work)
        self.wake = wake
        """Ends its caller's wait."""
        self.is_due = False
        """Whether it has stopped waiting for later work to share its commit."""
        self.is_alone = False
        """Whether it was in a batch that failed, and so must be tried by itself."""
        self.is_done = False
        self.result: Any = None
        self.error: BaseException | None = None

    def outcome(self) -> Any:
        if self.error:
            raise self.error
        return self.result


class CommitQueue:
    """Queues work in named lines, and commits each line in batches, one at a time.

    A sync caller that finds its line free commits on its own thread. An async one hands that to a
    worker, and holds no thread while it waits.
    """

    def __init__(
        self, commit: Callable[[Sequence[Any], bool], list[Any]], is_shared: Callable[[], bool]
    ) -> None:
        """`commit` takes a batch, and whether it is to wait only briefly for locks."""
        self._commit, self._is_shared = commit, is_shared
        self._lock = threading.Lock()
        self._waiting: dict[Hashable, list[_Job]] = {}
        self._leading: dict[Hashable, _Job] = {}
        """For each line that is being committed, the first job of its batch."""
        self._timed_out: dict[Hashable, float] = {}

    def run(self, line: Hashable, work: Callable[..., Any], linger: float = 0) -> Any:
        """Work first waits up to `linger` seconds to share the commit of work that follows it."""
        (done := threading.Lock()).acquire()
        job = self._add(line, _Job(work, done.release))
        try:
            # What follows a commit that is under way can only arrive after it.
            if linger and not done.acquire(timeout=linger) and line in self._leading:
                done.acquire(timeout=_USUAL_SECONDS)
            if self._leads(line, job):
                self._commit_batch(line)
            while not (job.is_done or done.acquire(timeout=_STUCK_SECONDS)):
                self._give_up_unless_leading(line, job)
        except BaseException:
            self._withdraw(line, job)
            raise
        return job.outcome()

    async def arun(self, line: Hashable, work: Callable[..., Any], linger: float = 0) -> Any:
        """`run`, for an event loop. Cancelling it ends the wait, but not the write."""
        done, loop = asyncio.Event(), asyncio.get_running_loop()
        job = self._add(line, _Job(work, partial(call_soon, loop, done.set)))
        try:
            if linger and not await _is_set_in(done, linger) and line in self._leading:
                await _is_set_in(done, _USUAL_SECONDS)
        finally:
            if self._leads(line, job):
                self._hand_over(line)
        while not (job.is_done or await _is_set_in(done, _STUCK_SECONDS)):
            self._give_up_unless_leading(line, job)
        return job.outcome()

    def _add(self, line: Hashable, job: _Job) -> _Job:
        with self._lock:
            self._waiting.setdefault(line, []).append(job)
        return job

    def _leads(self, line: Hashable, job: _Job) -> bool:
        """Make the job due. True if the line was free, so that the caller must commit it."""
        with self._lock:
            job.is_due = True
            is_free = line not in self._leading and job in self._waiting.get(line, ())
            if is_free:
                self._leading[line] = job
            return is_free

    def _withdraw(self, line: Hashable, job: _Job) -> None:
        with self._lock:
            if job in self._waiting.get(line, ()) and self._leading.get(line) is not job:
                self._take(line, [job])

    def _give_up_unless_leading(self, line: Hashable, job: _Job) -> None:
        if self._leading.get(line, job) is not job:
            self._withdraw(line, job)
            raise UnavailableError(
                f"Another write of this process has not ended in {_STUCK_SECONDS:g} seconds. "
                "This one may still be stored with it."
            )

    def _take(self, line: Hashable, jobs: list[_Job]) -> None:
        taken = set(jobs)
        if rest := [job for job in self._waiting.pop(line, ()) if job not in taken]:
            self._waiting[line] = rest

    def _commit_batch(self, line: Hashable) -> None:
        with self._lock:
            first = self._leading[line]
            is_alone = first.is_alone or not self._is_shared()
            jobs = [first] if is_alone else [j for j in self._waiting[line] if not j.is_alone]
            self._take(line, jobs)
        # LangGraph saves a run's checkpoints one after another, even once one has failed. So a
        # write that follows a timeout waits only briefly, or the run would wait out each limit.
        is_brief = self._timed_out.pop(line, 0) + BRIEF_SECONDS > time.monotonic()
        try:
            results = first.context.copy().run(self._commit, [j.work for j in jobs], is_brief)
            for job, result in zip(jobs, results, strict=True):
                job.result = result
        except BaseException as error:
            jobs = self._failed(line, jobs, error)
        with self._lock:
            del self._leading[line]
            if following := next((j for j in self._waiting.get(line, ()) if j.is_due), None):
                self._leading[line] = following
        for job in jobs:
            job.is_done = True
            job.wake()
        if following:
            self._hand_over(line)

    def _hand_over(self, line: Hashable) -> None:
        """Have a worker commit the line's next batch, so that this thread's caller can go on."""
        try:
            committers.submit(partial(self._commit_batch, line))
        except RuntimeError:  # The process can start no thread.
            self._commit_batch(line)

    def _failed(self, line: Hashable, jobs: list[_Job], error: BaseException) -> list[_Job]:
        """Return the jobs that fail with the error, and queue the others of the batch again."""
        with self._lock:
            if isinstance(error, UnavailableError):
                # The whole line has been waiting for the same thing, so it shares one deadline.
                self._timed_out[line], failed = time.monotonic(), jobs + self._waiting.pop(line, [])
            # Ctrl-C fails only the job whose thread it hit.
            elif len(jobs) == 1 or not isinstance(error, Exception):
                failed = [self._leading[line]]
            else:
                failed = []
            again = [job for job in jobs if job not in failed]
            for job in again:
                job.is_alone = job.is_due = True
            if again:
                self._waiting[line] = again + self._waiting.get(line, [])
        for job in failed:
            job.error = error
        return failed


async def _is_set_in(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
