"""Who is calling, and which of the server's threads they may see."""

from langgraph_sdk import Auth

auth = Auth()

USERS = {  # A placeholder.
    "Bearer token-of-ann": {"identity": "ann", "tenant_id": "acme"},
    "Bearer token-of-bob": {"identity": "bob", "tenant_id": "globex"},
}


@auth.authenticate
async def authenticate(authorization: str | None):
    if authorization not in USERS:
        raise Auth.exceptions.HTTPException(status_code=401, detail="Sign in first.")
    return USERS[authorization]


@auth.on.threads
async def own_threads_only(ctx, value):
    """The server lists, copies and deletes threads, and shows its own copy of their state."""
    owner = {"owner": ctx.user.identity}
    value.setdefault("metadata", {}).update(owner)
    return owner
