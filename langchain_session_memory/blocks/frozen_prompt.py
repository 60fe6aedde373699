"""The stored system prompt, and when it is rendered again."""

import logging
import threading
from collections.abc import Callable, Collection
from os import PathLike
from typing import Any, Literal, NamedTuple

from cachetools import TTLCache

from langchain_session_memory.blocks.block import Block, Can, InDatabase, abilities, is_function
from langchain_session_memory.blocks.branch import Branch
from langchain_session_memory.blocks.catalog import Catalog
from langchain_session_memory.blocks.sections import section
from langchain_session_memory.blocks.skill_search import shown
from langchain_session_memory.errors import ProviderError, RefusedError
from langchain_session_memory.run import PlacedMessages, RunContext
from langchain_session_memory.storage.codec import digest_of
from langchain_session_memory.storage.tables import prompts
from langchain_session_memory.tree.tree import Tree

logger = logging.getLogger(__name__)

Refresh = Literal["compaction", "turn", "manual"]

_RETRY_SECONDS = 60
_MAX_OCCASIONS = 32


class Frozen(NamedTuple):
    """A session's stored prompt. It is stored as a list, so the order of the fields is fixed."""

    text: str
    definitions: str
    abilities: dict[str, int]
    dependencies: list[list[Any]]
    """The revisions that the text depends on. Each is a list, as a serde returns a tuple."""
    occasions: list[str]
    """The summaries and turns that already caused a refresh. Subagents add turns of their own."""
    changed_at: list[Any]
    """No longer used. It keeps its place, since the fields are stored by position."""

    @property
    def cans(self) -> dict[str, Can]:
        return {label: Can(value) for label, value in self.abilities.items()}


_NONE = Frozen("", "", {}, [], [], [0, None])


class Prompts:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._store = catalog.store
        self._fingerprint = fingerprint(catalog.blocks.values())
        self._failed: TTLCache[tuple[str, ...], bool] = TTLCache(4096, _RETRY_SECONDS)
        self._lock = threading.Lock()

    def current(self, run: RunContext, placed: PlacedMessages, refresh: Refresh) -> Frozen:
        """The stored prompt, rendered first if that is due. If a provider fails, the old one."""
        if not self._catalog.blocks:
            return _NONE

        def check(tree: Tree) -> tuple[Frozen | None, bool]:
            stored, branch = _stored(tree), Branch(placed.leaf, placed.ids)
            return stored, stored is not None and all(
                branch.counts(tree, message_id, anchor) == counted
                for message_id, anchor, counted in stored.dependencies
            )

        stored, on_branch = self._store.read(run.session_id, check, run.caller)
        if stored is None:
            return self._render(run, placed, None, [])
        sound = on_branch and stored.definitions == self._fingerprint(placed.owner)
        if sound and set(_occasions(placed, refresh)).issubset(stored.occasions):
            return stored
        # A failed provider is tried again in the next turn, so that not every step waits for it.
        attempt = (run.session_id, *_occasions(placed, "turn"))
        with self._lock:
            if attempt in self._failed:
                return stored
        try:
            return self._render(run, placed, stored, stored.occasions if sound else [])
        except ProviderError as error:
            logger.warning("Session %r keeps its stored prompt. %s", run.session_id, error)
            with self._lock:
                self._failed[attempt] = True
            return stored

    def refreshed(self, run: RunContext, placed: PlacedMessages) -> Frozen:
        if not self._catalog.blocks:
            return _NONE
        return self._render(run, placed, None, [], force=True)

    def _render(
        self,
        run: RunContext,
        placed: PlacedMessages,
        seen: Frozen | None,
        occasions: list[str],
        *,
        force: bool = False,
    ) -> Frozen:
        catalog, branch = self._catalog, Branch(placed.leaf, placed.ids)
        run = run.as_user(placed.owner)
        sources, sections, cans = [], [], {}
        for label in catalog.blocks:
            try:
                sources.append(source := catalog.open(label, run, lambda _: branch))
                text, cans[label] = shown(source.get(), source.can)
                sections.append(section(source.block, cans[label], text, catalog.count))
            except RefusedError as error:
                raise ProviderError(f"Block {label!r} failed: {error}") from error
        new = _NONE._replace(
            text="\n\n".join(filter(None, sections)),
            definitions=self._fingerprint(placed.owner),
            abilities={label: can.value for label, can in cans.items()},
            dependencies=[list(found) for source in sources for found in source.dependencies],
            occasions=[*occasions, *_occasions(placed, "turn")][-_MAX_OCCASIONS:],
        )

        def save(tree: Tree) -> Frozen:
            stored, frozen = _stored(tree), new
            if stored and stored != seen and not force and stored[1:5] == new[1:5]:
                return stored  # Another run has just rendered it, and may have sent it.
            prompts.put(tree.tx, tree.key, tree.codec.dump(list(frozen)))
            return frozen

        return self._store.write(run.session_id, save, run.caller)


def fingerprint(blocks: Collection[Block]) -> Callable[[str | None], str]:
    """From a session's owner to a digest of the blocks. Only a function can see the owner."""
    definitions = repr(list(map(_definition, blocks)))
    personal = any(is_function(block.provider) for block in blocks)
    return lambda owner: digest_of(repr((definitions, personal and owner)).encode())


def _stored(tree: Tree) -> Frozen | None:
    data = prompts.get(tree.tx, tree.key)
    return Frozen(*tree.codec.load(data, f"row {tree.key} of sm_prompts")) if data else None


def _occasions(placed: PlacedMessages, refresh: Refresh) -> list[str]:
    found = []
    if refresh != "manual" and placed.summary:
        found.append(placed.items[placed.summary[0]].body.digest)
    if refresh == "turn":
        humans = (item.body for item in reversed(placed.items) if item.body.role == "human")
        if human := next(humans, None):
            found.append(human.id or f"{placed.leaf} {human.digest}")
    return found


def _definition(block: Block) -> tuple[object, ...]:
    """A block, described alike in every process. Only our own providers have a stable repr."""
    provider, kind = block.provider, type(block.provider)
    ours = kind.__module__.startswith(InDatabase.__module__.rpartition(".")[0])
    if not (ours or isinstance(provider, str | PathLike | None)):
        provider = getattr(provider, "__qualname__", kind.__qualname__)
    can = abilities(block.provider, block.label).value
    return (block.label, block.description, block.max_tokens, block.scope, provider, can)
