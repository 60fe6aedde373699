"""Searching a block of skills that is too long to list."""

from langchain_session_memory.blocks.block import Can, DatabaseSkills
from langchain_session_memory.blocks.providers import skill_files
from langchain_session_memory.blocks.providers.skill_files import Described, FileSkills
from langchain_session_memory.search.searcher import Searcher

_MAX_RESULTS = 10


def may_be_cut(provider: object) -> bool:
    """Whether the provider is one of ours, whose listing has a cap."""
    return isinstance(provider, FileSkills | DatabaseSkills)


def shown(text: str, can: Can) -> tuple[str, Can]:
    """Return a block's text and abilities for the prompt. A listing that is cut can be searched."""
    if Can.LOAD in can and skill_files.is_cut(text):
        return f"{text}\nFind the others by what they do, with search_context.", can | Can.SEARCH
    return text, can


def search_skills(searcher: Searcher, skills: Described, query: str) -> str | None:
    """Return the lines of the listing that match best."""
    lines = [skill_files.line(*skill) for skill in skills]
    return "\n".join(lines[n] for n in searcher.texts(lines, query, _MAX_RESULTS)) or None
