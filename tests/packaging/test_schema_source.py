"""Where a build gets vLLM's schema: the configured index, with its token, or a local file."""

import sys
from urllib.parse import quote

import pytest

from tests.support.cluster import ROOT, run

pytestmark = pytest.mark.build


@pytest.fixture
def fetch(tmp_path):
    """Runs the fetch with an empty cache, and with no configuration but what the test gives."""

    def fetch(**env):
        home = {"HOME": str(tmp_path), "XDG_CONFIG_DIRS": str(tmp_path), "PIP_CONFIG_FILE": "/dev/null"}
        command = (sys.executable, ROOT / "scripts/vllm_sdist.py", "fetched")
        return run(*command, env=home | env, cwd=tmp_path, check=False)

    return fetch


def with_token(index, token):
    return index.url.replace("//", f"//__token__:{quote(token, safe='')}@")


@pytest.mark.parametrize("way", ["pip variable", "uv variable", "pip.conf", "uv.toml", "netrc"])
def test_the_configured_index_is_used(fetch, index, vllm_sdist, tmp_path, way):
    url = with_token(index, index.token)
    (tmp_path / "pip.ini").write_text(f"[global]\nindex-url = {url}\n")
    (tmp_path / "uv.ini").write_text(f'[[index]]\nname = "my-team"\nurl = "{index.url}"\ndefault = true\n')
    escaped = index.token.replace("\\", "\\\\").replace('"', '\\"')
    (tmp_path / "logins").write_text(f'machine 127.0.0.1 login __token__ password "{escaped}"\n')
    uv_login = {"UV_INDEX_MY_TEAM_USERNAME": "__token__", "UV_INDEX_MY_TEAM_PASSWORD": index.token}
    settings = {
        "pip variable": {"PIP_INDEX_URL": url},
        "uv variable": {"UV_DEFAULT_INDEX": url},
        "pip.conf": {"PIP_CONFIG_FILE": "pip.ini"},
        "uv.toml": {"UV_CONFIG_FILE": "uv.ini", **uv_login},
        "netrc": {"PIP_INDEX_URL": index.url, "NETRC": "logins"},
    }
    index.served.clear()
    done = fetch(**settings[way])
    assert done.returncode == 0, done.stderr
    assert f"/vllm/{vllm_sdist.name}" in index.served
    assert (tmp_path / "fetched").read_bytes() == vllm_sdist.read_bytes()


def test_a_refusal_says_where_the_token_goes_and_does_not_show_it(fetch, index):
    done = fetch(PIP_INDEX_URL=with_token(index, "expired-token"))
    assert done.returncode == 1
    assert f"{index.url}: it answered 401; put a valid token in" in done.stderr
    assert "expired-token" not in done.stderr


def test_an_offline_build_takes_a_local_file_with_the_pinned_hash(fetch, index, vllm_sdist, tmp_path):
    assert fetch(PIP_INDEX_URL=index.url, TOKENYARD_VLLM_SDIST=str(vllm_sdist)).returncode == 0
    (tmp_path / "other.tar.gz").write_text("other")
    refused = fetch(PIP_INDEX_URL=index.url, TOKENYARD_VLLM_SDIST="other.tar.gz")
    assert refused.returncode == 1
    assert f"other.tar.gz is not {vllm_sdist.name}" in refused.stderr
