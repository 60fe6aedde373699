"""A summariser's prompt as a *frame*: its own words, around slices of the stored messages."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langchain_session_memory.calls.format import shared
from langchain_session_memory.messages import calls_of, is_summary, readable, readable_call

_PROBE = 24
"""A text is looked for by this many of its characters. A shorter one is not worth a reference."""


def frame_of(prompt: str, messages: Sequence[BaseMessage]) -> list[Any]:
    """Each item is text, or a text's number with the start and the end of a slice of it."""
    frame: list[Any] = []
    done = 0
    for number, text in enumerate(_texts(messages)):
        if len(text) < _PROBE or (at := prompt.find(text[:_PROBE], done)) < 0:
            continue
        size = shared(text, prompt[at : at + len(text)])
        frame += [prompt[done:at], [number, 0, size]]
        done = at + size
        # The summariser gets the start and the end of a long text.
        if size < len(text) and (at := prompt.find(text[-_PROBE:], done, done + len(text))) >= 0:
            end = at + _PROBE
            size = shared(text[::-1], prompt[done:end][::-1])
            frame += [prompt[done : end - size], [number, len(text) - size, len(text)]]
            done = end
    return [*frame, prompt[done:]]


def prompt_of(frame: Sequence[Any], messages: Sequence[BaseMessage]) -> str:
    texts = _texts(messages)
    return "".join(p if isinstance(p, str) else texts[p[0]][p[1] : p[2]] for p in frame)


def _texts(messages: Sequence[BaseMessage]) -> list[str]:
    texts = []
    for message in messages:
        text = readable(message, calls=[])
        texts += [text.partition("\n\n")[2] if is_summary(message) else text]
        texts += map(readable_call, calls_of(message))
    return texts
