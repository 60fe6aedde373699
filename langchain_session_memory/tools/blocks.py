"""The tools through which a model writes, searches, loads and unloads blocks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal
from unicodedata import category

from langchain_core.messages import BaseMessage
from langchain_core.tools import StructuredTool
from pydantic import Field, WithJsonSchema

from ..blocks.block import UNKNOWN, Can
from ..blocks.catalog import Catalog
from ..blocks.external import External
from ..blocks.facts import StoredFacts
from ..blocks.revisions import Action, Change, RefusedWithTextError
from ..blocks.sources import Source, StoredEntries, StoredText, Writer
from ..erasure.erasure import Erasure
from ..erasure.quotes import note_block_tool
from ..errors import RefusedError
from ..messages import ERASED, id_of
from ..runs.context import RunContext
from ..storage.codec import NO_SECRET
from ..tracing import SEARCH, span
from ..view.tool_pairs import loads, pair_up
from .base import ToolContext, branch_of, make_tool

_SET = """\
Save to a context block, to keep something beyond this conversation's window. The system prompt is \
a snapshot: a write is saved at once, but may not show there until later."""
_SEARCH = "Search the entries of a context block. Use plain words."
_LOAD = """\
Load a skill listed in the system prompt. Its text stays in the conversation until you unload it. \
A file that a skill mentions loads as 'skill/relative/path'."""
_UNLOAD = "Unload a skill that you no longer need, to free its space. It can be loaded again."

_FORGET = """\
fills and corrects itself; only when the user asks you to forget a fact, delete it, with its id as \
the key"""

_DEFAULTS: dict[str, Any] = {"action": "replace", "old": None, "key": None, "description": None}


def _text(description: str, default: Any = ...) -> tuple[Any, Any]:
    return (str if default is ... else str | None, Field(default, description=description))


def _author(
    messages: Sequence[BaseMessage], call_id: str | None, block: str, content: str
) -> int | None:
    """The index of the message that waits for this write. With no call id, the arguments decide."""
    for call, asked, answered in reversed(pair_up(messages)):
        args = call["args"] if isinstance(call["args"], dict) else {}
        same = (args.get("block"), args.get("content")) == (block, content)
        if answered is None and (call.get("id") == call_id if call_id else same):
            return int(asked)
    return None


def _keyed(source: Source, needs: Can) -> StoredEntries | External:
    can = source.can | (Can.SEARCH if source.lists_skills else Can.READ)
    if needs not in can or not isinstance(source, StoredEntries | External):
        advice = "See its tag in the prompt."
        raise RefusedError(f"Block {source.block.label!r} does not take this tool. {advice}")
    return source


