"""API keys: one file for each, named for its caller, as Kubernetes mounts a Secret."""

import asyncio
import codecs
import logging
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from hmac import compare_digest
from pathlib import Path

from tokenyard_api.errors import ApiError

log = logging.getLogger(__name__)


class Keys:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._digests = self._read()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(1)
            if (digests := self._read()) != self._digests:
                self._digests = digests
                log.info("The API keys changed", extra={"callers": sorted(digests)})

    def _read(self) -> dict[str, bytes]:
        """A missing or empty folder gives no keys, so nobody gets in."""
        digests = {}
        for file in sorted(self._folder.glob("[!.]*")):
            with suppress(OSError):
                if key := file.read_bytes().removeprefix(codecs.BOM_UTF8).strip():
                    digests[file.name] = sha256(key).digest()
        return digests

    def caller(self, headers: Mapping[str, str]) -> str:
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        key = token if scheme.lower() == "bearer" else headers.get("X-Api-Key", "")
        digest = sha256(key.strip().encode(errors="surrogateescape")).digest()
        # Every key is compared, and all have one length, so the time tells nothing.
        if callers := [name for name, known in self._digests.items() if compare_digest(digest, known)]:
            return callers[0]
        raise ApiError(
            401, "The API key is not valid." if key else "Send an API key: `Authorization: Bearer KEY`."
        )
