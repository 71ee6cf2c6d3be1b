"""The LoRA adapters that a deployment asks for: one JSON file, which frontends and sidecars read as it changes."""

import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path

import msgspec

log = logging.getLogger(__name__)


class Adapter(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    source: str
    version: str = ""

    @property
    def id(self) -> str:
        weights = hashlib.sha256(msgspec.json.encode([self.source, self.version])).hexdigest()
        return f"{self.name}@{weights[:12]}"


def to_json(adapters: Iterable[Adapter]) -> str:
    return msgspec.json.encode(list(adapters)).decode()


class AdapterFile:
    def __init__(self, path: str | None) -> None:
        self._path, self._content = path, b"[]"
        self.by_name: dict[str, Adapter] = {}
        self.refresh()

    def refresh(self) -> bool:
        """Whether the list changed. A file that is missing or broken changes nothing."""
        before = self.by_name
        try:
            if self._path and (content := Path(self._path).read_bytes()) != self._content:
                self._content = content
                self.by_name = {a.name: a for a in msgspec.json.decode(content, type=list[Adapter])}
        except FileNotFoundError:
            pass
        except (OSError, msgspec.DecodeError) as error:
            log.warning("Cannot read the adapters", extra={"file": self._path, "cause": str(error)})
        return self.by_name != before
