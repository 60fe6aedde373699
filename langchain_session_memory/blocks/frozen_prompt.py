"""When the system prompt is rendered again, and the notes that tell a model of changes since.

A note is added to the request's last message and stays there, so the prefix holds.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from os import PathLike
from typing import Literal, NamedTuple

from ..errors import ProviderError, RefusedError
from ..messages import calls_of
from ..owners import USER, Owner, groups_in
from ..runs.context import PlacedMessages, RunContext
from ..storage.codec import digest_of
from ..storage.tables import facts
from ..tree.tree import Tree
from . import stored_prompt
from .block import Block, InDatabase, is_function, model_abilities
from .catalog import Catalog, owners_by_scope
from .external import turn_of
from .facts import Facts
from .revisions import Branch
from .sources import shown
from .stored_prompt import Frozen, Seen, Version, anchor_of, digest_text, is_watched, note, section

logger = logging.getLogger(__name__)


_MAX_NOTES = 16
_MAX_NOTE_CHARS = 32_000

_MAX_OCCASIONS = 32

_OUTDATED = "outdated"
"""The `definitions` of a prompt that is to be rendered again, and serves until that works."""
_NONE = Frozen("", "", {}, [], [], [0, None])


def news(
    catalog: Catalog,
    run: RunContext,
    placed: PlacedMessages,
    frozen: Frozen,
    versions: dict[str, Version],
) -> Iterator[Seen]:
    """An item for each version that the model has not seen, with a note if its text is new."""
    if not _takes_note(run, placed):
        return
    known, carrier = frozen.known(placed.messages), len(placed.messages) - 1

    def branch(_: object) -> Branch:
        return Branch(placed.leaf, placed.ids)

    for label, can in frozen.cans.items():
        seen, version = known.get(label), versions.get(label)
        if version is None or version == (seen.version if seen else [0, 0]):
            continue
        if not is_watched(can):
            # This request has no erased entry in it, so the write that answers it may go through.
            if seen and seen.version[0] != version[0]:
                yield Seen(label, version, "", anchor_of(placed.messages, carrier))
            continue
        outage, turn = catalog.outages[label], turn_of(placed)
        if outage.skips(run.session_id, turn):
            continue
        try:
            with outage.watching(run.session_id, turn):
                source = catalog.open(label, run.acting_for(placed.owner), branch)
                text = source.for_model()
        except (ProviderError, RefusedError) as error:
            logger.warning("Session %r is not told of a change yet. %s", run.session_id, error)
            continue
        # A prompt leaves out an empty read-only block, but a note has to name it.
        body = shown(text, can)[0] if can or text.strip() else "(empty)"
        changed = section(source.block, can, body, catalog.count)
        digest, anchor = digest_text(text), anchor_of(placed.messages, carrier)
        told = "" if seen and seen.digest == digest else note(changed)
        yield Seen(label, version, digest, anchor, told)


def _takes_note(run: RunContext, placed: PlacedMessages) -> bool:
    """Whether the last message is a question, a tool's result or another agent's finished answer.

    A model that goes on from its own answer must find the request unchanged.
    """
    if not placed.items:
        return False
    if (role := placed.items[-1].body.role) != "ai":
        return role in ("human", "tool")
    last = placed.messages[-1]
    return bool(run.agent and last.name) and last.name != run.agent and not calls_of(last)


def are_too_many(frozen: Frozen) -> bool:
    """Whether the notes have piled up, so that the next change should refresh the prompt."""
    notes = [seen.note for seen in frozen.seen if seen.note]
    return len(notes) >= _MAX_NOTES or sum(map(len, notes)) >= _MAX_NOTE_CHARS


Refresh = Literal["compaction", "turn", "manual"]


class Lookup(NamedTuple):
    """The stored prompt, and what tells whether it still holds."""

    stored: Frozen | None
    versions: dict[str, Version]
    on_branch: bool


class Prompts:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._trees = catalog.trees
        self._fingerprint = fingerprint(catalog.blocks.values())

    def look_up(self, tree: Tree, run: RunContext, placed: PlacedMessages) -> Lookup:
        if not self._catalog.blocks:
            return Lookup(None, {}, False)
        stored, versions, _ = self._stored(tree, run, placed)
        on_branch = stored is not None and all(
            Branch(placed.leaf, placed.ids).counts(tree, message_id, anchor) == counted
            for message_id, anchor, counted in stored.dependencies
        )
        return Lookup(stored, versions, on_branch)

    def current(self, run: RunContext, placed: PlacedMessages, refresh: Refresh) -> Frozen:
        """The stored prompt, rendered first if that is due. If a provider fails, the old one."""
        return self._current(run, placed, refresh)[0]

    def for_request(
        self, run: RunContext, placed: PlacedMessages, refresh: Refresh, found: Lookup | None = None
    ) -> Frozen:
        """The stored prompt, with a note for each block that someone else has changed since.

        A caller that has called `look_up` in a read of its own passes what it `found`.
        """
        frozen, versions = self._current(run, placed, refresh, found)
        if not (new := list(news(self._catalog, run, placed, frozen, versions))):
            return frozen
        # A prompt of release 0.1.0 has no versions, so what it shows of a block is not known.
        if not frozen.seen or (any(seen.note for seen in new) and are_too_many(frozen)):
            with suppress(ProviderError):
                return self._render(run, placed, frozen, versions, frozen.occasions)

        def save(tree: Tree) -> Frozen | None:
            stored, now, prompts = self._stored(tree, run, placed)
            if stored is None or stored[:2] != frozen[:2] or stored.predates_erasure(now):
                return None
            # Another run on these messages may have added the same note just now.
            stored = stored.having(*(seen for seen in new if seen not in stored.seen))
            return _saved(tree, stored._replace(agent=run.agent), prompts)

        noted = self._trees.write(run.session_id, save, run.caller)
        return noted or self.for_request(run, placed, refresh)

    def refreshed(self, run: RunContext, placed: PlacedMessages) -> Frozen:
        if not self._catalog.blocks:
            return _NONE
        stored, versions, _ = self._trees.read(
            run.session_id, lambda tree: self._stored(tree, run, placed), run.caller
        )
        return self._render(run, placed, stored, versions, [], force=True)

    def _current(
        self, run: RunContext, placed: PlacedMessages, refresh: Refresh, found: Lookup | None = None
    ) -> tuple[Frozen, dict[str, Version]]:
        if not self._catalog.blocks:
            return _NONE, {}
        stored, versions, on_branch = found or self._trees.read(
            run.session_id, lambda tree: self.look_up(tree, run, placed), run.caller
        )
        if stored is None or stored.predates_erasure(versions):
            return self._render(run, placed, stored, versions, []), versions
        sound = on_branch and stored.definitions == self._fingerprint(placed.owner)
        if sound and set(_occasions(placed, refresh)).issubset(stored.occasions):
            return stored, versions
        turn = turn_of(placed)
        if any(outage.skips(run.session_id, turn) for outage in self._catalog.outages.values()):
            return stored, versions
        try:
            stored = self._render(run, placed, stored, versions, stored.occasions if sound else [])
        except ProviderError as error:
            logger.warning("Session %r keeps its stored prompt. %s", run.session_id, error)
        return stored, versions

    def _stored(
        self, tree: Tree, run: RunContext, placed: PlacedMessages
    ) -> tuple[Frozen | None, dict[str, Version], list[Frozen]]:
        """The agent's prompt, the versions of its blocks, and the prompts of all agents."""
        data, found = tree.prompt.with_versions(owners_by_scope(tree.session.id, placed.owner))
        blocks = self._catalog.blocks.values()
        versions = {block.label: found.get((block.scope, block.label), [0, 0]) for block in blocks}
        if (block := self._catalog.facts) and (user_id := placed.owner.get(USER)):
            erasures, number, _ = facts.learner(tree.tx, user_id)
            # The head lags behind a run that edits a message, and so does the version. Such a
            # run gets a number that no version has, so that the facts are read for its branch.
            is_behind = tree.session.is_read and placed.leaf < tree.session.leaf
            versions[block.label] = [erasures, -2 - placed.leaf if is_behind else number]
        prompts, definitions = stored_prompt.decoded(tree, data), self._fingerprint(placed.owner)
        alike = [each for each in prompts if each.labels == self._catalog.chosen]
        if run.agent is not None:  # A `Session` is no agent, and takes the newest of any.
            alike = [p for p in alike if p.agent == run.agent] or [
                p for p in alike if p.agent is None
            ]
        # Two memories with other blocks may serve agents of one name.
        fitting = (each for each in alike if each.definitions == definitions)
        return next(chain(fitting, alike), None), versions, prompts

    def _render(
        self,
        run: RunContext,
        placed: PlacedMessages,
        old: Frozen | None,
        versions: dict[str, Version],
        occasions: list[str],
        *,
        force: bool = False,
    ) -> Frozen:
        """Render the blocks, and store the prompt."""
        # `versions` were read before the texts, so a write in between is looked at again later.
        catalog, branch = self._catalog, Branch(placed.leaf, placed.ids)
        run, turn = run.acting_for(placed.owner), turn_of(placed)
        sources, sections, cans, seen = [], [], {}, []
        for label in catalog.blocks:
            try:
                with catalog.outages[label].watching(run.session_id, turn):
                    sources.append(source := catalog.open(label, run, lambda _: branch))
                    text, cans[label] = shown(whole := source.for_model(), source.model_can)
            except RefusedError as error:
                raise ProviderError(f"Block {label!r} failed: {error}") from error
            sections.append(section(source.block, cans[label], text, catalog.count))
            seen.append(Seen(label, versions[label], digest_text(whole)))
        new = _NONE._replace(
            text="\n\n".join(filter(None, sections)),
            definitions=self._fingerprint(placed.owner),
            abilities={label: can.value for label, can in cans.items()},
            dependencies=[list(found) for source in sources for found in source.dependencies],
            occasions=[*occasions, *_occasions(placed, "turn")][-_MAX_OCCASIONS:],
            seen=seen,
            agent=old.agent if old and run.agent is None and not force else run.agent,
            labels=catalog.chosen,
        )

        def save(tree: Tree) -> tuple[Frozen | None, dict[str, Version]]:
            stored, now, prompts = self._stored(tree, run, placed)
            if new.predates_erasure(now):
                return None, now
            rival = stored and stored != old and not stored.predates_erasure(now)
            if stored and rival and not force and stored[1:5] == new[1:5]:
                return stored, now  # Another run has just rendered it, and may have sent it.
            if force:  # Agents with all the blocks get this prompt, and the others render theirs.
                others = (each for each in prompts if each.labels and each.definitions)
                prompts = [each._replace(definitions=_OUTDATED) for each in others]
            return _saved(tree, new, prompts), now

        saved, now = self._trees.write(run.session_id, save, run.caller)
        if saved and old is None and not self._trees.database.is_sqlite:
            # An erasure passes over a session with no prompt, as this one was until the commit.
            _, now, _ = self._trees.read(
                run.session_id, partial(self._stored, run=run, placed=placed)
            )
            saved = None if saved.predates_erasure(now) else saved
        return saved or self._render(run, placed, old, now, occasions, force=force)


