"""A user's search: the library finds messages, and titles are matched here."""

import re
import unicodedata

BATCH = 500


def page(items, limit):
    """`items` were asked for with `limit + 1`, which shows whether there are more."""
    return {"items": items[:limit], "more": len(items) > limit}


def folded(text):
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


async def find_titles(user, query, limit):
    """The chats in whose title each word of the query starts a word."""
    words = re.findall(r"\w+", folded(query)) or query.split()
    patterns = [re.compile(f"(?<![a-z0-9]){re.escape(word)}") for word in words]
    found, before = [], None
    while len(found) <= limit and (chats := await user.asessions(limit=BATCH, before=before)):
        found += [c for c in chats if all(p.search(folded(c.title or "")) for p in patterns)]
        before = chats[-1]
    return page(found, limit)


async def find_messages(memory, user, query, limit):
    hits = await user.asearch(query, limit=limit + 1)
    chats = {id: await memory.session(id, user.id).ainfo() for id in {h.session_id for h in hits}}
    shown = [
        vars(hit) | {"message": {"role": hit.message.type}, "title": chat.title}
        for hit in hits
        if (chat := chats[hit.session_id])
    ]
    return page(shown, limit)
