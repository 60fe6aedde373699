"""What the tests of compaction share. A token is a word here."""

from langchain.tools import tool
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.graph import START, StateGraph

from integration_tests.scripted import Scripted, agent_of, calling, thread
from langchain_session_memory import Compaction, is_summary
from langchain_session_memory.view.model_rules.content import assistants_turn


def words(text):
    return len(text.split())


def size(messages):
    return sum(words(message.text) for message in messages)


def padded(label, count=50):
    return f"{label} " + "word " * count


class Summariser:
    """Answers "summary 1", "summary 2" and so on, and keeps its prompts."""

    def __init__(self):
        self.prompts = []

    def __call__(self, prompt):
        self.prompts.append(prompt)
        return f"summary {len(self.prompts)}"


def compacting(summariser=None, **settings):
    """The arguments of a memory that compacts after a few turns."""
    settings = {"after_tokens": 400, "protect_head": 2, "tail_tokens": 100, **settings}
    compaction = Compaction(summariser or Summariser(), **settings)
    return {"compaction": compaction, "token_counter": words, "recall": None}


def on_demand(summariser=None, **settings):
    return compacting(summariser, after_tokens=10**9, **settings)


def exchanges(count, start=0):
    return [
        kind(padded(f"{letter}{number}"), id=f"{letter}{number}")
        for number in range(start, start + count)
        for kind, letter in ((HumanMessage, "q"), (AIMessage, "a"))
    ]


def step(name, *results):
    """An AI message with a call for each result, and the results."""
    calls = [{"name": "work", "args": {}, "id": f"{name}-{i}"} for i in range(len(results))]
    return [
        AIMessage("", tool_calls=calls, id=name),
        *(
            ToolMessage(result, tool_call_id=call["id"], id=f"result-{call['id']}", name="work")
            for call, result in zip(calls, results, strict=True)
        ),
    ]


def labels(messages):
    """The first word of each message, or a summary's text, without the view's own turns."""
    return [
        message.text.rpartition("\n")[2] if is_summary(message) else message.text.split(" ")[0]
        for message in messages
        if message != assistants_turn()
    ]


def said(turns):
    return labels(exchanges(turns))


def answering():
    """A model that answers "q3" with "a3"."""
    return Scripted(otherwise=lambda messages: padded("a" + labels(messages)[-1][1:]))


def talk(graph, turns, config=None, **options):
    for number in turns:
        question = HumanMessage(padded(f"q{number}"))
        state = graph.invoke({"messages": [question]}, config or thread(), **options)
    return state


def folding_agent(memory, model, tools=()):
    """An agent that puts each summary into its state at the next turn."""
    return agent_of(memory, model, tools, middleware=[memory.middleware(fold_after=0)])


@tool
def work(number: int) -> str:
    """Does one step."""
    return padded(f"r{number}")


def working(steps):
    return Scripted(replies=[*(calling("work", number=n) for n in range(steps)), "done"])


def graph_of(memory, answer, schema, checkpointer):
    builder = StateGraph(schema)
    builder.add_node("compact", memory.compaction_node())
    builder.add_node("answer", answer)
    builder.add_edge(START, "compact").add_edge("compact", "answer")
    return builder.compile(checkpointer=checkpointer)


def view_of(memory, messages):
    return memory.prompt().invoke(messages, thread())
