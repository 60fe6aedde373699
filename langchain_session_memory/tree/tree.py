"""One session's tree, as one transaction sees it."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from langchain_core.messages import BaseMessage
from langchain_core.utils.iter import batch_iterate

from ..errors import InvalidInputError, MissingRowError, NotFoundError
from ..storage.codec import Codec, Secret
from ..storage.sql import SessionTable, Transaction
from ..storage.tables import nodes
from ..storage.tables.blobs import Blobs
from ..storage.tables.blocks import Prompt
from ..storage.tables.calls import Calls
from ..storage.tables.checkpoints import Checkpoints
from ..storage.tables.erasures import Erasures, Quotes
from ..storage.tables.marks import Marks
from ..storage.tables.metadata import Metadata
from ..storage.tables.nodes import ROOT, NodeRow, Nodes, Summaries
from ..storage.tables.notes import Notes
from ..storage.tables.sessions import SessionRow
from ..times import now
from ..validation import KEY_CHARS
from .bodies import Bodies, Body
from .cache import ENTRY_BYTES, Caches
from .window import EMPTY, LoadedWindow, Overlay, Window, WindowItem, unpack

T = TypeVar("T")
S = TypeVar("S", bound=SessionTable)

NODE_PREFIX = "node:"
_PAGE = 256


def pages(items: Iterable[T]) -> Iterator[list[T]]:
    return batch_iterate(_PAGE, items)


def node_id(session: int, seq: int) -> str:
    return f"{NODE_PREFIX}{session}:{seq}"


class Path(NamedTuple):
    """The nodes from the root to a leaf, as ascending (first, last) stretches."""

    stretches: list[tuple[int, int]]

    def holds(self, seq: int) -> bool:
        index = bisect_right(self.stretches, seq, key=lambda ends: ends[0])
        return seq == 0 or (index > 0 and seq <= self.stretches[index - 1][1])


class _Table(Generic[S]):
    """A tree's object for one table. It is made when it is used, as a save needs only a few."""

    def __init__(self, kind: type[S]) -> None:
        self._kind = kind

    def __get__(self, tree: "Tree", _: object) -> S:
        return self._kind(tree.tx, tree.key)


