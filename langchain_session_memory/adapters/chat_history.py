"""LangChain's chat history interface. Only this module imports it, as core 2.0 removes it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage
from langchain_core.runnables import ensure_config

from ..calls.pending import Listing
from ..concurrency import in_worker, twin
from ..errors import InvalidInputError, NotFoundError
from ..owners import owner_of
from ..runs.context import caller_of
from ..runs.state import RunState, store_new_session
from ..session.parts import Parts
from ..session.session import Session


class SessionChatHistory(BaseChatMessageHistory):
    """A session's current branch, compacted. In a chain it acts for the user of that run."""

    def __init__(self, parts: Parts, session: Session) -> None:
        self._parts, self.id = parts, session.id
        self._listing: list[Listing] = []
        # `memory.prompt()` finds the chain's session, user and run state in these three.
        self.session, self.user_id, self.run_state = session, session.user_id, RunState()

    @property
    def messages(self) -> list[BaseMessage]:
        with self._admitted() as session:
            return session.history()

    @messages.setter
    def messages(self, messages: list[BaseMessage]) -> None:
        raise InvalidInputError("messages cannot be assigned. Use add_messages() or clear().")

    async def aget_messages(self) -> list[BaseMessage]:
        return await in_worker(lambda: self.messages, session=self.id)

    def add_messages(self, messages: Sequence[BaseMessage]) -> None:
        with self._admitted() as session:
            session.append(list(messages))
        # A chain's run ends here, and the next may use this object again.
        self.run_state = RunState()

    def clear(self) -> None:
        with self._admitted() as session:
            session.clear()

    @contextmanager
    def _admitted(self) -> Iterator[Session]:
        config, name = ensure_config(), self.session.id
        in_chain = config["configurable"].get("message_history") is self
        caller = caller_of(
            config, self._parts.trees, name, owner_of(self.user_id, self.session.groups)
        )
        if in_chain and not caller.run_state:
            caller = replace(caller, run_state=self.run_state)
        try:
            yield Session(self._parts, name, caller, self._listing)
            if caller.run_state is self.run_state and self.run_state.seen is None:
                # A new session is stored now, so that a deletion during the first turn finds it.
                store_new_session(self._parts.trees, name, caller)
        except NotFoundError:
            self.run_state = RunState()
            raise

    aadd_messages = twin(add_messages)
    aclear = twin(clear)
