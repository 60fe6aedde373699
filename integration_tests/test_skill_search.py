"""Finding a skill in a block that is too long to list."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call

from integration_tests.scripted import Scripted, calling, thread
from integration_tests.test_meaning import Topics
from integration_tests.writing import named, one_database, results
from langchain_session_memory import Block, DatabaseSkills, DirectorySkills, SessionMemory
from langchain_session_memory.blocks.providers import skills

SKILLS = {"a": "Brew tea", "b": "Walk the beagle", "c": "Plan a trip", "z": "Service the Volvo"}


@pytest.fixture(autouse=True)
def short_listings(monkeypatch):
    monkeypatch.setattr(skills, "MAX_LISTED", 3)


@pytest.fixture(params=["folder", "database"])
def memory_with(request, open_memory, tmp_path):
    def fill(count, **options):
        (folder := tmp_path / "skills").mkdir()
        provider = DirectorySkills(folder) if request.param == "folder" else DatabaseSkills()
        memory = open_memory(blocks=[Block("skills", provider=provider, scope="global")], **options)
        for key, description in list(SKILLS.items())[:count]:
            memory.session("setup").write_block("skills", "Steps", key=key, description=description)
        return memory

    return fill


def ask(memory, *replies):
    model, offered = Scripted(replies=list(replies)), []

    @wrap_model_call
    def watch(request, handler):
        offered[:] = (tool.name for tool in request.tools)
        return handler(request)

    middleware = [memory.middleware(), watch]
    agent = create_agent(model, checkpointer=memory.checkpointer, middleware=middleware)
    agent.invoke({"messages": "Hello"}, thread())
    return model, offered


@pytest.mark.parametrize(("query", "embeddings"), [("servicing", None), ("car", Topics())])
def test_a_skill_past_the_cap_is_found_by_what_it_does(memory_with, query, embeddings):
    memory = memory_with(4, embeddings=embeddings)
    model, offered = ask(memory, calling("search_context", block="skills", query=query))

    prompt = model.requests[0][0].text
    assert "Volvo" not in prompt and "1 more not listed" in prompt and "search_context" in prompt
    assert results(model)[0].text.split("\n")[0] == "- z: Service the Volvo"
    assert "search_context" in {*offered} & {*named(memory)} & {*named(memory.session("t"))}


@one_database
def test_a_block_that_lists_all_its_skills_adds_no_tool(memory_with):
    memory = memory_with(3)
    model, offered = ask(memory)

    assert "search" not in model.requests[0][0].text
    assert "search_context" not in {*offered, *named(memory), *named(memory.session("t"))}


def test_skills_that_cannot_be_counted_yet_can_be_searched_later(tmp_path):
    (database := tmp_path / "m.db").write_text("This is no database.")
    for provider in (DatabaseSkills(), DirectorySkills(tmp_path / "missing")):
        with SessionMemory(database, blocks=[Block("skills", provider=provider)]) as memory:
            assert "search_context" in named(memory)


@one_database
def test_reindex_embeds_no_skill_since_only_their_listing_is_searched(memory_with):
    model = Topics()
    memory_with(4, embeddings=model).reindex()
    assert model.seen == []


@one_database
def test_a_link_that_starts_with_a_dot_loads(memory_with):
    session = memory_with(0).session("t")
    session.write_block("skills", "Checks", key="deploy/checks.md")
    loaded = named(session)["load_context"].invoke({"block": "skills", "key": "deploy/./checks.md"})
    assert loaded == "Checks"
