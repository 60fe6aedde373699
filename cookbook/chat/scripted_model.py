"""A stand-in for a chat model, which picks its reply by a word in the question."""

import itertools
import json
import re
import time
import uuid
from collections.abc import Callable

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.utils.function_calling import convert_to_openai_tool

ANSWERS = (
    "I am a scripted model, so this answer was written in advance. The chat around it is real.\n\n"
    "Press Stop while I write, and the words so far are kept. Reload the page, and I carry on. "
    "Edit your message or ask me to try again, and the conversation grows a branch, with arrows "
    "that lead back to this one.",
    "Here is another prepared answer, since a script cannot think.\n\n"
    "Every message is stored once, in a tree that is also the agent's checkpointer. Nothing is "
    "lost when you branch, and search finds it all. Ask me to remember something, then open "
    "Memory to correct or erase it.",
    "A script has only so much to say, and this is the last of it.\n\n"
    "Ask me to send an email, and I will wait for your approval, even across a restart. Under "
    "each answer you can see exactly what I was sent. For real answers, start the app with "
    "--model provider:name.",
)
_answers = itertools.cycle(ANSWERS)


def call(tool, /, **args):
    return AIMessage("", tool_calls=[{"name": tool, "args": args, "id": uuid.uuid4().hex}])


def after_tool(result, text):
    if result.status == "error":
        return "That was not done. Tell me if you would like something else."
    if result.name != "set_context":
        return text
    if text.startswith("Already in"):
        return "I have that already, so nothing was added."
    if text.startswith("Replaced"):
        return "Saved. That replaced your earlier note of this title, which the step above quotes."
    return "Saved. You can correct or erase it under Memory."


def extracted(prompt):
    """Takes a sentence such as "I live in Oslo" or "I like tea" for a fact."""
    facts, homes = [], re.findall(r"(?m)^- (fact-\w+): Lives in", prompt)
    for source, text in re.findall(r'(?s)<message id="(.+?)".*?>\n(.*?)\n</message>', prompt):
        for found in re.finditer(r"(?:^|[.!] )(I (live in|moved to|like) ([^.,!?\n]+))", text):
            is_home = found[2] != "like"
            fact = f"{'Lives in' if is_home else 'Likes'} {found[3]}."
            replaces = homes[-1] if is_home and homes else None
            facts.append({"text": fact, "source": source, "quote": found[1], "replaces": replaces})
            homes += [fact] if is_home else []
    return call("UserFacts", facts=facts)


def reply_to(messages):
    last = messages[-1]
    text = last.text.partition("\n\n[A note from the application")[0]
    if last.type == "tool":
        return AIMessage(after_tool(last, text))
    if "<known_facts>" in text:
        return extracted(text)
    if "<conversation>" in text:
        return AIMessage("The user talked with a scripted model.")
    if found := re.match(r"(?:please )?remember(?: that|:)? (?s:(.+))", text, re.I):
        return call("set_context", block="memory", content=found[1], action="append")
    if found := re.match(r"note (.+?): (?s:(.+))", text, re.I):
        return call("set_context", block="notes", key=found[1], content=found[2])
    if found := re.match(r"what did I say about (.+)", text, re.I):
        return call("search_history", query=found[1])
    if found := re.search(r"email (\S+@\S+) (?:that |about )?(.+)", text, re.I):
        return call("send_email", to=found[1], subject="A quick note", body=found[2])
    return AIMessage(next(_answers))


class ScriptedModel(BaseChatModel):
    model_name: str = "scripted"
    pause: Callable[[], object] = lambda: time.sleep(0.07)
    """Called before each word, so that there is time to press Stop."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return generate_from_stream(self._stream(messages, **kwargs))

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        reply = reply_to(messages)
        for word in re.findall(r"\s*\S+", reply.text):
            self.pause()
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        sent = count_tokens_approximately(messages, tools=kwargs.get("tools"))
        made = count_tokens_approximately([reply])
        end = AIMessageChunk(
            "",
            tool_call_chunks=[
                {"name": c["name"], "args": json.dumps(c["args"]), "id": c["id"]}
                for c in reply.tool_calls
            ],
            response_metadata={"model_name": self.model_name},
            usage_metadata={
                "input_tokens": sent,
                "output_tokens": made,
                "total_tokens": sent + made,
            },
        )
        yield ChatGenerationChunk(message=end)
