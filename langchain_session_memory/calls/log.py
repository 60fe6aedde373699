"""One session's records of calls: how they are stored, and why each changed the prefix.

A record names its messages by the digests of their bodies, and only those that the call before it
lacked. What many calls share, such as a prompt, is a *part*, which is stored once.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from langchain_core.messages import BaseMessage, SystemMessage

from ..errors import MissingRowError
from ..messages import ERASED, SUMMARY, calls_of, is_summary, mark_of, readable, readable_call
from ..runs.context import PlacedMessages
from ..storage.tables import usage as ledger
from ..storage.tables.calls import CallRow
from ..storage.tables.sessions import SessionRow
from ..storage.tables.usage import Account, Spent
from ..tree.bodies import Body
from ..tree.tree import Tree
from ..view.forms import FORM, UNLOADED, WAS_ERASED, WHOLE, Style
from ..view.seals import traits
from ..view.tokens import number_of
from ..view.view import with_prompt
from .listening import Heard, mark

if TYPE_CHECKING:
    from .pending import Pending

Purpose = Literal["answer", "summary", "facts", "other"]
PrefixChange = Literal[
    "tools", "prompt", "compaction", "truncation", "unload", "edit", "branch", "model"
]
TOKEN_PARTS = ("system", "tools", "summary", "messages")
Delta = list[Any]
"""Each item is a body's digest, or the start and the end of a slice of the list before."""

_PAGE, _BODIES_AHEAD = 256, 16
"""How many records, and how many bodies of an earlier call, are read at a time."""
_MAX_LINES = 16
_UNKNOWN = "unknown"
_PROBE = 24
"""A text is looked for by this many of its characters. A shorter one is not worth a reference."""


@dataclass
class Call:
    """A record that is not stored yet."""

    purpose: Purpose
    ns: str
    epoch: int
    last_node: int
    bodies: Sequence[Body]
    tokens: list[int]
    prompt: str | list[Any]
    """The frozen prompt, or for a summary or an extraction the frame of its prompt."""
    asked: str | None = None
    """The name of the model that was asked. The answer may give a fuller one."""
    forms: Sequence[int] = ()
    digests: Sequence[int] = (0,)
    tools: int = 0
    system: SystemMessage | None = None
    notes: Mapping[int, str] = field(default_factory=dict)
    style: Style | None = None
    answer: BaseMessage | None = None
    is_open: bool = False
    """Whether its answer, or the part of one that a stop leaves, is still to come."""
    continued: Sequence[BaseMessage] = ()
    """Messages that a later middleware sent after `bodies`, to have the model go on from them."""
    overhearer: "Pending | None" = None
    """Where a leased run puts the calls that it hears. Its usage then comes only from there."""
    task: str = ""
    """The namespace of the task that asked for the request, if its call is to be overheard."""
    agent: str = ""
    line: int = 0
    """Which series of calls it continues: each agent has its own, and one with no name has 0."""
    heard: Heard = field(default_factory=Heard)
    """What was heard of the call. Until something is, it has only the time."""

    @classmethod
    def of(cls, purpose: Purpose, ns: str, placed: PlacedMessages, **fields: Any) -> "Call":
        bodies = [item.body for item in placed.items]
        return cls(purpose, ns, placed.epoch, placed.last_node, bodies, **fields)

    @classmethod
    def other(cls, heard: Heard) -> "Call":
        """A call whose request was not ours, so that only its cost is known."""
        return cls("other", "", 0, 0, (), [0] * 4, "", agent=heard.agent).made_as(heard)

    def made_as(self, heard: Heard) -> "Call":
        """A copy for one of the calls that the request led to, as there may be retries."""
        answer = heard.answer and heard.answer.model_copy(update={"id": None})
        return replace(self, heard=heard, answer=answer, asked=heard.asked or self.asked)

    def by(self, agent: str, labels: Sequence[str] | None) -> "Call":
        """Put it into the line of an agent's calls. One with no name is told by its blocks."""
        # A subgraph's namespace is new for each task, so its line goes by its first message.
        first = next((b.id for b in self.bodies if b.role != "system"), None) if self.ns else None
        names = [re.sub(r":[^|]*", "", self.ns), first, agent, labels]
        return replace(self, agent=agent, line=number_of(names) % 2**32 if any(names) else 0)

    def is_asked_in(self, heard: Heard) -> bool:
        """Whether a model's request ended with this one's last message, or a few after it."""
        return bool(self.bodies) and mark(self.bodies[-1].message()) in heard.ending

    def is_sent_by(self, heard: Heard) -> bool:
        """Whether its own agent's call also opened as it does, with its system message if any."""
        first = [body.message() for body in self.bodies[:1]]
        system, first = with_prompt(self.system, str(self.prompt), first)
        is_ours = heard.agent == self.agent and self.is_asked_in(heard)
        return is_ours and heard.opening == mark(system or first[0])

    @property
    def model(self) -> str | None:
        named = self.answer.response_metadata.get("model_name") if self.answer else None
        return self.heard.model or named

    @property
    def usage(self) -> Any:
        saved = None if self.overhearer else getattr(self.answer, "usage_metadata", None)
        return None if self.heard.is_relay else billed(self.heard.usage or saved)

    def spent(self) -> Spent | None:
        payer, model = payer_of(self.purpose, self.agent), self.model or self.asked
        return spent(self.heard.created_at, self.heard.tag, model, payer, self.usage)


