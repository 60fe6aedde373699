"""A memory's blocks, and how a run opens one to read or write it."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy

from ..errors import InvalidInputError, NotFoundError, ProviderError, RefusedError, StorageError
from ..owners import Owner, key_of, scope_of
from ..runs.context import RunContext
from ..runs.state import Caller
from ..search.searcher import Searcher
from ..storage.tables.blocks import BlockName, most_entries
from ..times import ZoneOf
from ..tree.unit_of_work import Trees
from .block import (
    Block,
    Can,
    InDatabase,
    abilities,
    by_label,
    is_function,
    model_abilities,
)
from .external import External, Outage, called
from .facts import Facts, StoredFacts
from .providers import skills
from .providers.skills import FileSkills
from .providers.vector_store import VectorStoreSearch
from .revisions import Change, Locate, head
from .sources import RepeatedError, Source, StoredEntries, StoredText, may_be_cut

_FORMER_CHARS = 1000
"""How much of a replaced entry the confirmation quotes, so that the model can put it back."""


def owners_by_scope(session_id: str, owner: Owner) -> dict[str, str]:
    """For each scope in which a session has blocks, the `owner` of their names."""
    return {"session": session_id, **{scope_of(k): v for k, v in owner.items()}, "global": ""}


def _owner(block: Block, run: RunContext) -> str | None:
    return owners_by_scope(run.session_id, run.caller.owner).get(block.scope)


class Catalog:
    def __init__(
        self,
        blocks: Iterable[Block],
        trees: Trees,
        searcher: Searcher,
        count: Callable[[str], int],
        session_of: Callable[[str, Caller], object],
        timeout: float,
        zone_of: ZoneOf,
    ) -> None:
        if type(timeout) not in (int, float) or not 0 < timeout < threading.TIMEOUT_MAX:
            raise InvalidInputError(
                f"provider_timeout is a finite number of seconds above 0, not {timeout!r}."
            )
        self.blocks = by_label(blocks, trees.access.groups)
        self.outages = {label: Outage(block) for label, block in self.blocks.items()}
        self.trees = trees
        self._searcher = searcher
        self.count = count
        self._session_of = session_of
        self._timeout = timeout
        self._zone_of = zone_of
        self.facts = next((b for b in self.blocks.values() if isinstance(b.provider, Facts)), None)
        """The block that fills itself, if there is one."""
        self.chosen: list[str] | None = None
        """The labels, if this catalog has only some of the memory's blocks."""

    def only(self, labels: Iterable[str]) -> "Catalog":
        """The catalog of an agent that sees only these blocks. They keep the memory's order."""
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            raise InvalidInputError(
                f'blocks is a list of labels, as in ["notes"], not {labels!r:.80}.'
            )
        listed = list(labels)
        if unknown := [n for n in listed if not isinstance(n, str) or n not in self.blocks]:
            raise InvalidInputError(
                f"{unknown[0]!r:.80} is not the label of a block. The labels are {[*self.blocks]}."
            )
        if len(set(listed)) == len(self.blocks):
            return self
        part = copy(self)
        part.chosen = [label for label in self.blocks if label in listed]
        part.blocks = {label: self.blocks[label] for label in part.chosen}
        part.outages = {label: self.outages[label] for label in part.chosen}
        part.facts = self.facts if self.facts and self.facts.label in listed else None
        return part

    def declared(self) -> dict[str, Can]:
        """What a model may do with each block, as far as can be told without a session."""
        return {
            label: model_abilities(block, block.provider)
            | (Can.SEARCH if may_be_cut(block.provider) else Can.READ)
            for label, block in self.blocks.items()
        }

    def needed(self, run: RunContext | None = None) -> dict[str, Can]:
        """What a model may do with each block now. Skills are searched only if too many to list."""
        cans = {}
        for label, block in self.blocks.items():
            provider = self.provider_of(block, run) if run else block.provider
            cans[label] = model_abilities(block, provider)
            if may_be_cut(provider) and not self._lists_all(block, provider, run):
                cans[label] |= Can.SEARCH
        return cans

    def _lists_all(self, block: Block, provider: object, run: RunContext | None) -> bool:
        # Tools are made once, often at start-up. An outage then must not stop it, or cost a tool.
        with suppress(ProviderError, StorageError):
            return self._skill_count(block, provider, run) <= skills.MAX_LISTED
        return False

    def _skill_count(self, block: Block, provider: object, run: RunContext | None) -> int:
        if isinstance(provider, FileSkills):
            return len(called(block.label, self._timeout, provider.described, 0))
        owner = _owner(block, run) if run else None
        return self.trees.database.read(
            lambda tx: most_entries(tx, block.scope, block.label, owner)
        )

    def skill_labels(self) -> set[str]:
        return {label for label, block in self.blocks.items() if may_be_cut(block.provider)}

    def at_head(self, run: RunContext) -> tuple[RunContext, Locate]:
        """The run, acting for the session's owner where it names none, and the head's branch."""
        session = self.trees.read(run.session_id, lambda tree: tree.session, run.caller)
        return run.acting_for(session.owner), head

    def block(self, label: str) -> Block:
        if not isinstance(label, str) or label not in self.blocks:
            raise NotFoundError(f"There is no block {label!r}. The blocks are {list(self.blocks)}.")
        return self.blocks[label]

    def open(self, label: str, run: RunContext, branch: Locate) -> Source:
        block = self.block(label)
        owner = _owner(block, run)
        if owner is None:
            raise InvalidInputError(
                f"Block {label!r} is kept per {block.scope}, and session {run.session_id!r} has "
                f'none. Pass {key_of(block.scope)} in config["configurable"], or to '
                "memory.session()."
            )
        provider = self.provider_of(block, run)
        if isinstance(provider, VectorStoreSearch) and block.scope == "user":
            provider = provider.for_user(owner)
        elif isinstance(provider, VectorStoreSearch) and block.scope == "session":
            provider = provider.for_session(owner)
        elif isinstance(provider, VectorStoreSearch) and block.scope != "global":
            provider = provider.for_group(block.scope, owner)
        cans = abilities(provider, label), model_abilities(block, provider)
        name = BlockName(block.scope, owner, label)
        shared = (block, *cans, name, self.trees, self._searcher, run, branch, self.count)
        if provider is None:
            return StoredText(*shared)
        if isinstance(provider, Facts):
            return StoredFacts(*shared, self._zone_of)
        if isinstance(provider, InDatabase):
            return StoredEntries(*shared)
        return External(*shared, provider, self._timeout)

    def provider_of(self, block: Block, run: RunContext) -> object:
        provider = block.provider
        if not (callable(provider) and is_function(provider)):
            return provider
        session = self._session_of(run.session_id, Caller.of(run.caller.owner))
        answer = called(block.label, self._timeout, provider, session)
        if is_function(answer) or isinstance(answer, Facts):
            kind = "a function" if is_function(answer) else "Facts. Pass that as the provider"
            raise InvalidInputError(f"The function of block {block.label!r} returned {kind}.")
        return "" if answer is None else answer

    def write(self, source: Source, change: Change) -> str:
        """Make the change, and return the confirmation for the model. Raises `RefusedError`."""
        block = source.block
        source.require_writable()
        if source.can.is_keyed and not (change.key or "").strip():
            raise RefusedError(f"Block {block.label!r} holds entries. Give the entry's `key`.")
        if change.action == "delete" and not source.can.is_keyed:
            raise RefusedError(f"Block {block.label!r} is one text. Edit it, or replace it.")
        if change.key and not source.can.is_keyed:
            raise RefusedError(f"Block {block.label!r} is one text. Leave `key` out.")
        if block.max_tokens:
            self.count(change.content)  # The tokenizer must not load while the block is locked.
        where = f"{change.key!r:.300} in {block.label!r}" if change.key else repr(block.label)
        try:
            written = source.write(change)
        except RepeatedError:
            return f"Already in {where}, so nothing was added. To repeat or move it, use 'edit'."
        if change.action == "delete":
            return f"Deleted {where}."
        if written and block.max_tokens:
            where += f": {self.count(written.text)}/{block.max_tokens} tokens"
        overwrites = change.key and change.action == "replace"
        if not (overwrites and written and written.before not in ("", written.text)):
            return f"Saved {where}."
        former = written.before[:_FORMER_CHARS] + "…" * (len(written.before) > _FORMER_CHARS)
        return f"Replaced {where}. Tell the user, unless they asked for that. It was:\n{former}"
