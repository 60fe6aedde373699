"""What a content block that is not text costs."""

import base64
import binascii
import re
import zlib
from contextlib import suppress
from typing import Any

MEDIA_TOKENS = 1500
"""An image, which model providers scale down to about this, and the least that a file costs."""
_PAGE_TOKENS = 2000
"""A PDF's page: https://platform.claude.com/docs/en/build-with-claude/pdf-support"""
_BYTES_A_TOKEN = 500
"""Speech at 128 kbit/s and 32 tokens a second: https://ai.google.dev/gemini-api/docs/tokens"""
_DATA = ("base64", "data", "bytes", "file_data", "url")
_PAGE = re.compile(rb"/Type\s*/Page\b")
_PACKED = re.compile(rb"/Type\s*/ObjStm.{0,200}?stream\r?\n", re.DOTALL)
_MAX_PACKED_BYTES = 2**20


def media_tokens(kind: str, block: dict[str, Any]) -> int:
    if "image" in kind or str(block.get("mime_type")).startswith("image/"):
        return MEDIA_TOKENS
    data = _data_of(block)
    if data.startswith(b"%PDF"):
        return _pages(data) * _PAGE_TOKENS
    if _is_text(data):
        return max(len(data) // 4, MEDIA_TOKENS)
    return max(len(data) // _BYTES_A_TOKEN, MEDIA_TOKENS)


def _data_of(block: dict[str, Any]) -> bytes:
    """Each model provider nests the bytes in its own way, but under one of a few names."""
    for name, value in block.items():
        if isinstance(value, dict) and (data := _data_of(value)):
            return data
        if isinstance(value, bytes):
            return value
        if name in _DATA and isinstance(value, str) and not value.startswith("http"):
            with suppress(binascii.Error, ValueError):
                return base64.b64decode(value.rpartition(",")[2])
    return b""


def _is_text(data: bytes) -> bool:
    sample = data[:4096].decode(errors="replace")
    return "\n" in sample and "\0" not in sample and "\ufffd" not in sample[:-1]


def _pages(pdf: bytes) -> int:
    """Since PDF 1.5 the pages may be listed inside compressed streams."""
    count = len(_PAGE.findall(pdf))
    for start in (match.end() for match in _PACKED.finditer(pdf)):
        with suppress(zlib.error):
            packed = memoryview(pdf)[start : start + _MAX_PACKED_BYTES]
            count += len(_PAGE.findall(zlib.decompressobj().decompress(packed, _MAX_PACKED_BYTES)))
    return max(count, 1)
