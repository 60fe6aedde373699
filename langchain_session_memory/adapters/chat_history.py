"""LangChain's chat history interface. Only this module imports it, as core 2.0 removes it."""

from collections.abc import Sequence

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage

from langchain_session_memory.concurrency import twin
from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.session.session import Session


class SessionChatHistory(BaseChatMessageHistory):
    """A session's current branch, compacted."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.user_id = session.user_id
        """`memory.prompt()` finds the user here when a chain's config names none."""

    @property
    def messages(self) -> list[BaseMessage]:
        return self.session.history()

    @messages.setter
    def messages(self, messages: list[BaseMessage]) -> None:
        raise InvalidInputError("messages cannot be assigned. Use add_messages() or clear().")

    async def aget_messages(self) -> list[BaseMessage]:
        return await self.session.ahistory()

    def add_messages(self, messages: Sequence[BaseMessage]) -> None:
        self.session.append(list(messages))

    def clear(self) -> None:
        self.session.clear()

    aadd_messages = twin(add_messages)
    aclear = twin(clear)
