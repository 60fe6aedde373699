"""Crossing between sync and async code.

Every operation is written once, synchronously, and its async twin runs it on a worker thread.
So no object of ours belongs to an event loop.
"""

import asyncio
import contextvars
import functools
import inspect
import math
import os
import sched
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Hashable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from importlib import import_module
from typing import Any, Concatenate, ParamSpec, TypeVar, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

from langchain_core.runnables.config import var_child_runnable_config

P = ParamSpec("P")
T = TypeVar("T")

_FEW_WORKERS, _WORKERS = 2, 8
"""The size of a pool while the process keeps a core busy, and while it mostly waits."""
_MOST_WORKERS = 256
_BUSY = 0.5
"""The share of a core from which a process counts as busy."""
_STALL_SECONDS = 0.05
"""A job that runs for longer is taken to be waiting for something."""
_IDLE_SECONDS = 0.1
"""Workers finish their jobs before the process exits, so an idle one must soon end."""
_WORKERS_FOR_A_SESSION = 8
_MOST_HUNG = 16
_HUNG_SECONDS = 60
"""A hung call holds back new ones only for so long, since its service may have recovered."""


class _Thread(threading.local):
    """What a thread knows of the caller that it works for."""

    loop: asyncio.AbstractEventLoop | None = None
    given_up: "Future[None] | None" = None
    """Done once nobody waits for this thread's result."""


_thread = _Thread()
_is_awaited = contextvars.ContextVar("is_awaited", default=False)
"""Whether a worker waits for this coroutine, which then must not wait for the session's share."""
_shares: "WeakValueDictionary[Hashable, asyncio.Semaphore]" = WeakValueDictionary()
_resets: "WeakKeyDictionary[object, Callable[[Any], object]]" = WeakKeyDictionary()


def reset_after_fork(owner: T, reset: Callable[[T], object]) -> None:
    """Call `reset(owner)` in the child of each fork, where the parent's threads do not exist."""
    _resets[owner] = reset


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [reset(o) for o, reset in list(_resets.items())])


def new_lock() -> threading.Lock:
    """A lock that is free in the child of a fork."""
    lock = threading.Lock()
    reset_after_fork(lock, lambda lock: lock.release() if lock.locked() else None)
    return lock


class _Workers:
    """A pool of a few threads, not counting those whose jobs are waiting for something.

    In a busy process more threads would only take the interpreter from each other. But in a fixed
    pool, the calls that wait for a summary, a provider or a lock would hold up everyone else's.
    """

    def __init__(self) -> None:
        reset_after_fork(self, _Workers.__init__)
        self._changed = threading.Condition()
        self._jobs: deque[Callable[[], object]] = deque()
        self._began: dict[int, float] = {}
        """For each thread that has a job, when it began."""
        self._threads = self._idle = 0
        self._is_watched = False
        self._wanted, self._clocks = _WORKERS, (time.monotonic(), time.process_time())

    def submit(self, job: Callable[[], object]) -> None:
        """Raises `RuntimeError`, and drops the job, if a thread that it needs cannot start."""
        with self._changed:
            self._jobs.append(job)
            try:
                if len(self._jobs) > self._idle:
                    self._grow()
            except RuntimeError:
                self._jobs.pop()
                raise
            self._changed.notify()

    def _size(self) -> int:
        """How many threads there should be."""
        now = time.monotonic()
        if (elapsed := now - self._clocks[0]) >= _STALL_SECONDS:
            is_busy = time.process_time() - self._clocks[1] > _BUSY * elapsed
            waiting = sum(now - began > _STALL_SECONDS for began in self._began.values())
            self._wanted = _FEW_WORKERS + waiting if is_busy else _WORKERS + 2 * waiting
            self._clocks = now, time.process_time()
        return min(self._wanted, _MOST_WORKERS)

    def _grow(self) -> None:
        """Add a thread for a queued job, or if there are enough for now, look again later."""
        if self._threads < self._size():
            threading.Thread(target=self._work, name="session-memory", daemon=False).start()
            self._threads += 1
        elif not self._is_watched:
            threading.Thread(target=self._watch, daemon=True).start()
            self._is_watched = True

    def _watch(self) -> None:
        while True:
            time.sleep(_STALL_SECONDS)
            with self._changed, suppress(RuntimeError):
                if not self._jobs:
                    self._is_watched = False
                    return
                for _ in range(min(len(self._jobs), self._size() - self._threads)):
                    self._grow()

    def _work(self) -> None:
        while job := self._next_job():
            job()
            del job  # So that an idle thread keeps no memory alive.

    def _next_job(self) -> Callable[[], object] | None:
        with self._changed:
            is_new = self._began.pop(threading.get_ident(), None) is None
            if is_new or self._threads <= self._size():
                self._idle += 1
                self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS)
                self._idle -= 1
                if self._jobs:
                    self._began[threading.get_ident()] = time.monotonic()
                    return self._jobs.popleft()
            self._threads -= 1
            return None


