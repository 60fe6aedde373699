"""Whether anything that a search found is close enough to a new message to be worth a note.

A ranking always has a best hit, however poor. So this goes by measures that hold across queries.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

from ..search.ranking import Found, Ranking, rarity_of
from ..search.terms import terms

UNRELATED = (
    "The committee approved the budget for the new bridge.",
    "Copper conducts electricity better than iron.",
    "Preheat the oven and whisk the eggs with sugar.",
    "The goalkeeper saved a penalty in the last minute.",
    "This function returns a sorted copy of the list.",
    "Glaciers carve valleys over thousands of years.",
    "The orchestra rehearsed the second movement twice.",
    "Shares fell after the quarterly report was published.",
)
"""A query's mean cosine with these is what its model gives to texts that share nothing."""

_FILLER_WORDS = """
absolutely afternoon agree agreed ah ahead alright amazing anything anyway appreciate awesome back
bad brilliant bye care carry certainly cheers come continue cool correct course day dear definitely
detail done elaborate else enough evening exactly example excellent explain fair fantastic fine get
give go good goodbye goodnight got great guess ha haha hello help helpful hey hi hm hmm huh idea
indeed interesting keep kind know later let lol longer look lot lovely make many maybe mean mind
moment morning much need never next nice night nope nothing oh ok okay one oops perfect perhaps
please point problem proceed ready really repeat right say see sense shorter something soon sorry
sound stop super sure take talk tell thank thanks thing think thought thx today tomorrow totally try
understand understood up wait want way welcome well wonderful worry wow yeah yep yes yet
beaucoup bitte danke gracias grazie hallo hola ja merci nein obrigado oui si takk vale
дальше ладно пожалуйста понятно привет продолжай спасибо хорошо 谢谢 好的 继续 你好 ありがとう
"""
_FILLER = {*terms(_FILLER_WORDS), *terms(" ".join(map(str, range(100))))}
_SENTENCE = re.compile(r"[^\n]+?(?:[.!?]+(?=\s)|[。\uff01\uff1f]|$)", re.MULTILINE)
_TOP, _COVERED, _CLOSE = 10, 0.3, 2 / 3
_PRIOR = 50
"""Rarity is reckoned among so many more messages, since in a short history no word is rare."""


def has_subject(text: str) -> bool:
    return not _FILLER.issuperset(terms(text))


def is_close(ranking: Ranking, found: Sequence[Found[Any]], base: float) -> bool:
    """`base` is the query's mean cosine with `UNRELATED`, or NaN in a search by words alone."""
    query, total = ranking.query, ranking.total + _PRIOR
    rarity = {t: rarity_of(n, total) for t, n in ranking.frequencies.items() if t not in _FILLER}
    exact = [{query.terms[n] for n in group} for group in query.exact_terms()]
    sentences = []
    for sentence in _SENTENCE.findall(query.text):
        said = rarity.keys() & terms(sentence)
        # One word is enough only in a question, such as "Where do I live?"
        if len(said) >= (1 if sentence.endswith("?") else 2):
            sentences.append(said)

    for rank, text, _ in found[:_TOP]:
        held = set(terms(text))
        if any(group <= held for group in exact if group - _FILLER):
            return True
        shares = (sum(rarity[t] for t in s & held) / sum(rarity[t] for t in s) for s in sentences)
        covered, closeness = max(shares, default=0), (rank.cosine - base) / max(1 - base, 1e-6)
        if covered >= _COVERED if math.isnan(closeness) else covered + closeness >= _CLOSE:
            return True
    return False
