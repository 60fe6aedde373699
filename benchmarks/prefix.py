"""How stable and how large the requests of a real coding conversation are."""

import json
from dataclasses import dataclass
from functools import cache

import tiktoken
from langchain_core.utils.function_calling import convert_to_openai_tool

from benchmarks.harness import data, table
from benchmarks.replaying import conversations, replay
from integration_tests.scripted import Scripted, assert_whole_pairs
from langchain_session_memory import Compaction, SessionMemory

SETTINGS = {"default": {}, "small": {"after_tokens": 30_000, "tail_tokens": 8_000}}


@dataclass
class Figures:
    requests: int = 0
    extending: int = 0
    """Requests that start with the whole of the one before."""
    largest: int = 0
    broken: int = 0
    within_turns: int = 0
    between_turns: int = 0


@cache
def count(text):
    return len(tiktoken.get_encoding("o200k_base").encode_ordinary(text))


def sent(message):
    """What a provider gets of a message."""
    calls = [
        (c["id"], c["name"], json.dumps(c["args"])) for c in getattr(message, "tool_calls", ())
    ]
    return message.type, message.text, getattr(message, "tool_call_id", None), calls


def size_of(message):
    _, text, _, calls = sent(message)
    return 4 + count(text) + sum(count(name) + count(args) for _, name, args in calls)


def summary_of(prompt):
    """As long as a model's summary would be: a fifth of the prompt, up to 12,000 characters."""
    return prompt[-min(len(prompt) // 5, 12_000) :]


def measure(messages, database=":memory:", **settings):
    figures, previous, summarised = Figures(), [], False

    def summarise(prompt):
        nonlocal summarised
        summarised = True
        return summary_of(prompt)

    def on_request(request):
        nonlocal previous, summarised
        current = list(map(sent, request))
        size = sum(count(json.dumps(convert_to_openai_tool(tool))) for tool in model.bound_tools)
        figures.requests += 1
        figures.extending += bool(previous) and current[: len(previous)] == previous
        figures.largest = max(figures.largest, size + sum(map(size_of, request)))
        figures.within_turns += summarised and request[-1].type == "tool"
        figures.between_turns += summarised and request[-1].type != "tool"
        try:
            assert_whole_pairs(request)
        except AssertionError:
            figures.broken += 1
        previous, summarised = current, False

    model = Scripted()
    with SessionMemory(database, compaction=Compaction(summarise, **settings)) as memory:
        replay(memory, "coding", messages, on_request, model)
    return figures


def main():
    (messages,) = conversations(data("coding.jsonl"))
    rows = []
    for settings in SETTINGS.values():
        f = measure(messages, **settings)
        name = ", ".join(f"{key}={value:_}" for key, value in settings.items()) or "default"
        extending = f"{f.extending / (f.requests - 1):.1%}"
        compactions = f"{f.within_turns} within turns, {f.between_turns} between"
        rows.append([name, f.requests, extending, f"{f.largest:,} tokens", f.broken, compactions])
    header = ["Settings", "Requests", "Extend the last", "Largest", "Broken pairs", "Compactions"]
    table("Replaying coding.jsonl", header, rows)
