"""Private names of LangGraph and deep agents: one module holds them, and a lost one is noticed."""

import ast
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from deepagents.middleware.summarization import SUMMARIZATION_EVENT_KEY
from langgraph._internal._constants import CONFIG_KEY_RUNTIME
from langgraph.checkpoint.base import CheckpointMetadata
from langgraph.pregel._checkpoint import LATEST_VERSION

from langchain_session_memory import langgraph_compat
from langchain_session_memory.runs.context import named_in

COMPAT = Path(langgraph_compat.__file__)
SPELLED_OUT = re.compile(r"__pregel|_summarization_event|counters_since_delta|checkpoint_map")


def private_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                if re.match(r"(langgraph|deepagents|langchain|langchain_core)\b.*\._", name):
                    yield name


def test_no_other_module_imports_or_spells_out_a_private_name():
    found = {
        path.name: [*private_imports(path), *SPELLED_OUT.findall(path.read_text(encoding="utf-8"))]
        for path in COMPAT.parent.rglob("*.py")
    }
    assert [name for name, private in found.items() if private] == [COMPAT.name]


@pytest.mark.parametrize("name", list(private_imports(COMPAT)))
def test_a_name_that_langgraph_removes_fails_at_import(name, monkeypatch):
    module, _, attribute = name.rpartition(".")
    monkeypatch.delattr(sys.modules[module], attribute)
    with pytest.raises(ImportError, match=attribute):
        runpy.run_path(str(COMPAT))


def test_a_runtime_whose_context_was_renamed_does_not_read_as_no_user():
    runtime = SimpleNamespace(renamed={"user_id": "ann"})
    with pytest.raises(AttributeError, match="context"):
        named_in({"configurable": {CONFIG_KEY_RUNTIME: runtime}}, ())


def test_the_names_that_cannot_be_imported_are_still_the_ones_in_use():
    assert langgraph_compat.DEEP_SUMMARY == SUMMARIZATION_EVENT_KEY
    assert langgraph_compat.COUNTERS in CheckpointMetadata.__annotations__
    assert langgraph_compat.CHECKPOINT_FORMAT <= LATEST_VERSION
