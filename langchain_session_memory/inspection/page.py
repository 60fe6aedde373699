"""A session as one HTML page. The page gets JSON, and puts text only into text nodes."""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template

from langchain_session_memory.compaction.summary import described
from langchain_session_memory.inspection.blocks import seen_by
from langchain_session_memory.inspection.outline import conversation
from langchain_session_memory.inspection.views import Numbered, calls_and_views
from langchain_session_memory.messages import readable, speaker
from langchain_session_memory.session.results import info_of
from langchain_session_memory.tree.tree import Tree

_FILES = ("page.html", "page.js", "chart.js")


def page(tree: Tree) -> str:
    info = info_of(tree)
    rows, summaries = conversation(tree)
    messages = ((row, body.role, body.message()) for row, body in tree.with_bodies(rows))
    texts = Numbered[str]()
    data = {
        "id": info.id,
        "title": info.title,
        "user": info.user_id,
        "head": tree.session.leaf,
        "nodes": [
            [row.seq, row.parent, role, speaker(m), texts[readable(m)], row.created_at // 1000]
            for row, role, m in messages
        ],
        "summaries": [
            {"first": row.first, "last": row.last, "width": row.width, "text": summary.text}
            for row, summary in zip(summaries, described(tree, summaries), strict=True)
        ],
        "blocks": [block._asdict() for block in seen_by(tree)],
        **calls_and_views(tree, texts),
        "texts": list(texts),
    }
    html, *scripts = ((files(__package__) / name).read_text(encoding="utf-8") for name in _FILES)
    script = "".join(scripts)
    return Template(html).substitute(
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