class BlockTools:
    def __init__(self, catalog: Catalog, erasure: Erasure) -> None:
        self._catalog, self._erasure = catalog, erasure

    def build(self, cans: Mapping[str, Can], bound: RunContext | None) -> list[StructuredTool]:
        """The tools that blocks with these abilities need."""
        how = "replace the text, append a line to it, or edit it by putting content in place of old"
        actions: Any = Literal["replace", "append", "edit"]
        if any(Can.WRITE in can and can.is_keyed for can in cans.values()):
            actions, how = Action, f"{how}, or to delete the entry"
        writing = {
            "content": _text("The text to write."),
            "action": (actions, Field("replace", description=f"Whether to {how}.")),
            "old": _text("For edit: the exact text to replace. It must occur once.", None),
            "key": _text("The entry's name. Only for blocks of entries.", None),
            "description": _text("For a skill: one line on when to load it.", None),
        }
        key = {"key": _text("The skill's key.")}
        plans: list[tuple[Callable[..., str], str, Can, dict[str, Any]]] = [
            (self.set_context, _SET, Can.WRITE, writing),
            (self.search_context, _SEARCH, Can.SEARCH, {"query": _text("What to look for.")}),
            (self.load_context, _LOAD, Can.LOAD, key),
            (self.unload_context, _UNLOAD, Can.LOAD, key),
        ]
        tools = []
        for handler, purpose, needs, fields in plans:
            if labels := [label for label, can in cans.items() if needs in can]:
                lines = (self._line(label, needs, cans[label]) for label in labels)
                # A Literal of one label would become `const`, which some model providers refuse.
                choice = Annotated[str, WithJsonSchema({"type": "string", "enum": labels})]
                block = (choice, Field(description="The block's label."))
                description = "\n".join([purpose, "Blocks:", *lines])
                schema = {"block": block, **fields}
                tools.append(make_tool(handler, description, schema, self._catalog.trees, bound))
        return tools

    def set_context(self, context: ToolContext, block: str, content: str, **given: Any) -> str:
        # `strip` would keep zero-width characters, and `isprintable` knows no recent emoji.
        is_blank = all(c.isspace() or category(c) in ("Cc", "Cf") for c in content)
        if is_blank and "action" not in given:
            raise RefusedError(
                "Nothing was written: the content is blank. With nothing to save, just go on. "
                "To empty the text, pass action='replace'."
            )
        if ERASED in (content, given.get("old"), given.get("description")):
            raise RefusedError("Nothing was written: the text of this call was erased.")
        options = _DEFAULTS | given
        catalog, change = self._catalog, Change(content, **options)
        source = self._open(context, block)
        run, messages = source.run, self._messages(context)
        author = _author(messages, context.id, block, content)
        source.writer = Writer(messages, author, run.agent)
        if author is not None and (message_id := id_of(messages[author])):
            # Models repeat call ids, so the write is named by its message and arguments too. The
            # session is part of the name for a shared block, since a copy may resume the same call.
            own = source.name.scope == "session"
            name = repr((own or run.session_id, message_id, context.id, content, options))
            # The name is stored in the clear, where it must not confirm a guess at the text.
            trees, secret = catalog.trees, NO_SECRET
            if trees.codec.opaque:
                secret = trees.read(run.session_id, lambda tree: tree.secret)
            change = replace(change, message_id=message_id, write_id=secret.digest(name.encode()))
        if isinstance(source, StoredText) and source.name.scope == "session":
            if context.messages and context.saved_elsewhere and not run.address.ns:
                # Store the run's messages first, since a write is tied to the node of its message.
                run.record(catalog.trees, context.messages)
            source.branch = branch_of(catalog.trees, context)
        forgets = isinstance(source, StoredFacts) and change.action == "delete"
        if forgets and context.messages and (context.saved_elsewhere or not run.foreign):
            # The request to forget may repeat the fact, and its turn goes private only if stored.
            run.record(catalog.trees, context.messages)
        return self._erasure.write_block(source, change)

    def search_context(self, context: ToolContext, block: str, query: str) -> str:
        source = self._open(context, block)
        keyed = source if isinstance(source, StoredFacts) else _keyed(source, Can.SEARCH)
        with span(SEARCH, context.run.session_id):
            found = keyed.search(query)
        return found or f"No results in {block!r}. Try other words."

    def load_context(self, context: ToolContext, block: str, key: str) -> str:
        source = _keyed(self._open(context, block), Can.LOAD)
        text = source.load(key)
        if text is None:
            missing = f"{key!r:.300} was not found in {block!r}. It has:"
            raise RefusedWithTextError(missing, source.get())
        return text or f"{key!r:.300} is empty."

    def unload_context(self, context: ToolContext, block: str, key: str) -> str:
        messages = context.run.read(self._catalog.trees, context.messages).messages
        loaded = {
            load.key
            for load in loads(messages, pair_up(messages))
            if load.block == block and load.unloaded is None
        }
        if key not in loaded:
            raise RefusedError(f"{key!r} is not loaded. Loaded from {block!r}: {sorted(loaded)}.")
        return f"Unloaded {key!r}."

    def _messages(self, context: ToolContext) -> Sequence[BaseMessage]:
        if context.messages is None and context.id:
            return context.run.read(self._catalog.trees, None).messages
        return context.messages or []

    def _open(self, context: ToolContext, label: str) -> Source:
        source = self._catalog.open(label, *self._catalog.at_head(context.run))
        note_block_tool(source.trees, context.run.session_id)
        return source

    def _line(self, label: str, needs: Can, can: Can) -> str:
        block, notes = self._catalog.blocks[label], []
        if needs is Can.WRITE and Can.LEARN in can:
            notes.append(_FORGET)
        elif needs is Can.WRITE:
            if can != UNKNOWN:
                notes.append("entries, each under a key" if can.is_keyed else "one text")
            if block.max_tokens:
                notes.append(f"at most {block.max_tokens} tokens")
        line = f"- {label} ({', '.join(notes)})" if notes else f"- {label}"
        return f"{line}: {' '.join(block.description.split())}" if block.description else line
