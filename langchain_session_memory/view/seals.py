"""Which answers still follow the very request that produced them.

An answer's signed thinking, its response id and its reported token count hold for one request. A
*seal* is the digest of that request with the answer. The three are used while the seal matches.
After an erasure, so are reasoning and a model provider's summary, unless the answer is newer.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import reduce
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import ERASED, SUMMARY
from langchain_session_memory.tree.bodies import Body
from langchain_session_memory.tree.window import WindowItem
from langchain_session_memory.view.forms import STALE, UNBOUND, WAS_ERASED, Style, as_flagged
from langchain_session_memory.view.model_rules.content import (
    counts_request,
    unbound,
    without_reasoning,
)
from langchain_session_memory.view.tokens import followed_by, message_digest, number_of
from langchain_session_memory.view.view import MeasuredView, Shown

# Beside its seals, an answer may have these facts stored, each under its name plus this number.
_EPOCH, _SIZE = 2, 3
_RECENT_MESSAGES = 64
_TEMPLATE_TOKENS = 100
"""What a chat template may add to a request of any size."""
_MAX_SCALE = 4

LookUp = Callable[[list[int]], Mapping[int, int | None]]
"""Gives what is stored under these names."""


class Preamble(NamedTuple):
    """What a request holds before its messages."""

    digest: int
    """Of the model's client, the tools and the system message."""
    empty: bool
    epoch: int = 0
    """The session's epoch, which each erasure changes. 0 if nothing was ever erased."""


AS_IS = Preamble(0, empty=True)
"""The preamble of a history or a state, which a program sends with whatever it likes."""


class Traits(NamedTuple):
    digest: int
    name: int
    """Tells an answer from all others. 0 for one that has nothing to seal."""
    bound: bool
    """Whether it holds signed thinking or a response id."""
    input_tokens: int
    erased: bool
    reasons: bool
    """Whether it holds other reasoning, or a model provider's summary."""


class SealedView(NamedTuple):
    messages: list[BaseMessage]
    forms: list[int]
    """One for each placed message, with its flags."""
    digests: list[int]
    """The digest of the first 0, 1, 2, ... messages."""
    reported: tuple[int, int] | None
    """The index of a placed answer, and the model provider's count of all that is before it."""


def correction(view: MeasuredView, reported: tuple[int, int] | None, overhead: int = 0) -> int:
    """How much more the model provider counts than we do, as far as it has said."""
    if reported is None or reported[0] < (view.read_from or 0):
        return 0
    index, theirs = reported
    ours = overhead + sum(view.shown.tokens[:index])
    # A much lower count has left something out, as Ollama's does with what it had cached.
    return theirs - ours if 4 * theirs >= ours else 0


def scale_of(
    view: MeasuredView, reported: tuple[int, int] | None, overhead: int, look_up: LookUp
) -> float:
    """How many of the model's tokens one of ours makes, for a model that refuses nothing.

    Unlike a correction, this also holds for a request that is cut in another way than the last.
    """
    recent = (traits(item.body) for item in view.placed.items[-_RECENT_MESSAGES:])
    answers = [answer for answer in recent if answer.input_tokens]
    sizes = look_up([size_name(answer) for answer in answers])
    counts = [(a.input_tokens, ours) for a in answers if (ours := sizes.get(size_name(a)))]
    if reported:
        counts.append((reported[1], max(overhead + sum(view.shown.tokens[: reported[0]]), 1)))
    # A count may leave out what the server had cached, and a small one says little about a large.
    large = max((theirs for theirs, _ in counts), default=0) / 2
    telling = [count for count in counts if count[0] >= large] + counts[-1:]
    scale = max(((theirs - _TEMPLATE_TOKENS) / ours for theirs, ours in telling), default=1)
    # Rounding keeps the cut in one place from call to call.
    return min(max(math.ceil(10 * scale) / 10, 1), _MAX_SCALE)


def latest_count(items: Sequence[WindowItem]) -> tuple[int, int] | None:
    """The index of the last answer that reports a count, and that count, valid or not."""
    answers = (index for index in reversed(range(len(items))) if items[index][0].role == "ai")
    counts = ((index, traits(items[index][0]).input_tokens) for index in answers)
    return next((found for found in counts if found[1]), None)


def traits_of(message: BaseMessage) -> Traits:
    digest, answer = message_digest(message), message.type == "ai"
    free = unbound(message) if answer else message
    bound, reasons = free is not message, answer and without_reasoning(free) is not free
    usage = getattr(message, "usage_metadata", None) or {}
    count = usage.get("input_tokens") or 0 if counts_request(message) else 0
    name = number_of([digest, message.id]) if bound or reasons or count else 0
    return Traits(digest, name, bound, count, message.content == ERASED, reasons)


def traits(body: Body) -> Traits:
    known: Traits | None = body.memo.get(Traits)
    return known or body.memo.setdefault(Traits, traits_of(body.message()))


def seal_name(answer: Traits, preamble: Preamble) -> int:
    """A chain's answer has two seals: one for the history, and one for the view made of that."""
    return answer.name + (preamble.digest == AS_IS.digest)


