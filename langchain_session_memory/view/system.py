"""The system message: the user's own, followed by the frozen prompt."""

from langchain_core.messages import BaseMessage, SystemMessage


def with_prompt(
    own: SystemMessage | None, prompt: str, view: list[BaseMessage]
) -> tuple[SystemMessage | None, list[BaseMessage]]:
    """The system message and the messages after it. The user's own may be the first of `view`."""
    if prompt and own is None and view and isinstance(view[0], SystemMessage):
        own, view = view[0], view[1:]
    return _extended(own, prompt) if prompt else own, view


def _extended(own: SystemMessage | None, prompt: str) -> SystemMessage:
    if own is None or not own.content:
        return SystemMessage(prompt)
    if isinstance(own.content, str):
        return own.model_copy(update={"content": f"{own.content}\n\n{prompt}"})
    # A bare string among content blocks would be dropped by Anthropic's caching middleware.
    return own.model_copy(update={"content": [*own.content, {"type": "text", "text": prompt}]})
