"""Digests of a model's or an adapter's files, by content, so that copies of the same files agree.

Reading hundreds of gigabytes twice would double the time of a start. So a large file is sampled: the start,
the middle and the end of every tensor. An edit that misses all of those goes unnoticed.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePath

WHOLE_UP_TO = 64 * 2**20
_SAMPLE_BYTES = 4096
# Of a large file whose tensors cannot be told apart.
_PARTS = 1024
# Most of the time goes to waiting for a network volume.
_READERS = 16

# What an engine may read. Notes and logs beside them do not count.
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors", ".json", ".jinja", ".py", ".model")
_VOCABULARIES = ("vocab.txt", "merges.txt")
_MODULE = "[0-9]_*"


def is_model_file(name: PurePath) -> bool:
    """Subfolders hold checkpoints or caches, but for the numbered modules of sentence-transformers."""
    in_place = len(name.parts) == 1 or (len(name.parts) == 2 and name.match(f"{_MODULE}/*"))
    readable = name.suffix in _SUFFIXES or name.name in _VOCABULARIES
    return in_place and readable and not name.name.startswith(".")


def model_files(model: Path) -> list[Path]:
    if not model.is_dir():
        return [model]
    paths = [*model.glob("*"), *model.glob(f"{_MODULE}/*")]
    return [path for path in paths if is_model_file(path.relative_to(model))]


def model_digest(model: Path) -> str:
    return files_digest(model, model_files(model))


def adapter_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("adapter_*") if path.is_file()]


def files_digest(folder: Path, paths: Iterable[Path]) -> str:
    """It has the length of a commit, in whose place it stands."""
    files = sorted(path for path in paths if path.is_file())
    digest = hashlib.sha256()
    with ThreadPoolExecutor(_READERS) as readers:
        for path, content in zip(files, readers.map(_content_digest, files), strict=True):
            digest.update(os.fsencode(path.relative_to(folder)) + b"\0" + content)
    return digest.hexdigest()[:40]


def _content_digest(path: Path) -> bytes:
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= WHOLE_UP_TO:
            return hashlib.file_digest(file, "sha256").digest()
        digest = hashlib.sha256(str(size).encode())
        for start, length in _samples(file.fileno(), size):
            digest.update(os.pread(file.fileno(), length, start))
        return digest.digest()


def _samples(descriptor: int, size: int) -> list[tuple[int, int]]:
    """The start and the length of each."""
    # A safetensors file begins with the length of its header, which says where each tensor lies.
    data = 8 + int.from_bytes(os.pread(descriptor, 8, 0), "little")
    if data <= WHOLE_UP_TO:
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            tensors = json.loads(os.pread(descriptor, data - 8, 8))
            tensors.pop("__metadata__", None)
            spans = sorted(tensor["data_offsets"] for tensor in tensors.values())
            if spans[0][0] == 0 and data + spans[-1][1] == size:
                return [(0, data), *(s for start, end in spans for s in _within(data + start, data + end))]
    return [s for part in range(_PARTS) for s in _within(size * part // _PARTS, size * (part + 1) // _PARTS)]


def _within(start: int, end: int) -> list[tuple[int, int]]:
    if end - start <= 3 * _SAMPLE_BYTES:
        return [(start, max(0, end - start))]
    return [(place, _SAMPLE_BYTES) for place in (start, (start + end) // 2, end - _SAMPLE_BYTES)]
