"""The routes that the frontend answers by itself, with GET."""

from hashlib import sha256
from importlib.metadata import version

from tokenyard_api.errors import ApiError
from tokenyard_api.options import FrontendOptions
from tokenyard_api.stubs import VLLM_VERSION
from tokenyard_frontend.dialects.replies import Json
from tokenyard_frontend.models.model import Model
from tokenyard_frontend.pools.catalogue import Catalogue
from tokenyard_frontend.server import openapi

MODELS = "/v1/models"
MODEL = "/v1/models/{model}"
ROUTES = (MODELS, MODEL, "/version", "/openapi.json")
# As vLLM has it for every model. It means nothing, but some clients require it.
_PERMISSION = {
    "object": "model_permission",
    "allow_create_engine": False,
    "allow_sampling": True,
    "allow_logprobs": True,
    "allow_search_indices": False,
    "allow_view": True,
    "allow_fine_tuning": False,
    "organization": "*",
    "group": None,
    "is_blocking": False,
}


def document(route: str, path: str, options: FrontendOptions, catalogue: Catalogue) -> Json:
    if route == MODELS:
        return {"object": "list", "data": list(_models(catalogue).values())}
    if route == MODEL:
        return _model(path.removeprefix(f"{MODELS}/"), catalogue)
    if route == "/version":
        return {"version": VLLM_VERSION, "tokenyard": version("tokenyard")}
    return openapi.document(options)


def _model(name: str, catalogue: Catalogue) -> Json:
    models = _models(catalogue)
    if name not in models:
        problem = f"The model {name[:256]!r} does not exist. This endpoint serves: {', '.join(models)}."
        raise ApiError(404, problem, "model")
    return models[name]


def _models(catalogue: Catalogue) -> dict[str, Json]:
    models = catalogue.models()
    entries = {name: _entry(name, model, None, catalogue) for name, model in models.items()}
    for name in catalogue.adapters():
        entries[name] = _entry(name, catalogue.last_model, next(iter(models)), catalogue)
    return entries


def _entry(name: str, model: Model | None, parent: str | None, catalogue: Catalogue) -> Json:
    """`model` is None until a worker has described it."""
    created = model.created if model else 0
    permission = {"id": f"modelperm-{sha256(name.encode()).hexdigest()[:16]}", "created": created}
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "vllm",
        "root": model.source if model else None,
        "parent": parent,
        "max_model_len": model.max_length if model else catalogue.notice.max_model_len,
        "permission": [permission | _PERMISSION],
    }