def _saved(tree: Tree, new: Frozen, prompts: list[Frozen]) -> Frozen:
    """Store an agent's prompt in place of the one that it had."""
    replaced = [(new.agent, new.labels, old) for old in (new.definitions, "", _OUTDATED)]
    others = (
        each for each in prompts if (each.agent, each.labels, each.definitions) not in replaced
    )
    stored_prompt.save(tree, [new, *others])
    return new


def fingerprint(blocks: Collection[Block]) -> Callable[[Owner], str]:
    """From a session's owner to a digest of the blocks. Only functions and facts go by it."""
    definitions = repr(list(map(_definition, blocks)))
    personal = any(is_function(b.provider) or isinstance(b.provider, Facts) for b in blocks)

    def digest(owner: Owner) -> str:
        seen = (owner.get(USER), *sorted(groups_in(owner).items())) if personal else (False,)
        return digest_of(repr((definitions, *seen)).encode())

    return digest


def _occasions(placed: PlacedMessages, refresh: Refresh) -> list[str]:
    found = []
    if refresh != "manual" and placed.summary:
        found.append(placed.items[placed.summary[0]].body.digest)
    if refresh == "turn" and (turn := turn_of(placed)):
        found.append(turn)
    return found


def _definition(block: Block) -> tuple[object, ...]:
    """A block, described alike in every process. Only our own providers have a stable repr."""
    provider, kind = block.provider, type(block.provider)
    ours = kind.__module__.startswith(InDatabase.__module__.rpartition(".")[0])
    if not (ours or isinstance(provider, str | PathLike | None)):
        provider = getattr(provider, "__qualname__", kind.__qualname__)
    if block.writable and is_function(block.provider):
        # If the function gives a folder, `writable` changes the block's header.
        provider = f"{provider}, writable"
    can = model_abilities(block, block.provider).value
    return (block.label, block.description, block.max_tokens, block.scope, provider, can)
