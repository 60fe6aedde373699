"""What a stopped stream costs, with the real clients, which report its tokens only at its end."""

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import merge_configs

from integration_tests.scripted import agent_of


@pytest.mark.parametrize("name", ["claude", "bedrock", "chat", "responses"])
def test_a_stop_after_the_last_word_does_not_make_an_answer_free(memory, models, stand_ins, name):
    class Stopping(BaseCallbackHandler):
        def on_llm_new_token(self, token, *, chunk=None, **_):
            if chunk.text:
                session.stop()

    session = memory.session("t", "ann")
    with session.run() as run:
        config = merge_configs(run.config, {"callbacks": [Stopping()]})
        agent = agent_of(memory, models[name])
        list(agent.stream({"messages": "Tell me. " * 500}, config, stream_mode="messages"))

    (call,), (usage,) = session.calls(), memory.user("ann").usage().values()
    assert run.stopped and stand_ins[name].streamed == 1
    assert usage == call.usage and usage["output_tokens"] > 0
    assert 0.5 < usage["input_tokens"] / sum(call.tokens.values()) < 2
