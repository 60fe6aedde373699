"""An answer under way. It belongs to no request, so it goes on when the page is reloaded."""

import asyncio
import json
import logging

from langchain_core.messages import AIMessageChunk

logger = logging.getLogger(__name__)


class Answer:
    """Runs the agent under the chat's lease. Any number of pages can follow it."""

    def __init__(self, agent, chat, at, read_input):
        self._after, self._draft, self._error = None, "", None
        self._changed = asyncio.Event()
        self.started = asyncio.get_running_loop().create_future()
        """Done once the run has the lease, or with the error that refused it."""
        self.task = asyncio.create_task(self._run(agent, chat, at, read_input))
        self.task.add_done_callback(self._notify)

    async def _run(self, agent, chat, at, read_input):
        try:
            async with chat.arun(at=at) as run:
                given = await read_input(run.config)
                self.started.set_result(None)
                # With "sync", a checkpoint is announced only when the page can read its messages.
                options = {"stream_mode": ["checkpoints", "messages"], "durability": "sync"}
                async for mode, event in agent.astream(given, run.config, **options):
                    if mode == "checkpoints" and (messages := event["values"].get("messages")):
                        self._after, self._draft = messages[-1].id, ""
                    elif mode == "messages" and isinstance(event[0], AIMessageChunk):
                        self._draft += event[0].text
                    self._notify()
        except Exception as error:
            if not self.started.done():
                self.started.set_exception(error)
                return
            logger.exception("The answer failed.")
            self._error = f"The answer failed with {type(error).__name__}. See the server's log."
        if not self.started.done():  # A stop came before the first step, and ended the block.
            self.started.set_result(None)

    def _notify(self, *_):
        self._changed.set()
        self._changed = asyncio.Event()

    async def follow(self):
        """Lines of JSON, each with more `text` of the draft that comes `after` a stored message."""
        after, sent = None, 0
        while not self.task.done():
            changed = self._changed
            text = self._draft[sent if after == self._after else 0 :]
            after, sent = self._after, len(self._draft)
            yield json.dumps({"after": after, "text": text}) + "\n"
            await changed.wait()
        yield json.dumps({"error": self._error}) + "\n"
