"""Usage: with_index.py COMMAND...

Runs one step of an image build with access to packages, as docs/images.md describes. The token goes into
a netrc file that is gone before the layer is saved, so no URL, variable or log line ever holds it.
"""

import base64
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

TOKEN = Path("/run/secrets/index-token")
CA = Path("/run/secrets/ca")
OFFLINE = Path("/run/offline")
HOW_TO_PASS = "Pass it as a build secret: --secret id=index-token,src=FILE"


def check_access(index: str, user: str, token: str) -> None:
    """Left to itself, pip reports a refusal as a package that does not exist."""
    request = Request(f"{index.rstrip('/')}/pydantic/")
    if token:
        credentials = base64.b64encode(f"{user}:{token}".encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
    try:
        urlopen(request, timeout=60).close()
    except HTTPError as error:
        if error.code in (401, 403) and token:
            sys.exit(f"{index} refused the index-token secret for the user {user} (set by INDEX_USER).")
        if error.code in (401, 403):
            sys.exit(f"{index} demands a token. {HOW_TO_PASS}")
    except OSError as error:
        sys.exit(f"Cannot reach {index}: {error}")


def use_index(index: str, netrc: Path) -> None:
    if "@" in urlsplit(index).netloc:
        sys.exit(f"INDEX_URL must hold no token, because the image's history keeps it. {HOW_TO_PASS}")
    user = os.environ.get("INDEX_USER") or "__token__"
    token = TOKEN.read_text(encoding="utf-8-sig").strip() if TOKEN.is_file() else ""
    check_access(index, user, token)
    os.environ["PIP_INDEX_URL"] = index
    if token:
        login, password = (re.sub(r'["\\]', r"\\\g<0>", word) for word in (user, token))
        netrc.write_text(f'machine {urlsplit(index).hostname} login "{login}" password "{password}"\n')
        os.environ["NETRC"] = str(netrc)


def main(command: list[str]) -> int:
    os.environ.update(PIP_NO_CACHE_DIR="1", PIP_NO_INPUT="1", PIP_ROOT_USER_ACTION="ignore")
    os.environ.update(PIP_DISABLE_PIP_VERSION_CHECK="1")
    if CA.is_file():
        os.environ.update(PIP_CERT=str(CA), SSL_CERT_FILE=str(CA))
    for sdist in OFFLINE.glob("vllm-*.tar.gz"):
        os.environ["TOKENYARD_VLLM_SDIST"] = str(sdist)
    with tempfile.TemporaryDirectory() as scratch:
        if any(OFFLINE.glob("*.whl")):
            os.environ.update(PIP_NO_INDEX="1", PIP_FIND_LINKS=str(OFFLINE))
        elif index := os.environ.get("INDEX_URL"):
            use_index(index, Path(scratch, "netrc"))
        elif TOKEN.is_file():
            sys.exit("The index-token secret needs its index: --build-arg INDEX_URL=URL")
        return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
