"""Turns the forms in which callers give messages into whole messages with ids."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.messages import (
    BaseMessage,
    MessageLikeRepresentation,
    RemoveMessage,
    convert_to_messages,
    message_chunk_to_message,
)
from langchain_core.prompt_values import PromptValue

from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.tree.tree import NODE_PREFIX
from langchain_session_memory.validation import check_id

Messages = MessageLikeRepresentation | Iterable[MessageLikeRepresentation] | PromptValue

_ROLES = ("human", "user", "ai", "assistant", "system", "developer")


def to_message(item: Any) -> BaseMessage:
    try:
        message = message_chunk_to_message(convert_to_messages([item])[0])
    except Exception as error:
        cause = str(error).partition("\n")[0][:300]
        raise InvalidInputError(f"{item!r:.80} is not a message: {cause}") from error
    if isinstance(message, RemoveMessage):
        raise InvalidInputError(
            "A RemoveMessage only works in a graph. Use checkout() to rewind, or erase()."
        )
    if message.id and check_id(message.id, "message id").startswith(NODE_PREFIX):
        raise InvalidInputError(f"The id {message.id!r} has the reserved prefix {NODE_PREFIX!r}.")
    return message


def to_messages(given: Any) -> list[BaseMessage]:
    """A message with no id gets one on a copy, so that the caller's object does not change."""
    if isinstance(given, PromptValue):
        given = given.to_messages()
    is_pair = isinstance(given, tuple) and len(given) == 2 and given[0] in _ROLES
    if is_pair or isinstance(given, str | BaseMessage | Mapping) or not isinstance(given, Iterable):
        given = [given]
    return [
        message if message.id else message.model_copy(update={"id": str(uuid.uuid4())})
        for message in map(to_message, given)
    ]
