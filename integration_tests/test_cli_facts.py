"""The commands `facts` and `learn`."""

import pytest

from integration_tests.command import run
from integration_tests.learning import Extractor, said, tell
from langchain_session_memory import Facts

EXTRACTOR = Extractor()
FACTS = Facts(EXTRACTOR, idle_seconds=0)


def broken(messages, known):
    raise KeyError("no luck")


@pytest.fixture
def nodes(memory):
    tell(memory, "ben's", "I like tea", user="ben")
    return [tell(memory, "a", "I live in Oslo"), tell(memory, "b\x1b[2J", "I moved to Bergen")]


def test_learn_reads_old_chats_and_facts_lists_them_with_their_sources(url, memory, nodes):
    learn = ("learn", "--db", url, "--extractor")
    assert run(*learn, f"{__name__}:FACTS", "--user", "ada").ok == "Learned 2 facts.\n"
    assert said(memory, "ben") == []
    again = run(*learn, f"{__name__}:EXTRACTOR", FORCE_COLOR="1", TERM="xterm")
    assert again.ok == "Learned 1 fact.\n" and "Sessions" in again.err

    old, new = memory.user("ada").facts(replaced=True)
    (_, row) = run("facts", "ada", "--db", url).ok.splitlines()
    assert row.startswith(new.id) and f"Lives in Bergen.  b\\x1b[2J {nodes[1].id}" in row
    first = run("facts", "ada", "--db", url, "--replaced", "--json").json[0]
    assert (first["sources"], first["replaced_by"]) == ([["a", nodes[0].id]], new.id)

    assert "Nothing was changed" in run("facts", "ada", "--db", url, "--forget", new.id).error
    assert run("facts", "ada", "--db", url, "--forget", new.id, "-y").ok == "Forgot 1 fact.\n"
    assert said(memory) == [old.text]
    assert "has no facts" in run("facts", "eve", "--db", url).err


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["learn"], "either --model or --extractor"),
        (["learn", "--model", "nobody:nothing"], "Cannot load nobody:nothing"),
        (["learn", "--extractor", "missing:name"], "No module named 'missing'"),
        (["learn", "--extractor", "os:sep"], "chat model or a function"),
        (["learn", "--extractor", f"{__name__}:broken"], "no luck"),
        (["learn", "--extractor", f"{__name__}:broken", "--user", "eve"], "no sessions"),
        (["facts", "ada", "--forget", "fact-1", "-y"], "has no fact 'fact-1'"),
    ],
)
def test_an_error_names_its_cause(url, nodes, arguments, cause):
    assert cause in run(*arguments, "--db", url).error
