"""Turns every error into a sentence for the user. The library's own texts are for programmers."""

import logging

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

import langchain_session_memory as lsm

logger = logging.getLogger(__name__)

GONE = 404, "That is no longer there."
UNEXPECTED = 400, "The server did not understand that. Reload the page, and try again."
WORDS = {
    lsm.SessionBusyError: (409, "An answer was still under way. Try again once it has ended."),
    lsm.NoCheckpointError: (410, "That message is too old to answer again. Send it as a new one."),
    lsm.NotFoundError: GONE,
    lsm.OwnershipError: GONE,
    ValueError: UNEXPECTED,
}


def refusal(status, words):
    return JSONResponse({"detail": words}, status)


async def library_error(request, error):
    for kind, (status, words) in WORDS.items():
        if isinstance(error, kind):
            return refusal(status, words)
    logger.error("A request failed.", exc_info=error)
    return refusal(503, "The server cannot reach your data just now. Try again in a moment.")


async def invalid_request(request, error):
    first = error.errors()[0]
    if first["type"] == "string_too_long":
        size, limit = len(first["input"]), first["ctx"]["max_length"]
        words = f"That is too long: it has {size:,} characters, and the limit is {limit:,}."
    elif first["type"] in ("string_too_short", "string_pattern_mismatch"):
        words = "That is empty. Type something first."
    else:
        words = UNEXPECTED[1]
    return refusal(422, words)


HANDLERS = {lsm.SessionMemoryError: library_error, RequestValidationError: invalid_request}
