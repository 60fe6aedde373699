"""The records of a summariser's calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from langchain_session_memory.calls.format import Call, line_of
from langchain_session_memory.calls.frames import frame_of
from langchain_session_memory.calls.pending import Work, pending_of
from langchain_session_memory.calls.watcher import Watcher, watching
from langchain_session_memory.checkpoints.save import Address
from langchain_session_memory.errors import CompactionError
from langchain_session_memory.run import PlacedMessages, RunContext
from langchain_session_memory.storage.times import now
from langchain_session_memory.store import Store
from langchain_session_memory.tree.window import WindowItem
from langchain_session_memory.view.tokens import Tokens

T = TypeVar("T")

OUTDATED = "Messages were erased or cleared while they were summarised."


class SummaryCalls:
    """The calls that make one summary, of these items among the placed messages."""

    def __init__(
        self,
        store: Store,
        run: RunContext,
        placed: PlacedMessages,
        items: Sequence[WindowItem],
        tokens: Tokens,
    ) -> None:
        self._store = store
        self._run, self._tokens, self._pending = run, tokens, pending_of(run.caller)
        bodies, line = [item.body for item in items], line_of(run.address.ns, placed.items)
        self._call = Call("summary", line, placed.epoch, placed.last_node, bodies, [], "")

    @contextmanager
    def asking(self, prompt: str, previous: str, model: str | None) -> Iterator[Watcher]:
        """Record what happens inside: a call for each answer of a model, or one with none."""
        # A long range takes several calls, and none may be sent what was erased in the meantime.
        epoch = self._store.read(self._run.session_id, lambda tree: tree.session.epoch)
        if epoch != self._call.epoch:
            raise CompactionError(OUTDATED)
        summary = self._tokens.text(previous)
        call = replace(
            self._call,
            prompt=frame_of(prompt, [body.message() for body in self._call.bodies]),
            tokens=[0, 0, summary, max(self._tokens.text(prompt) - summary, 0)],
            asked=model,
            created_at=now(),
        )
        with watching() as seen:
            try:
                yield seen
            finally:
                for answer in seen.answers or (None,):
                    self._pending.add(replace(call, answer=answer), self._run.address.ns)

    def save_with(self, work: Callable[..., T]) -> T | None:
        """Run `work` on the session if it is still stored, and save the records in that commit."""

        def write(both: Work[T | None]) -> T | None:
            return self._store.write_existing(self._run.session_id, both, self._run.caller)

        return self._pending.carried(work, write, Address(self._run.address.ns, ""))
