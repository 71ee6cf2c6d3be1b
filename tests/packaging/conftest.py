import base64
import secrets
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest


class PrivateIndex(ThreadingHTTPServer):
    """A package index on loopback that demands a token. Each folder in `root` is a project."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), partial(GuardedFiles, directory=root))
        self.root, self.served = root, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        # With characters that URLs, shells and netrc files treat specially.
        self.secret = secrets.token_hex(16)
        self.token = f'#{self.secret}/@ "$x\\'
        self.basic = base64.b64encode(f"__token__:{self.token}".encode()).decode()

    def add(self, file):
        project = self.root / file.name.partition("-")[0].lower().replace("_", "-")
        project.mkdir(exist_ok=True)
        (project / file.name).hardlink_to(file)


class GuardedFiles(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != f"Basic {self.server.basic}":
            self.send_error(401)
            return
        self.server.served.append(self.path)
        super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def index(tmp_path_factory, vllm_sdist):
    with PrivateIndex(tmp_path_factory.mktemp("index")) as server:
        server.add(vllm_sdist)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
