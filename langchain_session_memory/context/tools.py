"""The tools through which a model writes, searches, loads and unloads blocks."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from langchain_core.tools import StructuredTool
from pydantic import Field

from langchain_session_memory.checkpoints.run import Run
from langchain_session_memory.compaction.pairs import pair_up
from langchain_session_memory.compaction.skills import loads
from langchain_session_memory.context.blocks import Can
from langchain_session_memory.context.branch import Branch
from langchain_session_memory.context.calls import Call, make_tool
from langchain_session_memory.context.catalog import Catalog
from langchain_session_memory.context.changes import Action, Change
from langchain_session_memory.context.entries import StoredEntries
from langchain_session_memory.context.external import External
from langchain_session_memory.errors import RefusedError
from langchain_session_memory.storage.codec import digest_of
from langchain_session_memory.tree.messages import calls_of

_SET = """\
Save to a context block, to keep something beyond this conversation's window. The system prompt is \
a snapshot: a write is saved at once, but may not show there until later."""
_SEARCH = "Search the entries of a context block. Use plain words."
_LOAD = """\
Load a skill listed in the system prompt. Its text stays in the conversation until you unload it. \
A file that a skill mentions loads as 'skill/relative/path'."""
_UNLOAD = "Unload a skill that you no longer need, to free its space. It can be loaded again."


def _text(description: str, default: Any = ...) -> tuple[Any, Any]:
    return (str if default is ... else str | None, Field(default, description=description))


class BlockTools:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def build(self, cans: Mapping[str, Can], bound: Run | None) -> list[StructuredTool]:
        """The tools that blocks with these abilities need."""
        how = "replace the text, append a line to it, or edit it by putting content in place of old"
        writing = {
            "content": _text("The text to write."),
            "action": (Action, Field("replace", description=f"Whether to {how}.")),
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
            if labels := tuple(label for label, can in cans.items() if needs in can):
                lines = (self._line(label, needs, cans[label]) for label in labels)
                block = (Literal[labels], Field(description="The block's label."))
                description = "\n".join([purpose, "Blocks:", *lines])
                schema = {"block": block, **fields}
                tools.append(make_tool(handler, description, schema, self._catalog.store, bound))
        return tools

    def set_context(self, call: Call, block: str, content: str, **options: Any) -> str:
        change = Change(content, **options)
        for message in reversed(call.messages or []):
            made = [found for found in calls_of(message) if found.get("id") == call.id]
            if made and message.id:
                # Transcripts repeat tool-call ids, now and then even within one message.
                name = repr((call.run.session_id, message.id, call.id, content, options))
                change = replace(change, message_id=message.id, call=digest_of(name.encode()))
            if made:
                break
        return self._catalog.write(self._catalog.open(block, *self._place(call)), change)

    def search_context(self, call: Call, block: str, query: str) -> str:
        found = self._keyed(call, block, Can.SEARCH).search(query)
        return found or f"No results in {block!r}. Try other words."

    def load_context(self, call: Call, block: str, key: str) -> str:
        source = self._keyed(call, block, Can.LOAD)
        text = source.load(key)
        if text is None:
            raise RefusedError(f"{key!r} was not found in {block!r}. It has:\n{source.get()}")
        return text or f"{key!r} is empty."

    def unload_context(self, call: Call, block: str, key: str) -> str:
        messages = call.run.read(self._catalog.store, call.messages).messages
        loaded = {
            load.key
            for load in loads(messages, pair_up(messages))
            if load.block == block and load.unloaded is None
        }
        if key not in loaded:
            raise RefusedError(f"{key!r} is not loaded. Loaded from {block!r}: {sorted(loaded)}.")
        return f"Unloaded {key!r}."

    def _place(self, call: Call) -> tuple[Run, Branch]:
        if call.messages is None:
            return self._catalog.at_head(call.run)
        reading = call.run.read(self._catalog.store, call.messages)
        return replace(call.run, user_id=reading.owner), Branch(reading.leaf, reading.ids)

    def _keyed(self, call: Call, label: str, needs: Can) -> StoredEntries | External:
        source = self._catalog.open(label, *self._catalog.at_head(call.run))
        if needs not in source.can or not isinstance(source, StoredEntries | External):
            raise RefusedError(
                f"Block {label!r} does not take this tool. See its tag in the prompt."
            )
        return source

    def _line(self, label: str, needs: Can, can: Can) -> str:
        block, notes = self._catalog.blocks[label], []
        if needs is Can.WRITE and can != ~Can.READ:
            notes.append("entries, each under a key" if can.is_keyed else "one text")
        if needs is Can.WRITE and block.max_tokens:
            notes.append(f"at most {block.max_tokens} tokens")
        line = f"- {label} ({', '.join(notes)})" if notes else f"- {label}"
        return f"{line}: {' '.join(block.description.split())}" if block.description else line
