"""`Run`: one turn under the session's lease, and who may change the session meanwhile."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Literal, Self, TypeVar, get_args
from weakref import ref

from langchain_core.runnables import RunnableConfig, ensure_config

from ..checkpoints.edits import rewind_to
from ..concurrency import Steps, acomplete, complete, in_worker
from ..errors import InvalidInputError, NotFoundError, SessionBusyError, SessionMemoryError
from ..storage.tables.nodes import NodeRow
from ..tree.tree import Tree
from ..tree.unit_of_work import NotYetError, PendingCalls, Trees, Work
from ..validation import check_seconds
from . import lease
from .context import RunContext, lease_key, require_user
from .model_call import HaltedError, StoppedError, install, is_failure
from .progress import LeaseCheck, RunProgress
from .state import Caller, RunState
from .unfinished import save_aside, save_unfinished

if TYPE_CHECKING:
    from ..calls.usage import Meter

T = TypeVar("T")


IfBusy = Literal["reject", "wait", "interrupt"]

_SLEEP, _LONGEST_SLEEP = 0.04, 0.5
"""A waiting run sleeps for longer the more runs are ahead of it."""
_SETTLE_SECONDS = 1
"""How long an abandoned graph gets to finish the saves that it has under way."""

_entered: ContextVar[tuple["ref[Run]", ...]] = ContextVar("entered", default=())


class Run:
    """A turn that has the session to itself. Get it from `Session.run`, and use it in `with`.

    Pass `config` to the graph. `stopped` says whether `Session.stop` has reached this run.
    """

    def __init__(
        self,
        trees: Trees,
        handle: RunContext,
        if_busy: IfBusy,
        timeout: float,
        meter: type["Meter"],
        *,
        at: str | None,
        after: str | None,
        or_checkout: bool = False,
    ) -> None:
        """`or_checkout` is as for `rewind_to`."""
        if if_busy not in get_args(IfBusy):
            raise InvalidInputError(f"if_busy is 'reject', 'wait' or 'interrupt', not {if_busy!r}.")
        check_seconds(timeout, "timeout")
        if not isinstance(after, str | None):
            raise InvalidInputError(f"after is the id of a node, not {after!r:.80}.")
        name, named = handle.session_id, handle.caller.owner
        require_user(trees, named)
        self._trees, self._handle, self._used = trees, handle, False
        self._if_busy, self._timeout = if_busy, timeout
        self._at, self._after, self._or_checkout = at, after, or_checkout
        self._progress = RunProgress(trees.messages_key, self._check, self._save)
        self._meter = meter(self._progress.call)
        self._lease = lease.Lease(trees, name, handle.user_id, self._meter.pending)
        self._leaving = self._has_interrupted = False
        self._undo_rewind: Callable[[Tree], None] | None = None
        install()
        configurable = {"thread_id": name, lease_key(trees, name): self._lease.token}
        check = LeaseCheck(self._lease.refresh, self._progress)
        self.config: RunnableConfig = {
            "configurable": {**configurable, **named},
            "callbacks": [self._meter, self._progress, check],
        }

    @property
    def stopped(self) -> bool:
        return self._lease.stopped_at < inf

    def __enter__(self) -> Self:
        complete(self._start())
        return self._enter()

    async def __aenter__(self) -> Self:
        await acomplete(
            self._start(), f"{self._handle.session_id} waiters", undo=self._lease.release
        )
        return self._enter()

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> bool:
        self._leave()
        return self._end(error)

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        self._leave()
        # A server cancels a request again at every await, and the answer must be saved even so.
        return await asyncio.shield(in_worker(lambda: self._end(error)))

    def _start(self) -> Steps[None]:
        if self._used:
            raise InvalidInputError("A Run is for one `with` block. Call session.run() again.")
        self._used = True
        trees, name, caller = self._trees, self._handle.session_id, self._handle.caller
        if self._at is not None or self._after is not None:
            trees.read(name, self._starting_node, caller)
        # Taking the lease checks only the user. This checks the groups, and gives any that are new.
        stored = trees.read(name, lambda tree: tree.session.groups, caller) if caller.groups else {}
        if caller.groups.keys() - stored.keys():
            trees.write(name, lambda _: None, caller)
        try:
            yield from self._take_lease()
            if self._at is not None or self._after is not None:
                self._undo_rewind = self._write(self._rewind)
        except GeneratorExit:
            raise  # It may come on an event loop, so a cancelled `__aenter__` releases by itself.
        except BaseException:
            self._lease.release()
            raise

    def _take_lease(self) -> Steps[None]:
        trees, name, caller = self._trees, self._handle.session_id, self._handle.caller
        deadline, interrupts = time.monotonic() + self._timeout, self._if_busy == "interrupt"
        while not self._lease.take():
            while True:
                token, ahead = (yield from lease.holder(trees, name, caller)), self._lease.ahead()
                if not (token or ahead):
                    break
                if self._if_busy != "reject":
                    self._lease.wait(interrupts=interrupts)
                if token and interrupts:
                    self._has_interrupted = True
                    yield from lease.stop(trees, name, token)
                if self._if_busy == "reject" or time.monotonic() >= deadline:
                    raise SessionBusyError(
                        f"Session {name!r} has another run under way. Try again later, or pass "
                        "if_busy='wait' or 'interrupt' with a timeout that is long enough."
                    )
                yield min(_SLEEP * (ahead + 1), _LONGEST_SLEEP, deadline - time.monotonic())
            if caller.user_id:  # A session with no owner becomes the caller's, if they are let in.
                trees.write(name, lambda _: None, caller)

    def _starting_node(self, tree: Tree) -> NodeRow | None:
        """The node that `at` names. Raises unless the current branch ends at `after`."""
        if self._after is not None:
            expected = [row.seq for row in tree.named(self._after)] if self._after else [0]
            leaf = tree.session.leaf
            if self._has_interrupted:  # What the stopped run has saved of its answer is no news.
                for row, body in tree.with_bodies(tree.walk(leaf, max(expected, default=leaf))):
                    if body.role == "human":
                        break
                    leaf = row.parent
            if leaf not in expected:
                raise SessionBusyError(
                    f"Session {tree.session.id!r} has changed since the caller read it: its last "
                    f"message is not {self._after!r:.80}. Nothing ran. Read the session again."
                )
        return None if self._at is None else tree.find(self._at)

    def _rewind(self, tree: Tree) -> Callable[[Tree], None] | None:
        node = self._starting_node(tree)
        return rewind_to(tree, node, or_checkout=self._or_checkout) if node else None

    def _enter(self) -> Self:
        runs: list[Run] = [*_open_runs(), self]
        _entered.set(tuple(map(ref, runs)))
        self._meter.turn(on=True)
        return self

    def _leave(self) -> None:
        # No token is reset, as a generator may leave the block in another context than it entered.
        self._leaving = True
        _entered.set(tuple(map(ref, others := _open_runs())))
        self._meter.turn(on=False, among_others=bool(others))

    def _check(self, patience: float) -> None:
        name = self._handle.session_id
        if self._leaving:
            raise HaltedError(f"The run of session {name!r} has left its `with` block.")
        if not self._lease.is_held:
            raise HaltedError(
                f"This run does not have the lease of session {name!r}: it was never taken, it "
                "expired, or the session was cleared or deleted."
            )
        if time.monotonic() >= self._lease.stopped_at + patience:
            raise StoppedError(f"The run of session {name!r} was stopped.")

    def _end(self, error: BaseException | None) -> bool:
        """Save the rest and release the lease. True if `error` is only the stop that was asked."""
        progress, handle, state = self._progress, self._handle, self._lease.run_state
        is_stop = isinstance(error, HaltedError) or error is progress.halt
        # After a refusal nothing has run.
        has_raised = (
            error and is_failure(error) and not (is_stop or isinstance(error, SessionBusyError))
        )
        went_well = False
        try:
            progress.idle.wait(_SETTLE_SECONDS)
            self._save()
            if self._undo_rewind and not progress.has_paused:
                with suppress(SessionBusyError, NotFoundError):
                    self._write(self._undo_rewind)
            if has_raised or progress.has_failed:
                with suppress(SessionMemoryError):  # The run's own error is the one to raise.
                    self._write(partial(_fail, even_if_paused=bool(progress.has_failed)))
            else:
                went_well = progress.has_failed is not None or self._meter.has_heard
        finally:
            owner = {**(state.owner if state else {}), **handle.caller.owner}
            self._meter.count_rest(self._trees, handle.session_id, owner)
            self._lease.release(went_well=went_well)
        return self.stopped and is_stop

    def _save(self) -> None:
        """Save what the graph left unsaved, with all that a save of its own would do."""
        seen, drafts = self._progress.unfinished(), self._progress.unfinished_calls()
        if broken := self._progress.take_broken_answers():
            with suppress(SessionMemoryError):  # The provider's error is the one to raise.
                self._write(partial(save_aside, answers=broken))
        self._meter.end_cancelled()
        (pending := self._meter.pending).note_stop(drafts if seen else ())
        if seen or pending.has_calls():
            # A run that has lost its lease or its session may save nothing.
            with suppress(SessionBusyError, NotFoundError):
                work = partial(save_unfinished, seen=seen) if seen else lambda _: None
                self._write(work, pending.due())

    def _write(self, work: Work[T], calls: PendingCalls | None = None) -> T:
        return self._trees.write(self._handle.session_id, work, self._caller(), calls=calls)

    def _caller(self) -> Caller:
        token = lease.presented(self._lease.token)
        return replace(self._handle.caller, lease=token, run_state=self._lease.run_state)


def _fail(tree: Tree, *, even_if_paused: bool) -> None:
    """An error of the block's own leaves a paused graph waiting for its answer."""
    if even_if_paused or not tree.checkpoints.is_paused():
        tree.session.fail()