def size_name(answer: Traits) -> int:
    """The name under which our own count of the answer's request is stored."""
    return answer.name + _SIZE


def request_digest(digest: int, preamble: Preamble) -> int:
    return followed_by(digest, preamble.digest)


def seals_of(digest: int, answer: Traits, preamble: Preamble) -> dict[int, int]:
    """What to store for an answer, by name. `digest` is that of the messages that were sent."""
    if not answer.name:
        return {}
    seal = followed_by(request_digest(digest, preamble), answer.digest)
    epoch = {answer.name + _EPOCH: preamble.epoch} if answer.reasons and preamble.epoch else {}
    return {seal_name(answer, preamble): seal, **epoch}


def place_name(items: Sequence[WindowItem]) -> int:
    """The name under which a request's digest waits for an answer that we have not seen."""
    return reduce(followed_by, (traits(item[0]).digest for item in items), 1)


class Sealer:
    """Walks a view, and unbinds each answer whose seal does not match.

    An answer with no seal is trusted only where nothing before it can have changed.
    """

    def __init__(self, preamble: Preamble, style: Style | None) -> None:
        self._preamble, self._style = preamble, style
        self._forms: list[int] = []
        self._flagged: list[int] = []
        self._marks: list[tuple[int | None, int | None]] = []
        self._digests, self._untouched, self._parent = [0], preamble.empty, 0
        self._reported: tuple[int, int] | None = None

    def after(
        self,
        items: Sequence[WindowItem],
        in_forms: Sequence[BaseMessage],
        shown: Sequence[Shown],
        forms: list[int],
        look_up: LookUp,
    ) -> tuple["Sealer", SealedView]:
        """The view, and a sealer that has walked it. What this one has walked is not walked again.

        `items` start with those that it has walked.
        """
        # A message that a repair has made or changed is marked by its digest, any other by None.
        marks = [
            (
                index,
                None
                if index is not None and message is in_forms[index]
                else message_digest(message),
            )
            for index, message in shown
        ]
        goes_on = (
            marks[: len(self._marks)] == self._marks and forms[: len(self._forms)] == self._forms
        )
        new = copy(self) if goes_on else Sealer(self._preamble, self._style)
        walked, start = len(new._marks), len(new._forms)
        new._flagged, new._digests = new._flagged + forms[start:], list(new._digests)
        new._marks, new._forms = marks, list(forms)

        answers = [traits(item[0]) for item in items[start:] if item[0].role == "ai"]
        wanted = [a for a in answers if a.input_tokens][-1:] + [a for a in answers if a.bound]
        doubted = [a for a in answers if a.reasons and self._preamble.epoch]
        names = [seal_name(answer, self._preamble) for answer in wanted + doubted]
        seals = look_up(names + [answer.name + _EPOCH for answer in doubted])
        for place in range(walked, len(shown)):
            index, digest = marks[place]
            if index is None:
                new._untouched = False
            else:
                digest = new._step(place, index, items[index], shown[place][1], digest, seals)
            new._digests.append(followed_by(new._digests[-1], digest or 0))
        flagged = new._flagged
        messages = [
            as_flagged(m, flagged[i]) if i is not None and flagged[i] else m for i, m in shown
        ]
        return new, SealedView(messages, flagged, new._digests, new._reported)

    def _step(
        self,
        place: int,
        index: int,
        item: WindowItem,
        message: BaseMessage,
        repaired: int | None,
        seals: Mapping[int, int | None],
    ) -> int:
        """Returns the digest of the message as it is sent."""
        own, form = traits(item.body), self._forms[index]
        digest = repaired or (
            _digest(item.body, message, (form, self._style)) if form else own.digest
        )
        if own.erased:
            self._flagged[index] |= WAS_ERASED
        if self._untouched:
            in_place = index == place and not item.revision and item.parent in (0, self._parent)
            is_own = digest == own.digest and not own.erased and item.body.role != SUMMARY
            self._untouched, self._parent = in_place and is_own, item.seq
        if not own.name:
            return digest
        stored = seals.get(seal_name(own, self._preamble))
        expected = followed_by(request_digest(self._digests[-1], self._preamble), digest)
        if self._untouched if stored is None else stored == expected:
            self._reported = (index, own.input_tokens) if own.input_tokens else self._reported
            return digest
        epoch = self._preamble.epoch
        if own.reasons and epoch and seals.get(own.name + _EPOCH) != epoch:
            self._flagged[index] |= STALE
            # Later answers have read this reasoning, so their seals must stop matching too.
            return followed_by(digest, STALE)
        if own.bound:
            self._flagged[index] |= UNBOUND
            key, message = (form | UNBOUND, self._style), unbound(message)
            return message_digest(message) if repaired else _digest(item.body, message, key)
        return digest


def _digest(body: Body, message: BaseMessage, key: tuple[int, Style | None]) -> int:
    known: int | None = body.memo.get(key)
    return known or body.memo.setdefault(key, message_digest(message))
