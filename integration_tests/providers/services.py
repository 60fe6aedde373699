"""Stand-ins for model providers. Each rule names its source; none was recorded from a server.

A service takes a request's body, raises `RejectedError` or gives the body of an answer. It calls
the tool `work` while `steps` is above zero, and otherwise says "Done."
"""

import base64
import json
import re
from itertools import count, pairwise

_numbers = count()


class RejectedError(Exception):
    pass


def require(condition, message):
    if not condition:
        raise RejectedError(message)


class Service:
    too_long = "This model's maximum context length is exceeded."

    def __init__(self):
        self.steps = 0
        self.limit = 10**9
        self.bodies = []
        self.read = ""
        """All that the model read for its latest answer, as JSON."""
        self.rejections = []
        self.streamed = 0

    def __call__(self, body):
        self.bodies.append(body)
        self.read = json.dumps(self.check(body))
        self.size = len(self.read) // 4
        require(self.size <= self.limit, self.too_long)
        calls, self.steps = self.steps > 0, max(self.steps - 1, 0)
        return self.answer(body, next(_numbers), calls)

    def error(self, message):
        return {"error": {"type": "invalid_request_error", "code": 400, "message": message}}


def as_blocks(content):
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    return [{k: v for k, v in block.items() if k != "cache_control"} for block in blocks]


class Claude(Service):
    """The Messages API."""

    too_long = "prompt is too long"

    def __init__(self):
        super().__init__()
        self.signed = {}
        self.searches = False
        """Whether it starts a web search beside each tool call."""

    def parts(self, body):
        turns = [(m["role"], as_blocks(m["content"])) for m in body["messages"]]
        return [as_blocks(body.get("system")), body.get("tools")], turns

    def check(self, body):
        preamble, turns = self.parts(body)
        # https://platform.claude.com/docs/en/api/messages
        require(turns[0][0] == "user", "the first message must use the user role")
        for _, blocks in turns:
            require(blocks and all(b.get("text", "x").strip() for b in blocks), "empty content")
        self.check_tools(turns)
        self.check_thinking(preamble, turns)
        # langchain_anthropic/chat_models.py, _format_system_content.
        for role, block in ((role, block) for role, blocks in turns for block in blocks):
            require(role == "system" or block["type"] != "tool_removal", "tool change out of place")
        return [preamble, turns]

    def check_tools(self, turns):
        # https://platform.claude.com/docs/en/agents-and-tools/tool-use/handle-tool-calls
        ids = []
        for (_, before), (_, after) in pairwise([("", []), *turns, ("", [])]):
            calls = [b["id"] for b in before if b["type"] == "tool_use"]
            results = [b["tool_use_id"] for b in after if b["type"] == "tool_result"]
            require(sorted(calls) == sorted(results), f"tool_use {calls} has results {results}")
            require(all(b["type"] == "tool_result" for b in after[: len(results)]), "late result")
            ids += calls
        require(len(ids) == len(set(ids)), "tool_use ids must be unique")
        # https://platform.claude.com/docs/en/agents-and-tools/tool-use/server-tools
        self.running = []
        for role, block in ((role, block) for role, blocks in turns for block in blocks):
            if block["type"] == "server_tool_use":
                self.running.append(block["id"])
            elif block["type"] == "web_search_tool_result":
                require(block["tool_use_id"] in self.running, "result without server_tool_use")
                self.running.remove(block["tool_use_id"])
            elif role == "user" and block["type"] != "tool_result":
                require(not self.running, "server_tool_use without its result")

    def check_thinking(self, preamble, turns):
        """System, tools and earlier messages are as they were, and no thinking between is gone.

        https://platform.claude.com/docs/build-with-claude/preserved-thinking
        """
        before, self.thinking = [preamble], []
        for role, block in ((role, block) for role, blocks in turns for block in blocks):
            if block["type"] != "thinking":
                before.append((role, block))
                continue
            require(block.get("signature") in self.signed, "Invalid `signature`")
            then, earlier = self.signed[block["signature"]]
            no_gap = earlier[len(earlier) - len(self.thinking) :] == self.thinking
            require(then == before and no_gap, "The block is bound to a different conversation.")
            self.thinking.append(block["signature"])
        self.prefix = before, list(self.thinking)

    def sign(self, number):
        self.signature = base64.b64encode(f"claude {number}".encode()).decode()
        self.signed[self.signature] = self.prefix
        return self.signature

    def answer(self, body, number, calls):
        found = [
            {"type": "web_search_tool_result", "tool_use_id": name, "content": []}
            for name in self.running
        ]
        content = [{"type": "thinking", "thinking": "Hm.", "signature": self.sign(number)}, *found]
        if calls and self.searches:
            search = {"id": f"srvtoolu_{number}", "name": "web_search", "input": {"query": "q"}}
            content.append({"type": "server_tool_use", **search})
        call = {"type": "tool_use", "id": f"toolu_{number}", "name": "work", "input": {"number": 1}}
        return {
            "id": f"msg_{number}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": [*content, call if calls else {"type": "text", "text": "Done."}],
            "stop_reason": "tool_use" if calls else "end_turn",
            "usage": {"input_tokens": self.size, "output_tokens": 5},
        }


