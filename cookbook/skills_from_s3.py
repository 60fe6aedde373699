"""Skills in a bucket on S3, R2 or MinIO. Needs the `s3` extra.

Set SKILLS_BUCKET, AWS_ENDPOINT_URL and boto3's usual credentials. It writes
cookbook-skills/release-notes to that bucket.
"""

import os
import sys

from langchain.agents import create_agent
from scripted_model import call, scripted

from langchain_session_memory import Block, S3Skills, SessionMemory

if missing := [name for name in ("SKILLS_BUCKET", "AWS_ENDPOINT_URL") if not os.environ.get(name)]:
    sys.exit(f"Set {' and '.join(missing)}.")

skills = S3Skills(os.environ["SKILLS_BUCKET"], prefix="cookbook-skills/")
skills.set("release-notes", "Lead with what breaks.", description="Write release notes")

model = scripted(
    call("load_context", block="skills", key="release-notes"),
    "Breaking: the --fast flag is gone.",
)
memory = SessionMemory(":memory:", blocks=[Block("skills", provider=skills)])
agent = create_agent(model, checkpointer=memory.checkpointer, middleware=[memory.middleware()])
result = agent.invoke(
    {"messages": "Draft the notes for 2.0."}, {"configurable": {"thread_id": "1"}}
)

print(memory.session("1").freeze_system_prompt())
for message in result["messages"]:
    print(f"{message.type}: {message.text or message.tool_calls[0]['name']}")
