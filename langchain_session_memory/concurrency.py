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
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakSet

P = ParamSpec("P")
T = TypeVar("T")


class _Caller(threading.local):
    loop: asyncio.AbstractEventLoop | None = None


_caller = _Caller()


@functools.cache
def _pool(_pid: int, slow: bool) -> ThreadPoolExecutor:
    # Each process has its own pools, because threads do not survive a fork. Slow work, which may
    # wait for a model or a provider, is kept apart so that it cannot starve the checkpointer.
    return ThreadPoolExecutor(256 if slow else 8, thread_name_prefix="session-memory")


def _serve(loop: asyncio.AbstractEventLoop | None, call: Callable[[], T]) -> T:
    _caller.loop = loop
    try:
        return call()
    finally:
        _caller.loop = None


async def in_worker(call: Callable[[], T], *, slow: bool = True) -> T:
    loop = asyncio.get_running_loop()
    run = contextvars.copy_context().run
    return await loop.run_in_executor(_pool(os.getpid(), slow), run, _serve, loop, call)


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


def told_of_forks(
    after: Callable[[T], None], before: Callable[[T], None] = lambda _: None
) -> "WeakSet[T]":
    """A set whose members get `before` in the parent of a fork, and `after` in the child."""
    members: WeakSet[T] = WeakSet()

    def tell(hook: Callable[[T], None]) -> None:
        for member in list(members):
            hook(member)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lambda: tell(before), after_in_child=lambda: tell(after))
    return members


def caller_is_async() -> bool:
    return _caller.loop is not None


def in_background(call: Callable[[], T]) -> "Future[T]":
    """Run on a daemon thread, so that a call that hangs cannot keep the process alive."""
    future: Future[T] = Future()
    loop = _caller.loop

    def run() -> None:
        try:
            future.set_result(_serve(loop, call))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


def resolved(value: T | Awaitable[T]) -> T:
    """Await the value if need be: on the async caller's loop, to which its clients are bound."""
    if not inspect.isawaitable(value):
        return value

    async def wait() -> T:
        result: T = await value
        return result

    if _caller.loop is not None:
        return asyncio.run_coroutine_threadsafe(wait(), _caller.loop).result()
    return in_background(lambda: asyncio.run(wait())).result()