def billed(report: Any) -> Any:
    """The usage, unless the answer came from an LLM cache, whose cost LangChain sets to 0."""
    return report if report and report.get("total_cost") != 0 else None


def payer_of(purpose: Purpose, agent: str) -> str:
    """The key of a call in `usage(by="agent")`."""
    return agent or (purpose if purpose in ("summary", "facts") else _UNKNOWN)


def spent(created_at: int, tag: int, model: object, payer: str, report: Any) -> Spent | None:
    return Spent(created_at, tag, str(model or _UNKNOWN), payer, report) if billed(report) else None


def accounts_of(session: SessionRow) -> list[Account]:
    return [Account("session", session.id), *Account.all_of(session.owner)]


class Setup(NamedTuple):
    """The part that holds what seldom changes from call to call. It is stored by position."""

    purpose: Purpose
    asked: str | None
    model: str | None
    usage_shape: Any
    tools: int
    system: int
    prompt: int
    notes: list[list[int]]
    """For each note, the index of its message and the digest of its part."""
    style: list[Any] | None
    agent: str = ""

    def texts(self) -> list[int]:
        """The digests of the parts that hold the call's own text."""
        return list(filter(None, [self.system, self.prompt, *(note for _, note in self.notes)]))


class CallData(NamedTuple):
    """What a row of `sm_calls` holds. It is stored by position."""

    setup: int
    line: int
    base: int
    """The number of the call that `bodies` and `same_forms` refer to, or 0."""
    bodies: Delta
    same_forms: int
    forms: str
    """The forms after those that are the same as the base's, a character each."""
    length: int
    digest: int
    last_node: int
    message_id: str | None
    usage: list[Any]
    tokens: list[int]
    prefix_change: PrefixChange | None
    milliseconds: int | None = None
    error: str | None = None
    tag: int = 0
    """With the time, it names the call in `sm_usage`. It is 0 in a record of schema version 2."""


class Sent(NamedTuple):
    """A stored call, with its whole list."""

    number: int
    created_at: int
    depth: int
    """How many records make up the list."""
    bodies: list[str]
    forms: str
    data: CallData | None
    setup: Setup | None


_NOTHING = Sent(0, 0, 0, [], "", None, None)


class StoredCall(NamedTuple):
    number: int
    created_at: int
    data: CallData


