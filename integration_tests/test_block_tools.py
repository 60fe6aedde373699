"""Which tools exist, what providers are sent for them, and the ways to call them."""

import asyncio

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import StructuredTool, tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from integration_tests.scripted import Scripted, agent_of, calling, thread
from integration_tests.writing import Text, Writable, named, noting, one_database, results, turn
from langchain_session_memory import (
    Block,
    DatabaseSearch,
    DatabaseSkills,
    InvalidInputError,
    ProviderError,
    RefusedError,
    SearchProvider,
    SessionMemory,
    SkillProvider,
    WritableProvider,
)

pytestmark = one_database


class Library:
    """Async, and both searchable and loadable."""

    def __init__(self):
        self.entries, self.loops = {}, set()

    async def get(self):
        self.loops.add(asyncio.get_running_loop())

    async def search(self, query):
        return ", ".join(key for key, (text, _) in self.entries.items() if query in text) or None

    async def load(self, key):
        return self.entries.get(key, [None])[0]

    async def set(self, key, content, description):
        self.entries[key] = (content, description)


class Index(Text):
    def search(self, query):
        raise TimeoutError("the index is down")


@pytest.fixture
def memory(open_memory):
    return open_memory(
        blocks=[
            Block("soul", provider="Be kind."),
            Block("notes", description="Facts", max_tokens=50),
            Block("kb", provider=DatabaseSearch()),
            Block("skills", provider=DatabaseSkills()),
        ]
    )


@pytest.mark.parametrize(
    ("provider", "names"),
    [
        ("text", []),
        (Text(), []),
        (None, ["set_context"]),
        (Writable(), ["set_context"]),
        (Index(), ["search_context"]),
        (DatabaseSkills(), ["set_context", "load_context", "unload_context"]),
        (Library(), ["set_context", "search_context", "load_context", "unload_context"]),
    ],
)
def test_only_the_tools_that_a_block_needs_exist(open_memory, provider, names):
    memory = open_memory(blocks=[Block("b", provider=provider)], recall=None)
    assert list(named(memory)) == names
    assert all(isinstance(made, StructuredTool) for made in memory.tools())

    given = provider or Writable()
    memory = open_memory(blocks=[Block("b", provider=lambda session: given)], recall=None)
    assert list(named(memory.session("t"))) == names
    assert [made.name for made in turn(memory).bound_tools] == names


def test_the_protocols_describe_duck_typed_providers(url):
    assert isinstance(Writable(), WritableProvider) and not isinstance(Text(), WritableProvider)
    assert isinstance(Library(), SearchProvider) and isinstance(Library(), SkillProvider)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Block(""), "label"),
        (lambda: Block("a\nb"), "label"),
        (lambda: Block("a", max_tokens=0), "max_tokens"),
        (lambda: Block("a", scope="my team"), "scope"),
        (lambda: SessionMemory(":memory:", blocks=[Block("a", scope="team")]), "scope"),
        (lambda: Block("a", provider={}), "provider"),
        (lambda: Block("a", provider=DatabaseSearch), "instance"),
        (lambda: SessionMemory(":memory:", blocks=[Block("a"), Block("A")]), "Duplicate"),
        (lambda: SessionMemory(":memory:", blocks=Block("a")), "list of Block"),
        (lambda: SessionMemory(":memory:", provider_timeout=float("inf")), "provider_timeout"),
    ],
)
def test_a_bad_definition_is_named(url, make, cause):
    with pytest.raises(InvalidInputError, match=cause):
        make()


@pytest.mark.parametrize("vendor", ["openai", "openai strict", "anthropic"])
def test_payloads_name_the_blocks_and_hold_no_hidden_argument(memory, vendor):
    def payload():
        if vendor == "anthropic":
            model = ChatAnthropic(model="claude-sonnet-4-5", api_key="none")
        else:
            model = ChatOpenAI(model="gpt-4o", api_key="none")
        bound = model.bind_tools(memory.tools(), strict=("strict" in vendor) or None)
        return model._get_request_payload("hi", **bound.kwargs)["tools"]

    before = payload()
    tools = {made["name"]: made for made in (sent.get("function", sent) for sent in before)}
    fields = {n: t.get("parameters", t.get("input_schema"))["properties"] for n, t in tools.items()}
    assert {name: " ".join(own) for name, own in fields.items()} == {
        "set_context": "block content action old key description",
        "search_context": "block query",
        "load_context": "block key",
        "unload_context": "block key",
        "search_history": "query since until",
        "read_message": "id offset",
    }
    assert fields["set_context"]["block"]["enum"] == ["notes", "kb", "skills"]
    assert fields["search_context"]["block"]["enum"] == ["kb"]
    assert "- notes (one text, at most 50 tokens): Facts" in tools["set_context"]["description"]
    turn(memory, noting("tea"), calling("set_context", block="skills", key="k", content="x"))
    assert payload() == before


async def test_a_tool_can_be_called_in_every_way(memory):
    def write(content):
        return {"block": "notes", "content": content, "action": "append"}

    free, bound = named(memory)["set_context"], named(memory.session("t"))["set_context"]
    assert free.invoke(write("a"), thread()).startswith("Saved")
    await free.ainvoke(write("b"), {"configurable": {"session_id": "t"}})
    bound.invoke(write("c"))
    bound.run(write("d"))
    await bound.ainvoke(write("e"), thread("another"))
    for _ in range(2):  # With no message to tell, a repeated id is not taken for a retry.
        call = {"type": "tool_call", "name": "set_context", "id": "1", "args": write("f")}
        assert bound.invoke(call).tool_call_id == "1"
        memory.session("t").write_block("notes", "F!", "edit", old="f")
    graph = StateGraph(MessagesState).add_node("tools", ToolNode(memory.tools()))
    graph = graph.add_edge(START, "tools").compile()
    graph.invoke({"messages": noting("g")}, thread())
    await graph.ainvoke({"messages": noting("h")}, thread())

    assert memory.session("t").read_block("notes").split() == [*"abcde", "F!", "F!", *"gh"]
    with pytest.raises(InvalidInputError, match="thread_id"):
        free.invoke(write("x"))


