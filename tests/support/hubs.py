"""A model hub on loopback, which can be told to misbehave."""

import socket
from contextlib import contextmanager
from hashlib import sha256

from tests.support.cluster import SCRIPTS
from tests.support.processes import Process, eventually, free_port

# Its look-ups of `main` name a commit that it lacks, as after a push. `broken/503` gives that status.
_HUB = f"""
import runpy, sys
from aiohttp import web

@web.middleware
async def misbehave(request, handler):
    place = request.match_info
    if place.get("owner") == "broken":
        return web.Response(status=int(place["name"]))
    if handler.__name__ == "describe" and place.get("revision", "main") == "main":
        return web.json_response({{"id": "org/any", "sha": "d" * 40}})
    return await handler(request)

app = web.Application(middlewares=[misbehave])
app.add_routes(runpy.run_path({str(SCRIPTS / "hub.py")!r})["ROUTES"])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
"""


@contextmanager
def serving_hub(folder, cache=None):
    """Yields its URL. It serves what is in that cache, or in the user's own."""
    port = free_port()
    env = {"HF_HUB_CACHE": str(cache)} if cache else {}
    with Process(["python3", "-c", _HUB, str(port)], folder / f"hub-{port}.log", env):
        eventually(lambda: socket.create_connection(("127.0.0.1", port)), tolerate=(OSError,)).close()
        yield f"http://127.0.0.1:{port}"


def hub_environment(url, cache, **more):
    return {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""} | more


def publish(cache, name, commit, files):
    """Puts a repository into a cache, with `main` at that commit. `files` are bytes by name."""
    repository = cache / f"models--{name.replace('/', '--')}"
    snapshot = repository / "snapshots" / commit
    for folder in (snapshot, repository / "refs", repository / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(commit)
    for file, content in files.items():
        blob = repository / "blobs" / sha256(content).hexdigest()
        blob.write_bytes(content)
        (snapshot / file).symlink_to(blob)
    return repository
