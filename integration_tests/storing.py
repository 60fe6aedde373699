"""What the tests of the store share."""

import re
import zlib

from langchain_core.embeddings import Embeddings
from langgraph.func import entrypoint

from integration_tests.scripted import thread

OWNED = [("memories", "{user_id}"), ("files", "{tenant_id}")]
NS = ("notes",)


def keys(items):
    return [item.key for item in items]


def in_run(memory, action, name="t", **named):
    """What the action returns inside a graph's run that names these."""
    found = []

    @entrypoint(checkpointer=memory.checkpointer)
    def graph(_):
        found.append(action())

    graph.invoke("go", thread(name, **named))
    return found[0]


class Meanings(Embeddings):
    """Each word is a direction, and "car" and "volvo" are the same."""

    def __init__(self, shift=0):
        self.shift, self.seen, self.failure = shift, [], None

    def embed_documents(self, texts):
        vectors = list(map(self.embed_query, texts))
        self.seen += [text for text in texts if "3 March" not in text]
        return vectors

    def embed_query(self, text):
        if self.failure:
            raise self.failure
        vector = [0.0] * 255 + [0.01]
        for word in re.findall(r"\w+", text.lower().replace("volvo", "car")):
            vector[(zlib.crc32(word.encode()) + self.shift) % 255] += 1
        return vector
