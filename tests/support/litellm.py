"""LiteLLM's proxy, in an environment of its own: its pins do not go with vLLM's."""

import os
import sys
from pathlib import Path

from tests.support.cluster import run

VERSION = "1.108.22"


def litellm_command():
    folder = Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tokenyard", f"litellm-{VERSION}"
    )
    if not (folder / ".installed").exists():
        run(sys.executable, "-m", "uv", "venv", "--clear", "--python", sys.executable, folder)
        run(sys.executable, "-m", "uv", "pip", "install", "--python", folder, f"litellm[proxy]=={VERSION}")
        (folder / ".installed").touch()
    return folder / "bin/litellm"
