"""python -m cookbook.chat [--database FILE_OR_URL] [--model provider:name] [--port 8000]"""

import argparse

import uvicorn
from langchain.chat_models import init_chat_model

from .assistant import build
from .scripted_model import ScriptedModel
from .server import WAIT_SECONDS, create_app

parser = argparse.ArgumentParser(prog="python -m cookbook.chat", description="Serve the chat app.")
parser.add_argument("--database", default="chat.db", help="a SQLite file or a PostgreSQL URL")
parser.add_argument("--model", metavar="provider:name", help="as init_chat_model takes it")
parser.add_argument("--port", type=int, default=8000)
options = parser.parse_args()

try:
    model = init_chat_model(options.model) if options.model else ScriptedModel()
    memory, agent = build(options.database, model)
    memory.sessions(limit=1)  # A wrong database is reported now, and not by the first request.
except Exception as error:  # Each model provider has its own error for a missing key.
    parser.exit(1, f"{error}\n")

if not options.model:
    print("Using a scripted model, which needs no API key. For a real one, pass --model.")
print("The sign-in is a placeholder: anyone on this machine can be any user.", flush=True)
uvicorn.run(
    create_app(memory, agent),
    host="127.0.0.1",
    port=options.port,
    access_log=False,
    timeout_graceful_shutdown=WAIT_SECONDS + 1,
)
