"""Which answers still follow the very request that produced them.

An answer's signed thinking, its response id and its reported token count hold for one request. A
*seal* is the digest of that request with the answer. The three are used while the seal matches.
After an erasure, so are reasoning and a model provider's summary, unless the answer is newer.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from ..messages import ERASED, SUMMARY
from ..tree.bodies import Body
from ..tree.window import WindowItem
from .forms import STALE, UNBOUND, WAS_ERASED, Style, as_flagged
from .model_rules import content
from .tokens import followed_by, message_digest, number_of
from .view import MeasuredView, Rendered

# What is stored for an answer is named by the answer's name plus one of these numbers: the seal of
# a view, that of a history, the session's epoch when it was made, and our count of its request.
_VIEW, _HISTORY, _EPOCH, SIZE = range(4)
_RECENT_MESSAGES, _RECENT_COUNTS = 64, 16
_TEMPLATE_TOKENS = 100
"""What a chat template may add to a request of any size."""
_MAX_SCALE = 4

LookUp = Callable[[list[int]], Mapping[int, int | None]]
"""Gives what is stored under these names."""
Reported = tuple[int, int] | None
"""The index of a placed answer, and the model provider's count of all that is before it."""


class Traits(NamedTuple):
    """What sealing needs to know of a message."""

    digest: int = 0
    name: int = 0
    """A number that tells an answer from all others. 0 for one that has nothing to seal."""
    bound: bool = False
    """Whether it holds signed thinking or a response id."""
    reasons: bool = False
    """Whether it holds other reasoning, or a model provider's summary."""
    input_tokens: int = 0
    erased: bool = False

    @classmethod
    def of(cls, message: BaseMessage) -> "Traits":
        digest, is_answer = message_digest(message), message.type == "ai"
        free = content.unbound(message) if is_answer else message
        bound = free is not message
        reasons = is_answer and content.without_reasoning(free) is not free
        usage = getattr(message, "usage_metadata", None) or {}
        count = usage.get("input_tokens") or 0 if content.counts_request(message) else 0
        name = number_of([digest, message.id]) if bound or reasons or count else 0
        return cls(digest, name, bound, reasons, count, message.content == ERASED)


def traits(body: Body) -> Traits:
    known: Traits | None = body.memo.get(Traits)
    return known or body.memo.setdefault(Traits, Traits.of(body.message()))


class Preamble(NamedTuple):
    """What a request holds before its messages."""

    digest: int
    """A digest of the model's client, the tools and the system message. It is 0 for a history or
    a state, which a program sends with whatever it likes."""
    empty: bool
    epoch: int
    """The session's epoch, which each erasure changes. 0 if nothing was ever erased."""

    def seal_name(self, answer: Traits) -> int:
        """The name of an answer's seal. In a chain it has two: for the history and for its view."""
        return answer.name + (_VIEW if self.digest else _HISTORY)

    def seals(self, sent: int, answer: Traits) -> dict[int, int]:
        """What to store for an answer, by name. `sent` is the digest of the request's messages."""
        if not answer.name:
            return {}
        seal = followed_by(followed_by(sent, self.digest), answer.digest)
        epoch = {answer.name + _EPOCH: self.epoch} if answer.reasons and self.epoch else {}
        return {self.seal_name(answer): seal, **epoch}


class SealedView(NamedTuple):
    messages: list[BaseMessage]
    forms: list[int]
    """The form of each placed message, with its flags."""
    digests: list[int]
    """The digest of the first 0, 1, 2, ... messages."""
    reported: Reported


