"""Scripted answers that report their tokens, and reading those back."""

from langchain_core.messages import AIMessage

from integration_tests.scripted import Scripted


def used(tokens, **details):
    return {"input_tokens": tokens, "output_tokens": 1, "total_tokens": tokens + 1, **details}


def billed(tokens, message="ok", model="m", **details):
    message = AIMessage(message) if isinstance(message, str) else message
    report = {"usage_metadata": used(tokens, **details), "response_metadata": {"model_name": model}}
    return message.model_copy(update=report)


def costing(tokens, **options):
    return Scripted(otherwise=lambda _: billed(tokens), **options)


def inputs(holder, **options):
    return {name: report["input_tokens"] for name, report in holder.usage(**options).items()}
