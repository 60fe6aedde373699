"""Skills and read-only text in an S3 bucket, or in a compatible store such as R2 or MinIO."""

import base64
import email.policy
import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any

from ...concurrency import new_lock
from ...errors import InvalidInputError, MissingExtraError, ProviderError, RefusedError
from .skills import Described, FileSkills, check_key, find_skills, read_text

_PARALLEL_READS = 8  # A boto3 client keeps ten connections, so more threads would only wait.


class S3Skills(FileSkills):
    """Skills under a prefix: plain objects, and folders with a `SKILL.md`.

    `keys` limits listing, loading and writing to those keys and what lies under them. Without
    a `client`, one is made on first use from boto3's usual settings.
    """

    def __init__(
        self, bucket: str, prefix: str = "", keys: Iterable[str] | None = None, client: Any = None
    ) -> None:
        self._bucket = _Bucket("S3Skills", bucket, client)
        if not isinstance(prefix, str):
            raise InvalidInputError(f"prefix must be text such as 'skills/', not {prefix!r}.")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._keys = None if keys is None else _allow_list(keys)
        self._descriptions: dict[tuple[str, Any], str | None] = {}

    def __repr__(self) -> str:
        return f"S3Skills({self._bucket.name!r}, prefix={self._prefix!r}, keys={self._keys!r})"

    def described(self, limit: int | None = None) -> Described:
        # Replacing only the metadata keeps the ETag, so the time is part of the version.
        versions = {
            item["Key"].removeprefix(self._prefix): (item.get("ETag"), item.get("LastModified"))
            for page in self._bucket.pages(Prefix=self._prefix)
            for item in page.get("Contents", ())
            if not item["Key"].endswith("/")
        }
        skills = {
            key: (path, versions[path])
            for key, path in find_skills(versions).items()
            if self._allows(key)
        }
        # Only changed objects are fetched. The cache is only ever replaced, so it needs no lock.
        before = self._descriptions
        known = {file: before[file] for file in skills.values() if file in before}
        changed = [file for file in list(skills.values())[:limit] if file not in known]
        with ThreadPoolExecutor(_PARALLEL_READS) as pool:
            known.update(
                zip(changed, pool.map(lambda f: self._description(f[0]), changed), strict=True)
            )
        self._descriptions = known
        return [(key, known.get(file)) for key, file in skills.items()]

    def _allows(self, key: str) -> bool:
        return self._keys is None or any(f"{key}/".startswith(f"{k}/") for k in self._keys)

    def _check(self, key: str) -> None:
        check_key(key)
        if not self._allows(key):
            allowed = ", ".join(self._keys or ()) or "none"
            raise RefusedError(f"The key '{key}' is not allowed. Allowed keys: {allowed}.")

    def _names(self, folder: str) -> list[str]:
        prefix = f"{self._prefix}{folder}/"
        return [
            (item.get("Key") or item["Prefix"]).removeprefix(prefix)
            for page in self._bucket.pages(Prefix=prefix, Delimiter="/")
            for item in (*page.get("Contents", ()), *page.get("CommonPrefixes", ()))
        ]

    def _read(self, path: str) -> tuple[str, str | None] | None:
        return self._bucket.read(self._prefix + path)

    def _write(self, path: str, data: bytes) -> None:
        self._bucket.write(self._prefix + path, data)


class S3Text:
    """The text of one object, for a read-only block; `default` while the object is missing."""

    def __init__(
        self, bucket: str, key: str, default: str | None = None, client: Any = None
    ) -> None:
        self._bucket = _Bucket("S3Text", bucket, client)
        if not isinstance(key, str) or not key:
            raise InvalidInputError(f"S3Text needs an object's key such as 'soul.md', not {key!r}.")
        if not isinstance(default, str | None):
            raise InvalidInputError(f"default must be text or None, not {default!r}.")
        self._key = key
        self._default = default

    def __repr__(self) -> str:
        return f"S3Text({self._bucket.name!r}, {self._key!r}, default={self._default!r})"

    def get(self) -> str | None:
        """Return the text. Raises `ProviderError` on any failure but a missing object."""
        try:
            found = self._bucket.read(self._key)
        except RefusedError as error:
            raise ProviderError(str(error)) from error
        return found[0] if found else self._default