class CallLog:
    """Reads and adds the records of a session, within one transaction."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._rows: dict[int, CallRow] = {}
        self._key = (tree.key, tree.session.epoch, CallLog)
        streak, through, lines = tree.caches.recent.get(self._key) or (None, 0, {})
        self._lines: dict[int, Sent] = lines
        """The latest call of each line that this process has recorded."""
        # A setup never changes, so those that this process wrote need not be read again.
        self._parts: dict[int, Any] = {s.data.setup: s.setup for s in lines.values() if s.data}
        self._current = streak is tree.streak and through == tree.session.last_call
        """Whether no other process can have recorded a call since."""

    def get(self, number: int) -> StoredCall:
        tree = self._tree
        if number not in self._rows:
            page = tree.calls.between(number - _PAGE + 1, number)
            self._rows = {row.number: row for row in page}
        where = f"row ({tree.key}, {number}) of sm_calls"
        if number not in self._rows:
            raise MissingRowError(f"The {where} is missing.")
        _, created_at, data = self._rows[number]
        return StoredCall(number, created_at, CallData(*tree.codec.load(data, where)))

    def newest_first(self, before: int | None = None) -> Iterator[StoredCall]:
        """Calls are numbered from 1, with no gaps."""
        last = self._tree.session.last_call
        return map(self.get, range(last if before is None else min(before - 1, last), 0, -1))

    def oldest_first(self) -> Iterator[tuple[StoredCall, Sent]]:
        """Every call with its whole list, each built on the one before it in its line."""
        self._lines = {}
        for call in [*self.newest_first()][::-1]:
            self._lines[call.data.line] = sent = self.sent(call)
            yield call, sent

    def part(self, digest: int) -> Any:
        tree, where = self._tree, f"row ({self._tree.key}, {digest}) of sm_call_parts"
        if digest and digest not in self._parts:
            if not (found := tree.calls.parts([digest], tree.secret)):
                raise MissingRowError(f"The {where} is missing.")
            self._parts[digest] = tree.codec.load(found[digest], where)
        return self._parts.get(digest)

    def setup(self, call: StoredCall) -> Setup:
        return Setup(*self.part(call.data.setup))

    def rewrite_texts(self, change: Callable[[str], str]) -> None:
        """Apply a change to every recorded system message, prompt and note, for an erasure."""

        def rewritten(value: Any) -> Any:
            if isinstance(value, BaseMessage):
                return value.model_copy(update={"content": rewritten(value.content)})
            if isinstance(value, dict):
                return {k: rewritten(v) if k == "text" else v for k, v in value.items()}
            if isinstance(value, list):
                return list(map(rewritten, value))
            return change(value) if isinstance(value, str) else value

        tree = self._tree
        digests = {digest for call in self.newest_first() for digest in self.setup(call).texts()}
        changed = {d: new for d in digests if (new := rewritten(self.part(d))) != self.part(d)}
        tree.calls.put_parts({d: tree.codec.dump(new) for d, new in changed.items()}, tree.secret)

    def sent(self, call: StoredCall) -> Sent:
        """The call's whole list, from the calls that it builds on."""
        # After a failover a number may be given out again, so the time is compared too.
        known = {sent[:2]: sent for sent in self._lines.values()}
        chain: list[CallData] = []
        step: StoredCall | None = call
        while step and step[:2] not in known:
            chain.append(step.data)
            step = self.get(step.data.base) if step.data.base else None
        _, _, depth, bodies, forms, _, _ = known[step[:2]] if step else _NOTHING
        for data in reversed(chain):
            bodies = applied(bodies, data.bodies)
            forms = (forms[: data.same_forms] + data.forms).ljust(len(bodies), "0")
        return Sent(*call[:2], depth + len(chain), bodies, forms, call.data, self.setup(call))

    def add(self, call: Call) -> None:
        tree, heard = self._tree, call.heard
        before = _NOTHING if call.purpose == "other" else self._latest(call)
        if call.epoch not in (0, tree.session.epoch):
            # Since the call began, an erasure may have destroyed what its prompt or notes show.
            gone = dict.fromkeys(call.notes, ERASED)
            call = replace(call, prompt=call.prompt and ERASED, notes=gone)
            call = call if call.purpose == "answer" else replace(call, bodies=())
        if more := [tree.bodies.keep(tree.bodies.encode(m)) for m in call.continued]:
            call = replace(
                call, bodies=[*call.bodies, *more], forms=[*call.forms, *[WHOLE] * len(more)]
            )
        usage: list[Any] = []
        parts, setup = self._parts_of(call, usage)
        parts[digest := number_of(setup)] = list(setup)

        bodies = [body.digest for body in call.bodies]
        forms = bytes([48 + form for form in call.forms]).decode().ljust(len(bodies), "0")
        # Now and then a record lists all its messages, so that reading one takes few others.
        base = before if before.depth <= max(len(bodies), 32) else _NOTHING
        same = _shared_length(base.forms, forms)
        answers = call.purpose == "answer"
        data = CallData(
            digest,
            call.line,
            base.number,
            self._with_bodies_stored(delta_of(base.bodies, bodies), call),
            same,
            forms[same:].rstrip("0"),
            len(call.digests) - 1,
            call.digests[-1],
            call.last_node,
            call.answer.id if call.answer and answers else None,
            usage,
            call.tokens,
            _prefix_change(tree, before, call, setup) if answers else None,
            None if heard.seconds is None else round(1000 * heard.seconds),
            heard.error,
            heard.tag,
        )
        if before.data and before.setup:
            for known in (before.data.setup, *before.setup.texts()):
                parts.pop(known, None)
        new = {digest: tree.codec.dump(part) for digest, part in parts.items()}
        row = CallRow(tree.session.last_call + 1, heard.created_at, tree.codec.dump(list(data)))

        tree.calls.put_parts(new, tree.secret)
        tree.calls.add(row)
        if tokens := call.spent():
            ledger.add(
                tree.tx, tree.codec, accounts_of(tree.session), [tokens], tree.session.created_at
            )
            tree.tx.on_success.append(partial(heard.counted_in.add, tree.session.id))
        lines = dict(self._lines) if self._current else {}
        if answers:
            lines.pop(call.line, None)
            # Storing a body may have given it another digest.
            bodies = applied(base.bodies, data.bodies)
            lines[call.line] = Sent(*row[:2], base.depth + 1, bodies, forms, data, setup)
        if len(lines) > _MAX_LINES:
            del lines[next(line for line in lines if line)]
        self._current, tree.session.last_call = True, row.number
        self._lines, size = lines, sum(2500 + 100 * len(sent.bodies) for sent in lines.values())
        remember = partial(
            tree.caches.recent.put, self._key, (tree.streak, row.number, lines), size
        )
        tree.tx.on_success.append(remember)

    def _latest(self, call: Call) -> Sent:
        """The call before this one in its line."""
        if self._current and call.line in self._lines:
            return self._lines[call.line]
        if call.ns and not any(body.role == "ai" for body in call.bodies):
            return _NOTHING
        for earlier in self.newest_first():
            if earlier.data.line == call.line and self.setup(earlier).purpose == "answer":
                return self.sent(earlier)
            if call.ns and earlier.number <= self._tree.session.last_call - _PAGE:
                break
        return _NOTHING

    def _parts_of(self, call: Call, usage: list[Any]) -> tuple[dict[int, Any], Setup]:
        parts: dict[int, Any] = {}

        def part(value: Any) -> int:
            if not value:
                return 0
            plain = value.model_dump(exclude={"id"}) if isinstance(value, BaseMessage) else value
            parts[digest := number_of(plain)] = value
            return digest

        return parts, Setup(
            call.purpose,
            call.asked,
            call.model,
            _without_numbers(call.usage, usage),
            call.tools,
            part(call.system),
            part(call.prompt),
            [[index, part(note)] for index, note in call.notes.items()],
            call.style and list(call.style),
            call.agent,
        )

    def _with_bodies_stored(self, delta: Delta, call: Call) -> Delta:
        """Under another checkpointer, or from another middleware, a message may be in no window."""
        tree = self._tree
        missing = {item for item in delta if isinstance(item, str)}
        missing.difference_update([item[0].digest for item in tree.cached(call.ns).items])
        kept = {
            body.digest: tree.bodies.keep(tree.bodies.encode(body.message())).digest
            for body in (call.bodies if missing else ())
            if body.digest in missing
        }
        return [kept.get(item, item) if isinstance(item, str) else item for item in delta]


