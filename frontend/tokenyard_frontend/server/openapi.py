"""The OpenAPI document, made from the classes that validate requests."""

from importlib.metadata import version
from typing import Any

import msgspec

from tokenyard_api import forwarding
from tokenyard_api.options import FrontendOptions
from tokenyard_frontend.dialects.embeddings.inputs import EmbeddingRequest
from tokenyard_frontend.dialects.native import NativeRequest
from tokenyard_frontend.dialects.requests import ChatRequest, CompletionRequest

_BODIES: dict[str, type] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/embeddings": EmbeddingRequest,
    forwarding.NATIVE_GENERATE: NativeRequest,
}
_REPLIES = {"200": {"description": "As from `vllm serve`."}, "default": {"description": "An `error` object."}}


def document(options: FrontendOptions) -> dict[str, Any]:
    posts = [*forwarding.ROUTES[options.task], *[forwarding.NATIVE_GENERATE] * options.native_generate]
    bodies = [_BODIES.get(path, dict[str, Any]) for path in posts]
    references, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    paths: dict[str, Any] = {
        path: {"get": {"responses": _REPLIES}} for path in ("/health", "/v1/models", "/version")
    }
    for path, reference in zip(posts, references, strict=True):
        body = {"required": True, "content": {"application/json": {"schema": reference}}}
        paths[path] = {"post": {"requestBody": body, "responses": _REPLIES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tokenyard", "version": version("tokenyard")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] if options.api_keys else [],
    }
