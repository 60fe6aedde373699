"""What a memory's sessions and adapters share."""

from collections.abc import Callable, Iterable, Mapping

from langchain_core.tools import StructuredTool

from ..blocks.block import Block, Can
from ..blocks.catalog import Catalog
from ..blocks.frozen_prompt import Prompts
from ..compaction.compactor import Compactor
from ..compaction.settings import Compaction
from ..erasure.erasure import Erasure
from ..errors import InvalidInputError
from ..runs.context import RunContext
from ..runs.state import Caller
from ..search.searcher import Searcher
from ..store.ownership import Ownership
from ..times import Timezone, zones
from ..tools.blocks import BlockTools
from ..tools.recall import Recall, RecallTools
from ..tree.unit_of_work import Trees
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
        self.trees = trees
        self.searcher = searcher
        self.tokens = Tokens(token_counter, trees.caches.views)
        self.catalog = Catalog(
            blocks, trees, searcher, self.tokens.text, session_of, provider_timeout
        )
        self.erasure = Erasure(trees, self.catalog)
        self.ownerships: dict[object, Ownership] = {}
        """How each of the memory's stores tells whose a namespace is."""
        self.prompts = Prompts(self.catalog)
        self.measurer = Measurer(self.tokens, truncation, readable=recall is not None)
        zone_of = zones(timezone)
        self.compactor = Compactor(trees, compaction, self.tokens, zone_of) if compaction else None
        self._recall = recall and RecallTools(trees, searcher, recall, zone_of)

    def tools(
        self, cans: Mapping[str, Can], bound: RunContext | None = None
    ) -> list[StructuredTool]:
        tools = BlockTools(self.catalog).build(cans, bound)
        return tools + self._recall.build(bound) if self._recall else tools
