import pytest
from langchain_core.messages import AIMessage

from langchain_session_memory.view.model_rules.models import declines, flaw_of, without_thinking

REFUSAL = {"type": "refusal", "refusal": "No."}


@pytest.mark.parametrize(
    ("metadata", "flaw"),
    [
        ({"stop_reason": "end_turn"}, None),
        ({"finish_reason": "STOP", "status": "completed", "incomplete_details": None}, None),
        ({"done_reason": "length"}, "cut off"),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "filtered"),
        ({"stop_reason": "refusal"}, "refused"),
        ({"stopReason": "guardrail_intervened"}, "filtered"),
        ({"finish_reason": "RECITATION"}, "filtered"),
        ({"stop_reason": "pause_turn"}, "not finished"),
        ({"finish_reason": "model_length"}, "cut off"),
        ({"finish_reason": "lengthlength"}, "cut off"),
        ({"finish_reason": "LANGUAGE"}, "filtered"),
        ({"finish_reason": "MALFORMED_RESPONSE"}, "not finished"),
        ({"finish_reason": "new word", "normalized_finish_reason": "content_filter"}, "filtered"),
        ({"finish_reason": "eos", "normalized_finish_reason": "other"}, None),
    ],
)
def test_each_model_providers_reason_is_read(metadata, flaw):
    found = flaw_of(AIMessage("The user asked", response_metadata=metadata))
    assert flaw in found if flaw else found is None


@pytest.mark.parametrize(
    "answer",
    [
        AIMessage("Well", additional_kwargs={"refusal": "No."}),
        AIMessage(["Well", REFUSAL]),
        AIMessage(["Well", {"type": "non_standard", "value": REFUSAL}]),
    ],
)
def test_openais_refusal_is_seen_in_each_form(answer):
    assert "refused" in flaw_of(answer)


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("<think>Hm.\nSo.</think>\n\nDone.", "Done."),
        ("Hm.\n</think>\nDone.", "Done."),
        (" <thinking>Hm, and", ""),
        ("They parsed <think>x</think> tags.", "They parsed <think>x</think> tags."),
    ],
)
def test_only_leading_thinking_is_removed(text, left):
    assert without_thinking(text) == left


def test_a_refusal_in_words_is_told_from_a_summary_of_one():
    assert declines("I’m sorry, but I can’t help with that.")
    assert declines("I cannot summarize this conversation.")
    assert not declines("The assistant said: I can't help with that.")
