"""What an old message keeps, and what attachments and unknown content blocks cost."""

import base64
import zlib

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from langchain_session_memory.view.forms import OLD, PREVIEW, Style, shaped
from langchain_session_memory.view.model_rules.content import another_id
from unit_tests.view.counting import counting

STYLE = Style(tool_chars=20, text_chars=20, preview_chars=20, readable=True)
LONG = "word " * 1000


def file(data, **fields):
    return {"type": "file", "base64": base64.b64encode(data).decode(), **fields}


@pytest.mark.parametrize(
    ("block", "note"),
    [
        ({"type": "image", "base64": "QUJD"}, "[image]"),
        (file(b"%PDF", extras={"filename": "lease.pdf"}), "[file: lease.pdf]"),
        ({"image": {"format": "png", "source": {"bytes": b"\x89" * 900}}}, "[image]"),
    ],
)
def test_an_attachment_stays_in_a_preview_and_is_a_note_once_old(block, note):
    result = ToolMessage([block], tool_call_id="1", artifact="kept")

    assert shaped(result, PREVIEW, STYLE) == result
    for message in (result, HumanMessage([block])):
        old = shaped(message, OLD, STYLE)
        assert old.text.startswith(f"{note} is no longer shown")
        assert old.model_dump(exclude={"content"}) == message.model_dump(exclude={"content"})


@pytest.mark.parametrize(
    "block",
    [
        {"type": "text", "text": LONG, "citations": [{"document_index": 0}]},
        {"type": "text", "text": LONG, "extras": {"signature": "c2ln"}},
        {"type": "document", "source": {"data": "QUJD"}, "citations": {"enabled": True}},
        {"type": "something_new", "text": LONG},
    ],
    ids=["cites", "signed", "can be cited", "unknown"],
)
def test_a_content_block_that_cutting_could_spoil_stays_whole(block):
    for kind in (AIMessage, HumanMessage):
        assert shaped(kind([block]), OLD, STYLE).content == [block]


def test_an_unknown_content_block_counts_by_its_text_and_not_its_signature():
    block = {"type": "new", "inner": [{"body": LONG}], "signature": LONG}

    assert len(LONG) <= counting(len).content([block]) < len(LONG) + 20


PAGES = b"<< /Type /Page >>" * 30


@pytest.mark.parametrize(
    ("data", "tokens"),
    [
        (b"%PDF-1.4 << /Type /Pages >>" + PAGES, 60_000),
        (b"%PDF-1.5 << /Type /ObjStm /N 30 >>\nstream\n" + zlib.compress(PAGES), 60_000),
        (b"a,b\n" * 10_000, 10_000),
        (b"\xff\x00" * 2_500_000, 10_000),
    ],
    ids=["pdf", "packed pdf", "text", "long recording"],
)
def test_a_file_counts_by_its_pages_or_its_size(data, tokens):
    assert counting(len).content([file(data)]) == tokens


def test_a_new_call_id_has_the_form_of_the_old_one():
    assert another_id("functions.work:0", 2) == "functions.work:1"
    assert another_id("abcDEF123", 12) == "abcDEF112"
    assert len(another_id("x" * 40, 2)) <= 40
