"""A call's record, before it is stored and as it is stored.

A record names its messages by the digests of their bodies, and only those that the call before it
lacked. What many calls share, such as a prompt, is a *part*, which is stored once.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from langchain_core.messages import BaseMessage, SystemMessage

from langchain_session_memory.messages import calls_of, is_summary, readable, readable_call
from langchain_session_memory.times import now
from langchain_session_memory.tree.bodies import Body
from langchain_session_memory.tree.window import WindowItem
from langchain_session_memory.view.forms import Style
from langchain_session_memory.view.tokens import number_of

Purpose = Literal["answer", "summary"]
PrefixChange = Literal[
    "tools", "prompt", "compaction", "truncation", "unload", "edit", "branch", "model"
]
TOKEN_PARTS = ("system", "tools", "summary", "messages")
Delta = list[Any]
"""Each item is a body's digest, or the start and the end of a slice of the list before."""


@dataclass
class Call:
    purpose: Purpose
    line: int
    """Calls of one line follow each other. The conversation's is 0, and a subagent has its own."""
    epoch: int
    last_node: int
    bodies: Sequence[Body]
    tokens: list[int]
    prompt: str | list[Any]
    """The frozen prompt, or for a summary the frame of its prompt."""
    asked: str | None = None
    """The name of the model that was asked. The answer may give a fuller one."""
    forms: Sequence[int] = ()
    digests: Sequence[int] = (0,)
    tools: int = 0
    system: SystemMessage | None = None
    notes: Mapping[int, str] = field(default_factory=dict)
    style: Style | None = None
    answer: BaseMessage | None = None
    is_open: bool = False
    """Whether its answer, or the part of one that a stop leaves, is still to come."""
    continued: Sequence[BaseMessage] = ()
    """Messages that a later middleware sent after `bodies`, to have the model go on from them."""
    created_at: int = field(default_factory=now)


class Setup(NamedTuple):
    """The part that holds what seldom changes from call to call. It is stored by position."""

    purpose: Purpose
    asked: str | None
    model: str | None
    usage_shape: Any
    tools: int
    system: int
    prompt: int
    notes: list[list[int]]
    """Each a message's index and a part's digest."""
    style: list[Any] | None

    def texts(self) -> list[int]:
        """The digests of the parts that hold the call's own text."""
        return list(filter(None, [self.system, self.prompt, *(note for _, note in self.notes)]))


class CallData(NamedTuple):
    """What a row of `sm_calls` holds. It is stored by position."""

    setup: int
    line: int
    base: int
    """The number of the call that `bodies` and `same_forms` refer to, or 0."""
    bodies: Delta
    same_forms: int
    forms: str
    """The forms after those that are the same as the base's, a character each."""
    length: int
    digest: int
    last_node: int
    message_id: str | None
    usage: list[Any]
    tokens: list[int]
    prefix_change: PrefixChange | None


def line_of(ns: str, items: Sequence[WindowItem]) -> int:
    """A subgraph's namespace is new for each task, so its line goes by its first message."""
    first = next((item.body.id for item in items if item.body.role != "system"), None)
    return number_of([re.sub(r":[^|]*", "", ns), first]) % 2**32 if ns else 0


def shared(one: str, other: str) -> int:
    """How many characters two texts have in common at their start."""
    if other.startswith(one):
        return len(one)
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, len(other))


def delta_of(old: Sequence[str], new: Sequence[str]) -> Delta:
    if old and new[: len(old)] == old:
        return [[0, len(old)], *new[len(old) :]]
    places = dict(zip(reversed(old), reversed(range(len(old))), strict=True))
    delta: Delta = []
    end = len(old)
    for digest in new:
        if end < len(old) and old[end] == digest:
            delta[-1][1] = end = end + 1
        elif digest in places:
            delta.append([places[digest], end := places[digest] + 1])
        else:
            delta.append(digest)
            end = len(old)
    return delta


def applied(old: Sequence[str], delta: Delta) -> list[str]:
    new: list[str] = []
    for item in delta:
        new += [item] if isinstance(item, str) else old[item[0] : item[1]]
    return new


def without_numbers(usage: Any, numbers: list[Any]) -> Any:
    """The shape of a usage report, whose names take ten times the room of its numbers."""
    if isinstance(usage, dict):
        return {name: without_numbers(value, numbers) for name, value in usage.items()}
    return numbers.append(usage)


def with_numbers(shape: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(shape, dict):
        return {name: with_numbers(value, numbers) for name, value in shape.items()}
    return next(numbers)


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
