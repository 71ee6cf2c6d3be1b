"""Image builds against a private index, and with none."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import ROOT, SCRIPTS, buildah, run

pytestmark = pytest.mark.build

# Each build must fetch this, and the tools that build the wheel.
REMOVED = "typer"


def project(*question):
    return run(sys.executable, ROOT / "scripts/project.py", *question).stdout.split()


@pytest.fixture(scope="module")
def base(image_tools, tmp_path_factory):
    """The light image less one dependency, to keep the builds short. It claims what only engines need."""
    (version,) = project("vllm")
    claimed = " ".join(f"{name}-99" for name in ("av", "nixl", "runai_model_streamer", "soundfile", "soxr"))
    light = run(SCRIPTS / "build.sh", "operator").stdout.strip()
    dockerfile = f"""
        FROM {light}
        USER 0
        RUN python3 -m pip uninstall -qy tokenyard {REMOVED} && rm -r /opt/tokenyard \\
            && cd /usr/local/lib/python3*/site-packages \\
            && for each in vllm-{version} {claimed}; do mkdir $each.dist-info \\
            && printf 'Name: %s\\nVersion: %s\\n' ${{each%-*}} ${{each#*-}} >$each.dist-info/METADATA; done
    """
    image = buildah(
        "build", "-q", "-f", "-", tmp_path_factory.mktemp("empty"), input=dockerfile
    ).stdout.strip()
    yield image
    buildah("rmi", "--force", image)


@pytest.fixture(scope="module")
def packages(index, vllm_sdist):
    folder = vllm_sdist.parent
    download = (sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--python-version=3.11.0")
    run(*download, "--dest", folder, REMOVED, *project("build-requirements"))
    for wheel in folder.glob("*.whl"):
        index.add(wheel)
    return folder


def build(name, base, *options, check=True):
    common = ("--layers", "--pull-never", "--build-arg", f"BASE={base}", "-f", ROOT / f"Dockerfile.{name}")
    return buildah("build", *common, *options, ROOT, check=check)


def found_in(folder, text):
    return run("grep", "-rlF", "--", text, folder, check=False).stdout.split()


def test_both_images_build_with_a_token_and_keep_no_trace_of_it(base, index, packages, tmp_path):
    (tmp_path / "token").write_text(f"{index.token}\r\n")
    access = ("--build-arg", f"INDEX_URL={index.url}", "--secret", f"id=index-token,src={tmp_path}/token")

    def build_and_unpack(name):
        done = build(name, base, *access)
        image = done.stdout.split()[-1]
        buildah("push", "--disable-compression", image, f"dir:{tmp_path}/{name}")
        buildah("rmi", image)
        (tmp_path / name / "build.log").write_text(done.stdout + done.stderr)
        return tmp_path / name

    with ThreadPoolExecutor() as pool:
        images = list(pool.map(build_and_unpack, ["operator", "worker"]))

    assert sum(path.startswith(f"/{REMOVED}/{REMOVED}-") for path in index.served) == 2
    assert sum(path.startswith("/vllm/vllm-") for path in index.served) == 2
    for image in images:
        # The scan sees into the history and the layers.
        assert len(found_in(image, f"INDEX_URL={index.url}")) == 1
        assert found_in(image, "VLLM_VERSION = ")
        assert found_in(image, index.secret) == found_in(image, index.basic) == []


@pytest.mark.parametrize("name", ["operator", "worker"])
def test_a_build_without_the_token_says_how_to_pass_it(base, index, name):
    done = build(name, base, "--build-arg", f"INDEX_URL={index.url}", check=False)
    assert done.returncode != 0
    assert "demands a token. Pass it as a build secret: --secret id=index-token,src=FILE" in done.stderr


def test_a_token_in_the_url_is_refused(base, index):
    done = build(
        "operator", base, "--build-arg", f"INDEX_URL={index.url.replace('//', '//a:b@')}", check=False
    )
    assert done.returncode != 0
    assert "INDEX_URL must hold no token" in done.stderr


@pytest.mark.exhaustive
def test_an_offline_build_takes_a_folder_of_files(base, packages):
    done = build("operator", base, "--build-context", f"offline={packages}")
    buildah("rmi", done.stdout.split()[-1])
    assert "Downloading" not in done.stdout
    assert f"Processing /run/offline/{REMOVED}-" in done.stdout
