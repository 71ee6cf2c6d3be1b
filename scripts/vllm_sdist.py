"""Usage: vllm_sdist.py DESTINATION

Finds the source distribution of the pinned vLLM: a local file, the cache, or a package index.
"""

import hashlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

import requests
from pypi_simple import PYPI_SIMPLE_ENDPOINT, NoSuchProjectError, PyPISimple

import indexes
from project import VLLM_SDIST_SHA256, VLLM_VERSION

FILENAME = f"vllm-{VLLM_VERSION}.tar.gz"
LOCAL_FILE = "TOKENYARD_VLLM_SDIST"


class NotFetched(Exception):
    pass


def is_pinned(path: Path) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == VLLM_SDIST_SHA256


def open_session(index: str) -> requests.Session:
    """The index's credentials go to its own host only: it may link to files elsewhere."""
    home = urlsplit(index)

    def authenticate(request: requests.PreparedRequest) -> requests.PreparedRequest:
        if urlsplit(request.url or "")[:2] == urlsplit(indexes.without_credentials(index))[:2]:
            request.prepare_auth((unquote(home.username or ""), unquote(home.password or "")))
        return request

    session = requests.Session()
    session.auth = authenticate if "@" in home.netloc else None
    session.verify = indexes.pip_setting("cert") or os.environ.get("SSL_CERT_FILE") or True
    return session


def download(index: str, path: Path) -> None:
    try:
        with PyPISimple(indexes.without_credentials(index), session=open_session(index)) as client:
            packages = {p.filename: p for p in client.get_project_page("vllm", timeout=60).packages}
            client.download_package(packages[FILENAME], path, verify=False, timeout=60)
    except (NoSuchProjectError, KeyError):
        raise NotFetched("it does not have that file") from None
    except requests.RequestException as error:
        if error.response is not None and error.response.status_code in (401, 403):
            advice = "put a valid token in the index's URL or in ~/.netrc"
            raise NotFetched(f"it answered {error.response.status_code}; {advice}") from None
        raise NotFetched(str(error)) from None
    if not is_pinned(path):
        raise NotFetched(f"its file does not have the pinned hash {VLLM_SDIST_SHA256}")


def fetch() -> Path:
    if local := os.environ.get(LOCAL_FILE):
        if not is_pinned(Path(local)):
            raise SystemExit(f"{LOCAL_FILE}: {local} is not {FILENAME} with SHA-256 {VLLM_SDIST_SHA256}.")
        return Path(local)
    cached = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tokenyard", FILENAME)
    if is_pinned(cached):
        return cached
    cached.parent.mkdir(parents=True, exist_ok=True)
    report = [f"Cannot get {FILENAME}, which holds vLLM's gRPC schema."]
    with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
        for index in indexes.configured(public=PYPI_SIMPLE_ENDPOINT):
            try:
                download(index, Path(scratch, FILENAME))
                return Path(scratch, FILENAME).replace(cached)
            except NotFetched as error:
                report.append(f"  {indexes.without_credentials(index)}: {error}")
    report.append(f"Name another index in PIP_INDEX_URL, or a local copy of the file in {LOCAL_FILE}.")
    raise SystemExit("\n".join(report))


if __name__ == "__main__":
    shutil.copy(fetch(), sys.argv[1])