@pytest.mark.parametrize("blank", ["", None])
def test_optional_arguments_may_be_blank(memory, blank):
    blanks = dict.fromkeys(["action", "old", "key", "description"], blank)
    turn(memory, calling("set_context", block="notes", content="tea", **blanks))
    assert memory.session("t").read_block("notes") == "tea"


@pytest.mark.parametrize(
    ("name", "args", "advice"),
    [
        ("set_context", {"block": "soul", "content": "x"}, "read-only"),
        ("set_context", {"block": "NOTES", "content": "x"}, "The blocks are ['soul', 'notes'"),
        ("set_context", {"block": "notes"}, "content: Field required"),
        ("set_context", {"block": "notes", "content": "x", "action": "add"}, "'append'"),
        ("set_context", {"block": "notes", "content": "x", "action": "edit"}, "needs `old`"),
        ("set_context", {"block": "notes", "content": "x", "old": "y"}, "action='edit'"),
        ("set_context", {"block": "notes", "content": "x", "key": "k"}, "Leave `key` out"),
        ("set_context", {"block": "kb", "content": "x"}, "Give the entry's `key`"),
        ("set_context", {"block": "kb", "content": "x", "key": "a\x00"}, "on one line"),
        ("set_context", {"block": "skills", "content": "x", "key": "../x"}, "not a valid key"),
        ("search_context", {"block": "notes", "query": "x"}, "does not take this tool"),
        ("load_context", {"block": "kb", "key": "x"}, "does not take this tool"),
        ("load_context", {"block": "skills", "key": "x"}, "not found"),
        ("unload_context", {"block": "skills", "key": "x"}, "not loaded"),
    ],
)
def test_a_wrong_call_gets_a_result_that_says_what_to_do(memory, name, args, advice):
    (result,) = results(turn(memory, calling(name, **args)))
    assert result.status == "error" and advice in result.text


@pytest.mark.parametrize(("letters", "times"), [("xy", 600), ("🙂🙃", 150)])
def test_text_above_the_size_limit_is_a_refusal(open_memory, letters, times):
    session = open_memory(blocks=[Block("notes")], max_message_bytes=1000).session("t")
    for letter, expected in zip(letters, ("Saved", "above the limit"), strict=True):
        write = {"block": "notes", "content": letter * times, "action": "append"}
        assert expected in named(session)["set_context"].invoke(write)


def test_the_text_of_a_function_is_read_only(open_memory):
    async def soul(session):
        return "Be kind."

    memory = open_memory(blocks=[Block("soul", provider=soul), Block("notes")])
    assert "read-only" in results(turn(memory, noting("x", block="soul")))[0].text
    with pytest.raises(RefusedError, match="read-only"):
        memory.session("t").write_block("soul", "x")


async def test_an_async_provider_serves_both_kinds_of_caller(open_memory):
    library = Library()
    memory = open_memory(blocks=[Block("lib", provider=library)])
    replies = [
        calling("set_context", block="lib", key="k", content="tea", description="Drinks"),
        calling("set_context", block="lib", key="k", content="jam", action="append"),
        calling("search_context", block="lib", query="jam"),
        calling("search_context", block="lib", query="milk"),
        calling("load_context", block="lib", key="k"),
    ]
    model = Scripted(replies=replies)
    await agent_of(memory, model).ainvoke({"messages": "hi"}, thread())
    found, missed, loaded = (result.text for result in results(model)[2:])
    assert (found, loaded) == ("k", "tea\njam") and "No results" in missed
    assert library.loops == {asyncio.get_running_loop()}

    memory.session("t").write_block("lib", "new", key="k", description="News")
    assert library.entries == {"k": ("new", "News")}
    assert "LIB [searchable] [loadable]" in memory.session("t").refresh_system_prompt()


def test_a_failing_provider_is_an_error_result_for_the_model_and_raises_for_a_program(open_memory):
    own = Writable()
    memory = open_memory(blocks=[Block("kb", provider=Index()), Block("notes", provider=own)])
    (result,) = results(turn(memory, calling("search_context", block="kb", query="x")))
    assert result.status == "error" and "the index is down" in result.text
    own.text = OSError("down")
    with pytest.raises(ProviderError, match="'notes'"):
        memory.session("t").write_block("notes", "x", "append")
    own.text = "up"
    memory.session("t").write_block("notes", "x", "append")
    assert own.text == "up\nx"


def test_a_tool_with_one_of_our_names_is_an_error_but_our_own_may_be_passed_twice(memory):
    @tool
    def set_context(text: str) -> str:
        """Someone else's."""

    with pytest.raises(InvalidInputError, match="set_context"):
        agent_of(memory, tools=[set_context]).invoke({"messages": "hi"}, thread())
    model = Scripted(replies=[noting("tea")])
    agent_of(memory, model, memory.tools()).invoke({"messages": "hi"}, thread())
    assert memory.session("t").read_block("notes") == "tea"
    assert len(model.bound_tools) == len(memory.tools())