def _prefix_change(tree: Tree, before: Sent, call: Call, setup: Setup) -> PrefixChange | None:
    data, old = before.data, before.setup
    if data is None or old is None:
        return None
    if old.tools != setup.tools:
        return "tools"
    if (old.system, old.prompt) != (setup.system, setup.prompt):
        return "prompt"
    names = (old.model, setup.model) if old.model and setup.model else (old.asked, setup.asked)
    model: PrefixChange | None = "model" if all(names) and names[0] != names[1] else None
    if data.length < len(call.digests) and call.digests[data.length] == data.digest:
        return model
    if found := next(_in_messages(tree, before, data, call), model):
        return found
    if old.notes != setup.notes[: len(old.notes)]:
        return "prompt"
    return "edit" if old.style == setup.style else "truncation"


def _in_messages(tree: Tree, before: Sent, data: CallData, call: Call) -> Iterator[PrefixChange]:
    """The cause of each difference, in the order of the earlier request's messages."""
    loaded = {body.digest: body for body in call.bodies}
    earlier = set(before.bodies)

    def was(index: int) -> Body:
        if before.bodies[index] not in loaded:
            loaded.update(
                tree.bodies.load([*before.bodies[index:][:_BODIES_AHEAD], before.bodies[-1]])
            )
        return loaded[before.bodies[index]]

    def is_new_summary(body: Body) -> bool:
        made = mark_of(body.value)  # An older summary comes into view only with its branch.
        return body.digest not in earlier and (made is None or made.newest >= data.last_node)

    def cause(otherwise: PrefixChange) -> PrefixChange:
        if any(is_new_summary(body) for body in call.bodies if body.role == SUMMARY):
            return "compaction"
        for last in map(was, reversed(range(len(before.bodies)))):
            if any(b.id == last.id if last.id else b.content == last.content for b in call.bodies):
                break
            # A supervisor drops a worker's own steps, which never were in the conversation.
            if not call.ns or any(not row.hidden for row in tree.named(last.id or "")):
                return "branch"
        return otherwise

    for index, digest in enumerate(before.bodies):
        if index == len(call.bodies):
            yield cause("edit")
            return
        new, form, old_form = call.bodies[index], call.forms[index], ord(before.forms[index]) - 48
        if new.digest != digest and traits(new).digest != traits(old := was(index)).digest:
            if all(body.role == "system" for body in (old, *call.bodies[: index + 1])):
                yield "prompt"
            revised = old.id and old.id == new.id
            yield "edit" if revised or traits(old).erased else cause("edit")
        elif (form ^ old_form) & WAS_ERASED:
            yield "edit"
        elif (form ^ old_form) & FORM:
            yield "unload" if form & FORM == UNLOADED else cause("truncation")


