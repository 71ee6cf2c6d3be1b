"""The build hook that generates `tokenyard_api.stubs`; run it as a script after editing `api/proto`.

vLLM's gRPC schema comes from the source distribution of the pinned release, checked by its hash.
"""

import hashlib
import os
import re
import shutil
import tarfile
import tempfile
import tomllib
from importlib import resources
from pathlib import Path
from typing import Any

from grpc_tools import protoc
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from pypi_simple import PYPI_SIMPLE_ENDPOINT, PyPISimple

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("tokenyard_api/stubs")
UPSTREAM_FILES = ("inference.proto", "control.proto", "render.proto")


def read_pin() -> tuple[str, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    (requirement,) = (r for r in project["project"]["optional-dependencies"]["engine"] if "vllm==" in r)
    version = requirement.partition("==")[2].partition(";")[0]
    return version, project["tool"]["tokenyard"]["vllm-sdist-sha256"]


def fetch_sdist(version: str, sha256: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tokenyard")
    path = cache / f"vllm-{version}.tar.gz"
    if not path.exists():
        with PyPISimple(os.environ.get("PIP_INDEX_URL", PYPI_SIMPLE_ENDPOINT)) as index:
            (package,) = (p for p in index.get_project_page("vllm").packages if p.filename == path.name)
            index.download_package(package, path)
    if hashlib.sha256(path.read_bytes()).hexdigest() != sha256:
        raise SystemExit(f"{path} does not have the pinned hash {sha256}")
    return path


def generate() -> None:
    version, sha256 = read_pin()
    with tempfile.TemporaryDirectory() as scratch:
        sources = Path(scratch, PACKAGE)
        shutil.copytree(ROOT / "api/proto", sources)
        wanted = {f"vllm-{version}/rust/proto/{name}" for name in UPSTREAM_FILES}
        with tarfile.open(fetch_sdist(version, sha256)) as sdist:
            for member in sdist:
                if member.name in wanted and (file := sdist.extractfile(member)):
                    # Generated modules import each other by these paths.
                    schema = re.sub(r'import "(\w+\.proto)"', rf'import "{PACKAGE}/\1"', file.read().decode())
                    (sources / Path(member.name).name).write_text(schema)
        outputs = [f"--{kind}_out={ROOT / 'api'}" for kind in ("python", "grpc_python", "pyi")]
        includes = [f"-I{scratch}", f"-I{resources.files('grpc_tools') / '_proto'}"]
        if protoc.main(["protoc", *includes, *outputs, *map(str, sorted(sources.iterdir()))]):
            raise SystemExit("protoc failed")
    (ROOT / "api" / PACKAGE / "__init__.py").write_text(f'VLLM_VERSION = "{version}"\n')


class StubsHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        generate()


if __name__ == "__main__":
    generate()
