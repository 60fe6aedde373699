"""The system message: the user's own, followed by the frozen prompt."""

from langchain_core.messages import BaseMessage, SystemMessage


def extended(own: BaseMessage | None, prompt: str) -> SystemMessage:
    if not isinstance(own, SystemMessage) or not own.content:
        return SystemMessage(prompt)
    if isinstance(own.content, str):
        return own.model_copy(update={"content": f"{own.content}\n\n{prompt}"})
    # A bare string among content blocks would be dropped by Anthropic's caching middleware.
    return own.model_copy(update={"content": [*own.content, {"type": "text", "text": prompt}]})