class Bedrock(Claude):
    """Converse, with a Claude model. It has Claude's rules under other names.

    https://docs.aws.amazon.com/bedrock/latest/userguide/claude-messages-thinking-block-binding.md
    """

    too_long = "Input is too long for requested model."

    def parts(self, body):
        def renamed(block):
            ((kind, value),) = block.items()
            return {
                "toolUse": lambda: {"type": "tool_use", "id": value["toolUseId"], "is": value},
                "toolResult": lambda: {
                    "type": "tool_result",
                    "tool_use_id": value["toolUseId"],
                    "is": value,
                },
                "reasoningContent": lambda: {"type": "thinking", **value["reasoningText"]},
            }.get(kind, lambda: {"type": kind, **block})()

        turns = [(m["role"], list(map(renamed, m["content"]))) for m in body["messages"]]
        return [body.get("system"), body.get("toolConfig")], turns

    def answer(self, body, number, calls):
        thought = {"reasoningText": {"text": "Hm.", "signature": self.sign(number)}}
        call = {"toolUseId": f"tooluse_{number}", "name": "work", "input": {"number": 1}}
        content = [{"reasoningContent": thought}, {"toolUse": call} if calls else {"text": "Done."}]
        return {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": "tool_use" if calls else "end_turn",
            "usage": {"inputTokens": self.size, "outputTokens": 5, "totalTokens": self.size + 5},
            "metrics": {"latencyMs": 1},
        }

    def error(self, message):
        return {"__type": "ValidationException", "message": message}


class Chat(Service):
    """Chat Completions, on a server with Mistral's or Gemma's chat template."""

    def check(self, body):
        # https://platform.openai.com/docs/guides/function-calling
        waiting = []
        for message in [*body["messages"], {"role": "end"}]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in waiting, "a tool message has no tool call")
                waiting.remove(message["tool_call_id"])
            else:
                require(not waiting, f"tool calls {waiting} have no tool message")
                waiting = [call["id"] for call in message.get("tool_calls", [])]
        # Apart from tool steps, roles alternate: https://github.com/vllm-project/vllm/issues/6862
        turns = body["messages"][body["messages"][0]["role"] == "system" :]
        roles = [m["role"] for m in turns if m["role"] != "tool" and not m.get("tool_calls")]
        expected = [("user", "assistant")[place % 2] for place in range(len(roles))]
        require(roles == expected, f"Conversation roles must alternate: {roles}")
        return [body["messages"], body.get("tools")]

    def answer(self, body, number, calls):
        function = {"name": "work", "arguments": '{"number": 1}'}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        said = {"content": None, "tool_calls": [call]} if calls else {"content": "Done."}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **said}}
        usage = {"prompt_tokens": self.size, "completion_tokens": 5, "total_tokens": self.size + 5}
        return {"id": f"chatcmpl-{number}", "model": "gpt-5", "choices": [choice], "usage": usage}


