"""The checkout on machines unlike this one."""

import os
import shutil
import sys

import pytest
import yaml

from tests.support.cluster import ROOT, SCRIPTS, run

# Of the packages that tests import, those that only vLLM brings.
ONLY_WITH_VLLM = ("vllm", "torch", "transformers", "safetensors", "fastapi", "xgrammar", "nixl")


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.mark.build
def test_every_test_module_can_be_collected_without_vllm():
    """As on macOS, where one failed import would end `make check` before its first test."""
    hidden = f"import sys, pytest; sys.modules.update(dict.fromkeys({ONLY_WITH_VLLM}))"
    run(sys.executable, "-c", f"{hidden}; sys.exit(pytest.main(['--collect-only', '-qq']))", cwd=ROOT)


def test_a_python_that_is_too_new_for_vllm_is_refused(tmp_path):
    pretend = "import sys; sys.version_info = (3, 15, 0); exec(sys.argv[1])"
    python = program(tmp_path / "python", f'exec {sys.executable} -c "{pretend}" "$2"')
    (tmp_path / "scripts").mkdir()
    done = run(shutil.copy(ROOT / "scripts/install.sh", tmp_path / "scripts"), python, check=False)
    assert done.returncode == 1 and "3.11 to 3.14" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the cluster's scripts need Linux")
def test_the_clusters_tools_need_no_pip_in_the_system(tmp_path):
    scripts, path = shutil.copytree(SCRIPTS, tmp_path / "scripts/cluster"), tmp_path / "bin"
    for folder in (path, tmp_path / ".venv/bin"):
        folder.mkdir(parents=True)
    program(path / "python3", "echo No module named pip >&2; exit 1")
    # It stands for a download into the folder that it is given.
    program(tmp_path / ".venv/bin/python", '[ "$1" != - ] || mkdir -p "$2"')
    for name in ("bash", "cat", "dirname", "flock", "mkdir", "realpath", "rm"):
        (path / name).symlink_to(shutil.which(name))
    run(
        scripts / "tools.sh",
        "--control-plane",
        env={"PATH": str(path), "CLUSTER_CACHE": str(tmp_path / "cache")},
    )
    assert (tmp_path / "cache/control-plane/.specs").exists()


def test_githubs_runner_starts_one_lane_of_engines():
    """It has 16 GB."""
    steps = yaml.safe_load((ROOT / ".github/workflows/ci.yaml").read_text())["jobs"]["test"]["steps"]
    (command,) = (step["run"] for step in steps if "test-all" in step.get("run", ""))
    assert (
        "--numprocesses=1 "
        in run("sh", "-c", f"{command} --dry-run", cwd=ROOT, env={"PATH": os.environ["PATH"]}).stdout
    )
