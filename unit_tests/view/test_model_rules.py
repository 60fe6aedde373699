"""Telling an overflow from other errors, and reading a model's limit."""

import pytest
from langchain_core.exceptions import ContextOverflowError

from integration_tests.scripted import Scripted
from langchain_session_memory.view.model_rules.models import is_overflow, target_of


def failure(text, status=400):
    error = RuntimeError(text)
    error.status_code = status
    return error


@pytest.mark.parametrize(
    "error",
    [
        ContextOverflowError("no room"),
        failure("Request too large for model on tokens per minute (TPM): Limit 6000", 413),
        failure("Request too large on tokens per min (TPM): Limit 30000, Requested 31538.", 429),
        failure("Rate limit reached on tokens per min (TPM): Limit 50, Used 0, Requested 99", 429),
        failure("<html>nginx</html>", 413),
        failure("prompt is too long: 210000 tokens > 200000 maximum"),
        failure("{'type': 'request_too_large'}", None),
        failure("(ValidationException) Input is too long for requested model."),
        failure("This model's maximum context length is 8192 tokens."),
        failure("This model's maximum prompt length is 131072 but the request contains 140000"),
        failure("The decoder prompt (length 9000) is longer than the maximum model length of 8192"),
        failure("messages.0.content.1.image.source.base64: image exceeds 5 MB maximum"),
        failure("Please reduce the length of the messages or completion."),
        failure("The input token count (1200000) exceeds the maximum number of tokens allowed"),
        failure("Request payload size exceeds the limit: 20971520 bytes."),
        failure("the request exceeds the available context size, try increasing it"),
        failure("`inputs` tokens + `max_new_tokens` must be <= 4096.", 422),
        failure("tokens in request more than max tokens allowed"),
        failure("{'error': {'code': 'max_tokens_exceeded'}}", 422),
        failure("'max_tokens' is too large: 900. The context length is 8192: 8000 input tokens"),
    ],
    ids=str,
)
def test_an_overflow_is_recognised(error):
    assert is_overflow(error)


@pytest.mark.parametrize(
    "error",
    [
        failure("(ThrottlingException) Too many tokens, please wait before trying again.", None),
        failure("Rate limit reached on tokens per min (TPM): Limit 50, Used 45, Requested 9.", 429),
        failure("Request too large for gpt-5 on tokens per min (TPM): Limit 0, Requested 9.", 429),
        failure("Request too large on requests per min (RPM): Limit 0, Requested 1.", 429),
        failure("Request too large on output tokens per minute: Limit 10, Requested 99", 429),
        failure("(ModelTimeoutException) The request took too long to process.", None),
        failure("The request ran too long", 504),
        failure("Deadline exceeded while generating tokens", None),
        failure("Requests have exceeded token rate limit of your current pricing tier", None),
        ContextOverflowError("429 RESOURCE_EXHAUSTED. You reached your token limit."),
        failure("Invalid API key", 401),
        failure("{'message': 'max_tokens is too large: 50000. This model supports at most 16384"),
        failure("The maximum tokens you requested exceeds the model limit of 4096.", None),
        TimeoutError("context deadline exceeded"),
    ],
    ids=str,
)
def test_a_throttle_or_another_failure_is_no_overflow(error):
    assert not is_overflow(error)


def test_a_limit_is_the_lower_of_the_profile_and_num_ctx_also_through_a_binding():
    class Local(Scripted):
        num_ctx: int | None = None

    profile = {"max_input_tokens": 8000}

    assert target_of(Local(profile=profile).bind(stop=["x"])).limit == 8000
    assert target_of(Local(profile=profile, num_ctx=2048)).limit == 2048
    assert target_of(Local()).limit is target_of(print).limit is None
