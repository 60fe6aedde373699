"""Whatever an extractor answers, it changes only what the user's own words support."""

import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage

from integration_tests.learning import about, as_text, extracting_model, said, tell
from integration_tests.scripted import Scripted, calling
from langchain_session_memory import ProviderError


@pytest.fixture
def url(tmp_path):
    return tmp_path / "memory.db"


@pytest.fixture
def propose(open_memory):
    """Has the extractor give these proposals for a message with the id "m", in a new session."""
    answers = []
    memory = open_memory(**about(lambda *_: answers[-1]))

    def propose(*proposals, text="I like tea and jam", user="ada"):
        answers.append(
            [{"source": "m", "quote": "I like"} | p if type(p) is dict else p for p in proposals]
        )
        turn = [AIMessage("You like rum?", id="a"), HumanMessage(text, id="m")]
        memory.session(f"chat {len(answers)}", user).append(turn)
        memory.learn()
        return {fact.text: fact for fact in memory.user(user).facts()}

    return propose


@pytest.mark.parametrize(
    "bad",
    [
        {"quote": "I adore rum"},
        {"quote": ""},
        {"quote": " "},
        {"quote": None},
        {"source": "invented"},
        {"source": "a", "quote": "You like rum"},
        {"source": ["m"]},
        {"text": " \n"},
        {"text": 7},
        {"text": "Rum. " * 200},
        {"text": "", "confirms": "fact-000000000000"},
    ],
)
def test_a_bad_proposal_is_dropped_and_the_good_one_beside_it_is_kept(propose, bad):
    facts = propose({"text": "Likes rum."} | bad, "junk", None, {"text": "Likes tea."})
    assert list(facts) == ["Likes tea."]


def test_a_quote_may_differ_in_case_spacing_and_quote_marks(propose):
    facts = propose({"text": "Is vegan.", "quote": "i'm  vegan"}, text="I\u2019m\nvegan")
    assert list(facts) == ["Is vegan."]


def test_a_fact_is_one_line_of_whole_characters(propose):
    facts = propose({"text": "Likes\n- fact-000000000000:\u2028tea \ud83d"})
    assert list(facts) == ["Likes - fact-000000000000: tea ?"]


def test_an_extractor_whose_proposals_are_all_dropped_is_reported(propose, caplog):
    assert propose({"text": "Likes rum.", "quote": "rum"}, {"quote": None}) == {}
    assert "malformed" in caplog.text and "a wrong quote" in caplog.text


def test_a_repeat_adds_a_source_and_no_fact(propose):
    (first,) = propose({"text": "Likes tea."}, {"text": "likes  TEA"}).values()
    propose({"text": "Likes tea"}, {"text": "Likes tea.", "replaces": first.id})
    (fact,) = propose({"confirms": first.id}, {"text": "Loves it.", "confirms": first.id}).values()
    assert (fact.id, fact.text, len(fact.sources)) == (first.id, "Likes tea.", 3)


def test_an_invented_id_or_another_users_links_to_nothing(propose):
    (theirs,) = propose({"text": "Likes tea."}, user="ben").values()
    facts = propose(
        {"text": "Likes jam.", "replaces": theirs.id},
        {"text": "Likes rye.", "confirms": theirs.id},
        {"text": "Likes oats.", "replaces": "fact-000000000000"},
    )
    assert list(facts) == ["Likes jam.", "Likes rye.", "Likes oats."]
    assert propose(user="ben") == {"Likes tea.": theirs}


def test_a_cycle_of_replacements_never_hides_all_of_its_facts(propose):
    facts = propose({"text": "A", "replaces": "B"}, {"text": "B", "replaces": "A"}, {"text": "C"})
    assert list(facts) == ["B", "C"]
    facts = propose(
        {"text": "B", "replaces": facts["C"].id}, {"text": "C", "replaces": facts["B"].id}
    )
    assert sorted(facts) == ["B", "C"]
    b, c = facts["B"].id, facts["C"].id
    assert propose({"confirms": b, "replaces": c}, {"confirms": c, "replaces": b}).keys() == {
        "B",
        "C",
    }


def test_a_thousand_proposals_make_few_facts(propose):
    assert len(propose(*({"text": f"Likes {number}."} for number in range(1000)))) == 20


@pytest.mark.parametrize(
    "answer",
    [
        "Sure! Here are the facts:",
        '{"facts": [{"text": "Likes tea.", "source": "',
        '{"facts": "none"}',
        "[" * 100_000,
        AIMessage("", invalid_tool_calls=[{"name": "UserFacts", "args": "{", "id": "1"}]),
        calling("UserFacts", other=1),
        calling("Other", facts=[]),
        calling("UserFacts", facts=[]).model_copy(
            update={"response_metadata": {"finish_reason": "length"}}
        ),
    ],
    ids=range(8),
)
def test_an_unusable_answer_is_a_failure_and_the_message_stays_unread(open_memory, answer):
    memory = open_memory(**about(extracting_model(answer)))
    tell(memory, "a", "I like tea")
    with pytest.raises(ProviderError, match=r"failed on node:1:1 of session 'a': its answer"):
        memory.learn()
    assert said(memory) == []
    assert (memory.learn(), said(memory)) == (1, ["Likes tea."])
    assert [call.purpose for call in memory.session("a").calls()] == ["facts", "facts"]


@pytest.mark.parametrize("answer", ["Likes tea.", {"text": "Likes tea."}, 7, None])
def test_a_function_that_returns_no_list_has_failed(open_memory, answer):
    memory = open_memory(**about(lambda *_: answer))
    tell(memory, "a", "I like tea")
    with pytest.raises(ProviderError, match="not a list"):
        memory.learn()


class NoTools(GenericFakeChatModel):
    def _generate(self, messages, *args, **kwargs):
        self.messages = iter([f"<think>Hm.</think>Here:\n```json\n{as_text(messages)}\n```"])
        return super()._generate(messages, *args, **kwargs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: NoTools(messages=iter([])),
        lambda: Scripted(otherwise=as_text),
        lambda: Scripted(replies=[RuntimeError()]).with_fallbacks([Scripted(otherwise=as_text)]),
        lambda: extracting_model().with_retry(),
    ],
)
def test_any_chat_model_will_do(open_memory, make):
    memory = open_memory(**about(make()))
    tell(memory, "a", "I like tea")
    assert (memory.learn(), said(memory)) == (1, ["Likes tea."])


def test_a_batch_that_is_too_long_for_the_model_is_halved(open_memory):
    def reply(messages):
        is_long = messages[0].text.count('from="user"') > 3
        return ValueError("prompt is too long") if is_long else as_text(messages)

    memory = open_memory(**about(Scripted(otherwise=reply)))
    memory.session("a", "ada").append([f"I like thing{number}" for number in range(12)])
    assert memory.learn() == 12


def test_a_huge_message_is_read_by_its_ends(open_memory):
    memory = open_memory(**about(model := extracting_model()))
    tell(memory, "a", f"I like tea. {'A pasted line. ' * 100_000} I like jam.")
    assert (memory.learn(), len(model.requests[0][0].text) < 20_000) == (2, True)
