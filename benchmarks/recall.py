"""Search quality by words, with an embedding model, and with a reranker too.

The reranker's row needs `torch` and `transformers`, and several minutes.
"""

import json
import random
import re
from collections import Counter
from functools import cache
from importlib.util import find_spec
from statistics import fmean

from langchain_core.documents import BaseDocumentCompressor

from benchmarks.harness import data, databases, table
from benchmarks.replaying import conversations
from cookbook.minilm import MiniLM
from langchain_session_memory import SessionMemory
from langchain_session_memory.messages import readable

# Model-labelled: a query in other words, and a pattern that a message on its subject matches.
PARAPHRASES = {
    "support": {
        "suitcase allowance": r"\bbag",
        "getting money returned": r"refund",
        "calling off the journey": r"cancel",
        "speak to a real person": r"human agent|transfer",
        "a better seat tier": r"upgrade|business|cabin",
        "coverage against illness": r"insurance",
        "the plane was late": r"delay",
        "voucher": r"certificate|gift.card",
    },
    "coding": {
        "palette": r"colou?r|theme",
        "night appearance": r"dark",
        "saving work to version control": r"\bgit\b|commit",
        "compilation broke": r"error|fail",
        "keyboard shortcuts": r"ctrl|key|hotkey",
        "user preferences": r"setting|config",
        "manual for newcomers": r"readme|docs?\b|\.md",
        "publishing a release": r"version|changelog|publish",
    },
}


@cache
def cross_encoder(name="cross-encoder/ms-marco-MiniLM-L6-v2"):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name).requires_grad_(False)
    return lambda *pair: model(
        **tokenize(*pair, truncation=True, return_tensors="pt")
    ).logits.item()


class CrossEncoder(BaseDocumentCompressor):
    def compress_documents(self, documents, query, callbacks=None):
        for document in documents:
            document.metadata["relevance_score"] = cross_encoder()(query, document.page_content)
        return sorted(documents, key=lambda document: -document.metadata["relevance_score"])


def recall(memory):
    """The share of a question's evidence among the top ten hits, averaged over the questions."""
    shares = []
    with data("recall.jsonl").open(encoding="utf-8") as lines:
        for chat in map(json.loads, lines):
            session = memory.session(chat["id"])
            session.append(chat["messages"])
            for case in chat["questions"]:
                found = {hit.message.id for hit in session.search(case["question"], limit=10)}
                shares.append(fmean(name in found for name in set(case["evidence"])))
    return 100 * fmean(shares)


def checks(memory, name):
    """For chats with tools, which have no questions: the share of first hits that are right."""
    chats = list(conversations(data(f"{name}.jsonl")))[:30]
    for number, messages in enumerate(chats):
        if not (session := memory.session(f"{name} {number}", name)).transcript(limit=1):
            session.append(messages)
    texts, pick = [readable(m) for messages in chats for m in messages], random.Random(0)

    def right(cases):
        firsts = ((memory.search(query, user_id=name, limit=1), form) for query, form in cases)
        return 100 * fmean(
            any(re.search(form, readable(hit.message), re.IGNORECASE) for hit in hits)
            for hits, form in firsts
        )

    counts = Counter(
        code for text in texts for code in set(re.findall(r"\b(?=\w*\d)[^\W_]{5,}\b", text))
    )
    codes = pick.sample(sorted(code for code, count in counts.items() if count <= 3), 50)
    passages = []
    for words in pick.sample([w for text in texts if len(w := text.split()) >= 20], 100):
        start = pick.randrange(len(words) - 8)
        passage = words[start : start + 8]
        query = " ".join(["what did we discuss about", *passage]).replace('"', "")
        passages.append((query, r"\s+".join(map(re.escape, passage))))
    return [
        right((f"what happened with {code} in the end?", code) for code in codes),
        right(passages),
        right(PARAPHRASES[name].items()),
    ]


def main():
    embeddings, rows, checked = MiniLM(), [], []
    settings = {"words": {}, "embeddings": {"embeddings": embeddings}}
    if find_spec("transformers"):
        settings["and reranker"] = {"embeddings": embeddings, "reranker": CrossEncoder()}
    with databases() as kinds:
        location = next(iter(kinds.values()))()  # Both databases rank with the same code.
        for label, options in settings.items():
            with SessionMemory(location, provider_timeout=3600, **options) as memory:
                rows.append([label, recall(memory)])
                checked += [[name, label, *checks(memory, name)] for name in PARAPHRASES]
    table("Search quality on recall.jsonl", ["", "recall at 10"], rows)
    header = ["", "", "a rare code", "a passage", "a paraphrase"]
    table(
        "First hits that are right, in %, by what the query holds",
        header,
        sorted(checked, key=lambda row: row[0]),
    )
