"""Crossing between sync and async code.

Every operation is written once, synchronously, and its async twin runs it on a worker thread.
So no object of ours belongs to an event loop.
"""

import asyncio
import contextvars
import functools
import inspect
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakSet

P = ParamSpec("P")
T = TypeVar("T")

_STALLED_SECONDS = 1


class _Workers:
    """Threads of which only so many work at once. One that is `waiting` does not count."""

    def __init__(self, places: int) -> None:
        self._threads = ThreadPoolExecutor(2**16, thread_name_prefix="session-memory")
        self._lock = threading.Lock()
        self._places, self._last_start = places, 0.0
        self.working: set[Callable[[], None]] = set()
        self.queue: deque[Callable[[], None]] = deque()

    def fill(self) -> bool:
        """Give the free places to queued jobs. Returns whether any are still queued."""
        with self._lock:
            # Jobs that keep their places so long are blocked, in a serde or in connecting.
            if time.monotonic() > self._last_start + _STALLED_SECONDS:
                self.working.clear()
            while self.queue and len(self.working) < self._places:
                self.working.add(job := self.queue.popleft())
                self._last_start = time.monotonic()
                self._threads.submit(self._work, job)
            return bool(self.queue)

    def leave(self, job: Callable[[], None]) -> None:
        self.working.discard(job)
        self.fill()

    def _work(self, job: Callable[[], None]) -> None:
        _thread.place = self, job
        job()
        _thread.place = None
        self.leave(job)


class _Thread(threading.local):
    """What a thread knows of the caller that it works for."""

    place: tuple[_Workers, Callable[[], None]] | None = None
    loop: asyncio.AbstractEventLoop | None = None
    given_up: "Future[None] | None" = None
    """Done once nobody waits for this thread's result."""


_thread = _Thread()


@functools.cache
def _workers(_pid: int, slow: bool) -> _Workers:
    # Each process has its own workers, because threads do not survive a fork. Slow work, such as
    # a search or an import, is kept apart so that it cannot starve the checkpointer.
    return _Workers(256 if slow else 8)


def _job(
    call: Callable[[], T], loop: asyncio.AbstractEventLoop | None, given_up: "Future[None] | None"
) -> "tuple[Callable[[], None], Future[T]]":
    """A function for another thread to run in this thread's context, and its result."""
    future: Future[T] = Future()
    context = contextvars.copy_context()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            _thread.loop, _thread.given_up = loop, given_up
            try:
                future.set_result(context.run(call))
            except BaseException as error:
                future.set_exception(error)

    return run, future


async def in_worker(call: Callable[[], T], *, slow: bool = True) -> T:
    """Cancelling this ends the call's wait for a summariser or a provider, but not a write."""
    given_up: Future[None] = Future()
    loop, workers = asyncio.get_running_loop(), _workers(os.getpid(), slow)
    job, future = _job(call, loop, given_up)

    def fill() -> None:
        if workers.fill() and not future.done():
            loop.call_later(_STALLED_SECONDS, fill)

    workers.queue.append(job)
    fill()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        given_up.set_result(None)
        raise


def twin(
    method: Callable[Concatenate[Any, P], T], *, slow: bool = True
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The async twin of a method. It honours a subclass's override of that method."""

    @functools.wraps(method)
    async def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        bound = getattr(self, method.__name__)
        result: T = await in_worker(functools.partial(bound, *args, **kwargs), slow=slow)
        return result

    run.__name__ = f"a{method.__name__}"
    return run


@contextmanager
def waiting() -> Iterator[None]:
    """Give this worker's place to other work while it is blocked."""
    if _thread.place is None:
        yield
        return
    (workers, job), _thread.place = _thread.place, None
    workers.leave(job)
    try:
        yield
    finally:
        _thread.place = workers, job
        workers.working.add(job)


def told_of_forks(after: Callable[[T], None]) -> "WeakSet[T]":
    """A set whose members are passed to `after` in the child of a fork."""
    members: WeakSet[T] = WeakSet()

    def tell() -> None:
        for member in list(members):
            after(member)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=tell)
    return members


_locks: "WeakSet[threading.Lock]" = told_of_forks(
    after=lambda lock: lock.release() if lock.locked() else None
)


def new_lock() -> threading.Lock:
    """A lock that is free in the child of a fork, where the thread that held it does not exist."""
    _locks.add(lock := threading.Lock())
    return lock


def callers_loop() -> asyncio.AbstractEventLoop | None:
    """The event loop of the async caller that this thread works for, while it is open."""
    return _thread.loop if _thread.loop and not _thread.loop.is_closed() else None


def leave_loop() -> None:
    """From now on, await this thread's coroutines on event loops of its own."""
    _thread.loop = None


def in_background(call: Callable[[], T], given_up: "Future[None] | None" = None) -> "Future[T]":
    """Run on a daemon thread, so that a call that hangs cannot keep the process alive.

    Once `given_up` has a result, whatever the call waits for through this module is cancelled.
    """
    job, future = _job(call, _thread.loop, given_up)
    threading.Thread(target=job, daemon=True).start()
    return future


def finishes(future: "Future[Any]", seconds: float | None) -> bool:
    """Wait for the future. Raises `CancelledError` if this thread's caller gives up first."""
    futures = [future, _thread.given_up] if _thread.given_up else [future]
    with waiting():
        done = wait(futures, seconds, FIRST_COMPLETED).done
    if _thread.given_up in done:
        raise asyncio.CancelledError
    return bool(done)


def require_wanted() -> None:
    """Raise `CancelledError` if this thread's caller has given up. For the steps of long work."""
    if _thread.given_up and _thread.given_up.done():
        raise asyncio.CancelledError


def within(seconds: float, call: Callable[[], T]) -> "Future[T] | None":
    """The finished call, or None if it took too long. An async call is then cancelled."""
    require_wanted()
    given_up: Future[None] = Future()
    future = in_background(call, given_up)
    try:
        return future if finishes(future, seconds) else None
    finally:
        given_up.set_result(None)


def resolved(value: T | Awaitable[T]) -> T:
    """Await the value if need be: on the async caller's loop, to which its clients are bound."""
    if not inspect.isawaitable(value):
        return value
    loop, given_up = callers_loop(), _thread.given_up

    async def await_value() -> T:
        task: Any = asyncio.current_task()

        def cancel(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed, so the task is over.
                task.get_loop().call_soon_threadsafe(task.cancel)

        if given_up:
            given_up.add_done_callback(cancel)
        result: T = await value
        return result

    if loop:
        future = asyncio.run_coroutine_threadsafe(await_value(), loop)
    else:
        future = in_background(lambda: asyncio.run(await_value()))
    while not (future.cancelled() or finishes(future, 1)):
        if loop and loop.is_closed():
            future.cancel()
    if future.cancelled():
        raise asyncio.CancelledError
    return future.result()