def _open_runs() -> list[Run]:
    """The runs whose `with` blocks the caller is in."""
    return [run for held in _entered.get() if (run := held()) and not run._leaving]


def _own_runs(handle: RunContext) -> list[Run]:
    """The open runs that were started on this same `Session` object."""
    return [run for run in _open_runs() if run._handle is handle]


def meters_of(config: RunnableConfig) -> list["Meter"]:
    """The meters of the open runs whose leases the config holds, the innermost last."""
    held = config["configurable"].values()
    tokens = {value for value in held if type(value) is int}
    return [run._meter for run in _open_runs() if run._lease.token in tokens]


def streaming_state(handle: RunContext) -> RunState | None:
    """The run state of a graph that is still running in one of this session's `with` blocks."""
    running = (run for run in _own_runs(handle) if not run._progress.idle.is_set())
    return next((run._lease.run_state for run in running), None)


def _stopping(trees: Trees, handle: RunContext) -> Steps[bool]:
    if token := (yield from lease.holder(trees, handle.session_id, handle.caller)):
        yield from lease.stop(trees, handle.session_id, token)
    return bool(token)


def stop(trees: Trees, handle: RunContext) -> bool:
    return complete(_stopping(trees, handle))


async def astop(trees: Trees, handle: RunContext) -> bool:
    return await acomplete(_stopping(trees, handle))


def edit(trees: Trees, handle: RunContext, work: Work[T], calls: PendingCalls | None = None) -> T:
    """Change the conversation, which only the run that has the lease may do meanwhile."""
    name, token = handle.session_id, _token_inside(trees, handle)
    caller, waits = replace(handle.caller, lease=token), list[int]()

    def guarded(tree: Tree) -> T:
        if tree.session.lease == token:
            return work(tree)
        if not waits and not lease.is_live(tree):
            # The lease has expired. `holder` revokes it, unless its run is still there.
            raise NotYetError(lambda: waits.append(complete(lease.holder(trees, name, caller))))
        raise SessionBusyError(
            f"Session {name!r} is running. Wait for the run to end, or call session.stop()."
        )

    return trees.write(name, guarded, caller, calls=calls)


def _token_inside(trees: Trees, handle: RunContext) -> int:
    """The lease's token if the caller is inside a run of the session, else 0.

    Inside are the run's nodes and tools, and the `with` block when it uses the same `Session`.
    """
    ambient: int = ensure_config()["configurable"].get(lease_key(trees, handle.session_id), 0)
    return lease.presented(ambient or next((run._lease.token for run in _own_runs(handle)), 0))
