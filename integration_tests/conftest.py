"""Real databases and a real object store. Under xdist, each worker starts its own servers."""

import gc
import os
import pkgutil
import uuid
from contextlib import ExitStack, closing
from importlib import import_module
from pathlib import Path

import pytest

import langchain_session_memory as package
from integration_tests.running import PATIENCE
from integration_tests.servers import Minio, NotInstalledError, PgBouncer, VolatilePostgres
from langchain_session_memory import SessionMemory

BRIEF_WAITS = {
    "_STOP_SECONDS",
    "_CLOSE_SECONDS",
    "_QUERY_SECONDS",
    "_STORE_SECONDS",
    "_LOAD_SECONDS",
}
"""After these few seconds the package goes on without a result, as on a loaded machine."""


@pytest.fixture(scope="session")
def brief_waits():
    """Each module that defines one of BRIEF_WAITS, with the name."""
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    modules = [import_module(info.name) for info in found]
    return [(module, name) for module in modules for name in BRIEF_WAITS & vars(module).keys()]


@pytest.fixture(autouse=True)
def patient(monkeypatch, brief_waits):
    for module, name in brief_waits:
        monkeypatch.setattr(module, name, PATIENCE)


@pytest.fixture
def caplog(caplog):
    """An earlier test's abandoned task is logged when it is collected, which must not be later."""
    gc.collect()
    return caplog


def running(server):
    try:
        with server:
            yield server
    except NotInstalledError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def postgres():
    yield from running(VolatilePostgres())


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    yield from running(PgBouncer(postgres))


@pytest.fixture(scope="session")
def minio():
    yield from running(Minio())


@pytest.fixture
def postgres_url(postgres):
    """The URL of a new, empty PostgreSQL database."""
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture(scope="session")
def postgres_template(postgres):
    url = postgres.create_database()
    with SessionMemory(url) as memory:
        memory.sessions()
    return url


@pytest.fixture
def migrated_postgres_url(postgres, postgres_template):
    """The URL of a new PostgreSQL database that has our tables, and no data."""
    url = postgres.create_database(postgres_template)
    yield url
    postgres.drop_database(url)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.repeat_on_postgres)])
def url(request, tmp_path):
    """The URL of a new database of each kind, with no data."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'memory.db'}"
    is_empty = request.node.get_closest_marker("unmigrated")
    return request.getfixturevalue("postgres_url" if is_empty else "migrated_postgres_url")


@pytest.fixture
def bucket(minio):
    """The name of a new, empty bucket."""
    name = f"bucket-{uuid.uuid4().hex}"
    with closing(minio.client()) as client:
        client.create_bucket(Bucket=name)
    return name


@pytest.fixture(scope="session")
def data_dir():
    folder = os.environ.get("SESSION_MEMORY_DATA")
    if not folder:
        pytest.skip("SESSION_MEMORY_DATA does not name the folder of real conversations and skills")
    return Path(folder)


@pytest.fixture(scope="session")
def minilm():
    """A real embedding model. Tests download nothing, so it must be in Hugging Face's cache."""
    try:
        from cookbook.minilm import MiniLM

        return MiniLM(download=False)
    except (ImportError, OSError):
        if os.environ.get("CI") == "true":
            raise
        pytest.skip("The embedding model is not downloaded. Run: python cookbook/minilm.py")


@pytest.fixture
def open_memory(url):
    """Opens the test's database; calling it again stands for a restart or a second process."""
    with ExitStack() as opened:
        yield lambda **kwargs: opened.enter_context(SessionMemory(url, **kwargs))


@pytest.fixture
def memory(open_memory):
    return open_memory()


@pytest.fixture(params=["folded", "whole"])
def either_state(request, monkeypatch):
    """Runs a test with a state that is folded at each turn, and with one that is not yet."""
    if request.param == "folded":
        monkeypatch.setitem(SessionMemory.middleware.__kwdefaults__, "fold_after", 0)
