"""From a message, an entry or a query to the terms that search compares."""

import hashlib
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise

import Stemmer
from langchain_core.messages import BaseMessage

from ..errors import InvalidInputError
from ..messages import ERASED, calls_of, kind_of, readable
from ..storage.codec import Codec
from ..storage.tables.blocks import EntryRow
from ..tree.bodies import Body
from ..tree.citations import FACT_LINE
from ..tree.tree import NODE_PREFIX

_ENGLISH = """
a about after again all also am an and any are as at be because been before being both but by can
could d did didn do does doesn doing don during each for from had has have having he her here hers
herself him himself his how i if in into is isn it its itself just ll m me more most my myself no
nor not now of on once only or other our ours ourselves own re s same she should so some such t than
that the their theirs them themselves then there these they this those through to too until ve very
was wasn we were what when where which while who whom whose why will with would you your yours
yourself yourselves
"""

_RUSSIAN = """
а без бы был была были было быть в вам вас во вот все всего вы где да для до его ее ей если есть еще
же за и из или им их к как какая какие какой когда кто ли меня мне мы на нам нас не него нее нет ни
них но ну о об он она они оно от по под почему при про с со так там тебе тебя то тоже только тут ты
у уже чем что чтобы эта эти это этого этой этом этот я
"""

STOP_WORDS = frozenset((_ENGLISH + _RUSSIAN).split())


MAX_CHARS = 1_000_000
MAX_TERMS = 50_000
"""The most terms that one text is indexed by, which bounds the size of a segment."""
_MAX_WORD = 100

