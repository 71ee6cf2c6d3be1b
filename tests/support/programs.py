"""Programs that others wrote, each in an environment of its own: their pins do not go with vLLM's."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.cluster import ROOT, run
from tests.support.processes import require

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tokenyard")


def from_pypi(requirement, *flags):
    """The folder of a virtual environment that has it."""
    folder = _folder_for(requirement)
    if not (folder / ".installed").exists():
        run(sys.executable, "-m", "uv", "venv", "--clear", "--python", sys.executable, folder)
        run(sys.executable, "-m", "uv", "pip", "install", "--python", folder, *flags, requirement)
        (folder / ".installed").touch()
    return folder


def from_npm(package):
    """The folder of its commands."""
    require(shutil.which("npm"), "npm")
    folder = _folder_for(package)
    if not (folder / ".installed").exists():
        run("npm", "install", "--no-audit", "--no-fund", "--prefix", folder, package)
        (folder / ".installed").touch()
    return folder / "node_modules/.bin"


def litellm_command():
    return from_pypi("litellm[proxy]==1.108.22") / "bin/litellm"


@pytest.fixture(scope="session")
def vllm_sdist(tmp_path_factory):
    version = run(sys.executable, ROOT / "scripts/project.py", "vllm").stdout.strip()
    path = tmp_path_factory.mktemp("packages") / f"vllm-{version}.tar.gz"
    run(sys.executable, ROOT / "scripts/vllm_sdist.py", path)
    return path


def _folder_for(requirement):
    return CACHE / re.sub(r"[^\w.]+", "-", requirement).strip("-")
