"""Answers under way. They belong to no request, so they go on when the page is reloaded."""

import asyncio
import logging
from dataclasses import dataclass

from langchain_core.messages import AIMessageChunk

logger = logging.getLogger(__name__)


@dataclass
class Draft:
    """The words so far, which come `after` the stored message with that id."""

    user_id: str
    chat_id: str
    after: str | None = None
    text: str = ""


class Answers:
    """Runs the agent under a chat's lease, and holds the drafts that this process is writing."""

    def __init__(self, agent):
        self._agent, self._drafts = agent, {}

    def draft(self, chat):
        own = (
            d for d in self._drafts.values() if (d.user_id, d.chat_id) == (chat.user_id, chat.id)
        )
        return next(own, None)

    async def start(self, chat, read_input, *, at, after):
        """Returns once the input is stored, or raises what kept it from being stored."""
        draft, stored = Draft(chat.user_id, chat.id), asyncio.Event()
        task = asyncio.create_task(self._run(chat, read_input, at, after, draft, stored))
        self._drafts[task] = draft
        task.add_done_callback(self._drafts.pop)
        task.add_done_callback(lambda _: stored.set())
        await stored.wait()
        if task.done():
            task.result()

    async def cancel(self):
        """A cancelled run keeps its words so far, and gives up its lease."""
        tasks = [task for task in self._drafts if task.cancel()]
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run(self, chat, read_input, at, after, draft, stored):
        async with chat.arun(at=at, after=after) as run:
            given = await read_input(run.config)
            await chat.aset_metadata({"failed": None})
            try:
                await self._stream(given, run.config, draft, stored)
            except Exception:
                if run.stopped or not stored.is_set():
                    raise
                # The mark is stored, so that every tab shows it, also after a reload.
                if await chat.ainfo():  # A run also fails if its chat is deleted.
                    logger.exception("The answer failed.")
                    await chat.aset_metadata({"failed": {"at": at}})

    async def _stream(self, given, config, draft, stored):
        # With "sync", a checkpoint is announced only when the page can read its messages.
        options = {"stream_mode": ["checkpoints", "messages"], "durability": "sync"}
        async for mode, event in self._agent.astream(given, config, **options):
            if mode == "checkpoints" and event["metadata"]["source"] != "input":
                draft.after, draft.text = event["values"]["messages"][-1].id, ""
                stored.set()
            elif mode == "messages" and isinstance(event[0], AIMessageChunk):
                draft.text += event[0].text
