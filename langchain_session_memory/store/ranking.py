"""Ordering a store's items by a query, and keeping their vectors.

No index of words is stored. Items are taken a page at a time, and what is made of a page is cached
under the versions of its items. Vectors are kept in the items' rows.
"""

import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
from langchain_core.embeddings import Embeddings
from langgraph.store.base import ensure_embeddings, get_text_at_path

from ..backoff import Fault
from ..concurrency import finishes, reset_after_fork, resolved
from ..errors import InvalidInputError
from ..search.index import SIZE, Segment, Text
from ..search.models import Made
from ..search.ranking import Array, Found, Rank, Ranking, scores_of
from ..search.searcher import Searcher
from ..search.terms import Query
from ..search.vectors import Matrix, Vectors
from ..storage.codec import as_json
from ..storage.sql import Transaction
from ..storage.tables import items
from ..storage.tables.items import ALL, ItemRow, Listed
from ..times import now
from ..tree.unit_of_work import Trees
from .batch import Batch, Loaded, Place
from .filters import Test
from .rows import checked_paths, content_of

Scored = tuple[ItemRow, float | None]
Page = list[Listed]
_WRAPPERS = {"content", "text", "data", "value"}
"""The name of a field is searched too, unless it says nothing of what the field holds."""
_BASE64 = re.compile(r"(data:[^,]*,)?[A-Za-z0-9+/=_-]{1000,}")
_EMBED_DELAY, _REST_SECONDS = 1, 60


class _Function(Embeddings):
    """LangGraph's own wrapper refuses a sync call of an async function."""

    def __init__(self, embed: Callable[[list[str]], Any]) -> None:
        self._embed = embed

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return list(resolved(self._embed(texts)))

    def embed_query(self, text: str) -> list[float]:
        return self.embed_documents([text])[0]


