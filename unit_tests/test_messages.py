import json

import pytest
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, ToolMessage

from langchain_session_memory.messages import readable, speaker

PIXELS = "iVBORw0K" * 100


def result(content):
    return readable(ToolMessage(content, tool_call_id="c"))


def test_the_speaker_has_a_role_and_a_name():
    assert speaker(HumanMessage("Hi", name="Ann")) == "human (Ann)"
    assert speaker(ChatMessage("Hi", role="critic")) == "critic"


@pytest.mark.parametrize(
    ("block", "note"),
    [
        ({"type": "file", "base64": PIXELS, "filename": "a.pdf"}, "[file: a.pdf]"),
        ({"type": "file", "base64": PIXELS, "extras": {"filename": "a.pdf"}}, "[file: a.pdf]"),
        ({"type": "file", "file": {"file_data": PIXELS, "filename": "a.pdf"}}, "[file: a.pdf]"),
        ({"type": "document", "title": "Lease", "source": {"data": PIXELS}}, "[document: Lease]"),
        ({"document": {"name": "Lease", "source": {"bytes": b"%PDF"}}}, "[document: Lease]"),
        ({"type": "document", "source": {"type": "text", "data": "Rent"}}, "[document]\nRent"),
        ({"type": "image", "url": "https://x.test/my%20cat.png?k=1"}, "[image: my cat.png]"),
        ({"type": "image_url", "image_url": {"url": f"data:;base64,{PIXELS}"}}, "[image_url]"),
    ],
)
def test_an_attachment_is_a_note_with_its_name(block, note):
    assert readable(HumanMessage([block, {"type": "text", "text": "Look"}])) == f"{note}\nLook"


def test_json_escapes_are_undone_in_results_and_arguments_but_not_in_what_people_type():
    text = json.dumps({"city": "Tromsø", "log": json.dumps(["one\ntwo"]), "odd": "\ud800"})
    assert result(text) == '{"city": "Tromsø", "log": "["one\ntwo"]", "odd": "?"}'
    assert readable(HumanMessage(text)) == text
    assert result("[not JSON] C:\\new") == "[not JSON] C:\\new"
    call = {"name": "save", "args": {"text": "one\ntwo"}, "id": "c"}
    assert (
        readable(AIMessage("Saving.", tool_calls=[call])) == 'Saving.\nsave({"text": "one\ntwo"})'
    )


def test_structured_content_is_the_words_that_it_holds():
    found = {
        "type": "web_search_result",
        "title": "Ferries",
        "encrypted_content": "x1",
        "icon": PIXELS,
    }
    blocks = [
        {"type": "web_search_tool_result", "content": [found]},
        {"type": "json", "json": {"to": "Oslo", "type": "ferry"}},
        {"type": "search_result", "title": "FAQ", "content": [{"type": "text", "text": "Open"}]},
    ]
    assert result(blocks).split("\n") == [
        "content: title: Ferries",
        '{"to": "Oslo", "type": "ferry"}',
        "title: FAQ",
        "content: Open",
    ]


def test_thinking_and_the_content_blocks_that_repeat_a_call_are_left_out():
    blocks = [
        {"type": "thinking", "thinking": "hmm", "signature": "s"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hmm"}]},
        {"type": "text", "text": "Done", "citations": [{"cited_text": "elsewhere"}]},
        {"type": "tool_use", "id": "c", "name": "save", "input": {}},
    ]
    assert readable(AIMessage(blocks)) == "Done"
