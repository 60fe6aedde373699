"""What a memory's sessions and adapters share."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy

from langchain_core.tools import StructuredTool

from ..blocks.block import Block, Can
from ..blocks.catalog import Catalog
from ..blocks.facts import Facts
from ..blocks.frozen_prompt import Prompts
from ..compaction.compactor import Compactor
from ..compaction.settings import Compaction
from ..erasure.erasure import Erasure
from ..errors import InvalidInputError
from ..facts.learner import Learner
from ..recall.notes import RecallNotes
from ..recall.tools import Recall, RecallTools
from ..runs.context import RunContext
from ..runs.state import Caller
from ..search.searcher import Searcher
from ..storage.tables.sessions import Whose
from ..store.ownership import Ownership
from ..times import Timezone, zones
from ..tools.blocks import BlockTools
from ..tree.unit_of_work import Progress, Trees
from ..view.forms import Truncation
from ..view.tokens import Tokens
from ..view.view import Measurer


class Parts:
    def __init__(
        self,
        trees: Trees,
        searcher: Searcher,
        session_of: Callable[[str, Caller], object],
        *,
        blocks: Iterable[Block],
        compaction: Compaction | None,
        truncation: Truncation | None,
        recall: Recall | None,
        token_counter: Callable[[str], int] | None,
        provider_timeout: float,
        timezone: Timezone,
    ) -> None:
        if not isinstance(compaction, Compaction | None):
            raise InvalidInputError("compaction must be Compaction(summarizer), or None.")
        if not isinstance(truncation, Truncation | None):
            raise InvalidInputError("truncation must be Truncation(), or None.")
        if recall not in ("session", "user", None):
            raise InvalidInputError(f"recall is 'session', 'user' or None, not {recall!r}.")
        zone_of = zones(timezone)
        self.trees = trees
        self.searcher = searcher
        self.tokens = Tokens(token_counter, trees.caches.views)
        self.catalog = Catalog(
            blocks, trees, searcher, self.tokens.text, session_of, provider_timeout, zone_of
        )
        self.erasure = Erasure(trees, self.catalog)
        self.ownerships: dict[object, Ownership] = {}
        """How each of the memory's stores tells whose a namespace is."""
        self.prompts = Prompts(self.catalog)
        self.measurer = Measurer(self.tokens, truncation, readable=recall is not None)
        self.compactor = Compactor(trees, compaction, self.tokens, zone_of) if compaction else None
        self._recall = recall and RecallTools(trees, searcher, recall, zone_of)
        self.recall_notes = recall and RecallNotes(trees, searcher, recall, self.tokens, zone_of)
        self.learner = None
        if (block := self.catalog.facts) and isinstance(block.provider, Facts):
            self.learner = Learner(trees, searcher, block.provider, self.tokens.text, zone_of)

    def for_agent(self, labels: Iterable[str] | None) -> "Parts":
        """The same, for an agent that sees only these blocks. None is all."""
        if labels is None:
            return self
        own = copy(self)
        own.catalog = self.catalog.only(labels)
        own.prompts = Prompts(own.catalog)
        return own

    def learn(self, whose: Whose, progress: Progress = iter) -> int:
        if not self.learner:
            raise InvalidInputError(
                'learn() needs a block such as Block("about", scope="user", provider=Facts(model)).'
            )
        return self.learner.learn(whose, progress)

    def tools(
        self, cans: Mapping[str, Can], bound: RunContext | None = None
    ) -> list[StructuredTool]:
        tools = BlockTools(self.catalog, self.erasure).build(cans, bound)
        return tools + self._recall.build(bound) if self._recall else tools