class Ranker:
    """With an `index`, it ranks by cosine as LangGraph's stores do; else as the memory does."""

    def __init__(self, trees: Trees, searcher: Searcher, index: Mapping[str, Any] | None) -> None:
        self._trees, self._searcher, self._cache = trees, searcher, trees.caches.search
        self._vectors = searcher.vectors
        self._fields: tuple[str, ...] = ()
        """The paths that `index` embeds. It is empty without one."""
        if index is not None:
            self._vectors = searcher.vectors_of(_model_of(index))
            # SqliteStore calls them text_fields.
            fields = index.get("fields") or index.get("text_fields") or ["$"]
            self._fields = (*checked_paths([fields] if type(fields) is str else fields, "fields"),)
        self._backlog = searcher.backlog(self._catch_up, _EMBED_DELAY, "Embedding a store's items")
        self._sending: dict[int, Future[None]] = {}
        """By version, the items that are with the model now."""
        reset_after_fork(self, lambda ranker: ranker._sending.clear())

    def best(
        self, batch: Batch, prefix: str, text: str, test: Test | None, count: int
    ) -> list[Scored]:
        if not (count and (pages := list(_pages(batch.newest(prefix))))):
            return []
        compare = partial(self._cosines, batch, pages, text)
        if not (self._fields and self._vectors):
            return self._by_words(batch, pages, text, test, count, compare)
        if (cosines := compare(self._vectors)) is None:
            return self._by_words(batch, pages, text, test, count, None)
        listed = [item for page in pages for item in page]
        # An item that has no vector comes last. The sort is stable, so the newer of two is first.
        order = np.argsort(np.nan_to_num(cosines, nan=-2), kind="stable")[::-1].tolist()
        place_of, found = dict(zip(listed, range(len(listed)), strict=True)), list[Scored]()
        for item, loaded in batch.loaded(map(listed.__getitem__, order), ALL if test else count):
            score = None if np.isnan(cosine := cosines[place_of[item]]) else float(cosine)
            if (not test or test(loaded.content.value)) and (
                score is not None or self._texts(loaded)
            ):
                found.append((loaded.row, score))
                if len(found) == count:
                    break
        return found

    def written(self, place: Place) -> None:
        """Embed an item soon. A serde that encrypts may need its caller's context, so it waits."""
        if self._vectors and not self._trees.codec.opaque:
            self._backlog.add(None, place)

    def _by_words(
        self,
        batch: Batch,
        pages: list[Page],
        text: str,
        test: Test | None,
        count: int,
        compare: Callable[[Vectors], Array | None] | None,
    ) -> list[Scored]:
        def read(ranks: list[Rank]) -> Iterator[Found[ItemRow]]:
            rank_of = {pages[rank.corpus][rank.item]: rank for rank in ranks}
            for item, loaded in batch.loaded(rank_of):
                if not test or test(loaded.content.value):
                    yield Found(rank_of[item], "\n".join(self._texts(loaded)), loaded.row)

        segments = (self._segment(batch, page)._replace(corpus=n) for n, page in enumerate(pages))
        best = self._searcher.best(Ranking(Query.parse(text), segments), compare, read, count)
        return list(zip((found.value for found in best), scores_of(best), strict=True))

    def _texts(self, loaded: Loaded) -> list[str]:
        """What a query is compared with. Each text gets vectors of its own."""
        value, own = as_json(loaded.content.value), loaded.content.fields
        if own is None and not self._fields:
            return ["\n".join([loaded.row.key, *_words_in(value)])]
        paths = self._fields if own is None else own
        return [text for path in paths for text in get_text_at_path(value, path) if text.strip()]

    def _segment(self, batch: Batch, page: Page) -> Segment:
        segment: Segment | None = self._cache.get(key := (self._fields, *_versions(page)))
        if segment is None:
            read = batch.loaded(page, keep=False)
            said = {item: "\n".join(self._texts(loaded)) for item, loaded in read}
            texts = (Text(offset, said[item]) for offset, item in enumerate(page) if item in said)
            segment = Segment(0, 0).extended(texts, len(page) - 1)
            self._cache.put(key, segment, _size(page, segment.items, segment.terms))
        return segment

    def _cosines(
        self, batch: Batch, pages: list[Page], text: str, vectors: Vectors
    ) -> Array | None:
        def matrices(deadline: float) -> Iterator[Matrix]:
            made_by = self._made_by(vectors)
            return (self._matrix(batch, page, vectors, made_by, deadline) for page in pages)

        return vectors.compare(text, matrices, list(map(len, pages)))

    def _matrix(
        self, batch: Batch, page: Page, vectors: Vectors, made_by: list[Any], deadline: float
    ) -> Matrix:
        """The page's vectors. The missing ones are made first, as far as the time allows."""
        matrix: Matrix | None = self._cache.get(key := (*made_by, *_versions(page)))
        if matrix is not None:
            return matrix
        known = self._stored([number for number, _, _ in page], made_by)
        if lacking := [item for item in page if item[1] not in known]:
            rows = [loaded for _, loaded in batch.loaded(lacking, keep=False)]
            may_ask = time.monotonic() < deadline and not vectors.embedder.service.backoff.left()
            if not (
                may_ask and vectors.succeeds(partial(self._embed, rows, vectors, known), deadline)
            ):
                for row, _ in rows:
                    self.written((row.namespace, row.key))
        own = {offset: known[item[1]] for offset, item in enumerate(page) if item[1] in known}
        matrix = Matrix.of(own, len(vectors.embedder.probe()))
        if len(own) == len(page):
            self._cache.put(key, matrix, _size(page, *matrix))
        return matrix

    def _made_by(self, vectors: Vectors) -> list[Any]:
        """What stored vectors are labelled with: their model, and the fields that it embedded."""
        return [vectors.embedder.key(self._trees.database), *self._fields]

    def _stored(self, ids: list[int], made_by: list[Any]) -> dict[int, bytes]:
        """By version, the vectors that this model made of these fields."""
        found = self._trees.database.read(partial(items.vectors, ids=ids))
        load = self._trees.codec.load
        pairs = {version: load(data, "the vectors in sm_items") for version, data in found.items()}
        return {version: data for version, (by, data) in pairs.items() if by == made_by}

    def _catch_up(self, _: None, places: list[Place]) -> None:
        assert self._vectors
        database, codec = self._trees.database, self._trees.codec
        rows = database.read(lambda tx: [items.get(tx, *place, now=now()) for place in places])
        known = self._stored([row.id for row in rows if row], self._made_by(self._vectors))
        lacking = (row for row in rows if row and row.version not in known)
        self._embed([Loaded(row, content_of(codec, row)) for row in lacking], self._vectors, {})

    def _embed(self, rows: Sequence[Loaded], vectors: Vectors, known: dict[int, bytes]) -> None:
        """Make and store the items' vectors, and add them to `known`."""
        # The embedder caches what it is answered, so a text that is on its way is only waited for.
        for other in {self._sending.get(row.version) for row, _ in rows}:
            if other:
                finishes(other, None)
        awake = (
            x for x in rows if (self._cache.get(("rests", x.row.version)) or 0) < time.monotonic()
        )
        texts = {loaded.row: self._texts(loaded) for loaded in awake}
        sent: Future[None] = Future()
        self._sending |= {row.version: sent for row in texts}
        made: dict[int, Made] = {}
        try:
            vectors.embedder.documents(
                dict(enumerate(t for own in texts.values() for t in own)), made
            )
        finally:
            for row in texts:
                self._sending.pop(row.version, None)
            sent.set_result(None)
            self._keep(texts, made, vectors, known)

    def _keep(
        self,
        texts: dict[ItemRow, list[str]],
        made: dict[int, Made],
        vectors: Vectors,
        known: dict[int, bytes],
    ) -> None:
        """Store the vectors of each item whose texts were all answered, or refused for good."""
        made_by, numbers, done = self._made_by(vectors), itertools.count(), {}
        for row, own in texts.items():
            parts = [made.get(next(numbers)) for _ in own]
            if all(isinstance(part, bytes) or part is Fault.TEXT for part in parts):
                known[row.version] = b"".join(part for part in parts if isinstance(part, bytes))
                done[row] = self._trees.codec.dump([made_by, known[row.version]])
            elif None not in parts:
                self._cache.put(("rests", row.version), time.monotonic() + _REST_SECONDS, 600)

        def write(tx: Transaction) -> None:
            for row in sorted(done, key=lambda row: (row.namespace, row.key)):
                items.put_vectors(tx, row, done[row])

        if done:
            self._trees.database.write("item vectors", write)


