"""Who is calling, and which of the server's threads they may see."""

from langgraph_sdk import Auth

auth = Auth()

USERS = {"Bearer token-of-ann": "ann", "Bearer token-of-bob": "bob"}  # A placeholder.


@auth.authenticate
async def authenticate(authorization: str | None):
    if authorization not in USERS:
        raise Auth.exceptions.HTTPException(status_code=401, detail="Sign in first.")
    return {"identity": USERS[authorization]}


@auth.on.threads
async def own_threads_only(ctx, value):
    """The server lists, copies and deletes threads, and shows its own copy of their state."""
    owner = {"owner": ctx.user.identity}
    value.setdefault("metadata", {}).update(owner)
    return owner
