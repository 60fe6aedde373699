"""`truncate_older_messages`."""

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from langchain_session_memory import truncate_older_messages


def result(content, **fields):
    return ToolMessage(content, tool_call_id="call", **fields)


def test_each_kind_has_its_limit_and_recent_messages_stay_whole():
    long = "§" * 20_000
    old = [SystemMessage(long), HumanMessage(long), AIMessage(long), result(long), result("§")]
    messages = [*old, *[result(long)] * 4]

    counts = [message.text.count("§") for message in truncate_older_messages(messages)]

    assert counts == [20_000, 10_000, 10_000, 500, 1, *[20_000] * 4]
    assert messages[3].content == long


def test_a_short_list_comes_back_as_a_new_equal_list():
    messages = [result("x" * 900)] * 3

    assert truncate_older_messages(messages) == messages
    assert truncate_older_messages(messages) is not messages


def test_text_is_shortened_on_a_copy_and_other_blocks_ids_and_artifacts_stay():
    others = [
        {"type": "image", "base64": "QUJD" * 1000, "mime_type": "image/png"},
        {"type": "json", "json": {"rows": 3}},
    ]
    text = {"type": "text", "text": "§" * 5000, "id": "block"}
    message = result([text, *others], id="m", name="work", artifact={"a": 1}, status="error")

    (short,) = truncate_older_messages([message], keep_recent=0)

    assert short.content[0]["text"].count("§") == 500
    assert short.content[0]["id"] == "block"
    assert short.content[1:] == others
    assert short.model_dump(exclude={"content"}) == message.model_dump(exclude={"content"})
    assert len(message.content[0]["text"]) == 5000


def test_blocks_share_the_limit_and_none_is_left_empty():
    content = [{"type": "text", "text": "§" * 400}] * 3 + [{"type": "json", "json": ["§" * 900]}]

    (short,) = truncate_older_messages([result(content)], keep_recent=0)

    assert [block["type"] for block in short.content] == ["text", "text", "text", "json"]
    assert str(short.content).count("§") == 500
    assert all(block["text"] for block in short.content[:3])


def test_raw_forms_are_accepted():
    raw = {"role": "tool", "content": "x" * 900, "tool_call_id": "call"}

    assert "Truncated" in truncate_older_messages([raw], keep_recent=0)[0].text