def sealed(
    items: Sequence[WindowItem],
    view: Rendered,
    forms: Sequence[int],
    style: Style | None,
    preamble: Preamble,
    look_up: LookUp,
) -> SealedView:
    """The view, in which each answer whose seal does not match is unbound.

    An answer with no seal is trusted only where nothing before it can have changed.
    """
    messages, flagged, digests = list(view.messages), list(forms), [0]
    owns = [Traits() if index is None else traits(items[index].body) for index in view.origins]

    def digest_at(place: int, index: int | None) -> int:
        if index is None or view.messages[place] is not view.unrepaired[index]:
            return message_digest(messages[place])
        memo, key = items[index].body.memo, (flagged[index], style)
        known: int | None = memo.get(key)
        return known or memo.setdefault(key, message_digest(messages[place]))

    sent = [own.digest for own in owns]
    for place, index in enumerate(view.origins):
        if index is None or forms[index] or messages[place] is not view.unrepaired[index]:
            sent[place] = digest_at(place, index)
    trusted = _untouched(items, view.origins, sent) if preamble.empty else 0

    counted = [place for place, own in enumerate(owns) if own.input_tokens][-_RECENT_COUNTS:]
    doubted = [own for own in owns if own.reasons] if preamble.epoch else []
    checked = [own for own in owns if own.bound] + doubted + [owns[p] for p in counted]
    seals = look_up([*map(preamble.seal_name, checked), *(own.name + _EPOCH for own in doubted)])

    def matches(place: int) -> bool:
        if (seal := seals.get(preamble.seal_name(owns[place]))) is None:
            return place < trusted
        return seal == followed_by(followed_by(digests[place], preamble.digest), sent[place])

    for place, (index, own, digest) in enumerate(zip(view.origins, owns, sent, strict=True)):
        if index is not None and own.erased:
            flagged[index] |= WAS_ERASED
        predates_erasure = (
            own.reasons and preamble.epoch and seals.get(own.name + _EPOCH) != preamble.epoch
        )
        if index is not None and (own.bound or predates_erasure) and not matches(place):
            flagged[index] |= STALE if predates_erasure else UNBOUND
            messages[place] = as_flagged(messages[place], flagged[index])
            # Later answers have read what is left out, so their seals must stop matching too.
            digest = followed_by(digest, STALE) if predates_erasure else digest_at(place, index)
        digests.append(followed_by(digests[-1], digest))

    for place in reversed(counted):
        if (index := view.origins[place]) is not None and matches(place):
            return SealedView(messages, flagged, digests, (index, owns[place].input_tokens))
    return SealedView(messages, flagged, digests, None)


def _untouched(items: Sequence[WindowItem], origins: list[int | None], sent: list[int]) -> int:
    """How many messages at the start of the view are just as they were said, with none missing."""
    parent = 0
    for place, (item, index, digest) in enumerate(zip(items, origins, sent, strict=False)):
        own = traits(item.body)
        in_place = index == place and not item.revision and item.parent in (0, parent)
        if not in_place or digest != own.digest or own.erased or item.body.role == SUMMARY:
            return place
        parent = item.seq
    return min(len(items), len(origins))


def latest_count(items: Sequence[WindowItem]) -> Reported:
    """The count of the last answer that reports one, whether or not its seal matches."""
    answers = (index for index in reversed(range(len(items))) if items[index].body.role == "ai")
    counts = ((index, traits(items[index].body).input_tokens) for index in answers)
    return next((found for found in counts if found[1]), None)


def correction(view: MeasuredView, reported: Reported, overhead: int = 0) -> int:
    """How much more the model provider counts than we do, as far as it has said."""
    if reported is None or reported[0] < (view.read_from or 0):
        return 0
    index, theirs = reported
    ours = overhead + sum(view.counts[:index])
    # A much lower count has left something out, as Ollama's does with what it had cached.
    return theirs - ours if 4 * theirs >= ours else 0


def scale_of(view: MeasuredView, reported: Reported, overhead: int, look_up: LookUp) -> float:
    """How many of the model's tokens one of ours makes, for a model that refuses nothing.

    Unlike a correction, this also holds for a request that is cut in another way than the last.
    """
    recent = (traits(item.body) for item in view.placed.items[-_RECENT_MESSAGES:])
    answers = [answer for answer in recent if answer.input_tokens]
    sizes = look_up([answer.name + SIZE for answer in answers])
    counts = [(a.input_tokens, ours) for a in answers if (ours := sizes.get(a.name + SIZE))]
    if reported:
        counts.append((reported[1], max(overhead + sum(view.counts[: reported[0]]), 1)))
    # A count may leave out what the server had cached, and a small one says little about a large.
    large = max((theirs for theirs, _ in counts), default=0) / 2
    telling = [count for count in counts if count[0] >= large] + counts[-1:]
    scale = max(((theirs - _TEMPLATE_TOKENS) / ours for theirs, ours in telling), default=1)
    # Rounding keeps the cut in one place from call to call.
    return min(max(math.ceil(10 * scale) / 10, 1), _MAX_SCALE)
