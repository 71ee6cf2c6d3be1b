"""Usage: project.py version | vllm | requirements EXTRA | build-requirements | check-vllm

Facts from pyproject.toml, for the builds that need them before anything is installed.
"""

import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
_EXTRAS = _PYPROJECT["project"]["optional-dependencies"]

VERSION: str = _PYPROJECT["project"]["version"]
(VLLM_VERSION,) = re.findall(r"vllm==([\w.]+)", " ".join(_EXTRAS["engine"]))
VLLM_SDIST_SHA256: str = _PYPROJECT["tool"]["tokenyard"]["vllm-sdist-sha256"]


def requirements(extra: str) -> set[str]:
    found = set(_PYPROJECT["project"]["dependencies"])
    for requirement in _EXTRAS[extra]:
        if own := re.fullmatch(r"tokenyard\[(.+)\]", requirement):
            found.update(*(requirements(name.strip()) for name in own[1].split(",")))
        else:
            found.add(requirement)
    return found


def check_vllm() -> None:
    """The bridge uses names inside vLLM, so it works with the pinned release only."""
    installed = next((found.version for found in metadata.distributions(name="vllm")), "none")
    if installed.partition("+")[0] != VLLM_VERSION:
        sys.exit(f"The base image must hold vLLM {VLLM_VERSION}, and has {installed}.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["version"]:
            print(VERSION)
        case ["vllm"]:
            print(VLLM_VERSION)
        case ["requirements", extra]:
            print(*sorted(requirements(extra)), sep="\n")
        case ["build-requirements"]:
            print(*_PYPROJECT["build-system"]["requires"], sep="\n")
        case ["check-vllm"]:
            check_vllm()
        case _:
            sys.exit(__doc__)
