"""A stand-in's answer as the events of a stream. The forms are those that each client parses."""

import json
import struct
import zlib


def server_sent(events):
    names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
    lines = (f"{name}data: {json.dumps(e)}\n\n" for name, e in zip(names, events, strict=True))
    return "".join(lines).encode()


def claude(answer):
    events = [{"type": "message_start", "message": {**answer, "content": [], "stop_reason": None}}]
    for index, block in enumerate(answer["content"]):
        start, deltas = dict(block), []
        for field in ("thinking", "signature", "text"):
            if field in block:
                start[field] = ""
                deltas.append({"type": f"{field}_delta", field: block[field]})
        if "input" in block:
            start["input"] = {}
            deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    end = {"delta": {"stop_reason": answer["stop_reason"]}, "usage": answer["usage"]}
    return server_sent([*events, {"type": "message_delta", **end}, {"type": "message_stop"}])


def bedrock(answer):
    events = [("messageStart", {"role": "assistant"})]
    for index, block in enumerate(answer["output"]["message"]["content"]):
        place, deltas = {"contentBlockIndex": index}, [block]
        if thought := block.get("reasoningContent"):
            deltas = [{"reasoningContent": {k: v}} for k, v in thought["reasoningText"].items()]
        elif call := dict(block.get("toolUse", {})):
            deltas = [{"toolUse": {"input": json.dumps(call.pop("input"))}}]
            events.append(("contentBlockStart", {**place, "start": {"toolUse": call}}))
        events += [("contentBlockDelta", {**place, "delta": delta}) for delta in deltas]
        events.append(("contentBlockStop", place))
    events.append(("messageStop", {"stopReason": answer["stopReason"]}))
    events.append(("metadata", {"usage": answer["usage"], "metrics": answer["metrics"]}))
    return b"".join(aws_frame(*event) for event in events)


def aws_frame(kind, payload):
    """The binary form that botocore/eventstream.py reads."""
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in [(b":message-type", b"event"), (b":event-type", kind.encode())]
    )
    data = json.dumps(payload).encode()
    frame = struct.pack(">II", len(headers) + len(data) + 16, len(headers))
    frame += struct.pack(">I", zlib.crc32(frame)) + headers + data
    return frame + struct.pack(">I", zlib.crc32(frame))


def chat(answer):
    (choice,) = answer["choices"]
    calls = [{"index": 0, **call} for call in choice["message"].get("tool_calls", [])]
    delta = {**choice["message"], "tool_calls": calls}
    return server_sent([{**answer, "choices": [{**choice, "delta": delta}]}])


def responses(answer):
    events = [{"type": "response.created", "response": {**answer, "output": []}}]
    for index, item in enumerate(answer["output"]):
        place = {"output_index": index, "item_id": item["id"], "content_index": 0}
        events.append({"type": "response.output_item.added", "item": item, **place})
        for part in item.get("content", []):
            events.append({"type": "response.output_text.delta", "delta": part["text"], **place})
            events.append({"type": "response.output_text.done", "text": part["text"], **place})
        events.append({"type": "response.output_item.done", "item": item, **place})
    return server_sent([*events, {"type": "response.completed", "response": answer}])


def gemini(answer):
    return server_sent([answer])