# These scripts are indexed by character pairs: they have no spaces, or (Korean) attach particles.
_UNSPACED = (
    "\u0e01-\u0e4e\u1100-\u11ff\u3005\u3041-\u309f\u30a1-\u30fa\u30fc-\u30ff\u3130-\u318f"
    "\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
# \w leaves out soft hyphens, combining accents and vowel signs, and would split a word at them.
_POINTS = "\u00ad\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u064b-\u065f"
_MARKS = f"{_POINTS}\u0300-\u036f\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(f"([{_UNSPACED}]+)|(?:[^\\W_{_UNSPACED}]+|[{_MARKS}]+)+")
_ACCENT = re.compile(f"(?<!и)\u0306|[\u0300-\u0305\u0307-\u036f{_POINTS}]")
_UNACCENTED = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ı": "i", "æ": "ae", "œ": "oe"})
_ASCII_WORD = re.compile(f"([a-z0-9]{{1,{_MAX_WORD}}})[a-z0-9]*")
_HIGH_BYTES = bytes(range(128, 256)) * 2
_LANGUAGES = {"LATIN": "english", "CYRILLIC": "russian", "GREEK": "greek", "ARABIC": "arabic"}
# Threads can share a stemmer that has no cache, because stemming is one call that holds the GIL.
_STEMMERS = {script: Stemmer.Stemmer(name, 0) for script, name in _LANGUAGES.items()}

MAX_QUERY_CHARS = 10_000
MAX_QUERY_TERMS = 64
SNIPPET_CHARS = 240
# An order number or an error code, but not a year, an ordinal or an amount such as 5pm or 10k.
_CODE = re.compile(
    r"(?<![^\W_])(?!(?:(?:19|20)\d\ds?|\d{1,3}[a-z]{0,2})\b)(?=[A-Za-z]*\d)[A-Za-z\d]{3,}(?![^\W_])"
)
# A word with all that is joined to it, so that ORD-48151, OPS-17 or a UUID is one code.
_JOINED = re.compile(r"[A-Za-z\d]+(?:[-_./:][A-Za-z\d]+)*")
_NUMBERED = re.compile(r"[A-Za-z][-_]\d")
_PHRASE = re.compile('["“„«]([^"“”„«»]+)["”“»]')

RECALL_TOOLS = ("search_history", "read_message")
"""The calls and results of these tools only repeat other messages, so they are not indexed."""
_RECALLED = re.compile(rf"(Today is .*\n)?\[{NODE_PREFIX}\d+:\d+\] ")


def tokens(text: str, *, query: bool = False) -> Iterator[tuple[bytes, bool, int]]:
    """Each term, whether it is a stop word, and where it starts."""
    for match in _WORD.finditer(text, 0, MAX_CHARS):
        start = match.start()
        if match.lastindex is None:
            yield (*_term(match[0][:_MAX_WORD]), start)
            continue
        stretch = unicodedata.normalize("NFKC", match[0])
        for offset, pair in enumerate(pairwise(stretch)):
            yield (*_term("".join(pair)), start + offset)
        # Single characters are indexed too, so that a query of one character finds them.
        if not query or len(stretch) == 1:
            yield from ((*_term(char), start + offset) for offset, char in enumerate(stretch))


def terms(text: str) -> list[bytes]:
    """Return a text's terms, in order and without stop words."""
    return list(islice((term for term, stop in _all_terms(text) if not stop), MAX_TERMS))


def index_terms(text: str) -> tuple[list[bytes], set[bytes]]:
    """Return `terms`, and the terms of the stop words, which are indexed once for each text."""
    found, stop_words = list[bytes](), set[bytes]()
    for term, stop in _all_terms(text):
        if stop:
            stop_words.add(term)
        elif len(found) < MAX_TERMS:
            found.append(term)
    return found, stop_words


def _all_terms(text: str) -> Iterator[tuple[bytes, bool]]:
    if text.isascii():
        return map(_term, _ASCII_WORD.findall(text[:MAX_CHARS].lower()))
    return ((term, stop) for term, stop, _ in tokens(text))


def codes(text: str) -> list[str]:
    return _CODE.findall(text)


def searchable_text(body: Body) -> str:
    message = body.value if isinstance(body.value, BaseMessage) else body.message()
    text = readable(message, [c for c in calls_of(message) if c.get("name") not in RECALL_TOOLS])
    # A caller may save a result without its tool's name, so search results are known by form too.
    recalled = kind_of(message) == "tool" and (
        message.name in RECALL_TOOLS or _RECALLED.match(text) or FACT_LINE.match(text)
    )
    if recalled or message.content == ERASED:
        return ""
    return f"{message.name}: {text}" if message.name and text else text


def entry_content(codec: Codec, entry: EntryRow) -> str:
    return str(codec.load(entry.data, f"entry {entry.key!r} of sm_entries"))


def entry_text(codec: Codec, entry: EntryRow) -> str:
    """Return what a search reads of an entry."""
    return f"{entry.key}\n{entry_content(codec, entry)}"


@dataclass(frozen=True)
class Query:
    text: str
    terms: list[bytes]
    phrases: list[str]
    is_exact: bool
    """Whether it has only phrases and codes. Its codes are then among the phrases."""

    @classmethod
    def parse(cls, text: str) -> "Query":
        if not isinstance(text, str):
            raise InvalidInputError(f"A query is text, not {type(text).__name__}.")
        text = text[:MAX_QUERY_CHARS]
        phrases, rest = _PHRASE.findall(text), _PHRASE.sub(" ", text)
        found = [word for word in _JOINED.findall(rest) if _is_code(word)]
        rest = _JOINED.sub(lambda word: " " if word[0] in found else word[0], rest)
        is_exact = bool(phrases or found) and not _query_terms(rest)
        exact = list(dict.fromkeys(phrases + found if is_exact else phrases))
        # Stop words count only when there is no other word, as in a search for "Will" or "IT".
        wanted = _query_terms(text) or _query_terms(text, stop_words=True)
        return cls(text, wanted, exact[:MAX_QUERY_TERMS], is_exact)

    def exact_terms(self) -> list[set[int]]:
        """For each phrase and each code, which must match exactly, its positions in `terms`."""
        exact = [*self.phrases, *codes(self.text)[:MAX_QUERY_TERMS]]
        phrases = ({term for term, _, _ in tokens(text, query=True)} for text in exact)
        return [{n for n, term in enumerate(self.terms) if term in phrase} for phrase in phrases]

    def exact_matches(self, text: str) -> int:
        """How many of the phrases the text holds word for word."""
        whole = _wording(text) if self.phrases else ""
        # A phrase of signs or emoji has no words, and is looked for as it is.
        return sum(
            words in whole if (words := _wording(phrase)).strip() else phrase in text
            for phrase in self.phrases
        )

    def snippet(self, text: str, size: int = SNIPPET_CHARS) -> str:
        """One line, from the part of the text that has the most of the terms."""
        start = 0
        if len(text) > size:
            wanted, best = set(self.terms), 0
            near: deque[tuple[bytes, int]] = deque()
            counts: Counter[bytes] = Counter()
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


def _normalised(text: str) -> str:
    """Return the text in lower case and without accents."""
    if text.isascii():
        return text.lower()
    bare = _ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", bare).translate(_UNACCENTED)


def _wording(text: str) -> str:
    """Return the text's words, not stemmed, with one space before and after each."""
    found = _WORD.finditer(_normalised(text[:MAX_CHARS]))
    return " {} ".format(" ".join(" ".join(word[0]) if word[1] else word[0] for word in found))


@lru_cache(maxsize=2048)  # It is outside `cache_bytes`, so it holds only the commonest words.
def _term(word: str) -> tuple[bytes, bool]:
    """The word's term, and whether it is a stop word.

    A term is a hash of the stem, in six bytes above 127, so the index holds no text.
    """
    stem = plain = _normalised(word)
    if plain in STOP_WORDS:
        stem = f" {plain}"  # Or "cans" would find every "can".
    elif stemmer := _STEMMERS.get(unicodedata.name(plain[:1] or " ", "").split(" ")[0]):
        stem = stemmer.stemWord(plain)
    digest = hashlib.blake2b(stem.encode(), digest_size=6).digest()
    return digest.translate(_HIGH_BYTES), plain in STOP_WORDS


def _query_terms(text: str, *, stop_words: bool = False) -> list[bytes]:
    terms = dict.fromkeys(term for term, stop, _ in tokens(text, query=True) if stop == stop_words)
    return list(terms)[:MAX_QUERY_TERMS]


def _is_code(word: str) -> bool:
    """Whether a word is a code. In a query of numbers alone all are: a PIN may look like a year."""
    return bool(_CODE.search(word) or _NUMBERED.search(word)) or not any(map(str.isalpha, word))