def _model_of(index: Any) -> Embeddings:
    embed = index.get("embed") if isinstance(index, Mapping) else None
    if not (isinstance(embed, str | Embeddings) or callable(embed)):
        raise InvalidInputError(
            'index is a dict whose "embed" is Embeddings, a function or a model\'s name, not '
            f"{index!r:.80}."
        )
    if index.get("distance_type", "cosine") != "cosine":
        raise InvalidInputError('The store compares vectors by cosine. Leave "distance_type" out.')
    return ensure_embeddings(embed) if isinstance(embed, str | Embeddings) else _Function(embed)


def _pages(newest: Sequence[Listed]) -> Iterator[Page]:
    """Oldest first. A version says where a page ends, so a put changes only the pages near it."""
    page: Page = []
    for item in reversed(newest):
        page.append(item)
        if len(page) == SIZE or not item[1] % (SIZE // 2):
            yield page
            page = []
    if page:
        yield page


def _versions(page: Page) -> list[int]:
    return [item[1] for item in page]


def _size(page: Page, *parts: bytes) -> int:
    return 700 + 50 * len(page) + sum(map(len, parts))


def _words_in(value: Any) -> Iterable[str]:
    """The names and values in JSON, without base64."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from () if name in _WRAPPERS else [name]
            yield from _words_in(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _words_in(inner)
    elif isinstance(value, str):
        if not _BASE64.fullmatch(value):
            yield value
    elif value is not None:
        yield str(value)
