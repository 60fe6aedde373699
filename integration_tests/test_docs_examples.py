"""The Python blocks of the README and of each docs page, run as one program a page.

A page finds `model`, the bucket `my-bucket`, and an empty PostgreSQL database in `DATABASE_URL`.
"""

import ast
import asyncio
import os
import re
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from types import ModuleType

import pytest

from integration_tests.scripted import Scripted
from langchain_session_memory import SessionMemory

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
ADDRESS = re.compile(r"\b(?!sqlite|file)\w[\w+]*://\S+|\bhost=\S+")


def program_of(page):
    """The page's code, with every line at its place, so that a traceback points into the page."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if program_of(page)]


@pytest.fixture
def my_bucket(minio, monkeypatch):
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    with closing(minio.client()) as client:
        client.create_bucket(Bucket="my-bucket")
        yield
        for item in client.list_objects_v2(Bucket="my-bucket").get("Contents", []):
            client.delete_object(Bucket="my-bucket", Key=item["Key"])
        client.delete_bucket(Bucket="my-bucket")


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """A module in an empty folder that knows of no server. The memories it opens get closed."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if re.match("AWS_(?!EC2_METADATA_DISABLED)|PG|DATABASE_URL|SESSION_MEMORY_DB", name):
            monkeypatch.delenv(name)
    module = ModuleType("example")
    module.model = Scripted()
    monkeypatch.setitem(sys.modules, module.__name__, module)
    initialise = SessionMemory.__init__

    def tracked(memory, *args, **kwargs):
        initialise(memory, *args, **kwargs)
        opened.enter_context(memory)

    monkeypatch.setattr(SessionMemory, "__init__", tracked)
    with ExitStack() as opened:
        yield vars(module)


@pytest.mark.filterwarnings("ignore::langchain_core._api.LangChainDeprecationWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_from_top_to_bottom(page, namespace, request, monkeypatch):
    program = program_of(page)
    assert not ADDRESS.findall(program), "An example takes its server from the environment."
    if re.search("S3|boto3", program):
        request.getfixturevalue("my_bucket")
    if "DATABASE_URL" in program:
        monkeypatch.setenv("DATABASE_URL", request.getfixturevalue("postgres_url"))

    code = compile(program, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if awaiting := eval(code, namespace):
        asyncio.run(awaiting)
