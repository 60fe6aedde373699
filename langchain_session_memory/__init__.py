"""Conversation memory for LangChain and LangGraph agents."""

from .adapters.ag_ui.setup import add_ag_ui_routes
from .blocks.block import (
    Block,
    ContextProvider,
    DatabaseSearch,
    DatabaseSkills,
    SearchProvider,
    SkillProvider,
    WritableProvider,
)
from .blocks.facts import Fact, Facts
from .blocks.providers.s3 import S3Skills, S3Text
from .blocks.providers.skills import DirectorySkills
from .blocks.providers.vector_store import VectorStoreSearch
from .blocks.revisions import BlockRevision
from .blocks.sources import Entry
from .calls.reports import ModelCall
from .compaction.compactor import Summary
from .compaction.settings import Compaction
from .errors import (
    CompactionError,
    InvalidInputError,
    MissingExtraError,
    NoCheckpointError,
    NotFoundError,
    OwnershipError,
    ProviderError,
    RefusedError,
    SearchUnavailableError,
    SessionBusyError,
    SessionMemoryError,
    StorageError,
)
from .memory import SessionMemory
from .messages import is_summary
from .runs.run import Run
from .search.corpus import Hit
from .session.owner import Group, User
from .session.records import Node, SessionInfo
from .session.retention import Retention
from .session.session import Session
from .store.store import Store
from .view.forms import Truncation, truncate_older_messages

__all__ = [
    "Block",
    "BlockRevision",
    "Compaction",
    "CompactionError",
    "ContextProvider",
    "DatabaseSearch",
    "DatabaseSkills",
    "DirectorySkills",
    "Entry",
    "Fact",
    "Facts",
    "Group",
    "Hit",
    "InvalidInputError",
    "MissingExtraError",
    "ModelCall",
    "NoCheckpointError",
    "Node",
    "NotFoundError",
    "OwnershipError",
    "ProviderError",
    "RefusedError",
    "Retention",
    "Run",
    "S3Skills",
    "S3Text",
    "SearchProvider",
    "SearchUnavailableError",
    "Session",
    "SessionBusyError",
    "SessionInfo",
    "SessionMemory",
    "SessionMemoryError",
    "SkillProvider",
    "StorageError",
    "Store",
    "Summary",
    "Truncation",
    "User",
    "VectorStoreSearch",
    "WritableProvider",
    "add_ag_ui_routes",
    "is_summary",
    "truncate_older_messages",
]