def _shared_length(one: str, other: str) -> int:
    """How many characters two texts have in common at their start."""
    if other.startswith(one):
        return len(one)
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, len(other))


def delta_of(old: Sequence[str], new: Sequence[str]) -> Delta:
    if old and new[: len(old)] == old:
        return [[0, len(old)], *new[len(old) :]]
    places = dict(zip(reversed(old), reversed(range(len(old))), strict=True))
    delta: Delta = []
    end = len(old)
    for digest in new:
        if end < len(old) and old[end] == digest:
            delta[-1][1] = end = end + 1
        elif digest in places:
            delta.append([places[digest], end := places[digest] + 1])
        else:
            delta.append(digest)
            end = len(old)
    return delta


def applied(old: Sequence[str], delta: Delta) -> list[str]:
    new: list[str] = []
    for item in delta:
        new += [item] if isinstance(item, str) else old[item[0] : item[1]]
    return new


def _without_numbers(usage: Any, numbers: list[Any]) -> Any:
    """The shape of a usage report, whose names take ten times the room of its numbers."""
    if isinstance(usage, dict):
        return {name: _without_numbers(value, numbers) for name, value in usage.items()}
    return numbers.append(usage)


def with_numbers(shape: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(shape, dict):
        return {name: with_numbers(value, numbers) for name, value in shape.items()}
    return next(numbers)


def frame_of(prompt: str, messages: Sequence[BaseMessage]) -> list[Any]:
    """A summariser's prompt, with references in place of what it quotes from the messages.

    Each item is text, or a text's number with the start and the end of a slice of it.
    """
    frame: list[Any] = []
    done = 0
    for number, text in enumerate(_texts(messages)):
        if len(text) < _PROBE or (at := prompt.find(text[:_PROBE], done)) < 0:
            continue
        size = _shared_length(text, prompt[at : at + len(text)])
        frame += [prompt[done:at], [number, 0, size]]
        done = at + size
        # The summariser gets the start and the end of a long text.
        if size < len(text) and (at := prompt.find(text[-_PROBE:], done, done + len(text))) >= 0:
            end = at + _PROBE
            size = _shared_length(text[::-1], prompt[done:end][::-1])
            frame += [prompt[done : end - size], [number, len(text) - size, len(text)]]
            done = end
    return [*frame, prompt[done:]]


def prompt_of(frame: Sequence[Any], messages: Sequence[BaseMessage]) -> str:
    texts = _texts(messages)
    return "".join(p if isinstance(p, str) else texts[p[0]][p[1] : p[2]] for p in frame)


def _texts(messages: Sequence[BaseMessage]) -> list[str]:
    texts = []
    for message in messages:
        text = readable(message, calls=[])
        texts += [text.partition("\n\n")[2] if is_summary(message) else text]
        texts += map(readable_call, calls_of(message))
    return texts
