"""Which answers still follow the very request that produced them.

An answer's signed thinking, its response id and its reported token count hold for one request. A
*seal* is the digest of that request with the answer. The three are used while the seal matches.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from langchain_session_memory.messages import ERASED, SUMMARY
from langchain_session_memory.tree.body import Body
from langchain_session_memory.tree.window import WindowItem
from langchain_session_memory.view.digests import digest_of, followed_by, number_of
from langchain_session_memory.view.forms import UNBOUND, WAS_ERASED, WHOLE, Style
from langchain_session_memory.view.model_rules.pairs import unusual_blocks
from langchain_session_memory.view.model_rules.thinking import unbound
from langchain_session_memory.view.view import MeasuredView, Shown


class Preamble(NamedTuple):
    """What a request holds before its messages."""

    digest: int
    """Of the model's client, the tools and the system message."""
    empty: bool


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
    if reported is None:
        return 0
    index, theirs = reported
    ours = overhead + sum(view.shown.tokens[:index])
    # A much lower count has left something out, as Ollama's does with what it had cached.
    return theirs - ours if 4 * theirs >= ours else 0


def latest_count(items: Sequence[WindowItem]) -> tuple[int, int] | None:
    """The index of the last answer that reports a count, and that count, valid or not."""
    answers = (index for index in reversed(range(len(items))) if items[index][0].role == "ai")
    counts = ((index, traits(items[index][0]).input_tokens) for index in answers)
    return next((found for found in counts if found[1]), None)


def traits_of(message: BaseMessage) -> Traits:
    digest, answer = digest_of(message), message.type == "ai"
    bound = answer and unbound(message) is not message
    usage = getattr(message, "usage_metadata", None) or {}
    # While server tools run the model reads the request several times, and the count is the sum.
    serves = any(str(b.get("type")).endswith("_result") for b in unusual_blocks(message.content))
    count = 0 if serves else usage.get("input_tokens") or 0
    name = number_of([digest, message.id]) if bound or count else 0
    return Traits(digest, name, bound, count, message.content == ERASED)


def traits(body: Body) -> Traits:
    known: Traits | None = body.memo.get(Traits)
    return known or body.memo.setdefault(Traits, traits_of(body.message()))


def seal_name(answer: Traits, preamble: Preamble) -> int:
    """A chain's answer has two seals: one for the history, and one for the view made of that."""
    return answer.name + (preamble == AS_IS)


def request_digest(digest: int, preamble: Preamble) -> int:
    return followed_by(digest, preamble.digest)


def seal(digest: int, answer: Traits, preamble: Preamble) -> int:
    """`digest` is that of the messages that were sent."""
    return followed_by(request_digest(digest, preamble), answer.digest)


def place_name(items: Sequence[WindowItem]) -> int:
    """The name under which a request's digest waits for an answer that we have not seen."""
    return reduce(followed_by, (traits(item[0]).digest for item in items), 1)


def seal_names(items: Sequence[WindowItem], preamble: Preamble) -> list[int]:
    """The seals that `sealed` asks for: all that bind, and that of the latest count."""
    answers = [traits(item[0]) for item in items if item[0].role == "ai"]
    counted = [answer for answer in answers if answer.input_tokens][-1:]
    return [seal_name(answer, preamble) for answer in (*counted, *(a for a in answers if a.bound))]


def sealed(
    items: Sequence[WindowItem],
    in_forms: Sequence[BaseMessage],
    shown: Sequence[Shown],
    forms: Sequence[int],
    style: Style | None,
    preamble: Preamble,
    seals: Mapping[int, int | None],
) -> SealedView:
    """The view, in which each answer whose seal does not match is unbound.

    An answer with no seal is trusted only where nothing before it can have changed.
    """
    messages, flagged, digests, reported = [], list(forms), [0], None
    untouched, parent = preamble.empty, 0
    for place, (index, message) in enumerate(shown):
        if index is None:
            untouched, digest = False, digest_of(message)
        else:
            item, form = items[index], forms[index]
            own, plain = traits(item[0]), message is in_forms[index]
            if not plain:
                digest = digest_of(message)
            else:
                digest = _digest(item[0], message, (form, style)) if form else own.digest
            if own.erased:
                flagged[index] |= WAS_ERASED
            if untouched:
                in_place = index == place and not item.revision and item.parent in (0, parent)
                is_own = plain and form == WHOLE and not own.erased and item[0].role != SUMMARY
                untouched, parent = in_place and is_own, item.seq
            if own.name:
                stored = seals.get(seal_name(own, preamble))
                expected = followed_by(request_digest(digests[-1], preamble), digest)
                if untouched if stored is None else stored == expected:
                    reported = (index, own.input_tokens) if own.input_tokens else reported
                elif own.bound:
                    flagged[index] |= UNBOUND
                    message, key = unbound(message), (form | UNBOUND, style)
                    digest = _digest(item[0], message, key) if plain else digest_of(message)
        messages.append(message)
        digests.append(followed_by(digests[-1], digest))
    return SealedView(messages, flagged, digests, reported)


def _digest(body: Body, message: BaseMessage, key: tuple[int, Style | None]) -> int:
    known: int | None = body.memo.get(key)
    return known or body.memo.setdefault(key, digest_of(message))
