"""Which images get past the frontend. The mock answers 501 to any that does."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.frontends import Yard
from tests.support.pools import ask, image_part, picture

ADMITTED = "The mock does not serve"
SIGNED = "/a%2Fb/%7e/c%3a?credential=key%2F2026%2fs3&signature=a%2Bb%3D+c"
RED = picture("red")
WRAPPED = "data:image/png;base64," + base64.encodebytes(RED).decode().replace("\n", "\r\n")


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hosts.append(self.headers["Host"].partition(":")[0])
        self.server.paths.append(self.path)
        if self.path == "/slow":
            self.server.done.wait()
            return
        away = f"http://localhost:{self.server.server_port}/red"
        target = {"/moved": "/red", "/away": away, "/loop": "/loop", "/to-signed": SIGNED}.get(self.path)
        body = {"/red": RED, "/large": RED + bytes(20_000), "/page": b"<html>"}.get(self.path)
        self.send_response(302 if target else 200 if body else 404)
        self.send_header("Location", target or "")
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def files():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.hosts, server.paths, server.done = [], [], threading.Event()
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.done.set()
        server.shutdown()


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    limits = {"images": 3, "image_size": 10_000, "image_pixels": 100_000, "image_timeout": 3}
    with Yard(tmp_path_factory.mktemp("images")) as yard:
        worker = yard.mock_worker(multimodal=True)
        yield yard.frontend(worker, multimodal=True, media_host=("127.0.0.1",), **limits).wait_for_workers()


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/red", ADMITTED),
        ("/moved", ADMITTED),
        ("/away", "localhost: it is not in `mediaHosts`"),
        ("/loop", "redirects more than 5 times"),
        ("/absent", "answered 404"),
        ("/large", "imageSize"),
        ("/page", "damaged"),
        ("/slow", "imageTimeout"),
    ],
)
def test_a_url_is_fetched_only_from_a_listed_host_and_within_the_limits(frontend, files, path, words):
    reply = ask(frontend, image_part(f"http://127.0.0.1:{files.server_port}{path}"))
    assert words in reply.json()["error"]["message"]
    assert reply.status_code == (501 if words == ADMITTED else 400)
    assert set(files.hosts) == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("path", "asked"), [(SIGNED, SIGNED), ("/to-signed", SIGNED), ("/é 1.png#top", "/%C3%A9%201.png")]
)
def test_a_url_is_fetched_byte_for_byte(frontend, files, path, asked):
    ask(frontend, image_part(f"http://127.0.0.1:{files.server_port}{path}"))
    assert files.paths[-1] == asked


def embeds(**fields):
    return {"type": "image_embeds", "image_embeds": {"image_embeds": "AAAA"} | fields}


CASES = {
    "a data URL": ([image_part(RED)], ADMITTED),
    "wrapped base64": ([image_part(WRAPPED)], ADMITTED),
    "a JPEG called PNG": ([image_part(picture("red", kind="JPEG"))], ADMITTED),
    "a file": ([image_part("file:///image.png")], "must begin with data:"),
    "no base64": ([image_part("data:image/png;base64,?")], "must be base64"),
    "too many": ([image_part(RED)] * 4, "frontend.limits.images"),
    "too many pixels": ([image_part(picture("red", (400, 400)))], "imagePixels"),
    "an id alone": ([{"type": "image_url", "image_url": None, "uuid": "another's"}], "cannot stand in"),
    "metadata alone": (
        [{"type": "image_embeds", "image_embeds": {"image_grid_thw": [1]}}],
        "needs its tensor",
    ),
    "ragged": ([embeds(image_grid_thw=[1, [6, 8]])], "a flat array"),
    "not numeric": ([embeds(image_grid_thw=[1, "6"])], "a flat array"),
    "oversized": ([embeds(image_grid_thw=[1] * 2000)], "a flat array"),
    "audio": ([{"type": "audio_url", "audio_url": {"url": "data:,"}}], "is not served"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_bad_image_gets_400_and_the_reason(frontend, case):
    parts, words = CASES[case]
    reply = ask(frontend, *parts)
    assert words in reply.json()["error"]["message"]
    assert reply.status_code == (501 if words == ADMITTED else 400)


def test_without_the_capability_an_image_is_refused(mock_frontend):
    reply = ask(mock_frontend, image_part(RED))
    assert reply.status_code == 400 and "capabilities.multimodal" in reply.text


def test_an_image_of_20_megabytes_passes_every_inner_hop(yard):
    frontend = yard.frontend(yard.mock_worker(multimodal=True), multimodal=True).wait_for_workers()
    assert ADMITTED in ask(frontend, image_part(RED + bytes(20 * 10**6))).text
