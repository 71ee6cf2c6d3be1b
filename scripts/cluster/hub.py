"""Usage: hub.py HOST:PORT

A model hub for pods that have no route out. It serves the models in the local Hugging Face cache, and
refuses missing and gated ones with the statuses and headers of the real hub.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from huggingface_hub.constants import HF_HUB_CACHE

# Another name for a cached model, under which its files need the token.
GATED_MODEL = "tokenyard/gated"
GATED_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
GATED_TOKEN = "hf_letmein"


def refusal(kind: type[web.HTTPError], code: str, message: str, commit: str = "") -> web.HTTPError:
    headers = {"X-Error-Code": code, "X-Error-Message": message, "X-Repo-Commit": commit}
    return kind(text=message, headers={name: value for name, value in headers.items() if value})


@dataclass
class Snapshot:
    model: str
    folder: Path

    @property
    def commit(self) -> str:
        return self.folder.name

    def files(self) -> dict[str, Path]:
        """Each file's blob, which the cache names for its hash."""
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.resolve() for path in paths}


def find_snapshot(request: web.Request) -> Snapshot:
    model = "{owner}/{name}".format_map(request.match_info)
    source = GATED_SOURCE if model == GATED_MODEL else model
    cached = Path(HF_HUB_CACHE, "models--" + source.replace("/", "--"))
    if not (cached / "refs/main").is_file():
        # The hub does not tell strangers whether a model is missing or private.
        if "Authorization" not in request.headers:
            raise refusal(web.HTTPUnauthorized, "", "Invalid username or password.")
        raise refusal(web.HTTPNotFound, "RepoNotFound", "Repository not found")
    commit = (cached / "refs/main").read_text().strip()
    if request.match_info.get("revision", "main") not in ("main", commit):
        raise refusal(web.HTTPNotFound, "RevisionNotFound", "Invalid rev id")
    return Snapshot(model, cached / "snapshots" / commit)


def check_access(request: web.Request, model: str) -> None:
    given = request.headers.get("Authorization")
    if model == GATED_MODEL and given != f"Bearer {GATED_TOKEN}":
        kind = web.HTTPForbidden if given else web.HTTPUnauthorized
        raise refusal(kind, "GatedRepo", f"Access to model {model} is restricted.")


async def describe(request: web.Request) -> web.Response:
    snapshot = find_snapshot(request)
    siblings = [{"rfilename": name} for name in snapshot.files()]
    gated = snapshot.model == GATED_MODEL and "manual"
    info = {"id": snapshot.model, "sha": snapshot.commit, "gated": gated, "siblings": siblings}
    return web.json_response(info)


async def list_files(request: web.Request) -> web.Response:
    snapshot, folder = find_snapshot(request), request.match_info.get("path", "")
    entries = [
        {"type": "file", "path": name, "oid": blob.name, "size": blob.stat().st_size}
        for name, blob in snapshot.files().items()
        if Path(name).is_relative_to(folder)
    ]
    if not entries:
        raise refusal(web.HTTPNotFound, "EntryNotFound", "Entry not found", snapshot.commit)
    return web.json_response(entries)


async def download(request: web.Request) -> web.FileResponse:
    snapshot = find_snapshot(request)
    check_access(request, snapshot.model)
    blob = snapshot.files().get(request.match_info["path"])
    if blob is None:
        raise refusal(web.HTTPNotFound, "EntryNotFound", "Entry not found", snapshot.commit)
    headers = {"X-Repo-Commit": snapshot.commit, "X-Linked-Etag": f'"{blob.name}"'}
    return web.FileResponse(blob, headers=headers)


ROUTES = [
    web.get("/api/models/{owner}/{name}", describe),
    web.get("/api/models/{owner}/{name}/revision/{revision}", describe),
    web.get("/api/models/{owner}/{name}/tree/{revision}", list_files),
    web.get("/api/models/{owner}/{name}/tree/{revision}/{path:.*}", list_files),
    web.get("/{owner}/{name}/resolve/{revision}/{path:.+}", download),
]

if __name__ == "__main__":
    host, _, port = sys.argv[1].rpartition(":")
    app = web.Application()
    app.add_routes(ROUTES)
    web.run_app(app, host=host, port=int(port))
