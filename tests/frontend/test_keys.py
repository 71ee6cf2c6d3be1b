import pytest

from tests.support.processes import eventually
from tokenyard_api.errors import ApiError
from tokenyard_frontend.server.keys import Keys


def test_keys_guard_every_route_but_health_and_rotate_without_a_restart(
    yard, mock_worker, link_tls, tmp_path
):
    folder = tmp_path / "keys"
    frontend = yard.frontend(mock_worker, link_tls=link_tls, api_keys=str(folder)).wait_for_workers()

    def status(key):
        headers = {"Authorization": f"Bearer {key}"}
        return frontend.client.post("/v1/completions", json={"prompt": "Hi"}, headers=headers).status_code

    assert status("sk-first") == 401
    folder.mkdir()
    (folder / "search-team").write_text("sk-first")
    eventually(lambda: status("sk-first") == 200)
    paths = frontend.client.get("/openapi.json", headers={"X-Api-Key": "sk-first"}).json()["paths"]
    answers = {path: frontend.client.request(*methods, path).status_code for path, methods in paths.items()}
    assert answers == dict.fromkeys(paths, 401) | {"/health": 200}

    (folder / "search-team").write_text("sk-second")
    eventually(lambda: status("sk-second") == 200)
    assert status("sk-first") == 401
    assert frontend.metric("tokenyard_output_tokens_total", caller="search-team") == 32
    assert "search-team" in frontend.output()
    assert "sk-" not in frontend.output() + frontend.status.get("/metrics").text


@pytest.mark.parametrize("saved", [b"key", b"key\n", b"\xef\xbb\xbfkey\r\n", b" key "])
def test_a_key_works_however_it_was_saved(tmp_path, saved):
    (tmp_path / "caller").write_bytes(saved)
    assert Keys(str(tmp_path)).caller({"Authorization": "bearer key"}) == "caller"


@pytest.mark.parametrize(
    "headers", [{}, {"Authorization": "Bearer "}, {"X-Api-Key": " "}, {"X-Api-Key": "\udcff"}]
)
def test_an_empty_key_lets_nobody_in(tmp_path, headers):
    (tmp_path / "caller").write_bytes(b"\n")
    (tmp_path / "..data").mkdir()
    with pytest.raises(ApiError) as refused:
        Keys(str(tmp_path)).caller(headers)
    assert refused.value.status == 401
