"""Messages between their stored form and AG-UI's."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from ag_ui.core import Message
from ag_ui_langgraph.utils import agui_messages_to_langchain, langchain_messages_to_agui
from langchain_core.messages import BaseMessage, ToolMessage

from ...concurrency import in_worker
from ...errors import InvalidInputError
from ...messages import calls_of, content_text, is_summary, kind_of
from ...session.appending import to_message
from ...session.session import Session
from ...validation import check_id


def for_client(messages: Iterable[BaseMessage]) -> list[Message]:
    shown: list[Any] = []
    for message in (message for message in messages if kind_of(message) != "chat"):
        shown += langchain_messages_to_agui([message])
        if kind_of(message) != "human":  # The converter keeps only the first block of text.
            is_answer = kind_of(message) == "ai"
            shown[-1].content = str(message.text) if is_answer else content_text(message.content)
    return shown


async def snapshot_of(session: Session, held: Sequence[Any]) -> list[Message]:
    """The transcript, and the results in the graph's messages of a step that has not ended."""
    transcript = await session.atranscript()
    has_open_calls = bool(transcript and calls_of(transcript[-1]))
    results = takewhile(lambda m: isinstance(m, ToolMessage), reversed(held))
    finished = [*results][::-1] if has_open_calls else []
    return await in_worker(partial(for_client, [*transcript, *finished]))


def from_client(messages: Sequence[Message]) -> list[BaseMessage]:
    """The conversation in a request, without system messages, which any user could type."""
    said = [message for message in messages if message.role in ("user", "assistant", "tool")]
    asked = Counter(message.id for message in said if message.role == "user")
    for name in (name for name, count in asked.items() if count > 1):
        raise InvalidInputError(f"Two user messages have the id {name!r:.80}.")
    for message in said:
        check_id(message.id, "message id")
    try:
        converted = agui_messages_to_langchain(said)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"A message cannot be read: {error}") from error
    # Some pages add an empty answer, to draw while they wait.
    kept = (m for m in converted if m.type != "ai" or m.content or calls_of(m))
    return [to_message(message) for message in kept if not is_summary(message)]


def reads_as(sent: BaseMessage, stored: BaseMessage) -> bool:
    """Whether a question that a client sent is the stored one, as far as AG-UI can hold that."""
    if sent.content == stored.content:
        return True
    shown = for_client([stored])
    forms = (*shown, *for_client(agui_messages_to_langchain(shown)))
    return any(form.content == for_client([sent])[0].content for form in forms)
