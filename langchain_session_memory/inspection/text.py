"""A message as a person reads it."""

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import block_text, full_text, role_of


def speaker(message: BaseMessage) -> str:
    role = getattr(message, "role", None) or role_of(message)
    return f"{role} ({message.name})" if message.name else str(role)


def readable(message: BaseMessage) -> str:
    """The message's text and tool calls, after a note for each content block without text."""
    content = message.content if isinstance(message.content, list) else []
    notes = [
        f"[{block.get('type')}]"
        for block in content
        if isinstance(block, dict) and block.get("type") != "text" and not block_text(block)
    ]
    return "\n".join(filter(None, [" ".join(notes), full_text(message)]))