class Tree:
    blobs = _Table(Blobs)
    calls = _Table(Calls)
    checkpoints = _Table(Checkpoints)
    erasures = _Table(Erasures)
    marks = _Table(Marks)
    metadata = _Table(Metadata)
    nodes = _Table(Nodes)
    notes = _Table(Notes)
    prompt = _Table(Prompt)
    quotes = _Table(Quotes)
    summaries = _Table(Summaries)

    def __init__(
        self,
        tx: Transaction,
        session: SessionRow,
        codec: Codec,
        caches: Caches,
        messages_key: str,
        *,
        locked: bool,
    ) -> None:
        self.tx = tx
        self.session = session
        self.found = session.copy() if locked else session
        """The session's row as it was before this write."""
        self.messages_key = messages_key
        self.key = session.key
        self.codec = codec
        self.streak = caches.streak(session, locked=locked)
        self.bodies = Bodies(tx, session, codec, caches, self.streak, locked=locked)
        self.changed_nodes: list[tuple[int, Body]] = []
        """Nodes that joined the conversation or were revised, for the title and the index."""
        self.caches = caches
        self._windows = caches.windows
        self._opened: dict[str, LoadedWindow] = {}
        self._nodes = {0: ROOT}

    @property
    def secret(self) -> Secret:
        return self.bodies.secret

    def node_id(self, seq: int) -> str:
        return node_id(self.key, seq)

    def node(self, seq: int, ahead: int | None = None) -> NodeRow:
        """The nodes from `ahead` on are fetched with it, as a walk will need them."""
        if seq not in self._nodes:
            if len(self._nodes) > 8 * _PAGE:
                self._nodes = {0: ROOT}
            low = seq - _PAGE + 1 if ahead is None else min(ahead, seq)
            self._nodes.update((row.seq, row) for row in self.nodes.between(low, seq))
        if seq not in self._nodes:
            raise MissingRowError(f"Row ({self.key}, {seq}) of sm_nodes is missing.")
        return self._nodes[seq]

    def width(self, first: int, last: int) -> int:
        """How many nodes a branch has from `first` through `last`."""
        return self.node(last).depth - self.node(first).depth + 1

    def add_nodes(self, rows: list[NodeRow]) -> None:
        self.nodes.add(rows)
        self._nodes.update((row.seq, row) for row in rows)

    def save_nodes(self, rows: list[NodeRow]) -> None:
        self.nodes.save(rows)
        self._nodes.update((row.seq, row) for row in rows)

    def backdate(self, after: int, created_at: int) -> None:
        """Give the nodes that follow a number another time."""
        self.nodes.backdate(after, created_at)
        self._nodes = {0: ROOT}

    def walk(self, leaf: int, stop: int = 0) -> Iterator[NodeRow]:
        """The path upwards from `leaf`, as far as the node after `stop`."""
        while leaf > stop:
            row = self.node(leaf)
            yield row
            leaf = row.parent

    def path(self, leaf: int, floor: int = 1) -> Path:
        """The path to `leaf`. It may lack the nodes before `floor`."""
        return Path(self.nodes.stretches(leaf, max(floor, 1)) if leaf else [])

    def on_path(self, rows: list[NodeRow], leaf: int) -> list[NodeRow]:
        """Those of the nodes, which are oldest first, that are on the path to `leaf`."""
        if not rows:
            return []
        path = self.path(leaf, rows[0].seq)
        return [row for row in rows if path.holds(row.seq)]

    def children(self, seq: int) -> list[NodeRow]:
        return self.families([seq])[seq] if seq < self.session.last_node else []

    def families(self, parents: Collection[int]) -> dict[int, list[NodeRow]]:
        """The children of each of these nodes, oldest first, hidden ones too."""
        # A child is the next node, or else it starts a stretch.
        seqs = {*(seq + 1 for seq in parents), *self.nodes.branching_from(parents)}
        rows = [self._nodes[seq] for seq in seqs & self._nodes.keys()]
        found: dict[int, list[NodeRow]] = {parent: [] for parent in parents}
        for row in sorted(rows + self.nodes.get(seqs - self._nodes.keys())):
            found.get(row.parent, []).append(row)
        return found

    def with_bodies(self, rows: Iterable[NodeRow]) -> Iterator[tuple[NodeRow, Body]]:
        """Each node with its latest revision, read a page at a time."""
        for page in pages(rows):
            bodies = self.bodies.load(row.latest for row in page)
            yield from ((row, bodies[row.latest]) for row in page)

    def with_ids(self, ids: Iterable[str | None]) -> dict[str | None, list[NodeRow]]:
        """The nodes of each message id that has any, oldest first."""
        wanted = set(filter(None, ids))
        names = {nodes.hash_of(name): name for name in wanted}
        rows = self.nodes.by_id_hash(names) if names else []
        # Long ids are cut before they are hashed, so only their bodies tell them apart.
        cut = (row for row in rows if len(names[row.id_hash]) >= KEY_CHARS)
        whole = {row.seq: body.id for row, body in self.with_bodies(cut)}
        found: dict[str | None, list[NodeRow]] = {}
        for row in rows:
            if (name := whole.get(row.seq) or names[row.id_hash]) in wanted:
                found.setdefault(name, []).append(row)
        return found

    def on_branch(self, ids: Iterable[str | None], leaf: int) -> dict[str | None, list[NodeRow]]:
        """`with_ids`, but only the nodes on the path to `leaf`."""
        found = self.with_ids(ids)
        current = set(self.on_path(sorted(row for rows in found.values() for row in rows), leaf))
        return {
            name: own for name, rows in found.items() if (own := [r for r in rows if r in current])
        }

    def named(self, name: str) -> list[NodeRow]:
        """The nodes with this node id or message id, oldest first."""
        if not name.startswith(NODE_PREFIX):
            return self.with_ids([name]).get(name, [])
        key, _, seq = name.removeprefix(NODE_PREFIX).partition(":")
        if key != str(self.key) or not seq.isdecimal() or len(seq) > 9:
            return []
        return [row for row in self.nodes.get([int(seq)]) if not row.hidden]

    def find(self, name: str, leaf: int | None = None) -> NodeRow:
        """The node with this id. Of several, the last on the branch of `leaf` or the head wins."""
        if not isinstance(name, str):
            raise InvalidInputError(f"Pass the id of a node or a message, not {name!r:.80}.")
        rows = self.named(name)
        if not rows:
            raise NotFoundError(f"Session {self.session.id!r} has no message or node {name!r}.")
        if len(rows) > 1:
            rows = self.on_path(rows, self.session.leaf if leaf is None else leaf) or rows
        return rows[-1]

    @property
    def head_window(self) -> Window:
        return Window(self.session.leaf, self.session.overlays)

    def head(self) -> LoadedWindow:
        return self.open(self.head_window, remember=True)

    def move_head(
        self, checkpoint_id: str | None, leaf: NodeRow, overlays: bytes, *, is_news: bool = True
    ) -> None:
        """Make a checkpoint and its window current. News moves the session up in a listing."""
        session = self.session
        session.checkpoint, session.leaf, session.overlays = checkpoint_id, leaf.seq, overlays
        session.message_count = leaf.depth
        if is_news:
            session.updated_at = now()

    def cached(self, ns: str) -> LoadedWindow:
        """The namespace's last window, if it is known to be stored."""
        loaded, is_stored = self._last(ns)
        # A save on another thread may have cached nodes that this read's snapshot does not have.
        return loaded if is_stored and loaded.leaf.seq <= self.session.last_node else EMPTY

    def _last(self, ns: str) -> tuple[LoadedWindow, bool]:
        if ns in self._opened:
            return self._opened[ns], True
        loaded, streak = self._windows.get(self._cache_key(ns)) or (EMPTY, self.streak)
        return loaded, streak is self.streak

    def _cache_key(self, ns: str) -> tuple[object, ...]:
        return self.key, self.session.epoch, self.codec, ns

    def remember(self, ns: str, loaded: LoadedWindow, held: Iterable[Any] = ()) -> None:
        """Cache the window. If it is too large, only while the caller keeps the `held` messages."""
        holder = next((item for item in held if isinstance(item, BaseMessage)), None)
        if holder is not None or loaded is not self.cached(ns):
            self._opened[ns] = loaded
            item = (self._cache_key(ns), (loaded, self.streak), ENTRY_BYTES + loaded.size(), holder)
            self.tx.on_success.append(partial(self._windows.put, *item))

    def open(self, window: Window, ns: str = "", *, remember: bool = False) -> LoadedWindow:
        """Read a window. What it shares with the namespace's last one is not read again."""
        known, is_stored = self._last(ns)
        if is_stored and known.window == window:
            return known
        if window == EMPTY.window:
            return EMPTY
        if not known.items:
            known, is_stored = self._last("")
        leaf = old = known.leaf
        if not is_stored or window.leaf != old.seq:
            leaf = self.node(window.leaf, old.seq if 0 <= window.leaf - old.seq < _PAGE else None)
        # A database that has a node has all that were committed before it, also after a failover.
        is_stored = is_stored or self._has(old)
        loaded = LoadedWindow(window, leaf, self._read(window, known.items, is_stored))
        if remember:
            self.remember(ns, loaded)
        return loaded

    def _has(self, node: NodeRow) -> bool:
        """Whether the database has this very node, and not another one with its number."""
        fetched = self._nodes.get(node.seq)
        rows = [fetched] if fetched else self.nodes.get([node.seq])
        return any((row.body, row.created_at) == (node.body, node.created_at) for row in rows)

    def _read(
        self, window: Window, near: Sequence[WindowItem], is_stored: bool
    ) -> list[WindowItem]:
        """The bodies of `near` are used again, and so are its nodes if it `is_stored`."""
        leaf, overlays = window.leaf, unpack(window.overlays)
        plain = {item.seq: item for item in near if not item.revision} if is_stored else {}
        # The window, newest first: an item, or the digest, node, parent and revision of one.
        found: list[WindowItem | tuple[str, int, int, int]] = []
        revised = [s[0] for o in overlays for s in o.shown if not isinstance(s, str) and s[1]]
        revisions = {(s, n): body for s, n, body in self.nodes.revisions_of(revised)}
        for overlay in reversed([Overlay(0, 0, []), *overlays]):
            row = ROOT
            while leaf > overlay.last:
                if item := plain.get(leaf):
                    found.append(item)
                    leaf = item.parent
                else:
                    in_stretch = 0 < row.run <= leaf and not plain
                    row = self.node(leaf, max(row.run, overlay.last + 1) if in_stretch else None)
                    found.append((row.body, leaf, row.parent, 0))
                    leaf = row.parent
            for shown in reversed(overlay.shown):
                if isinstance(shown, str):
                    found.append((shown, 0, 0, 0))
                    continue
                row = self.node(shown[0])
                if shown[1] and shown not in revisions:
                    raise MissingRowError(f"Row {(self.key, *shown)} of sm_revisions is missing.")
                found.append((revisions.get(shown, row.body), row.seq, row.parent, shown[1]))
            leaf = overlay.after
        digests = [part[0] for part in found if not isinstance(part, WindowItem)]
        bodies = self.bodies.load(digests, (item.body for item in near)) if digests else {}
        return [
            part if isinstance(part, WindowItem) else WindowItem(bodies[part[0]], *part[1:])
            for part in reversed(found)
        ]

    def latest(self, leaf: int, stop: int = 0) -> list[WindowItem]:
        """The path after `stop`, through `leaf`, each node in its latest revision."""
        rows = list(self.walk(leaf, stop))[::-1]
        revised = self.nodes.revisions_of(r.seq for r in rows if r.latest != r.body)
        numbers = {(seq, body): number for seq, number, body in revised}
        bodies = self.bodies.load((r.latest for r in rows), (i.body for i in self.cached("").items))
        return [
            WindowItem(
                bodies[row.latest], row.seq, row.parent, numbers.get((row.seq, row.latest), 0)
            )
            for row in rows
        ]
