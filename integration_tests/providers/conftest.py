"""The real clients, each with a stand-in behind it on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI

from integration_tests.providers import services, streams

SERVICES = {
    "claude": services.Claude,
    "bedrock": services.Bedrock,
    "chat": services.Chat,
    "responses": services.Responses,
    "chained": services.Responses,
    "gemini": services.Gemini,
}
STREAMS = {
    services.Claude: streams.claude,
    services.Bedrock: streams.bedrock,
    services.Chat: streams.chat,
    services.Responses: streams.responses,
    services.Gemini: streams.gemini,
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        service = self.server.services[self.path.split("/")[1]]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            status, answer = 200, service(body)
        except services.RejectedError as error:
            service.rejections.append(str(error))
            status, answer = 400, service.error(str(error))
        kind, data = "application/json", json.dumps(answer).encode()
        if status == 200 and (body.get("stream") or "stream" in self.path):
            service.streamed += 1
            kind, data = "text/event-stream", STREAMS[type(service)](answer)
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="package")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture(scope="package")
def models(server):
    def at(name):
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return {"base_url": url, "api_key": "dummy", "max_retries": 0}

    return {
        "claude": ChatAnthropic(model="claude-opus-5-5", max_tokens=1000, **at("claude")),
        "bedrock": ChatBedrockConverse(
            model="us.anthropic.claude-opus-5-5",
            region_name="us-east-1",
            aws_access_key_id="dummy",
            aws_secret_access_key="dummy",
            base_url=at("bedrock")["base_url"],
        ),
        "chat": ChatOpenAI(model="gpt-5", use_responses_api=False, **at("chat")),
        "responses": ChatOpenAI(model="gpt-5", use_responses_api=True, **at("responses")),
        "chained": ChatOpenAI(model="gpt-5", use_previous_response_id=True, **at("chained")),
        "gemini": ChatGoogleGenerativeAI(model="gemini-3-pro", **at("gemini")),
    }


@pytest.fixture
def stand_ins(server):
    """New services, under the names of the `models` that talk to them."""
    server.services = {name: kind() for name, kind in SERVICES.items()}
    server.services["chained"].stored = server.services["responses"].stored
    return server.services


@pytest.fixture
def url(tmp_path):
    """What a model provider accepts does not depend on the database."""
    return f"sqlite:///{tmp_path / 'memory.db'}"