class _Bucket:
    """The calls to boto3, with its errors translated."""

    def __init__(self, feature: str, name: str, client: Any) -> None:
        if not isinstance(name, str) or not name or "://" in name:
            raise InvalidInputError(f"{feature} needs a bucket's name, not {name!r}.")
        if client is None:
            try:
                import boto3  # noqa: F401
            except ImportError as error:
                raise MissingExtraError.of(feature, "s3") from error
        elif not hasattr(client, "get_object"):
            raise InvalidInputError(f"client must be a boto3.client('s3'), not {client!r}.")
        self.name = name
        self._given = client
        self._own: dict[int, Any] = {}  # One client per process id: a fork must not share sockets.
        self._lock = new_lock()

    def pages(self, **query: str) -> list[dict[str, Any]]:
        with self._client("list", query["Prefix"]) as client:
            return list(client.get_paginator("list_objects_v2").paginate(Bucket=self.name, **query))

    def read(self, key: str) -> tuple[str, str | None] | None:
        with self._client("read", key) as client:
            try:
                response = client.get_object(Bucket=self.name, Key=key)
            except client.exceptions.NoSuchKey:
                return None
            with closing(response["Body"]) as body:
                text = read_text(body, key)
                body.read()  # boto3 notices a cut-off download only on reading past its end.
        metadata = {name.lower(): value for name, value in response.get("Metadata", {}).items()}
        # Metadata is ASCII, so other text arrives in the encoding of mail headers (RFC 2047).
        description = email.policy.default.header_factory("x", metadata.get("description", ""))
        return text, str(description) or None

    def write(self, key: str, data: bytes) -> None:
        with self._client("write", key) as client:
            options: dict[str, Any] = {"ContentType": "text/plain; charset=utf-8"}
            with suppress(client.exceptions.NoSuchKey):
                old = client.get_object(Bucket=self.name, Key=key)
                old["Body"].close()
                # Other tools' metadata stays. The description is now in the front matter.
                kept = old.get("Metadata", {}).items()
                options["Metadata"] = {
                    k: v for k, v in kept if k.lower() != "description" and v.isascii()
                }
            # Object Lock needs a checksum. This client adds none, and R2 takes this kind too.
            if getattr(client.meta.config, "request_checksum_calculation", "") == "when_required":
                digest = hashlib.md5(data, usedforsecurity=False).digest()
                options["ContentMD5"] = base64.b64encode(digest).decode()
            client.put_object(Bucket=self.name, Key=key, Body=data, **options)

    @contextmanager
    def _client(self, action: str, key: str) -> Iterator[Any]:
        try:
            with self._lock:
                if self._given is None and os.getpid() not in self._own:
                    self._own[os.getpid()] = _new_client()
            yield self._given or self._own[os.getpid()]
        except RefusedError:
            raise
        except Exception as error:
            raise ProviderError(f"Cannot {action} s3://{self.name}/{key}: {error}") from error


def _new_client() -> Any:
    import boto3
    from botocore.config import Config

    config = Config(
        # Some S3-compatible stores reject the checksums that boto3 adds by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        connect_timeout=3,
        read_timeout=5,
        retries={"mode": "standard", "total_max_attempts": 3},
    )
    # boto3's default session is not safe to share between threads.
    return boto3.Session().client("s3", config=config)


def _allow_list(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        raise InvalidInputError(f"keys must be a list such as ['deploy'], not {keys!r}.")
    allowed = list(keys)
    try:
        for key in allowed:
            check_key(key)
    except RefusedError as error:
        raise InvalidInputError(f"keys: {error}") from error
    return sorted(set(allowed))