class Responses(Service):
    """OpenAI's Responses API."""

    def __init__(self):
        super().__init__()
        self.stored = {None: []}

    def check(self, body):
        # The server supplies the named response's conversation:
        # https://platform.openai.com/docs/guides/conversation-state
        self.items = self.stored[body.get("previous_response_id")] + body["input"]
        # langchain_openai/chat_models/base.py, _construct_responses_api_input.
        for kind in ("function_call", "computer_call"):
            calls, outputs = (
                sorted(item["call_id"] for item in self.items if item.get("type") == name)
                for name in (kind, f"{kind}_output")
            )
            require(calls == outputs, f"{kind} {calls} has outputs {outputs}")
        for item in self.items:
            # openai/types/responses/response_computer_tool_call_output_screenshot_param.py.
            if item.get("type") == "computer_call_output":
                url = item["output"]["image_url"]
                require(re.fullmatch(r"data:image/\w+;base64,[\w+/]+=*", url), "bad screenshot")
        # A reasoning item goes with the item after it: https://github.com/vercel/ai/issues/7099
        for before, after in pairwise(["", *(item.get("id", "") for item in self.items), ""]):
            if before.startswith("rs_") or after.startswith(("fc_", "msg_")):
                together = before.startswith("rs_") and after.endswith(before[2:])
                require(together, f"{before!r} and {after!r} were not provided together")
        return [self.items, body.get("tools")]

    def answer(self, body, number, calls):
        call = {"call_id": f"call_{number}", "name": "work", "arguments": '{"number": 1}'}
        text = [{"type": "output_text", "text": "Done.", "annotations": []}]
        output = [
            {"type": "reasoning", "id": f"rs_{number}", "summary": []},
            {"type": "function_call", "id": f"fc_{number}", **call}
            if calls
            else {"type": "message", "id": f"msg_{number}", "role": "assistant", "content": text},
        ]
        self.stored[f"resp_{number}"] = self.items + output
        usage = {"input_tokens": self.size, "output_tokens": 5, "total_tokens": self.size + 5}
        return {"id": f"resp_{number}", "model": "gpt-5", "output": output, "usage": usage}


class Gemini(Service):
    """generateContent."""

    too_long = "The input token count exceeds the maximum number of tokens allowed."
    signature = base64.b64encode(b"gemini").decode()

    def check(self, body):
        turns = [(turn["role"], turn["parts"]) for turn in body["contents"]]
        # https://ai.google.dev/gemini-api/docs/function-calling
        for (role, before), (_, after) in pairwise([("", []), *turns, ("", [])]):
            calls, results = (
                sum(key in part for part in parts)
                for key, parts in (("functionCall", before), ("functionResponse", after))
            )
            require(calls == results, f"{calls} function calls have {results} responses")
            asks = any("functionCall" in part for part in after)
            require(not asks or role == "user", "a function call must follow a user turn")
        # Its own signatures come back, and no others. The client fills in a documented bypass:
        # https://ai.google.dev/gemini-api/docs/thought-signatures
        for part in (part for _, parts in turns for part in parts):
            signature = part.get("thoughtSignature", "")
            require(not signature.startswith("Y2xhdWRl"), "Corrupted thought signature.")
            require(signature or part.get("text") != "Gemini thinks.", "a signature is missing")
        return [body.get("systemInstruction"), turns, body.get("tools")]

    def answer(self, body, number, calls):
        said = {"functionCall": {"name": "work", "args": {"number": 1}}} if calls else {}
        parts = [
            {"text": "Gemini thinks.", "thought": True, "thoughtSignature": self.signature},
            {**said, "thoughtSignature": self.signature} if calls else {"text": "Done."},
        ]
        return {
            "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": self.size, "candidatesTokenCount": 5},
            "modelVersion": "gemini-3-pro",
        }
