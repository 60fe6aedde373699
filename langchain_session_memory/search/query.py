"""A query: its terms, its quoted phrases, and the snippet that it picks from a text."""

import re
from collections import Counter, deque
from dataclasses import dataclass

from langchain_session_memory.errors import InvalidInputError
from langchain_session_memory.index.analysis import tokens

MAX_QUERY_CHARS = 10_000
MAX_QUERY_TERMS = 64
SNIPPET_CHARS = 240
_PHRASE = re.compile('["“„«]([^"“”„«»]+)["”“»]')


@dataclass(frozen=True)
class Query:
    terms: list[str]
    phrases: list[str]

    @classmethod
    def parse(cls, text: str) -> "Query":
        if not isinstance(text, str):
            raise InvalidInputError(f"A query is text, not {type(text).__name__}.")
        text = text[:MAX_QUERY_CHARS]
        terms = dict.fromkeys(term for term, stop, _ in tokens(text, query=True) if not stop)
        return cls(list(terms)[:MAX_QUERY_TERMS], _PHRASE.findall(text))

    def phrase_terms(self) -> list[str]:
        """The phrases as the index would hold them, without their stop words."""
        return [_joined(phrase, stop_words=False) for phrase in self.phrases]

    def exact_matches(self, text: str) -> int:
        """How many of the phrases the text holds word for word."""
        whole = _joined(text, stop_words=True) if self.phrases else ""
        return sum(_joined(phrase, stop_words=True) in whole for phrase in self.phrases)

    def snippet(self, text: str, size: int = SNIPPET_CHARS) -> str:
        """One line, from the part of the text that has the most of the terms."""
        start = 0
        if len(text) > size:
            wanted, best = set(self.terms), 0
            near: deque[tuple[str, int]] = deque()
            counts: Counter[str] = Counter()
            for term, _, position in tokens(text):
                if term not in wanted:
                    continue
                near.append((term, position))
                counts[term] += 1
                while position - near[0][1] > size * 2 // 3:
                    counts -= Counter([near.popleft()[0]])
                if len(counts) > best:
                    best, start = len(counts), near[0][1]
                if best == len(wanted):
                    break
            start = max(0, min(start - size // 6, len(text) - size))
        line = " ".join(text[start : start + size].split())
        return "…" * (start > 0) + line + "…" * (start + size < len(text))


def _joined(text: str, *, stop_words: bool) -> str:
    words = (term for term, stop, _ in tokens(text, query=True) if stop_words or not stop)
    return f" {' '.join(words)} "
