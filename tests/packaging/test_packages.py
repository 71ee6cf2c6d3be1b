"""The wheel and the source distribution, used away from the checkout."""

import re
import shutil
import sys
import sysconfig
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import ROOT, run
from tests.support.engines import require_vllm
from tokenyard_api.stubs import VLLM_VERSION

UV = (sys.executable, "-m", "uv")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a git repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in (name for name in names.split("\0") if (ROOT / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=all"]):
        run(*git, *step)
    return folder


@pytest.fixture(scope="module")
def dist(repository, tmp_path_factory):
    """The source distribution, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--out-dir", folder, repository)
    return folder


def install(requirement, venv):
    """Installs only Tokenyard. Its dependencies are borrowed from .venv, without the checkout."""
    run(*UV, "venv", "--python", sys.executable, venv)
    run(*UV, "pip", "install", "--python", venv, "--no-deps", requirement)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return packages


def contents(packages):
    files = (file for file in packages.glob("tokenyard_*/**/*") if file.is_file())
    return {file.relative_to(packages): file.read_bytes() for file in files}


@pytest.mark.build
def test_the_wheel_and_a_git_url_install_the_same_files(dist, repository, tmp_path):
    from_wheel = contents(install(*dist.glob("*.whl"), tmp_path / "wheel"))
    assert from_wheel == contents(install(f"tokenyard @ git+file://{repository}", tmp_path / "git"))
    assert Path("tokenyard_api/stubs/inference_pb2.py") in from_wheel


@pytest.mark.build
def test_the_source_distribution_has_no_copy_of_vllms_schema(dist):
    with tarfile.open(*dist.glob("*.tar.gz")) as sdist:
        assert [Path(name).name for name in sdist.getnames() if re.search(r"\.proto$|_pb2", name)] == [
            "link.proto"
        ]


@pytest.mark.build
@pytest.mark.vllm
def test_the_demo_streams_from_real_vllm_with_the_wheel_alone(dist, tmp_path):
    require_vllm()
    packages, python = install(*dist.glob("*.whl"), tmp_path / "venv"), tmp_path / "venv/bin/python"
    where = run(python, "-c", "import tokenyard_worker; print(tokenyard_worker.__file__)", cwd=tmp_path)
    assert where.stdout.startswith(str(packages))
    done = run(python, ROOT / "scripts/demo.py", cwd=tmp_path, input="")
    _, _, answer = done.stdout.partition("what is Kubernetes?\n")
    assert answer.startswith("Kubernetes is ")


def test_one_version_covers_package_chart_and_images():
    chart = yaml.safe_load((ROOT / "charts/tokenyard/Chart.yaml").read_text())
    pages = (ROOT / name for name in ("README.md", "docs/images.md", "docs/install.md"))
    tags = {tag for page in pages for tag in re.findall(r"/tokenyard-\w+:([\w.]+)", page.read_text())}
    assert {chart["version"], chart["appVersion"]} == tags == {version("tokenyard")}


def test_the_worker_image_starts_from_the_pinned_vllm():
    assert f"\nARG BASE=vllm/vllm-openai:v{VLLM_VERSION}\n" in (ROOT / "Dockerfile.worker").read_text()


@pytest.mark.build
def test_the_workflow_and_the_scripts_pass_their_linters(cluster_tools):
    tools = {"cwd": ROOT, "env": {"PATH": cluster_tools, "LC_ALL": "C.UTF-8"}}
    assert run("actionlint", *ROOT.glob(".github/workflows/*"), **tools).stdout == ""
    scripts = [ROOT / ".ci/run", *ROOT.glob("scripts/**/*.sh")]
    assert run("shellcheck", "--external-sources", "--source-path=SCRIPTDIR", *scripts, **tools).stdout == ""
