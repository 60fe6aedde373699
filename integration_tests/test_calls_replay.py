"""The records of a real coding conversation, checked against the requests themselves."""

from itertools import pairwise

from benchmarks.prefix import sent, summary_of
from benchmarks.replaying import conversations, replay
from langchain_session_memory import Block, Compaction, SessionMemory, Truncation, is_summary


def cause(before, after):
    if after[: len(before)] == before:
        return None
    if before[0] != after[0]:
        return "prompt"
    summaries = [[message for message in request if message[-1]] for request in (before, after)]
    return "truncation" if summaries[0] == summaries[1] else "compaction"


def test_every_view_and_every_change_of_the_prefix_is_right(data_dir, tmp_path):
    (messages,) = conversations(data_dir / "coding.jsonl")
    messages = messages[: next(i for i in range(400, len(messages)) if messages[i].type == "human")]
    requests, path = [], tmp_path / "memory.db"
    with SessionMemory(
        path,
        blocks=[Block("notes")],
        compaction=Compaction(summary_of, after_tokens=16_000, tail_tokens=4000),
        truncation=Truncation(batch_tokens=3000),
    ) as memory:

        def on_request(request):
            requests.append(request)
            if len(requests) % 70 == 0:  # The next compaction refreshes the prompt.
                memory.session("t").write_block("notes", str(len(requests)))

        replay(memory, "t", messages, on_request)
        first = memory.session("t").transcript()[0]
        memory.session("t").update(first.model_copy(update={"content": "Changed."}))
        memory.prune_checkpoints()

    with SessionMemory(path) as memory:
        session = memory.session("t")
        calls = [call for call in session.calls() if call.purpose == "answer"]
        assert list(map(session.view, calls)) == requests
    wire = [[(*sent(message), is_summary(message)) for message in request] for request in requests]
    changes = [call.prefix_change for call in calls]
    assert changes == [None, *(cause(*pair) for pair in pairwise(wire))]
    assert set(changes) == {None, "prompt", "compaction", "truncation"}