_workers, committers = _Workers(), _Workers()
"""Commits have threads of their own, since all the others may be waiting for one."""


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


def call_soon(loop: asyncio.AbstractEventLoop, call: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # The loop has closed, so its tasks are over.
        loop.call_soon_threadsafe(call)


def _session_in(config: object) -> object:
    return config.get("configurable", {}).get("thread_id") if isinstance(config, Mapping) else None


async def in_worker(call: Callable[[], T], *, session: object = None) -> T:
    """Cancelling this ends the call's wait for a summariser or a provider, but not a write.

    The calls of one session, by default that of the current run, get only a share of the workers.
    So one whose row is locked holds up no other. A call that waits for its turn has no thread.
    """
    given_up: Future[None] = Future()
    loop = asyncio.get_running_loop()
    job, future = _job(call, loop, given_up)
    session = session or _session_in(var_child_runnable_config.get())
    if session and not _is_awaited.get():
        share = asyncio.Semaphore(_WORKERS_FOR_A_SESSION)
        share = _shares.setdefault((loop, str(session)), share)
        await share.acquire()
        future.add_done_callback(lambda _: call_soon(loop, share.release))
    if _is_awaited.get():  # A full pool may be waiting for this very call.
        threading.Thread(target=job).start()
    else:
        _workers.submit(job)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        given_up.set_result(None)
        raise


def twin(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """The async twin of a method. It honours a subclass's override of that method."""

    @functools.wraps(method)
    async def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = functools.partial(getattr(self, method.__name__), *args, **kwargs)
        result: T = await in_worker(call, session=getattr(self, "id", None))
        return result

    run.__name__ = f"a{method.__name__}"
    return run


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


@functools.cache
def _timer(_pid: int) -> tuple[sched.scheduler, threading.Event]:
    timer, added = sched.scheduler(), threading.Event()

    def run() -> None:
        while True:
            added.wait(timer.run(blocking=False))
            added.clear()

    threading.Thread(target=run, name="session-memory-timer", daemon=True).start()
    return timer, added


def later(seconds: float, call: Callable[[], object]) -> None:
    """Run in the background after a delay, in an empty context. All delays share one thread."""
    timer, added = _timer(os.getpid())
    timer.enter(seconds, 0, contextvars.Context().run, (in_background, call))
    added.set()


def finishes(future: "Future[Any]", seconds: float | None) -> bool:
    """Wait for the future. Raises `CancelledError` if this thread's caller gives up first."""
    futures = [future, _thread.given_up] if _thread.given_up else [future]
    done = wait(futures, seconds, FIRST_COMPLETED).done
    if _thread.given_up in done:
        raise asyncio.CancelledError
    return bool(done)


def polling(every: float, seconds: float = math.inf) -> Iterator[None]:
    """Yield at once, and then after each pause until the time is up, for a loop that retries.

    Raises `CancelledError` if this thread's caller gives up.
    """
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        finishes(Future(), every)
        yield


def require_wanted() -> None:
    """Raise `CancelledError` if this thread's caller has given up. For the steps of long work."""
    if _thread.given_up and _thread.given_up.done():
        raise asyncio.CancelledError


_hung: "dict[Future[Any], tuple[Hashable, float]]" = {}
"""The running calls that may never end, with their service and until when they hold others back."""
_starting = new_lock()


def _count_as_hung(future: "Future[Any]", service: Hashable) -> None:
    _hung[future] = service, time.monotonic() + _HUNG_SECONDS
    future.add_done_callback(lambda _: _hung.pop(future, None))


def _start(
    call: Callable[[], T], service: Hashable, given_up: "Future[None]"
) -> "Future[T] | None":
    """Start the call, unless too many of its service hang."""
    with _starting:
        ends = [until for name, until in _hung.copy().values() if name == service]
        if sum(until > time.monotonic() for until in ends) >= _MOST_HUNG:
            return None
        future = in_background(call, given_up)
        if len(ends) >= _MOST_HUNG:  # The service may still be down, so only a few calls try it.
            _count_as_hung(future, service)
        return future


def within(seconds: float, call: Callable[[], T], service: Hashable = None) -> "Future[T] | None":
    """The finished call, or None if it took too long. An async call is then cancelled.

    A sync one keeps its thread until it ends. So while many calls to a `service` hang, the next
    one spends its time waiting for one of them to end.
    """
    require_wanted()
    given_up: Future[None] = Future()
    deadline = time.monotonic() + seconds
    tries = (_start(call, service, given_up) for _ in polling(0.05, seconds))
    if (future := next(filter(None, tries), None)) is None:
        return None
    try:
        return future if finishes(future, max(deadline - time.monotonic(), 0)) else None
    finally:
        given_up.set_result(None)
        _count_as_hung(future, service)


def _on_new_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    gevent = sys.modules.get("gevent.monkey")
    if not (gevent and gevent.is_module_patched("threading")):
        return asyncio.run(coroutine)
    # Under gevent our threads are greenlets, and asyncio runs one loop for each real thread.
    job, future = _job(lambda: asyncio.run(coroutine), None, None)
    real = import_module("gevent.threadpool").ThreadPool(1)
    real.apply(job)
    real.kill()
    return future.result()


def resolved(value: T | Awaitable[T]) -> T:
    """Await the value if need be: on the async caller's loop, to which its clients are bound."""
    if not inspect.isawaitable(value):
        return value
    loop, given_up = callers_loop(), _thread.given_up

    async def await_value() -> T:
        task: Any = asyncio.current_task()
        _is_awaited.set(True)
        if given_up:
            given_up.add_done_callback(lambda _: call_soon(task.get_loop(), task.cancel))
        result: T = await value
        return result

    if loop:
        future = asyncio.run_coroutine_threadsafe(await_value(), loop)
    else:
        future = in_background(lambda: _on_new_loop(await_value()))
    while not (future.cancelled() or finishes(future, 1)):
        if loop and loop.is_closed():
            future.cancel()
    if future.cancelled():
        raise asyncio.CancelledError
    return future.result()


def sync_or_async(target: object, method: str, *arguments: object, **options: object) -> Any:
    """Call a LangChain object's method, or its async twin if the object has only that."""
    try:
        return getattr(target, method)(*arguments, **options)
    except (NotImplementedError, AssertionError):  # PGVector in async mode asserts.
        return resolved(getattr(target, f"a{method}")(*arguments, **options))


Steps = Generator[float, None, T]
"""Work that waits: it yields the seconds to sleep, so that a waiter holds no worker thread."""


def _advance(steps: Steps[T]) -> float | StopIteration:
    """The seconds to sleep next, or the end of the steps, which has their result."""
    try:
        return max(next(steps), 0)
    except StopIteration as end:
        return end


def complete(steps: Steps[T]) -> T:
    while not isinstance(step := _advance(steps), StopIteration):
        time.sleep(step)
    return cast("T", step.value)


async def acomplete(
    steps: Steps[T], queue: str | None = None, undo: Callable[[], Any] = lambda: None
) -> T:
    """Run the steps on workers, and sleep on the event loop.

    A step that has begun cannot be cancelled, so on cancellation `undo` runs after it.
    The steps of one `queue` share a few workers, however many there are.
    """
    while True:
        working = asyncio.ensure_future(in_worker(lambda: _advance(steps), session=queue))
        try:
            if isinstance(step := await asyncio.shield(working), StopIteration):
                return cast("T", step.value)
            await asyncio.sleep(step)
        except asyncio.CancelledError:
            working.add_done_callback(lambda _: in_background(undo))
            raise
