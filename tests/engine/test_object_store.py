"""The identity of a model in S3, against a server that only lists objects."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

pytestmark = pytest.mark.vllm

URL = "s3://models/small"


@pytest.fixture
def etags(monkeypatch, tmp_path):
    """The objects under `URL`."""
    objects = {"config.json": "1", "chat_template.jinja": "2", "model.safetensors": "3"}

    class Listing(BaseHTTPRequestHandler):
        def do_GET(self):
            rows = (f"<Contents><Key>small/{k}</Key><ETag>{v}</ETag></Contents>" for k, v in objects.items())
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Listing) as server:
        Thread(target=server.serve_forever).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        monkeypatch.setenv("VLLM_ASSETS_CACHE", str(tmp_path))
        yield objects
        server.shutdown()


def test_the_digest_follows_the_etags_of_the_models_files(etags):
    from tokenyard_worker.bridge.compat.stores import store_digest

    first = store_digest(URL)
    etags["README.md"] = "4"
    assert store_digest(URL) == first
    etags["model.safetensors"] = "5"
    assert store_digest(URL) != first


def test_the_copy_of_an_object_that_was_deleted_is_not_read_again(etags):
    from vllm.transformers_utils.runai_utils import ObjectStorageModel

    from tokenyard_worker.bridge.compat.stores import store_digest

    copies = Path(ObjectStorageModel(URL).dir)
    for name in ("config.json", "chat_template.jinja"):
        (copies / name).touch()
    del etags["chat_template.jinja"]
    store_digest(URL)
    assert [path.name for path in copies.iterdir()] == ["config.json"]
