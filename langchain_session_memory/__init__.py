"""Conversation memory for LangChain and LangGraph agents."""

from langchain_session_memory.blocks.block import (
    Block,
    ContextProvider,
    DatabaseSearch,
    DatabaseSkills,
    SearchProvider,
    SkillProvider,
    WritableProvider,
)
from langchain_session_memory.blocks.providers.s3 import S3Skills, S3Text
from langchain_session_memory.blocks.providers.skills import DirectorySkills
from langchain_session_memory.blocks.providers.vector_store import VectorStoreSearch
from langchain_session_memory.blocks.revisions import BlockRevision
from langchain_session_memory.blocks.sources import Entry
from langchain_session_memory.calls.reports import ModelCall
from langchain_session_memory.compaction.compactor import Summary
from langchain_session_memory.compaction.settings import Compaction
from langchain_session_memory.errors import (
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
from langchain_session_memory.memory import SessionMemory
from langchain_session_memory.messages import is_summary
from langchain_session_memory.runs.run import Run
from langchain_session_memory.search.corpus import Hit
from langchain_session_memory.session.records import Node, SessionInfo
from langchain_session_memory.session.session import Session
from langchain_session_memory.session.user import User
from langchain_session_memory.view.forms import Truncation, truncate_older_messages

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
    "Summary",
    "Truncation",
    "User",
    "VectorStoreSearch",
    "WritableProvider",
    "is_summary",
    "truncate_older_messages",
]
